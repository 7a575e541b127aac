//! The Sol decoder's attention. These are the references for `kernels/attention_windows.cu`.

use super::exact::{Head, TILE_QUERIES};
use crate::runtime::cpu::memory::{Matrix, Workspace};
use h3run_plan::{FrameAttention, MergeFrames, WindowAttention, WindowGrid, WindowKernel, WindowRope};
use std::f32::consts::{LOG2_E, TAU};

const WINDOW_FRAMES: usize = h3run_plan::WINDOW_FRAMES as usize;
const WINDOW_SIDE: usize = h3run_plan::WINDOW_SIDE as usize;
const GLOBAL_ROWS: usize = h3run_plan::GLOBAL_ROWS as usize;
const HEAD_SIZE: usize = h3run_plan::WINDOW_HEAD_SIZE as usize;

pub fn run(kernel: WindowKernel<Matrix>, workspace: &Workspace) {
    match kernel {
        WindowKernel::Rope(k) => rope(k),
        WindowKernel::Cells(k) => attend_in_windows(k, workspace),
        WindowKernel::Frames(k) => attend_to_frames(k),
        WindowKernel::Merge(k) => merge(k),
    }
}

fn rope(WindowRope { y, grid: WindowGrid { height, width, shift }, theta }: WindowRope<Matrix>) {
    let [height, width, shift] = [height, width, shift].map(|count| count as usize);
    let position = |place: usize, size: usize| 2.0 * ((place % size) as f32 + 0.5) / size as f32 - 1.0;
    y.for_each_row(|cell, y: &mut [f32]| {
        let positions = [
            position(cell / (height * width), WINDOW_FRAMES),
            position(cell / width % height + shift, WINDOW_SIDE),
            position(cell % width + shift, WINDOW_SIDE),
        ];
        let (cosines, sines) = y.split_at_mut(y.len() / 2);
        let frequencies = cosines.len() / 3;
        for (pair, (cos, sin)) in cosines.iter_mut().zip(sines).enumerate() {
            let frequency = libm::powf(theta, -((pair % frequencies) as f32) / frequencies as f32);
            (*sin, *cos) = libm::sincosf(TAU * positions[pair / frequencies] * frequency);
        }
    });
}

/// Each thread takes whole heads, because a window's rows are scattered and so cannot be borrowed as one block.
fn attend_in_windows(WindowAttention { qkv, globals, grid }: WindowAttention<Matrix>, workspace: &Workspace) {
    let (rows, width) = (qkv.rows(), qkv.cols() / 3);
    let ((queries, of_cells), (_, of_globals)) = (qkv.split_cols(width), globals.split_cols(width));
    let [frame_cells, frame_width] = [grid.cells(), grid.width].map(|count| count as usize);
    queries.for_each_tile([rows, HEAD_SIZE], |[_, col], mut queries| {
        let head = Head { key_col: col, value_col: col + width, first_query: None, pooled: None };
        for down in grid.spans(grid.height) {
            for across in grid.spans(grid.width) {
                let area = down.len() * across.len();
                let row_of = |cell: usize| {
                    let (y, x) = (down.start as usize + cell % area / across.len(), cell % across.len());
                    cell / area * frame_cells + y * frame_width + across.start as usize + x
                };
                let cells = rows / frame_cells * area;
                for first in (0..cells).step_by(TILE_QUERIES) {
                    let query_rows: [usize; TILE_QUERIES] = std::array::from_fn(|index| row_of(first + index));
                    let query_rows = &query_rows[..TILE_QUERIES.min(cells - first)];
                    let keys = (0..cells).map(|cell| of_cells.row(row_of(cell)));
                    let keys = keys.chain((0..of_globals.rows()).map(|row| of_globals.row(row)));
                    workspace.with_scratch(|scratch| head.attend(&mut queries, query_rows, keys, scratch));
                }
            }
        }
    });
}

fn attend_to_frames(FrameAttention { qkv, globals, mut y, first_frame }: FrameAttention<Matrix>) {
    let (width, cells) = (qkv.cols() / 3, qkv.rows() * GLOBAL_ROWS / y.values.rows());
    let scale_log2 = LOG2_E / (HEAD_SIZE as f32).sqrt();
    for row in 0..y.values.rows() {
        let (frame, place) = (row / GLOBAL_ROWS, first_frame as usize + row / GLOBAL_ROWS);
        let first_global = place / WINDOW_FRAMES * GLOBAL_ROWS;
        let global_keys = if place % WINDOW_FRAMES == 0 { GLOBAL_ROWS } else { 0 };
        for col in (0..width).step_by(HEAD_SIZE) {
            let query = &globals.row(first_global + row % GLOBAL_ROWS)[col..][..HEAD_SIZE];
            let keys = (0..cells).map(|cell| qkv.row(frame * cells + cell));
            let keys = keys.chain((0..global_keys).map(|key| globals.row(first_global + key)));
            let scored = keys.map(|key| {
                let score: f32 = query.iter().zip(&key[width + col..]).map(|(q, k)| q * k).sum();
                (score * scale_log2, &key[2 * width + col..])
            });
            let log_total = weighted_mean(&mut y.values.row_mut(row)[col..][..HEAD_SIZE], scored);
            y.log_totals.row_mut(row)[col / HEAD_SIZE] = log_total;
        }
    }
}

fn merge(MergeFrames { x, y }: MergeFrames<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let first = row / GLOBAL_ROWS * WINDOW_FRAMES * GLOBAL_ROWS + row % GLOBAL_ROWS;
        for (head, y) in y.chunks_mut(HEAD_SIZE).enumerate() {
            let rows = (first..x.values.rows()).step_by(GLOBAL_ROWS).take(WINDOW_FRAMES);
            weighted_mean(y, rows.map(|row| (x.log_totals.row(row)[head], &x.values.row(row)[head * HEAD_SIZE..])));
        }
    });
}

/// Averages values into `y`. Each comes with the base-2 logarithm of its weight, and that of their sum is returned.
fn weighted_mean<'a>(y: &mut [f32], terms: impl Iterator<Item = (f32, &'a [f32])>) -> f32 {
    let (mut peak, mut total) = (f32::NEG_INFINITY, 0.0);
    y.fill(0.0);
    for (log_weight, value) in terms {
        let top = peak.max(log_weight);
        let (shrink, weight) = (libm::exp2f(peak - top), libm::exp2f(log_weight - top));
        y.iter_mut().zip(value).for_each(|(sum, value)| *sum = *sum * shrink + weight * value);
        (peak, total) = (top, total * shrink + weight);
    }
    y.iter_mut().for_each(|sum| *sum /= total);
    peak + libm::log2f(total)
}
