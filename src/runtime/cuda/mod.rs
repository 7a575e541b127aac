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
mod family;
mod grid;
mod hopper;
mod hopper_shapes;
mod int8;
mod int8_method;
mod kernels;
mod launcher;
mod layout;
pub mod libraries;
mod link;
#[allow(unsafe_code)]
mod loader;
#[allow(unsafe_code)]
mod nccl;
#[allow(unsafe_code)]
mod nvrtc;
mod params;
pub mod parity;
#[cfg(test)]
mod tests;
mod tuning;
mod windows;

pub use compile::{Compilation, Families, Images};
pub use driver::{Gpu, NoGpu};
pub use link::NcclLink;
pub use tuning::{Outcome, Timed, Workload};

use crate::error::Result;
use crate::runtime::backend::{Backend, Opened, Stopwatch, Uploader, View};
use crate::runtime::reader;
use arguments::Operand;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use cudarc::driver::{CudaEvent, CudaStream};
use driver::{DeviceMemory, DeviceSpan, PinnedMemory};
use family::Family;
use h3run_plan::{DType, Elementwise, Kernel, Matmul, Op, Program, Shape};
use kernels::Kernels;
use launcher::Launcher;
use std::ops::Range;
use std::sync::Arc;
use tuning::{Bench, Choices};

struct Cuda {
    launcher: Launcher,
    stream: Arc<CudaStream>,
    /// The latest fence, and the one before.
    fences: [CudaEvent; 2],
    arena: Arc<DeviceMemory>,
    workspace_end_bytes: u64,
    choices: Choices,
}

struct CudaUploader {
    stream: Arc<CudaStream>,
    staging: PinnedMemory,
    arena: Arc<DeviceMemory>,
}

/// Names a library that is missing or too old, with what to install, before anything is fetched or allocated.
pub fn check_libraries() -> Result {
    nvrtc::version()?;
    blas::version()?;
    Ok(())
}

/// Loads the kernels, and makes every allocation. A family that `images` lacks is compiled when a program needs it.
pub fn open(gpu: &Gpu, images: &Images, arena_bytes: u64, workspace_bytes: Range<u64>) -> Result<Opened> {
    let (mut cuda, context) = (Cuda::new(gpu, images, arena_bytes, workspace_bytes)?, gpu.context()?);
    let mut uploaders: Vec<Box<dyn Uploader>> = Vec::new();
    for _ in 0..reader::THREADS {
        let staging = PinnedMemory::new(&context, reader::THREAD_STAGING_BYTES)?;
        uploaders.push(Box::new(CudaUploader { stream: context.new_stream()?, staging, arena: cuda.arena.clone() }));
    }
    cuda.warm_up(cuda.workspace_end_bytes)?;
    Ok(Opened { backend: Box::new(cuda), uploaders })
}

/// Tunes these matmuls whether or not they have been tuned before, in an arena that holds only them and the workspace.
pub fn tune_again(gpu: &Gpu, workload: &Workload, workspace_bytes: u64) -> Result<Vec<Timed>> {
    Cuda::new(gpu, &Images::default(), workspace_bytes + workload.bytes(), 0..workspace_bytes)?.time_methods(workload)
}

impl Cuda {
    fn new(gpu: &Gpu, images: &Images, arena_bytes: u64, workspace_bytes: Range<u64>) -> Result<Self> {
        let context = gpu.context()?;
        // The compiler's memory is given back before the arena is taken.
        let kernels = Kernels::load(gpu, images)?;
        let (arena, stream) = (Arc::new(DeviceMemory::new(&context, arena_bytes)?), context.new_stream()?);
        let launcher = Launcher::new(gpu, kernels, stream.clone(), arena.span(workspace_bytes.clone()))?;
        let fence = || context.new_event(Some(CU_EVENT_BLOCKING_SYNC));
        let (choices, workspace_end_bytes) = (Choices::load(gpu)?, workspace_bytes.end);
        Ok(Self { launcher, stream, fences: [fence()?, fence()?], arena, choices, workspace_end_bytes })
    }

    /// Times each method on each matmul of the workload. This overwrites the arena.
    fn time_methods(&mut self, workload: &Workload) -> Result<Vec<Timed>> {
        self.launcher.kernels.complete(workload.families(self.launcher.uses_wgmma))?;
        let bench = Bench { launcher: &mut self.launcher, arena: &self.arena, first_byte: self.workspace_end_bytes };
        workload.tune(bench, &mut self.choices)
    }

    /// Calls each driver function once before the hot path does, since cudarc allocates at a first call. It works on
    /// bytes that are not yet in use, and also finds a broken installation before any long work.
    fn warm_up(&mut self, offset_bytes: u64) -> Result {
        let view =
            |index: u64| View { offset_bytes: offset_bytes + 256 * index, shape: Shape::dense(DType::F32, 8, 8) };
        let matmul = Kernel::Matmul(Matmul::new(view(0), view(1), view(2)));
        let operands = self.operands(&matmul);
        dispatch::prepare(&mut self.launcher, &operands)?;
        self.launcher.kernels.complete([Family::Elementwise])?;
        if self.launcher.uses_wgmma {
            hopper::warm_up(&self.launcher, self.span(offset_bytes, 256))?;
        }
        self.poison(offset_bytes..offset_bytes + 256)?;
        self.upload(offset_bytes, &[0; 256])?;
        self.run(&Kernel::Elementwise(Elementwise::zero(view(1))))?;
        self.run(&matmul)?;
        self.fence()?;
        self.download(offset_bytes, &mut [0; 256])
    }

    fn operands(&self, kernel: &Kernel<View>) -> Kernel<Operand> {
        kernel.map(|view, _| Operand::new(self.span(view.offset_bytes, view.shape.extent_bytes() as usize), view.shape))
    }

    fn span(&self, offset_bytes: u64, bytes: usize) -> DeviceSpan {
        self.arena.span(offset_bytes..offset_bytes + bytes as u64)
    }
}

impl Backend for Cuda {
    fn threads(&self) -> usize {
        1
    }

    fn tune(&mut self, program: &Program) -> Result {
        let mut workload = Workload::default();
        workload.add(program);
        let untimed = workload.without(&self.choices);
        if !untimed.is_empty() {
            self.time_methods(&untimed)?;
        }
        self.launcher.int8_methods = self.choices.methods();
        Ok(())
    }

    fn prepare(&mut self, program: &Program) -> Result {
        self.launcher.kernels.complete(Family::of_program(program, self.launcher.uses_wgmma))?;
        for op in program.ops() {
            let Op::Compute(kernel) = op else { continue };
            // Every buffer and weight slot has the same alignment, so a tensor's offset within its own decides how the
            // tensor is aligned.
            let kernel = kernel.map(|tensor, _| Operand { address: tensor.offset_bytes, shape: tensor.shape });
            dispatch::prepare(&mut self.launcher, &kernel)?;
        }
        Ok(())
    }

    fn device_address(&self) -> Option<u64> {
        Some(self.span(0, 0).address)
    }

    fn run(&mut self, kernel: &Kernel<View>) -> Result {
        dispatch::launch(&self.launcher, &self.operands(kernel))
    }

    fn run_timed(&mut self, kernel: &Kernel<View>) -> Result<Stopwatch> {
        self.launcher.timed(|| dispatch::launch(&self.launcher, &self.operands(kernel)))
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

    fn drain(&mut self) -> Result {
        self.fences[0].record(&self.stream)?;
        Ok(self.fences[0].synchronize()?)
    }
}

impl Drop for Cuda {
    /// Waits for queued work, which after a failure may still use the module and the arena.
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
