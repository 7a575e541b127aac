//! Cases for the Sol decoder's attention.

use super::operands::Data;
use super::{Parity, limit_for};
use crate::error::Result;
use h3run_plan::DType::{F16, F32};
use h3run_plan::*;

pub fn cells(t: &mut Parity) -> Result {
    // These have the smallest frame, a whole window, and shifted windows that every edge cuts.
    for (frames, [height, width, shift], groups, heads) in
        [(2, [2, 2, 8], 1, 2), (5, [16, 16, 0], 2, 1), (3, [10, 26, 8], 2, 2)]
    {
        let (grid, cols) = (WindowGrid { height, width, shift }, 3 * heads * WINDOW_HEAD_SIZE);
        let y = Data::blank(F32, [WINDOW_FRAMES * grid.cells(), 48]);
        t.check(Kernel::Windows(WindowKernel::Rope(WindowRope { y, grid, theta: 100.0 })))?;
        let qkv = t.random(F16, [frames * grid.cells(), cols]).strided(cols + 8);
        let globals = t.random(F16, [groups * GLOBAL_ROWS, cols]);
        t.check(Kernel::Windows(WindowKernel::Cells(WindowAttention { qkv, globals, grid })))?;
    }
    Ok(())
}

pub fn global_rows(t: &mut Parity) -> Result {
    for (first_frame, frames, cells, heads) in [(0, 2, 4, 1), (3, 5, 62, 2), (0, 3, 192, 1)] {
        let (width, rows) = (heads * WINDOW_HEAD_SIZE, frames * GLOBAL_ROWS);
        let qkv = t.random(F16, [frames * cells, 3 * width]).strided(3 * width + 8);
        let globals = t.random(F16, [(first_frame + frames).div_ceil(WINDOW_FRAMES) * GLOBAL_ROWS, 3 * width]);
        let y = FrameResults { values: Data::blank(F32, [rows, width]), log_totals: Data::blank(F32, [rows, heads]) };
        // The results are stored in f32, but the softmax weights pass through f16.
        let kernel = Kernel::Windows(WindowKernel::Frames(FrameAttention { qkv, globals, y, first_frame }));
        t.check_within(kernel, |_| limit_for(F16))?;
    }
    // The last of these three groups has two frames.
    let rows = 12 * GLOBAL_ROWS;
    let x = FrameResults { values: t.random(F32, [rows, 3 * WINDOW_HEAD_SIZE]), log_totals: t.random(F32, [rows, 3]) };
    let y = Data::blank(F16, [3 * GLOBAL_ROWS, 3 * WINDOW_HEAD_SIZE]);
    t.check(Kernel::Windows(WindowKernel::Merge(MergeFrames { x, y })))
}
