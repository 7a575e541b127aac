//! `y = x weightᵀ`, straight from bf16 or f32 weights.
//!
//! Rows of `x` lie across the vector lanes, and weights are broadcast. So weights need no transposing, and are
//! converted to f32 only a few rows at a time. With a short prompt, a matmul costs little more than reading them.

use super::memory::{Matrix, SCRATCH_LANES, Workspace};
use super::rows::load_floats;
use super::simd::{LANES, Lanes, STRIP_ROWS, accumulate};
use h3run_plan::Matmul;
use std::ops::Range;

const TILE_ROWS: usize = 256;
/// The size of the packed part of `x`, which stays in the L2 cache while a strip of weights stays in L1.
const PACKED_LANES: usize = 4096;
const DEPTH_MAX: usize = 1024;
const STRIP_LANES: usize = STRIP_ROWS * DEPTH_MAX / LANES;
/// The widest tile whose sums fit the rest of the scratch.
const TILE_COLS_MAX: usize = (SCRATCH_LANES - PACKED_LANES - STRIP_LANES) / (TILE_ROWS / LANES);

pub fn matmul(Matmul { x, weight, y, factor, accumulate, .. }: Matmul<Matrix>, workspace: &Workspace) {
    let finish = |y: &mut f32, sum: f32| *y = factor * sum + if accumulate { *y } else { 0.0 };
    let splits_min = (2 * rayon::current_num_threads()).div_ceil(y.rows().div_ceil(TILE_ROWS));
    let splits = y.cols().div_ceil(TILE_COLS_MAX).max(splits_min);
    let tile_cols = y.cols().div_ceil(splits).next_multiple_of(STRIP_ROWS).min(TILE_COLS_MAX);
    y.for_each_tile([TILE_ROWS, tile_cols], |corner, tile| {
        workspace.with_scratch(|scratch| multiply_tile(&x, &weight, corner, tile, scratch, finish));
    });
}

fn multiply_tile(
    x: &Matrix,
    weight: &Matrix,
    [top, left]: [usize; 2],
    mut y: Matrix,
    scratch: &mut [Lanes],
    finish: impl Fn(&mut f32, f32),
) {
    let (rows, cols, panels) = (y.rows(), y.cols(), y.rows().div_ceil(LANES));
    let (packed, scratch) = scratch.split_at_mut(PACKED_LANES);
    let (strip, sums) = scratch.split_at_mut(STRIP_LANES);
    // Indexed by strip of weights, then by panel, then by row of the strip: the order in which they are visited.
    let sums = &mut sums[..cols.next_multiple_of(STRIP_ROWS) * panels];
    sums.fill([0.0; LANES]);

    let depth_max = (PACKED_LANES / panels).min(DEPTH_MAX);
    for start in (0..x.cols()).step_by(depth_max) {
        let depths = start..x.cols().min(start + depth_max);
        let packed = &mut packed[..panels * depths.len()];
        pack(packed, x, top..top + rows, &depths);
        for (first, sums) in (0..cols).step_by(STRIP_ROWS).zip(sums.chunks_mut(panels * STRIP_ROWS)) {
            let count = STRIP_ROWS.min(cols - first);
            let strip = &mut strip.as_flattened_mut()[..count * depths.len()];
            for (row, floats) in (left + first..).zip(strip.chunks_mut(depths.len())) {
                load_floats(floats, weight, row, &depths);
            }
            for (sums, panel) in sums.chunks_mut(STRIP_ROWS).zip(packed.chunks(depths.len())) {
                accumulate(&mut sums[..count], strip, [depths.len(), 1], panel);
            }
        }
    }

    for row in 0..rows {
        for (outputs, sums) in y.row_mut::<f32>(row).chunks_mut(STRIP_ROWS).zip(sums.chunks(panels * STRIP_ROWS)) {
            outputs.iter_mut().zip(&sums[row / LANES * STRIP_ROWS..]).for_each(|(y, sum)| finish(y, sum[row % LANES]));
        }
    }
}

/// Transposes rows of `x` into panels of sixteen. The last panel is padded with copies of the last row.
pub fn pack(panels: &mut [Lanes], x: &Matrix, rows: Range<usize>, cols: &Range<usize>) {
    for (first, panel) in rows.clone().step_by(LANES).zip(panels.chunks_mut(cols.len())) {
        let sources: [&[f32]; LANES] =
            std::array::from_fn(|lane| &x.row((first + lane).min(rows.end - 1))[cols.clone()]);
        for (col, lanes) in panel.iter_mut().enumerate() {
            *lanes = std::array::from_fn(|lane| sources[lane][col]);
        }
    }
}
