//! Which attention kernel serves an op, and its grid.

use super::arguments::{Matrix, Operand, m};
use super::driver::Argument;
use super::grid::{Slice, slices};
use super::launch::{Launcher, VECTOR, WARP_THREADS};
use crate::error::{Error, Result};
use h3run_plan::{
    Attention, AttentionKernel, DType, Heads, Pattern, QuantiseTiles, QuantisedAttention, QuantisedTiles, RANKED_TILES,
    SelectTiles, SparseAttention, TILE_ROWS,
};
use std::ffi::CStr;

pub const KERNEL_NAMES: &[&CStr] = &[
    c"attention_bf16_64",
    c"attention_bf16_72",
    c"attention_bf16_128",
    c"attention_f16_64",
    c"attention_f16_128",
    c"attention_f32",
    c"tile_means",
    c"select_tiles",
    c"attention_sparse_64",
    c"attention_sparse_128",
    c"quantise_tiles",
    c"attention_8bit_64",
    c"attention_8bit_128",
    c"attention_8bit_sparse_64",
    c"attention_8bit_sparse_128",
];

/// As in the kernels.
const THREADS: u32 = 128;
const QUERIES: u32 = 128;
const SELECT_THREADS: u32 = 256;
/// The rows of which a thread quantises one vector each.
const RUN_ROWS: u32 = 4;
/// How many times faster GB10 is on its tensor cores than in the plain f32 of `select_tiles`.
const TENSOR_CORE_ADVANTAGE: u64 = 10;

/// `Pattern` of `kernels/attention_tiles.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct PatternArgument([Matrix; 2], u32);

fn pattern_argument(Pattern { rows_of_tile, kept, dense_tiles }: Pattern<Operand>) -> PatternArgument {
    PatternArgument([rows_of_tile, kept].map(m), dense_tiles)
}

/// `Codes` of `kernels/attention_8bit.cu`.
fn codes_argument(QuantisedTiles { keys, values, measures }: QuantisedTiles<Operand>) -> [Matrix; 3] {
    [keys, values, measures].map(m)
}

pub fn launch(launcher: &Launcher, kernel: &AttentionKernel<Operand>) -> Result {
    match kernel {
        AttentionKernel::Exact(k) => exact(launcher, k),
        AttentionKernel::TileMeans(k) => {
            launcher.by_cell(c"tile_means", k.y, VECTOR, &[&m(k.x), &m(k.rows_of_tile), &m(k.y)])
        }
        AttentionKernel::SelectTiles(k) => select(launcher, k),
        AttentionKernel::Sparse(k) => sparse(launcher, k),
        AttentionKernel::QuantiseTiles(k) => quantise(launcher, k),
        AttentionKernel::Quantised(k) => quantised(launcher, k),
    }
}

fn no_kernel(dtype: DType, size: u32) -> Error {
    Error::failed(format!("no attention kernel takes {dtype:?} heads of {size}"))
}

/// The DiT's kernels take bf16 heads of 64 or of 128.
fn for_size([of_64, of_128]: [&CStr; 2], x: Operand, size: u32) -> Result<&CStr> {
    match (x.shape.dtype, size) {
        (DType::Bf16, 64) => Ok(of_64),
        (DType::Bf16, 128) => Ok(of_128),
        (dtype, size) => Err(no_kernel(dtype, size)),
    }
}

/// Launches a flash kernel in as many slices as its arithmetic calls for. Its last argument is a slice's first block.
fn in_slices(
    launcher: &Launcher,
    name: &CStr,
    grid: [u32; 3],
    block_flops: u64,
    arguments: &[&dyn Argument],
) -> Result {
    slices(grid, launcher.launch_flops_max / block_flops).try_for_each(|Slice { first_block, blocks }| {
        let all = heapless::Vec::<_, 8>::from_iter(arguments.iter().copied().chain([&first_block as &dyn Argument]));
        launcher.on_grid(name, blocks, THREADS, &all)
    })
}

/// For one block, if it attends to every key. A causal or a sparse block does less.
fn block_flops(queries: u32, keys: u32, head_size: u32) -> u64 {
    4 * u64::from(queries) * u64::from(keys) * u64::from(head_size)
}

fn exact(launcher: &Launcher, &Attention { qkv, heads, sequences, causal }: &Attention<Operand>) -> Result {
    let (length, causal) = (qkv.shape.rows / sequences, u32::from(causal));
    let name = match (qkv.shape.dtype, heads.size) {
        (DType::Bf16, 64) => c"attention_bf16_64",
        (DType::Bf16, 72) => c"attention_bf16_72",
        (DType::Bf16, 128) => c"attention_bf16_128",
        (DType::F16, 64) => c"attention_f16_64",
        (DType::F16, 128) => c"attention_f16_128",
        (DType::F32, ..=256) => {
            let arguments: [&dyn Argument; _] = [&m(qkv), &heads.key_value, &length, &causal];
            return launcher.on_grid(c"attention_f32", [qkv.shape.rows, heads.query, 1], WARP_THREADS, &arguments);
        }
        (dtype, size) => return Err(no_kernel(dtype, size)),
    };
    // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
    let (grid, flops) = ([length.div_ceil(QUERIES), heads.query, sequences], block_flops(QUERIES, length, heads.size));
    in_slices(launcher, name, grid, flops, &[&m(qkv), &heads.query, &heads.key_value, &length, &causal])
}

