//! Queues kernels and matmuls on one stream, and works out the grids that most kernels use.

use super::arguments::Operand;
use super::blas::{Blas, Placed};
use super::driver::{DeviceSpan, Module};
use super::grid::LAUNCH_FLOPS_MAX;
use super::layout::Params;
use crate::error::{Error, Result};
use cudarc::driver::CudaStream;
use h3run_plan::{Kernel, Matmul, Op, Program};
use std::sync::Arc;

// These must match `kernels/common.cuh` and `kernels/quantise.cu`.
pub const VECTOR: u32 = 8;
const HELD_VECTORS: u32 = 4;
const ROW_THREADS_MAX: u32 = 512;

pub const WARP_THREADS: u32 = 32;
const CELL_THREADS: u32 = 256;

pub struct Launcher {
    module: Module,
    blas: Blas,
    stream: Arc<CudaStream>,
    /// Attention is cut into launches of at most this much arithmetic. Only tests change it.
    pub launch_flops_max: u64,
}

impl Launcher {
    pub fn new(module: Module, stream: Arc<CudaStream>, workspace: DeviceSpan) -> Result<Self> {
        Ok(Self { module, blas: Blas::new(workspace)?, stream, launch_flops_max: LAUNCH_FLOPS_MAX })
    }

    /// Makes the allocations that launching this kernel needs, so that the launch itself makes none.
    pub fn prepare(&mut self, kernel: &Kernel<Placed>) -> Result {
        if let Kernel::Matmul(matmul) = kernel { self.blas.prepare(matmul) } else { Ok(()) }
    }

    /// Chooses an algorithm for each of the program's matmuls.
    pub fn prepare_program(&mut self, program: &Program) -> Result {
        for op in program.ops() {
            if let Op::Compute(kernel @ Kernel::Matmul(_)) = op {
                // Every buffer and weight slot has the same alignment, so a tensor's offset within its own decides how
                // the tensor is aligned.
                self.prepare(&kernel.map(|tensor, _| (tensor.offset_bytes, tensor.shape)))?;
            }
        }
        Ok(())
    }

    /// The matmul must have been prepared.
    pub fn matmul(&self, &Matmul { x, weight, block_scales, y, factor, accumulate }: &Matmul<Operand>) -> Result {
        let placed = |operand: Operand| (operand.address, operand.shape);
        let ([x, weight, y], block_scales) = ([x, weight, y].map(placed), block_scales.map(|both| both.map(placed)));
        self.blas.multiply(&self.stream, &Matmul { x, weight, block_scales, y, factor, accumulate })
    }

    /// Launches `grid` blocks of `threads` threads.
    pub fn on_grid(&self, name: &str, grid: [u32; 3], threads: u32, params: &impl Params) -> Result {
        self.module.launch(&self.stream, name, grid, threads, params)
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
