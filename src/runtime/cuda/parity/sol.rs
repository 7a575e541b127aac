//! Cases for Sol-Attn.

use super::attention::{heads, quantise_on_cpu, quantiser, random_pattern};
use super::operands::{Data, run_on_cpu};
use super::{Parity, compare};
use crate::error::Result;
use h3run_plan::DType::{Bf16, F32, U8};
use h3run_plan::*;

/// Five consecutive tiles, of which the last has 5 rows, and then one row of video.
fn tiling() -> SparseTiling {
    SparseTiling::of_one_video([261, 0, 0], [1, 1, 1], 0.0)
}

/// A kernel that routes random tiles into blank outputs. The last tile has 5 rows.
pub fn router(t: &mut Parity, tiles: u32, heads: Heads, exact: ForcedTiles, tau: f32) -> RouteTiles<Data> {
    let width = heads.query * heads.size;
    let mut key_moments = t.random(F32, [2, width]).strided(2 * width);
    key_moments.values[width as usize..].iter_mut().for_each(|variance| *variance = variance.abs() + 1.0);
    RouteTiles {
        means: t.random(F32, [tiles, 3 * width]),
        key_moments,
        kept: Data::blank(U8, [tiles, heads.query * kept_bytes(tiles)]),
        pooled_scores: Data::blank(F32, [tiles, heads.query]),
        pooled_values: Data::blank(F32, [tiles, width]),
        heads,
        rows: (tiles - 1) * TILE_ROWS + 5,
        exact,
        tau,
    }
}

/// Compares the routing. Both sides sum in the same order, so they must keep the same tiles.
pub fn routing(t: &mut Parity) -> Result {
    let x = t.random(F32, [77, 136]).strided(200);
    t.check(ColumnMoments { x, y: Data::blank(F32, [2, 136]) }.into())?;
    for (tiles, heads, [first_audio, prefix], tau) in [
        (1, heads(1, 64), [0, 1], 1.3),
        (32, heads(2, 128), [1, 3], -1e9),
        (45, heads(3, 128), [17, 20], 0.5),
        (263, heads(1, 64), [0, 1], 1.3),
    ] {
        let kernel = router(t, tiles, heads, ForcedTiles { prefix, first_audio }, tau).into();
        for ((shape, actual), expected) in t.run_on_gpu(&kernel)?.into_iter().zip(run_on_cpu(&kernel, 1)?) {
            // A tile that keeps everything has a score of minus infinity, which cannot be subtracted from itself.
            let finite = |values: Vec<f32>| {
                Vec::from_iter(values.into_iter().map(|v| if v == f32::NEG_INFINITY { -1e3 } else { v }))
            };
            let limit = if shape.dtype == U8 { 0.0 } else { 1e-4 };
            compare(shape, &finite(actual), &finite(expected), (shape.cols as usize).max(8), limit)?;
        }
    }
    Ok(())
}

/// Compares attention with pooled keys. The pooled keys weigh about as much as the exact ones, and the keys' centre
/// moves each query's scores by a lot.
pub fn attention(t: &mut Parity) -> Result {
    for heads in [heads(3, 128), heads(2, 64)] {
        let (rows, tiles, width) = (tiling().rows(), tiling().tiles(), heads.query * heads.size);
        let (mut scores, key_means) = (t.random(F32, [tiles, heads.query]).strided(7), t.random(F32, [1, width]));
        scores.values.iter_mut().for_each(|score| *score += 9.0);
        scores.values[0] = f32::NEG_INFINITY;
        let pooled = Some(PooledKey { scores, values: t.random(F32, [tiles, width]), key_means: key_means.clone() });
        let pattern = Pattern { pooled, ..random_pattern(t, &tiling(), heads.query) };
        let qkv = t.random(Bf16, [rows, 3 * width]);
        t.check(SparseAttention { qkv, pattern: pattern.clone(), heads }.into())?;
        if t.has_fp8 {
            let ([queries, keys, values], value_means) =
                ([(); 3].map(|()| t.random(Bf16, [rows, width])), t.random(F32, [1, width]));
            let table = Some(pattern.rows_of_tile.clone());
            let quantised =
                quantise_on_cpu(quantiser([keys, values], [key_means, value_means.clone()], heads.size, table))?;
            let kernel = QuantisedAttention { queries, quantised, value_means, pattern: Some(pattern) }.into();
            let (shape, actual) = t.run_on_gpu(&kernel)?.remove(0);
            compare(shape, &actual, &run_on_cpu(&kernel, 2)?[0], width as usize, 1.0 / 32.0)?;
        }
    }
    Ok(())
}
