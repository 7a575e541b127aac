//! The Sol decoder's attention.
//!
//! A *cell* is one latent of one frame, and has one row. Rows go by frame, then down, then across. Each *group* of five
//! frames also has a few *global rows*. Every operand named `qkv` or `globals` has rows of `[q; k; v]`.

use super::Access::{self, Read, Update, Write};
use crate::CHUNK_LATENTS;
use std::ops::Range;

// These must match `kernels/attention_windows.cu`.
/// The frames of a window, and of a group.
pub const WINDOW_FRAMES: u32 = CHUNK_LATENTS;
/// The cells along each side of a window.
pub const WINDOW_SIDE: u32 = 16;
/// The global rows of a group: four registers, and one that starts as zeros.
pub const GLOBAL_ROWS: u32 = 5;
pub const WINDOW_HEAD_SIZE: u32 = 64;

/// How a frame is cut into windows. `kernels/attention_windows.cu` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct WindowGrid {
    /// The size of a frame, in cells.
    pub height: u32,
    pub width: u32,
    /// The first window of each axis begins this many cells before the frame does.
    pub shift: u32,
}

/// Fills the RoPE table of [`WINDOW_FRAMES`] frames, with a row of `[cos; sin]` for each cell. Along each axis, a cell's
/// position runs from -1 to 1 within its window.
#[derive(Clone, Debug)]
pub struct WindowRope<T> {
    pub y: T,
    pub grid: WindowGrid,
    pub theta: f32,
}

/// Each cell attends to its window, and to all of `globals`. The result replaces q.
#[derive(Clone, Debug)]
pub struct WindowAttention<T> {
    /// The cells of at most [`WINDOW_FRAMES`] frames. Each window spans all those frames.
    pub qkv: T,
    /// The global rows of the one or two groups that the frames belong to.
    pub globals: T,
    pub grid: WindowGrid,
}

/// The attention of global rows to one frame of their group at a time. Both tensors are f32, and have [`GLOBAL_ROWS`]
/// rows for each frame.
#[derive(Clone, Copy, Debug)]
pub struct FrameResults<T> {
    /// The results, as wide as q.
    pub values: T,
    /// For each head, the base-2 logarithm of the sum of its softmax weights.
    pub log_totals: T,
}

/// For each frame of `qkv`, the global rows of its group attend to its cells. With a group's first frame, they attend to
/// one another too.
#[derive(Clone, Debug)]
pub struct FrameAttention<T> {
    pub qkv: T,
    /// As in [`WindowAttention`].
    pub globals: T,
    pub y: FrameResults<T>,
    /// The place of the first frame within its group.
    pub first_frame: u32,
}

/// Merges each group's [`FrameResults`] into those of one softmax over the whole group. The last group may be short.
#[derive(Clone, Debug)]
pub struct MergeFrames<T> {
    pub x: FrameResults<T>,
    pub y: T,
}

#[derive(Clone, Debug)]
pub enum WindowKernel<T> {
    Rope(WindowRope<T>),
    Cells(WindowAttention<T>),
    Frames(FrameAttention<T>),
    Merge(MergeFrames<T>),
}

impl WindowGrid {
    pub fn cells(self) -> u32 {
        self.height * self.width
    }

    /// The cells that each window covers along an axis of this length. Those at the edges may be fewer.
    pub fn spans(self, length: u32) -> impl ExactSizeIterator<Item = Range<u32>> + Clone {
        let edge = move |window: u32| (window * WINDOW_SIDE).saturating_sub(self.shift).min(length);
        (0..(length + self.shift).div_ceil(WINDOW_SIDE)).map(move |window| edge(window)..edge(window + 1))
    }

    /// How many pairs of a query and a key lie in the same window, in this many frames.
    pub(crate) fn pairs(self, frames: u32) -> f64 {
        let along = |length| self.spans(length).map(|span| span.len().pow(2) as f64).sum::<f64>();
        f64::from(frames.pow(2)) * along(self.height) * along(self.width)
    }
}

impl<T> FrameResults<T> {
    fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U, access: Access) -> FrameResults<U> {
        mapped!(convert, FrameResults, self: values: access, log_totals: access;;)
    }
}

impl<T> WindowKernel<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> WindowKernel<U> {
        use WindowKernel as To;
        match self {
            Self::Rope(k) => To::Rope(mapped!(convert, WindowRope, k: y: Write;; grid, theta)),
            Self::Cells(k) => To::Cells(mapped!(convert, WindowAttention, k: qkv: Update, globals: Read;; grid)),
            Self::Frames(k) => To::Frames(mapped!(
                convert, FrameAttention, k: qkv: Read, globals: Read;; first_frame; y: k.y.map(convert, Write)
            )),
            Self::Merge(k) => To::Merge(mapped!(convert, MergeFrames, k: y: Write;;; x: k.x.map(convert, Read))),
        }
    }
}