/// The blocks share out items, each of which ranks all tiles for a few tiles of queries of one head.
fn select(launcher: &Launcher, k: &SelectTiles<Operand>) -> Result {
    let ranks = k.ranks.ok_or_else(|| Error::failed("selecting tiles on a GPU needs room for their ranks"))?;
    let (tiles, Heads { query: heads, size, .. }) = (k.means.shape.rows, k.heads);
    let item_flops = block_flops(RANKED_TILES, tiles, size) * TENSOR_CORE_ADVANTAGE;
    slices([heads * tiles.div_ceil(RANKED_TILES), 1, 1], launcher.launch_flops_max / item_flops).try_for_each(|items| {
        let (first, end) = (items.first_block[0], items.first_block[0] + items.blocks[0]);
        let arguments: [&dyn Argument; _] =
            [&m(k.means), &m(k.kept), &m(ranks), &heads, &size, &k.dense_tiles, &k.kept_tiles, &first, &end];
        launcher.on_grid(c"select_tiles", [ranks.shape.rows / RANKED_TILES, 1, 1], SELECT_THREADS, &arguments)
    })
}

fn sparse(launcher: &Launcher, &SparseAttention { qkv, pattern, heads }: &SparseAttention<Operand>) -> Result {
    let name = for_size([c"attention_sparse_64", c"attention_sparse_128"], qkv, heads.size)?;
    let tiles = pattern.kept.shape.rows;
    let flops = block_flops(TILE_ROWS, tiles * TILE_ROWS, heads.size);
    in_slices(launcher, name, [tiles * heads.query, 1, 1], flops, &[&m(qkv), &pattern_argument(pattern)])
}

fn quantise(launcher: &Launcher, k: &QuantiseTiles<Operand>) -> Result {
    let size = k.quantised.keys.shape.cols / TILE_ROWS;
    let (heads, threads) = (k.keys.shape.cols / size, TILE_ROWS / RUN_ROWS * size / VECTOR);
    let arguments: [&dyn Argument; _] = [
        &m(k.keys),
        &m(k.values),
        &m(k.key_means),
        &m(k.value_means),
        &m(k.rows_of_tile),
        &codes_argument(k.quantised),
    ];
    launcher.on_grid(c"quantise_tiles", [k.quantised.keys.shape.rows / heads, heads, 1], threads, &arguments)
}

fn quantised(launcher: &Launcher, k: &QuantisedAttention<Operand>) -> Result {
    let size = k.quantised.keys.shape.cols / TILE_ROWS;
    let heads = k.queries.shape.cols / size;
    let keys = k.quantised.keys.shape.rows / heads * TILE_ROWS;
    let (queries, quantised, means) = (m(k.queries), codes_argument(k.quantised), m(k.value_means));
    if let Some(pattern) = k.pattern {
        let name = for_size([c"attention_8bit_sparse_64", c"attention_8bit_sparse_128"], k.queries, size)?;
        let (grid, flops) = ([k.quantised.keys.shape.rows, 1, 1], block_flops(TILE_ROWS, keys, size));
        return in_slices(launcher, name, grid, flops, &[&queries, &quantised, &means, &pattern_argument(pattern)]);
    }
    let name = for_size([c"attention_8bit_64", c"attention_8bit_128"], k.queries, size)?;
    let grid = [k.queries.shape.rows.div_ceil(QUERIES), heads, 1];
    in_slices(launcher, name, grid, block_flops(QUERIES, keys, size), &[&queries, &quantised, &means])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::cuda::grid::LAUNCH_FLOPS_MAX;

    #[test]
    fn no_launch_takes_half_a_second_at_gb10s_rate_and_each_fills_the_gpu() {
        const FLOPS_PER_SECOND: f64 = 75e12;
        const RESIDENT_BLOCKS: u32 = 2 * 48;
        for rows in [38_222, 109_000, 220_000, h3run_plan::ROWS_MAX] {
            let flops = block_flops(QUERIES, rows, 128);
            let all = Vec::from_iter(slices([rows.div_ceil(QUERIES), 56, 1], LAUNCH_FLOPS_MAX / flops));
            let blocks = all.iter().map(|slice| slice.blocks.iter().product::<u32>());
            let waves = blocks.clone().max().unwrap().div_ceil(RESIDENT_BLOCKS);
            assert!(f64::from(waves * RESIDENT_BLOCKS) * flops as f64 / FLOPS_PER_SECOND < 0.5, "{rows} rows");
            assert!(blocks.min().unwrap() >= RESIDENT_BLOCKS, "{rows} rows");
        }
    }
}
