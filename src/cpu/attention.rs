//! Attention with an online softmax. Queries lie across the vector lanes, so the softmax needs no horizontal sums,
//! and the scores come out laid out as the next product wants them.

use super::linear::pack;
use super::memory::{Matrix, Workspace};
use super::simd::{LANES, Lanes, accumulate, exp};
use h3run_plan::{Attention, AttentionKernel};
use std::ops::Range;

const TILE_QUERIES: usize = 128;
const TILE_KEYS: usize = 96;

/// What one tile of queries attends to.
struct Head<'a> {
    keys_and_values: &'a Matrix<'a>,
    rows: Range<usize>,
    key_col: usize,
    value_col: usize,
    /// In causal attention, the position of the tile's first query.
    first_query: Option<usize>,
}

pub fn run(kernel: AttentionKernel<Matrix>, workspace: &Workspace) {
    match kernel {
        AttentionKernel::Exact(k) => attention(k, workspace),
    }
}

fn attention(Attention { qkv, heads, sequences, causal }: Attention<Matrix>, workspace: &Workspace) {
    let (size, length) = (heads.size as usize, qkv.rows() / sequences as usize);
    let (queries, keys_and_values) = qkv.split_cols(heads.query as usize * size);
    queries.for_each_tile([length, size], |[first_row, query_col], queries| {
        let key_col = query_col / size / (heads.query / heads.key_value) as usize * size;
        queries.for_each_tile([TILE_QUERIES, size], |[first_query, _], tile| {
            let visible = if causal { first_query + tile.rows() } else { length };
            let head = Head {
                keys_and_values: &keys_and_values,
                rows: first_row..first_row + visible,
                key_col,
                value_col: key_col + heads.key_value as usize * size,
                first_query: causal.then_some(first_query),
            };
            workspace.with_scratch(|scratch| head.attend(tile, scratch));
        });
    });
}

impl Head<'_> {
    fn attend(&self, mut tile: Matrix, scratch: &mut [Lanes]) {
        let (size, panels) = (tile.cols(), tile.rows().div_ceil(LANES));
        let (queries, scratch) = scratch.split_at_mut(panels * size);
        let (outputs, scratch) = scratch.split_at_mut(panels * size);
        let (scores, scratch) = scratch.split_at_mut(TILE_KEYS);
        let (keys, values) = scratch.as_flattened_mut().split_at_mut(TILE_KEYS * size);
        let mut softmaxes = [Softmax::EMPTY; TILE_QUERIES / LANES];
        let scale = (size as f32).sqrt().recip();
        pack(queries, &tile, 0..tile.rows(), &(0..size));
        queries.as_flattened_mut().iter_mut().for_each(|query| *query *= scale);
        outputs.fill([0.0; LANES]);

        for first_key in (0..self.rows.len()).step_by(TILE_KEYS) {
            let scores = &mut scores[..TILE_KEYS.min(self.rows.len() - first_key)];
            for key in 0..scores.len() {
                let row = self.keys_and_values.row(self.rows.start + first_key + key);
                keys[key * size..][..size].copy_from_slice(&row[self.key_col..][..size]);
                values[key * size..][..size].copy_from_slice(&row[self.value_col..][..size]);
            }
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

        for row in 0..tile.rows() {
            let (sums, total) = (&outputs[row / LANES * size..], softmaxes[row / LANES].totals[row % LANES]);
            tile.row_mut::<f32>(row).iter_mut().zip(sums).for_each(|(y, sum)| *y = sum[row % LANES] / total);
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
