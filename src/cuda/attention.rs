//! Which attention kernel serves an op, and its grid.

use super::arguments::{Matrix, Operand, m};
use super::driver::Argument;
use super::launch::{Launcher, VECTOR, WARP_THREADS};
use crate::error::{Error, Result};
use h3run_plan::{
    Attention, AttentionKernel, CodedAttention, DType, Pattern, QuantiseTiles, RANKED_TILES, SelectTiles,
    SparseAttention, TILE_ROWS, TileCodes,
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

/// `Pattern` of `kernels/attention_tiles.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct PatternArgument([Matrix; 2], u32);

fn pattern_argument(Pattern { rows_of_tile, kept, dense_tiles }: Pattern<Operand>) -> PatternArgument {
    PatternArgument([rows_of_tile, kept].map(m), dense_tiles)
}

/// `Codes` of `kernels/attention_8bit.cu`.
fn codes_argument(TileCodes { keys, values, measures }: TileCodes<Operand>) -> [Matrix; 3] {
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
        AttentionKernel::Coded(k) => coded(launcher, k),
    }
}

fn no_kernel(dtype: DType, size: u32) -> Error {
    Error::Failed(format!("no attention kernel takes {dtype:?} heads of {size}"))
}

/// The DiT's kernels take bf16 heads of 64 or of 128.
fn for_size([of_64, of_128]: [&CStr; 2], x: Operand, size: u32) -> Result<&CStr> {
    match (x.shape.dtype, size) {
        (DType::Bf16, 64) => Ok(of_64),
        (DType::Bf16, 128) => Ok(of_128),
        (dtype, size) => Err(no_kernel(dtype, size)),
    }
}

fn exact(launcher: &Launcher, &Attention { qkv, heads, sequences, causal }: &Attention<Operand>) -> Result {
    let length = qkv.shape.rows / sequences;
    // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
    let flash = |name| (name, [length.div_ceil(QUERIES), heads.query, sequences], THREADS);
    let (name, grid, threads) = match (qkv.shape.dtype, heads.size) {
        (DType::Bf16, 64) => flash(c"attention_bf16_64"),
        (DType::Bf16, 72) => flash(c"attention_bf16_72"),
        (DType::Bf16, 128) => flash(c"attention_bf16_128"),
        (DType::F16, 64) => flash(c"attention_f16_64"),
        (DType::F16, 128) => flash(c"attention_f16_128"),
        (DType::F32, ..=256) => (c"attention_f32", [qkv.shape.rows, heads.query, 1], WARP_THREADS),
        (dtype, size) => return Err(no_kernel(dtype, size)),
    };
    launcher.on_grid(name, grid, threads, &[&m(qkv), &heads.key_value, &length, &u32::from(causal)])
}

fn select(launcher: &Launcher, k: &SelectTiles<Operand>) -> Result {
    let ranks = k.ranks.ok_or_else(|| Error::Failed("selecting tiles on a GPU needs room for their ranks".into()))?;
    let arguments: [&dyn Argument; _] =
        [&m(k.means), &m(k.kept), &m(ranks), &k.heads.query, &k.heads.size, &k.dense_tiles, &k.kept_tiles];
    launcher.on_grid(c"select_tiles", [ranks.shape.rows / RANKED_TILES, 1, 1], SELECT_THREADS, &arguments)
}

fn sparse(launcher: &Launcher, &SparseAttention { qkv, pattern, heads }: &SparseAttention<Operand>) -> Result {
    let name = for_size([c"attention_sparse_64", c"attention_sparse_128"], qkv, heads.size)?;
    let grid = [pattern.kept.shape.rows * heads.query, 1, 1];
    launcher.on_grid(name, grid, THREADS, &[&m(qkv), &pattern_argument(pattern)])
}

fn quantise(launcher: &Launcher, k: &QuantiseTiles<Operand>) -> Result {
    let size = k.codes.keys.shape.cols / TILE_ROWS;
    let (heads, threads) = (k.keys.shape.cols / size, TILE_ROWS / RUN_ROWS * size / VECTOR);
    let arguments: [&dyn Argument; _] =
        [&m(k.keys), &m(k.values), &m(k.key_means), &m(k.value_means), &m(k.rows_of_tile), &codes_argument(k.codes)];
    launcher.on_grid(c"quantise_tiles", [k.codes.keys.shape.rows / heads, heads, 1], threads, &arguments)
}

fn coded(launcher: &Launcher, k: &CodedAttention<Operand>) -> Result {
    let size = k.codes.keys.shape.cols / TILE_ROWS;
    let (queries, codes, means) = (m(k.queries), codes_argument(k.codes), m(k.value_means));
    if let Some(pattern) = k.pattern {
        let name = for_size([c"attention_8bit_sparse_64", c"attention_8bit_sparse_128"], k.queries, size)?;
        let grid = [k.codes.keys.shape.rows, 1, 1];
        return launcher.on_grid(name, grid, THREADS, &[&queries, &codes, &means, &pattern_argument(pattern)]);
    }
    let name = for_size([c"attention_8bit_64", c"attention_8bit_128"], k.queries, size)?;
    let grid = [k.queries.shape.rows.div_ceil(QUERIES), k.queries.shape.cols / size, 1];
    launcher.on_grid(name, grid, THREADS, &[&queries, &codes, &means])
}
