//! What the executor and the reader need of a device.
//!
//! Nothing but `tune`, `prepare` and `run_timed` may allocate, except to report a failure.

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

/// A device's arena, and a queue of work on it that runs in order.
pub trait Backend: Send {
    /// The size of the thread pool in which the other methods must be called.
    fn threads(&self) -> usize;

    /// Chooses among ways to compute a program's kernels that give the same bytes. It may overwrite the arena.
    fn tune(&mut self, _: &Program) -> Result {
        Ok(())
    }

    /// Makes the allocations that a tuned program's kernels need, so that running them makes none. It leaves the arena
    /// alone, where the first weights are arriving meanwhile.
    fn prepare(&mut self, program: &Program) -> Result;

    /// Where the arena lies on a GPU, so that a link can send from it and receive into it.
    fn device_address(&self) -> Option<u64> {
        None
    }

    /// Queues a kernel, and need not wait for it.
    fn run(&mut self, kernel: &Kernel<View>) -> Result;

    /// Like `run`, this does not wait for the kernel, so the device stays as busy as it is in an untimed run.
    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch>;

    fn upload(&mut self, offset_bytes: u64, bytes: &[u8]) -> Result;

    /// Waits for all earlier work.
    fn download(&mut self, offset_bytes: u64, bytes: &mut [u8]) -> Result;

    /// Sets every bit of the range, so that reading it by mistake gives NaN.
    fn poison(&mut self, range_bytes: Range<u64>) -> Result;

    /// Puts a fence in the queue, and keeps the host from running far ahead of the device. Returns how many of the
    /// latest fences, this one included, the device may not have reached yet.
    fn fence(&mut self) -> Result<usize>;

    /// Waits for all earlier work.
    fn drain(&mut self) -> Result;
}

/// Copies one reader thread's weights into the arena, independently of the back end's queue.
pub trait Uploader: Send {
    /// Page-aligned host memory.
    fn staging(&mut self) -> &mut [u8];

    /// Copies a part of the staging memory, and returns when it has arrived. No queued work may use the destination.
    fn send(&mut self, staged: Range<usize>, offset_bytes: u64) -> Result;
}

/// A back end whose memory is allocated, with an uploader for each reader thread.
pub struct Opened {
    pub backend: Box<dyn Backend>,
    pub uploaders: Vec<Box<dyn Uploader>>,
}
