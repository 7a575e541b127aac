//! The CUDA back end: one device allocation, one stream for ops, and one stream for each reader thread.

mod arguments;
mod attention;
#[allow(unsafe_code)]
mod blas;
mod compile;
pub mod context;
mod dispatch;
#[allow(unsafe_code)]
mod driver;
mod grid;
mod launcher;
mod layout;
pub mod libraries;
#[allow(unsafe_code)]
mod loader;
#[allow(unsafe_code)]
mod nvrtc;
mod params;
pub mod parity;
#[cfg(test)]
mod tests;

pub use driver::{Gpu, NoGpu};

use crate::error::Result;
use crate::runtime::backend::{Backend, Opened, Stopwatch, Uploader, View};
use crate::runtime::reader;
use arguments::Operand;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cudarc::driver::{CudaEvent, CudaStream};
use driver::{DeviceMemory, DeviceSpan, PinnedMemory};
use h3run_plan::{DType, Elementwise, Kernel, Matmul, Program, Shape};
use launcher::Launcher;
use std::ops::Range;
use std::sync::Arc;

struct Cuda {
    launcher: Launcher,
    stream: Arc<CudaStream>,
    /// The latest fence, and the one before.
    fences: [CudaEvent; 2],
    arena: Arc<DeviceMemory>,
}

struct CudaUploader {
    stream: Arc<CudaStream>,
    staging: PinnedMemory,
    arena: Arc<DeviceMemory>,
}

/// Names a library that is missing or too old, with what to install, before anything is fetched or allocated.
pub fn check_libraries() -> Result {
    nvrtc::version().and_then(|_| blas::version()).map(drop)
}

/// Compiles the kernels, and makes every allocation.
pub fn open(gpu: &Gpu, arena_bytes: u64, workspace_bytes: Range<u64>) -> Result<Opened> {
    let context = gpu.context()?;
    // The compiler's memory is given back before the arena is taken.
    let module = compile::load_kernels(gpu, &context)?;
    let arena = Arc::new(DeviceMemory::new(&context, arena_bytes)?);
    let mut uploaders: Vec<Box<dyn Uploader>> = Vec::new();
    for _ in 0..reader::THREADS {
        let staging = PinnedMemory::new(&context, reader::THREAD_STAGING_BYTES)?;
        uploaders.push(Box::new(CudaUploader { stream: context.new_stream()?, staging, arena: arena.clone() }));
    }

    let stream = context.new_stream()?;
    let launcher = Launcher::new(module, stream.clone(), arena.span(workspace_bytes.clone()))?;
    let fence = || context.new_event(Some(CU_EVENT_BLOCKING_SYNC));
    let mut cuda = Cuda { launcher, stream, fences: [fence()?, fence()?], arena };
    cuda.warm_up(workspace_bytes.end)?;
    Ok(Opened { backend: Box::new(cuda), uploaders })
}

impl Cuda {
    /// cudarc allocates when it first calls each driver function. This makes those first calls before the hot path
    /// does, on bytes that are not yet in use. It also finds a broken installation before any long work.
    fn warm_up(&mut self, offset_bytes: u64) -> Result {
        let view =
            |index: u64| View { offset_bytes: offset_bytes + 256 * index, shape: Shape::dense(DType::F32, 8, 8) };
        let matmul = Kernel::Matmul(Matmul::new(view(0), view(1), view(2)));
        self.launcher.prepare(&matmul.map(|view, _| (view.offset_bytes, view.shape)))?;
        self.poison(offset_bytes..offset_bytes + 256)?;
        self.upload(offset_bytes, &[0; 256])?;
        self.run(&Kernel::Elementwise(Elementwise::zero(view(1))))?;
        self.run(&matmul)?;
        self.fence()?;
        self.download(offset_bytes, &mut [0; 256])
    }

    fn span(&self, offset_bytes: u64, bytes: usize) -> DeviceSpan {
        self.arena.span(offset_bytes..offset_bytes + bytes as u64)
    }
}

impl Backend for Cuda {
    fn threads(&self) -> usize {
        1
    }

    fn prepare(&mut self, program: &Program) -> Result {
        self.launcher.prepare_program(program)
    }

    fn run(&mut self, kernel: &Kernel<View>) -> Result {
        let operand =
            |view: &View, _| Operand::new(self.span(view.offset_bytes, view.shape.extent_bytes() as usize), view.shape);
        dispatch::launch(&self.launcher, &kernel.map(operand))
    }

    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch> {
        let event = || self.stream.context().new_event(Some(CU_EVENT_BLOCKING_SYNC));
        let (start, end) = (event()?, event()?);
        start.record(&self.stream)?;
        self.run(kernel)?;
        end.record(&self.stream)?;
        Ok(Box::new(move || Ok(f64::from(start.elapsed_ms(&end)?) / 1e3)))
    }

    fn upload(&mut self, offset_bytes: u64, bytes: &[u8]) -> Result {
        self.span(offset_bytes, bytes.len()).write(&self.stream, bytes)
    }

    fn download(&mut self, offset_bytes: u64, bytes: &mut [u8]) -> Result {
        self.drain()?;
        self.span(offset_bytes, bytes.len()).read(&self.stream, bytes)
    }

    fn poison(&mut self, range_bytes: Range<u64>) -> Result {
        self.arena.span(range_bytes).fill(&self.stream, 0xff)
    }

    /// Waits only for the previous fence. The work since then is still queued, so the device does not idle.
    fn fence(&mut self) -> Result<usize> {
        self.fences.swap(0, 1);
        self.fences[0].record(&self.stream)?;
        self.fences[1].synchronize()?;
        Ok(1)
    }

    /// Waits on an event, which lets the host sleep. On a Spark, a spinning core takes power from the GPU.
    fn drain(&mut self) -> Result {
        self.fences[0].record(&self.stream)?;
        Ok(self.fences[0].synchronize()?)
    }
}

impl Drop for Cuda {
    /// After a failure, queued work may still use the module and the arena.
    fn drop(&mut self) {
        _ = self.drain();
    }
}

impl Uploader for CudaUploader {
    fn staging(&mut self) -> &mut [u8] {
        self.staging.bytes()
    }

    fn send(&mut self, staged: Range<usize>, offset_bytes: u64) -> Result {
        let destination = self.arena.span(offset_bytes..offset_bytes + staged.len() as u64);
        destination.write(&self.stream, &self.staging.bytes()[staged])
    }
}
