//! Chooses the kernel and the grid for each attention op, and fills in the kernel's parameters.

use super::arguments::Operand;
use super::family::suits_wgmma;
use super::grid::{attention_block_flops, slices};
use super::hopper;
use super::launcher::{Launcher, VECTOR, WARP_THREADS};
use super::params::*;
use crate::error::{Error, Result};
use h3run_plan::{
    Attention, AttentionKernel, DType, Heads, QuantiseTiles, QuantisedAttention, RANKED_TILES, RouteTiles, SelectTiles,
    SparseAttention, TILE_ROWS,
};

// These must match `kernels/attention.cuh` and `kernels/attention_tiles.cuh`.
pub const THREADS: u32 = 128;
pub const QUERIES: u32 = 128;
const SELECT_THREADS: u32 = 256;
/// Each thread of `quantise_tiles` takes one vector from each of this many rows.
const RUN_ROWS: u32 = 4;
/// How many times faster GB10 is on its tensor cores than in the plain f32 of `select_tiles` and `route_tiles`.
const TENSOR_CORE_ADVANTAGE: u64 = 10;

pub fn launch(launcher: &Launcher, kernel: &AttentionKernel<Operand>) -> Result {
    match kernel {
        AttentionKernel::Exact(k) if launcher.uses_wgmma && suits_wgmma(k, k.qkv.shape) => {
            hopper::attention(launcher, k)
        }
        AttentionKernel::Exact(k) => exact(launcher, k),
        AttentionKernel::TileMeans(k) => {
            let params = TileMeansParams { x: k.x.into(), rows_of_tile: k.rows_of_tile.into(), y: k.y.into() };
            launcher.by_cell("tile_means", k.y, VECTOR, &params)
        }
        AttentionKernel::SelectTiles(k) => select(launcher, k),
        AttentionKernel::SplitTiles(k) => {
            let params = SplitTilesParams { kept: k.kept.into(), tile_of_part: k.tile_of_part.into(), y: k.y.into() };
            launcher.by_cell("split_tiles", k.y, size_of::<u32>() as u32, &params)
        }
        AttentionKernel::ColumnMoments(k) => {
            let params = ColumnMomentsParams { x: k.x.into(), y: k.y.into() };
            launcher.on_grid("column_moments", [k.x.shape.cols.div_ceil(THREADS), 1, 1], THREADS, &params)
        }
        AttentionKernel::RouteTiles(k) => route(launcher, k),
        AttentionKernel::Sparse(k) => sparse(launcher, k),
        AttentionKernel::QuantiseTiles(k) => quantise(launcher, k),
        AttentionKernel::Quantised(k) if launcher.uses_wgmma => hopper::attention_8bit(launcher, k),
        AttentionKernel::Quantised(k) => quantised(launcher, k),
    }
}

fn no_kernel(dtype: DType, size: u32) -> Error {
    Error::failed(format!("no attention kernel takes {dtype:?} heads of {size}"))
}

/// Chooses between a kernel's two versions, which take bf16 heads of 64 and of 128.
fn for_head_size([of_64, of_128]: [&str; 2], x: Operand, size: u32) -> Result<&str> {
    match (x.shape.dtype, size) {
        (DType::Bf16, 64) => Ok(of_64),
        (DType::Bf16, 128) => Ok(of_128),
        (dtype, size) => Err(no_kernel(dtype, size)),
    }
}

fn exact(launcher: &Launcher, &Attention { qkv, heads, sequences, causal }: &Attention<Operand>) -> Result {
    let Heads { query: query_heads, key_value: key_value_heads, size } = heads;
    let (length, causal) = (qkv.shape.rows / sequences, u32::from(causal));
    let name = match (qkv.shape.dtype, size) {
        (DType::Bf16, 64) => "attention_bf16_64",
        (DType::Bf16, 72) => "attention_bf16_72",
        (DType::Bf16, 128) => "attention_bf16_128",
        (DType::F16, 64) => "attention_f16_64",
        (DType::F16, 128) => "attention_f16_128",
        (DType::F32, ..=256) => {
            let params = AttentionF32Params { qkv: qkv.into(), key_value_heads, length, causal };
            return launcher.on_grid("attention_f32", [qkv.shape.rows, query_heads, 1], WARP_THREADS, &params);
        }
        (dtype, size) => return Err(no_kernel(dtype, size)),
    };
    // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
    let grid = [length.div_ceil(QUERIES), query_heads, sequences];
    let params =
        |first_block| AttentionParams { qkv: qkv.into(), query_heads, key_value_heads, length, causal, first_block };
    launcher.in_slices(name, grid, THREADS, attention_block_flops(QUERIES, length, size), params)
}

/// Launches the selection of tiles. The grid is as large as the scratch in `ranks` allows, so a long run is sliced by
/// work items and not by blocks.
fn select(launcher: &Launcher, k: &SelectTiles<Operand>) -> Result {
    let ranks = k.ranks.ok_or_else(|| Error::failed("selecting tiles on a GPU needs room for their ranks"))?;
    let (tiles, Heads { query: heads, size, .. }) = (k.means.shape.rows, k.heads);
    let item_flops = attention_block_flops(RANKED_TILES, tiles, size) * TENSOR_CORE_ADVANTAGE;
    slices([heads * tiles.div_ceil(RANKED_TILES), 1, 1], launcher.launch_flops_max / item_flops).try_for_each(|items| {
        let params = SelectTilesParams {
            means: k.means.into(),
            regions: k.regions.into(),
            kept: k.kept.into(),
            ranks: ranks.into(),
            heads,
            size,
            dense_tiles: k.dense_tiles,
            first_item: items.first_block[0],
            end_item: items.first_block[0] + items.blocks[0],
        };
        launcher.on_grid("select_tiles", [ranks.shape.rows / RANKED_TILES, 1, 1], SELECT_THREADS, &params)
    })
}

