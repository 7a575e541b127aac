//! What the executor and the reader need of a device.
//!
//! Nothing but `prepare` and `run_timed` may allocate, except to report a failure.

use crate::error::Result;
use h3run_plan::{Kernel, Program, Shape};
use std::ops::Range;

/// A tensor's place in the arena.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub offset_bytes: u64,
    pub shape: Shape,
}

/// Waits for one kernel to finish, and gives the seconds that the device spent on it.
pub type Stopwatch = Box<dyn FnOnce() -> Result<f64> + Send>;

/// An arena, and a queue of work on it that runs in order.
pub trait Backend: Send {
    /// The size of the thread pool in which the other methods must be called.
    fn threads(&self) -> usize;

    /// Does, before a program's first op, whatever allocating its kernels would need.
    fn prepare(&mut self, program: &Program) -> Result;

    fn run(&mut self, kernel: &Kernel<View>) -> Result;

    /// Like `run`, it does not wait for the kernel, so that timing leaves the device as busy as a run does.
    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch>;

    fn upload(&mut self, offset_bytes: u64, bytes: &[u8]) -> Result;

    /// Waits for all earlier work.
    fn download(&mut self, offset_bytes: u64, bytes: &mut [u8]) -> Result;

    /// Sets every bit, which is a NaN in every float type.
    fn poison(&mut self, range_bytes: Range<u64>) -> Result;

    /// Marks a point in the queue, and keeps the host from running far ahead of the device. Returns how many of the
    /// marks, counting back from this one, the device may not have reached.
    fn fence(&mut self) -> Result<usize>;

    /// Waits for all earlier work.
    fn drain(&mut self) -> Result;
}

/// One reader thread's way into the arena, outside the back end's queue.
pub trait Uploader: Send {
    /// Page-aligned host memory.
    fn staging(&mut self) -> &mut [u8];

    /// Copies a part of the staging memory, and returns when it has arrived. No queued work may use the destination.
    fn send(&mut self, staged: Range<usize>, offset_bytes: u64) -> Result;
}

pub struct Opened {
    pub backend: Box<dyn Backend>,
    pub uploaders: Vec<Box<dyn Uploader>>,
}
