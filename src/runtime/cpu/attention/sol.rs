//! Sol-Attn's routing, and its pooled key. These are the references for `kernels/attention_sol.cu`.
//!
//! Routing does one 4,096th of dense attention's arithmetic, so these are plain loops. Sums are fused and ordered as on
//! the GPU, so that both keep the same tiles.

use super::tiles::PLACES;
use crate::runtime::cpu::memory::Matrix;
use h3run_plan::{ColumnMoments, ForcedTiles, PooledKey, RouteTiles, kept_bytes};
use std::f32::consts::LOG2_E;

const VARIANCE_MIN: f32 = 1e-6;

pub fn column_moments(ColumnMoments { x, mut y }: ColumnMoments<Matrix>) {
    for col in 0..x.cols() {
        let values = (0..x.rows()).map(|row| x.row(row)[col]);
        let mean = values.clone().sum::<f32>() / x.rows() as f32;
        let squares = values.fold(0.0, |sum, value| (value - mean).mul_add(value - mean, sum));
        y.row_mut(0)[col] = mean;
        y.row_mut(1)[col] = squares / x.rows() as f32;
    }
}

pub fn route(kernel: RouteTiles<Matrix>) {
    let RouteTiles { means, key_moments, mut kept, mut pooled_scores, mut pooled_values, heads, rows, exact, tau } =
        kernel;
    let (tiles, size, width) = (means.rows(), heads.size as usize, means.cols() / 3);
    let (scale_log2, head_bytes) = (LOG2_E / (size as f32).sqrt(), kept_bytes(tiles as u32) as usize);
    for (query_tile, head) in (0..tiles).flat_map(|tile| (0..heads.query as usize).map(move |head| (tile, head))) {
        let mean_of = |tile: usize, part: usize| &means.row(tile)[part * width + head * size..][..size];
        let [centre, variances] = [0, 1].map(|row| &key_moments.row(row)[head * size..]);
        let query = mean_of(query_tile, 0).iter().map(|mean| mean * scale_log2);
        let variance =
            query.clone().zip(variances).fold(VARIANCE_MIN, |sum, (q, variance)| (q * q).mul_add(*variance, sum));

        let bits = &mut kept.row_mut::<u8>(query_tile)[head * head_bytes..][..head_bytes];
        let sums = &mut pooled_values.row_mut::<f32>(query_tile)[head * size..][..size];
        let (mut peak, mut total) = (f32::NEG_INFINITY, 0.0);
        bits.fill(0);
        sums.fill(0.0);
        for tile in 0..tiles {
            let key = mean_of(tile, 1).iter().zip(centre).map(|(mean, centre)| mean - centre);
            let score = key.zip(query.clone()).fold(0.0, |sum, (k, q)| k.mul_add(q, sum));
            if score > tau * variance.sqrt() || is_always_exact(exact, query_tile as u32, tile as u32) {
                bits[tile / 8] |= 1 << (tile % 8);
                continue;
            }
            let (higher, count) = (peak.max(score), PLACES.min(rows as usize - tile * PLACES));
            let (shrink, weight) = ((peak - higher).exp2(), (score - higher).exp2() * count as f32);
            sums.iter_mut().zip(mean_of(tile, 2)).for_each(|(sum, value)| *sum = *sum * shrink + weight * value);
            (peak, total) = (higher, total * shrink + weight);
        }
        sums.iter_mut().for_each(|sum| *sum = if total == 0.0 { 0.0 } else { *sum / total });
        pooled_scores.row_mut(query_tile)[head] = peak + f32::log2(total);
    }
}

fn is_always_exact(ForcedTiles { prefix, first_audio }: ForcedTiles, query_tile: u32, tile: u32) -> bool {
    tile < prefix || query_tile.abs_diff(tile) <= 1 || (first_audio..prefix).contains(&query_tile)
}

/// The part of a [`PooledKey`] for one head of one tile of queries.
#[derive(Clone, Copy)]
pub struct PooledHead<'a> {
    score_log2: f32,
    values: &'a [f32],
    pub key_means: &'a [f32],
}

impl<'a> PooledHead<'a> {
    pub fn of(PooledKey { scores, values, key_means }: &'a PooledKey<Matrix>, tile: usize, head: usize) -> Self {
        let size = values.cols() / scores.cols();
        let [values, key_means] = [values.row(tile), key_means.row(0)].map(|row| &row[head * size..][..size]);
        Self { score_log2: scores.row(tile)[head], values, key_means }
    }

    /// Mixes this key into a query's `result` from the exact keys. `exact_log2` is the logarithm of the sum of their
    /// weights, with those keys centred on `key_means`.
    pub fn add_to(self, result: &mut [f32], exact_log2: f32) {
        let share = 1.0 / (1.0 + (exact_log2 - self.score_log2).exp2());
        result.iter_mut().zip(self.values).for_each(|(y, value)| *y += share * (value - *y));
    }
}