fn route(launcher: &Launcher, k: &RouteTiles<Operand>) -> Result {
    let (tiles, Heads { query: heads, size, .. }) = (k.means.shape.rows, k.heads);
    let params = |first_block| RouteTilesParams {
        means: k.means.into(),
        key_moments: k.key_moments.into(),
        kept: k.kept.into(),
        pooled_scores: k.pooled_scores.into(),
        pooled_values: k.pooled_values.into(),
        heads,
        size,
        rows: k.rows,
        prefix_tiles: k.exact.prefix,
        first_audio_tile: k.exact.first_audio,
        tau: k.tau,
        first_block,
    };
    let flops = attention_block_flops(RANKED_TILES, tiles, size) * TENSOR_CORE_ADVANTAGE;
    launcher.in_slices("route_tiles", [tiles.div_ceil(RANKED_TILES), heads, 1], THREADS, flops, params)
}

fn sparse(launcher: &Launcher, &SparseAttention { qkv, pattern, heads }: &SparseAttention<Operand>) -> Result {
    let name = for_head_size(["attention_sparse_64", "attention_sparse_128"], qkv, heads.size)?;
    let tiles = pattern.kept.shape.rows;
    let flops = attention_block_flops(TILE_ROWS, tiles * TILE_ROWS, heads.size);
    let params = |first_block| SparseAttentionParams { qkv: qkv.into(), pattern: pattern.into(), first_block };
    launcher.in_slices(name, [tiles * heads.query, 1, 1], THREADS, flops, params)
}

fn quantise(launcher: &Launcher, k: &QuantiseTiles<Operand>) -> Result {
    let size = k.quantised.keys.shape.cols / TILE_ROWS;
    let (heads, threads) = (k.keys.shape.cols / size, TILE_ROWS / RUN_ROWS * size / VECTOR);
    let params = QuantiseTilesParams {
        keys: k.keys.into(),
        values: k.values.into(),
        key_means: k.key_means.into(),
        value_means: k.value_means.into(),
        rows_of_tile: k.rows_of_tile.into(),
        quantised: k.quantised.into(),
    };
    launcher.on_grid("quantise_tiles", [k.quantised.keys.shape.rows / heads, heads, 1], threads, &params)
}

fn quantised(launcher: &Launcher, k: &QuantisedAttention<Operand>) -> Result {
    let size = k.quantised.keys.shape.cols / TILE_ROWS;
    let heads = k.queries.shape.cols / size;
    let keys = k.quantised.keys.shape.rows / heads * TILE_ROWS;
    let (queries, quantised, value_means) = (k.queries.into(), k.quantised.into(), k.value_means.into());
    if let Some(pattern) = k.pattern.map(Into::into) {
        let name = for_head_size(["attention_8bit_sparse_64", "attention_8bit_sparse_128"], k.queries, size)?;
        let grid = [k.quantised.keys.shape.rows, 1, 1];
        let params = |first_block| SparseAttention8BitParams { queries, quantised, value_means, pattern, first_block };
        return launcher.in_slices(name, grid, THREADS, attention_block_flops(TILE_ROWS, keys, size), params);
    }
    let name = for_head_size(["attention_8bit_64", "attention_8bit_128"], k.queries, size)?;
    let grid = [k.queries.shape.rows.div_ceil(QUERIES), heads, 1];
    let params = |first_block| Attention8BitParams { queries, quantised, value_means, first_block };
    launcher.in_slices(name, grid, THREADS, attention_block_flops(QUERIES, keys, size), params)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::cuda::grid::LAUNCH_FLOPS_MAX;
    use h3run_plan::{Device, Kernel, Model, Op, ROWS_MAX, Ranks, Request, Scope, Stage, Target, sketch};

    /// The heads that one attention op of the real DiT has, on one of `count` ranks.
    fn heads_of_a_launch(count: u32) -> Heads {
        let target = Target { ranks: Ranks { rank: 0, count }, ..Target::new(Device::Cuda) };
        let (program, _) = sketch(&Model::official(), &Request::of_size([1344, 768], 124), target, Scope::WHOLE);
        let denoise = program.stages.iter().find(|stage| stage.id == Stage::Denoise).unwrap();
        let found = denoise.ops.iter().find_map(|op| match op {
            Op::Compute(Kernel::Attention(AttentionKernel::Exact(attention))) => Some(attention.heads),
            _ => None,
        });
        found.unwrap()
    }

    #[test]
    fn no_launch_takes_half_a_second_at_gb10s_rate_and_each_fills_the_gpu() {
        const FLOPS_PER_SECOND: f64 = 75e12;
        const RESIDENT_BLOCKS: u32 = 2 * 48;
        assert_eq!(heads_of_a_launch(1).query, 14);
        for heads in Model::official().transformer.rank_counts().map(heads_of_a_launch) {
            for rows in [38_222, 109_000, 220_000, ROWS_MAX] {
                let flops = attention_block_flops(QUERIES, rows, heads.size);
                let all = Vec::from_iter(slices([rows.div_ceil(QUERIES), heads.query, 1], LAUNCH_FLOPS_MAX / flops));
                let blocks = all.iter().map(|slice| slice.blocks.iter().product::<u32>());
                let waves = blocks.clone().max().unwrap().div_ceil(RESIDENT_BLOCKS);
                let seconds = f64::from(waves * RESIDENT_BLOCKS) * flops as f64 / FLOPS_PER_SECOND;
                assert!(seconds < 0.5, "{rows} rows, {heads:?}");
                assert!(blocks.min().unwrap() >= RESIDENT_BLOCKS, "{rows} rows, {heads:?}");
            }
        }
    }
}
