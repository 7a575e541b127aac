//! Queues kernels and matmuls on one stream, and works out the grids that most kernels use.

use super::arguments::Operand;
use super::blas::Blas;
use super::driver::{DeviceSpan, Gpu};
use super::grid::{LAUNCH_FLOPS_MAX, Slice, slices};
use super::int8_method::{Int8Shape, Method};
use super::kernels::Kernels;
use super::layout::Params;
use crate::error::{Error, Result};
use crate::runtime::backend::Stopwatch;
use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
use h3run_plan::Matmul;
use std::collections::BTreeMap;
use std::sync::Arc;

// These must match `kernels/common.cuh` and `kernels/quantise.cuh`.
pub const VECTOR: u32 = 8;
const HELD_VECTORS: u32 = 4;
const ROW_THREADS_MAX: u32 = 512;

pub const WARP_THREADS: u32 = 32;
const CELL_THREADS: u32 = 256;

pub struct Launcher {
    pub kernels: Kernels,
    pub uses_wgmma: bool,
    pub multiprocessors: u32,
    pub blas: Blas,
    pub stream: Arc<CudaStream>,
    pub int8_methods: BTreeMap<Int8Shape, Method>,
    /// Attention is cut into launches of at most this much arithmetic. Only tests change it.
    pub launch_flops_max: u64,
}

impl Launcher {
    pub fn new(gpu: &Gpu, kernels: Kernels, stream: Arc<CudaStream>, workspace: DeviceSpan) -> Result<Self> {
        Ok(Self {
            kernels,
            uses_wgmma: gpu.uses_wgmma,
            multiprocessors: gpu.multiprocessors,
            blas: Blas::new(workspace)?,
            stream,
            int8_methods: BTreeMap::new(),
            launch_flops_max: LAUNCH_FLOPS_MAX,
        })
    }

    /// Launches a cuBLASLt matmul, which must have been prepared.
    pub fn matmul(&self, matmul: &Matmul<Operand>, candidate: usize) -> Result {
        self.blas.multiply(&self.stream, matmul, candidate)
    }

    /// Does not wait for the work that `queue` queues.
    pub fn timed(&self, queue: impl FnOnce() -> Result) -> Result<Stopwatch> {
        let event = || self.stream.context().new_event(Some(CU_EVENT_BLOCKING_SYNC));
        let (start, end) = (event()?, event()?);
        start.record(&self.stream)?;
        queue()?;
        end.record(&self.stream)?;
        Ok(Box::new(move || Ok(f64::from(start.elapsed_ms(&end)?) / 1e3)))
    }

    /// Launches `grid` blocks of `threads` threads.
    pub fn on_grid(&self, name: &str, grid: [u32; 3], threads: u32, params: &impl Params) -> Result {
        self.kernels.launch(&self.stream, name, grid, threads, params)
    }

    /// Launches a long kernel one slice of its grid at a time, so that no launch runs for too long. `params` gives the
    /// kernel's parameters for the slice that starts at a block.
    pub fn in_slices<P: Params>(
        &self,
        name: &str,
        grid: [u32; 3],
        threads: u32,
        block_flops: u64,
        params: impl Fn([u32; 3]) -> P,
    ) -> Result {
        for Slice { first_block, blocks } in slices(grid, self.launch_flops_max / block_flops) {
            self.on_grid(name, blocks, threads, &params(first_block))?;
        }
        Ok(())
    }

    /// Launches one thread for every `elements` elements of `operand`. The kernel finds its own with `thread_cell`.
    pub fn by_cell(&self, name: &str, operand: Operand, elements: u32, params: &impl Params) -> Result {
        let blocks = (operand.shape.elements() / u64::from(elements)).div_ceil(CELL_THREADS.into());
        let blocks = u32::try_from(blocks).map_err(|_| Error::failed(format!("{name:?} has too many blocks")))?;
        self.on_grid(name, [blocks, 1, 1], CELL_THREADS, params)
    }

    /// Launches one block of whole warps for each row.
    pub fn by_row(&self, name: &str, [rows, cols]: [u32; 2], params: &impl Params) -> Result {
        let threads = cols.div_ceil(HELD_VECTORS * VECTOR).next_multiple_of(WARP_THREADS).min(ROW_THREADS_MAX);
        self.on_grid(name, [rows, 1, 1], threads, params)
    }
}
