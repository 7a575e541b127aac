//! 8-bit attention, rounded where the GPU rounds. The CPU never runs a model this way, so these are plain loops.

use super::sol::PooledHead;
use super::tiles::{PLACES, is_kept, rows_of};
use crate::runtime::cpu::memory::{Matrix, Workspace};
use crate::runtime::quantise::{E4M3_MAX, from_e4m3, largest, rotate, to_e4m3};
use h3run_plan::{QuantiseTiles, QuantisedAttention, QuantisedTiles};

// `kernels/attention_8bit.cuh` gives the reasons for these four.
const ROTATION: u32 = 64;
const LARGEST_MIN: f32 = 1e-12;
const TOP_WEIGHT_LOG2: f32 = 8.0;
const BIAS: f32 = 1.5 * (1 << 23) as f32;

const HEAD_MAX: usize = 128;

/// Where a tile stores its key number `index`. Within each run of 16, the second bit of the index becomes the fourth.
fn key_place(index: usize) -> usize {
    (index & !14) | (index & 2) << 2 | (index & 12) >> 1
}

fn to_int8(quantised: &mut [i8], values: &[f32], scale: f32) {
    let inverse = scale.recip();
    quantised.iter_mut().zip(values).for_each(|(byte, value)| *byte = value.mul_add(inverse, BIAS).to_bits() as i8);
}

pub fn quantise(kernel: QuantiseTiles<Matrix>, workspace: &Workspace) {
    let QuantiseTiles { keys, values, key_means, value_means, rows_of_tile, mut quantised } = kernel;
    let size = quantised.keys.cols() / PLACES;
    let tiles = quantised.keys.rows() / (keys.cols() / size);
    workspace.with_scratch(|scratch| {
        let (k, v) = scratch.as_flattened_mut()[..2 * PLACES * size].split_at_mut(PLACES * size);
        for tile_row in 0..quantised.keys.rows() {
            let (rows, col) = (rows_of(rows_of_tile.as_ref(), tile_row % tiles, keys.rows()), tile_row / tiles * size);
            for (centred, x, means) in [(&mut *k, &keys, &key_means), (&mut *v, &values, &value_means)] {
                centred.fill(0.0);
                for (centred, &row) in centred.chunks_mut(size).zip(&rows) {
                    let pairs = x.row(row)[col..].iter().zip(&means.row(0)[col..]);
                    centred.iter_mut().zip(pairs).for_each(|(centred, (x, mean))| *centred = x - mean);
                }
            }
            rotate(k, ROTATION);
            let (key_scale, value_scale) = (largest(k, LARGEST_MIN) / 127.0, largest(v, LARGEST_MIN) / E4M3_MAX);
            quantised.tile_info.row_mut(tile_row).copy_from_slice(&[key_scale, value_scale, rows.len() as f32]);
            for (index, key) in k.chunks(size).enumerate() {
                to_int8(&mut quantised.keys.row_mut(tile_row)[key_place(index) * size..], key, key_scale);
            }
            for (index, byte) in quantised.values.row_mut::<u8>(tile_row).iter_mut().enumerate() {
                *byte = to_e4m3(v[index % PLACES * size + index / PLACES] * value_scale.recip());
            }
        }
    });
}

pub fn attend(QuantisedAttention { queries, quantised, value_means, pattern }: QuantisedAttention<Matrix>) {
    let (rows, size) = (queries.rows(), quantised.keys.cols() / PLACES);
    let tiles = quantised.keys.rows() / (queries.cols() / size);
    let table = pattern.as_ref().map(|pattern| &pattern.rows_of_tile);
    queries.for_each_tile([rows, size], |[_, col], mut queries| {
        let head = col / size;
        for query_tile in 0..table.map_or(rows.div_ceil(PLACES), Matrix::rows) {
            let is_kept = |&tile: &usize| pattern.as_ref().is_none_or(|p| is_kept(p, head, query_tile, tile));
            let pooled = pattern.as_ref().and_then(|p| Some(PooledHead::of(p.pooled.as_ref()?, query_tile, head)));
            for row in rows_of(table, query_tile, rows) {
                let tile_rows = (0..tiles).filter(is_kept).map(|tile| head * tiles + tile);
                let exact_log2 = attend_one(queries.row_mut(row), &quantised, tile_rows, &value_means.row(0)[col..]);
                if let Some(pooled) = pooled {
                    pooled.add_to(queries.row_mut(row), exact_log2);
                }
            }
        }
    });
}

/// Returns the base-2 logarithm of the sum of the weights.
fn attend_one(
    query: &mut [f32],
    quantised: &QuantisedTiles<Matrix>,
    tile_rows: impl Iterator<Item = usize>,
    means: &[f32],
) -> f32 {
    let (size, mut quantised_query) = (query.len(), [0; HEAD_MAX]);
    rotate(query, ROTATION);
    let int8_scale = largest(query, LARGEST_MIN) * (1.0 / 127.0);
    to_int8(&mut quantised_query, query, int8_scale);
    let query_scale = int8_scale * (std::f32::consts::LOG2_E / (size as f32).sqrt());

    let (output, mut peak, mut total) = (query, f32::NEG_INFINITY, 0.0);
    output.fill(0.0);
    for tile_row in tile_rows {
        let tile_info = quantised.tile_info.row(tile_row);
        let (scale, value_scale, rows) = (query_scale * tile_info[0], tile_info[1], tile_info[2] as usize);
        let score =
            |key: &[i8]| key.iter().zip(&quantised_query).map(|(&k, &q)| i32::from(k) * i32::from(q)).sum::<i32>();
        let keys = (0..rows).map(|index| &quantised.keys.row_of(tile_row)[key_place(index) * size..][..size]);
        let mut weights: heapless::Vec<f32, PLACES> = keys.map(|key| BIAS + score(key) as f32).collect();

        let top = weights.iter().copied().fold(0.0, f32::max);
        let (tile_peak, offset) = ((top - BIAS) * scale, (-top).mul_add(scale, TOP_WEIGHT_LOG2));
        let higher = peak.max(tile_peak);
        let (shrink, worth) = ((peak - higher).exp2(), (tile_peak - higher).exp2());
        weights.iter_mut().for_each(|weight| *weight = weight.mul_add(scale, offset).exp2());
        (peak, total) = (higher, total * shrink + worth * weights.iter().sum::<f32>());

        weights.iter_mut().for_each(|weight| *weight = from_e4m3(to_e4m3(*weight)));
        for (output, channel) in output.iter_mut().zip(quantised.values.row_of::<u8>(tile_row).chunks(PLACES)) {
            let sum: f32 = weights.iter().zip(channel).map(|(weight, &byte)| weight * from_e4m3(byte)).sum();
            *output = *output * shrink + sum * (worth * value_scale);
        }
    }
    output.iter_mut().zip(means).for_each(|(output, mean)| *output = *output / total + mean);
    peak + f32::log2(total) - TOP_WEIGHT_LOG2
}
