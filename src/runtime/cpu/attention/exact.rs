//! Attention with an online softmax. Queries lie across the vector lanes, so the softmax needs no horizontal sums,
//! and the scores already have the layout that the matmul with the values needs.

use super::sol::PooledHead;
use super::tiles::{is_kept, rows_of};
use crate::runtime::cpu::math::exp;
use crate::runtime::cpu::memory::{Matrix, Workspace};
use crate::runtime::cpu::simd::{LANES, Lanes, accumulate};
use h3run_plan::{Attention, SparseAttention};
use std::f32::consts::LOG2_E;

pub const TILE_QUERIES: usize = 128;
const TILE_KEYS: usize = 96;

/// How one tile of queries attends to the rows that hold its keys and values.
pub struct Head<'a> {
    pub key_col: usize,
    pub value_col: usize,
    /// In causal attention, the position of the tile's first query.
    pub first_query: Option<usize>,
    pub pooled: Option<PooledHead<'a>>,
}

pub fn dense(Attention { qkv, heads, sequences, causal }: Attention<Matrix>, workspace: &Workspace) {
    let (size, length) = (heads.size as usize, qkv.rows() / sequences as usize);
    let (queries, keys_and_values) = qkv.split_cols(heads.query as usize * size);
    queries.for_each_tile([length, size], |[first_row, query_col], queries| {
        let key_col = query_col / size / (heads.query / heads.key_value) as usize * size;
        queries.for_each_tile([TILE_QUERIES, size], |[first_query, _], mut tile| {
            let visible = if causal { first_query + tile.rows() } else { length };
            let head = Head {
                key_col,
                value_col: key_col + heads.key_value as usize * size,
                first_query: causal.then_some(first_query),
                pooled: None,
            };
            let query_rows = &std::array::from_fn::<_, TILE_QUERIES, _>(|row| row)[..tile.rows()];
            let key_rows = (first_row..first_row + visible).map(|row| keys_and_values.row(row));
            workspace.with_scratch(|scratch| head.attend(&mut tile, query_rows, key_rows, scratch));
        });
    });
}

/// Block-sparse attention. Each thread takes whole heads, because a tile's rows are scattered and so cannot be borrowed
/// as one block.
pub fn sparse(SparseAttention { qkv, pattern, heads }: SparseAttention<Matrix>, workspace: &Workspace) {
    let (size, rows, tiles) = (heads.size as usize, qkv.rows(), pattern.kept.rows());
    let width = heads.query as usize * size;
    let (queries, keys_and_values) = qkv.split_cols(width);
    let rows_of = |tile| rows_of(Some(&pattern.rows_of_tile), tile, rows);
    queries.for_each_tile([rows, size], |[_, col], mut queries| {
        for query_tile in 0..tiles {
            let pooled = pattern.pooled.as_ref().map(|key| PooledHead::of(key, query_tile, col / size));
            let head = Head { key_col: col, value_col: col + width, first_query: None, pooled };
            let key_rows = (0..tiles).filter(|&tile| is_kept(&pattern, col / size, query_tile, tile)).flat_map(rows_of);
            let key_rows = key_rows.map(|row| keys_and_values.row(row));
            workspace.with_scratch(|scratch| head.attend(&mut queries, &rows_of(query_tile), key_rows, scratch));
        }
    });
}

impl Head<'_> {
    /// Replaces at most [`TILE_QUERIES`] `rows` of `q` with their results.
    pub fn attend<'k>(
        &self,
        q: &mut Matrix,
        rows: &[usize],
        key_rows: impl Iterator<Item = &'k [f32]>,
        scratch: &mut [Lanes],
    ) {
        let (size, panels) = (q.cols(), rows.len().div_ceil(LANES));
        let (queries, scratch) = scratch.split_at_mut(panels * size);
        let (outputs, scratch) = scratch.split_at_mut(panels * size);
        let (scores, scratch) = scratch.split_at_mut(TILE_KEYS);
        let (keys, values) = scratch.as_flattened_mut().split_at_mut(TILE_KEYS * size);
        let mut softmaxes = [Softmax::EMPTY; TILE_QUERIES / LANES];
        let scale = (size as f32).sqrt().recip();
        queries.fill([0.0; LANES]);
        for (place, &row) in rows.iter().enumerate() {
            let panel = queries[place / LANES * size..].iter_mut();
            panel.zip(q.row(row)).for_each(|(lanes, query)| lanes[place % LANES] = query * scale);
        }
        outputs.fill([0.0; LANES]);

        let mut key_rows = key_rows.fuse();
        for first_key in (0usize..).step_by(TILE_KEYS) {
            let mut count = 0;
            for row in key_rows.by_ref().take(TILE_KEYS) {
                keys[count * size..][..size].copy_from_slice(&row[self.key_col..][..size]);
                values[count * size..][..size].copy_from_slice(&row[self.value_col..][..size]);
                count += 1;
            }
            if count == 0 {
                break;
            }
            let scores = &mut scores[..count];
            for (panel, (queries, outputs)) in queries.chunks(size).zip(outputs.chunks_mut(size)).enumerate() {
                scores.fill([0.0; LANES]);
                accumulate(scores, keys, [size, 1], queries);
                if let Some(first_query) = self.first_query {
                    for (key, lanes) in (first_key..).zip(scores.iter_mut()) {
                        lanes[..key.saturating_sub(first_query + panel * LANES).min(LANES)].fill(f32::NEG_INFINITY);
                    }
                }
                softmaxes[panel].absorb(scores, outputs);
                accumulate(outputs, values, [1, size], scores);
            }
        }

        for (place, &row) in rows.iter().enumerate() {
            let (panel, lane, result) = (place / LANES, place % LANES, q.row_mut::<f32>(row));
            let (peak, total) = (softmaxes[panel].peaks[lane], softmaxes[panel].totals[lane]);
            result.iter_mut().zip(&outputs[panel * size..]).for_each(|(y, sum)| *y = sum[lane] / total);
            if let Some(pooled) = self.pooled {
                let centre: f32 =
                    queries[panel * size..].iter().zip(pooled.key_means).map(|(q, mean)| q[lane] * mean).sum();
                pooled.add_to(result, (peak - centre) * LOG2_E + total.log2());
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Softmax {
    peaks: Lanes,
    totals: Lanes,
}

impl Softmax {
    const EMPTY: Self = Self { peaks: [f32::NEG_INFINITY; LANES], totals: [0.0; LANES] };

    /// Turns scores into weights relative to the highest so far, and rescales what was summed before.
    fn absorb(&mut self, scores: &mut [Lanes], outputs: &mut [Lanes]) {
        let higher = |a: Lanes, b: &Lanes| std::array::from_fn(|i| if b[i] > a[i] { b[i] } else { a[i] });
        let peaks = scores.iter().fold(self.peaks, higher);
        let shrink: Lanes = std::array::from_fn(|i| exp(self.peaks[i] - peaks[i]));
        for sums in outputs.iter_mut().chain([&mut self.totals]) {
            sums.iter_mut().zip(shrink).for_each(|(sum, shrink)| *sum *= shrink);
        }
        for lanes in scores {
            for lane in 0..LANES {
                lanes[lane] = exp(lanes[lane] - peaks[lane]);
                self.totals[lane] += lanes[lane];
            }
        }
        self.peaks = peaks;
    }
}
