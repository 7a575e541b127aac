//! Chooses the grid for each step of the Sol decoder's attention, and fills in the kernel's parameters.

use super::arguments::Operand;
use super::attention::{QUERIES, THREADS};
use super::grid::attention_block_flops;
use super::launcher::Launcher;
use super::params::{FrameAttentionParams, MergeFramesParams, WindowAttentionParams, WindowRopeParams};
use crate::error::Result;
use h3run_plan::{GLOBAL_ROWS, WINDOW_HEAD_SIZE, WINDOW_SIDE, WindowAttention, WindowKernel};

pub fn launch(launcher: &Launcher, kernel: &WindowKernel<Operand>) -> Result {
    match kernel {
        WindowKernel::Rope(k) => {
            launcher.by_cell("window_rope", k.y, 2, &WindowRopeParams { y: k.y.into(), grid: k.grid, theta: k.theta })
        }
        WindowKernel::Cells(k) => attend_in_windows(launcher, k),
        WindowKernel::Frames(k) => {
            let params = FrameAttentionParams {
                qkv: k.qkv.into(),
                globals: k.globals.into(),
                values: k.y.values.into(),
                log_totals: k.y.log_totals.into(),
                first_frame: k.first_frame,
            };
            let (heads, frames) = (k.y.log_totals.shape.cols, k.y.log_totals.shape.rows / GLOBAL_ROWS);
            launcher.on_grid("attention_frames", [heads, frames, 1], THREADS, &params)
        }
        WindowKernel::Merge(k) => {
            let params =
                MergeFramesParams { values: k.x.values.into(), log_totals: k.x.log_totals.into(), y: k.y.into() };
            launcher.by_cell("merge_frames", k.y, 1, &params)
        }
    }
}

fn attend_in_windows(
    launcher: &Launcher,
    &WindowAttention { qkv, globals, grid }: &WindowAttention<Operand>,
) -> Result {
    let cells_max = qkv.shape.rows / grid.cells() * WINDOW_SIDE.min(grid.height) * WINDOW_SIDE.min(grid.width);
    let windows = grid.spans(grid.height).len() * grid.spans(grid.width).len();
    // Blocks of one window and head are neighbours, so its keys and values are shared through the L2 cache.
    let blocks = [cells_max.div_ceil(QUERIES), windows as u32, qkv.shape.cols / (3 * WINDOW_HEAD_SIZE)];
    let flops = attention_block_flops(QUERIES, cells_max + globals.shape.rows, WINDOW_HEAD_SIZE);
    let params = |first_block| WindowAttentionParams { qkv: qkv.into(), globals: globals.into(), grid, first_block };
    launcher.in_slices("attention_windows", blocks, THREADS, flops, params)
}
