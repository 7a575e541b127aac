//! Each op's kernel, grid and arguments.

use super::arguments::{Operand, feed, m, matmul};
use super::attention;
use super::blas::{Blas, Placed};
use super::driver::{Argument, Module, Span};
use super::grid::LAUNCH_FLOPS_MAX;
use crate::error::{Error, Result};
use cudarc::driver::CudaStream;
use h3run_plan::{AddNorm, Kernel, Matmul, MatmulOutput, Op, Program, QkNormRope, Shape};
use std::ffi::CStr;
use std::sync::Arc;

const KERNEL_NAMES: &[&CStr] = &[
    c"add_norm",
    c"qk_norm_rope",
    c"swiglu",
    c"gated_residual",
    c"dequantise",
    c"elementwise",
    c"gather",
    c"stitch",
    c"weight_norm",
    c"unfold",
    c"upsample_snake",
    c"downsample",
    c"rope_whole_heads",
    c"interpolate",
    c"transpose_rows",
    c"snake",
    c"group_norm_silu",
    c"unfold_frames",
];

/// As in `kernels/common.cuh` and `kernels/quantise.cu`.
pub const VECTOR: u32 = 8;
const HELD_VECTORS: u32 = 4;
const ROW_THREADS_MAX: u32 = 512;

pub const WARP_THREADS: u32 = 32;
const CELL_THREADS: u32 = 256;
const GROUP_THREADS: u32 = 512;

pub fn kernel_names() -> Vec<&'static CStr> {
    [KERNEL_NAMES, attention::KERNEL_NAMES].concat()
}

pub struct Launcher {
    module: Module,
    blas: Blas,
    stream: Arc<CudaStream>,
    /// Attention is cut into launches of at most this much arithmetic. Only tests change it.
    pub launch_flops_max: u64,
}

impl Launcher {
    pub fn new(module: Module, stream: Arc<CudaStream>, workspace: Span) -> Result<Self> {
        Ok(Self { module, blas: Blas::new(workspace)?, stream, launch_flops_max: LAUNCH_FLOPS_MAX })
    }

    /// Does whatever allocating a later launch of this kernel would need.
    pub fn prepare(&mut self, kernel: &Kernel<Placed>) -> Result {
        if let Kernel::Matmul(matmul) = kernel { self.blas.prepare(matmul) } else { Ok(()) }
    }

    /// Chooses an algorithm for each product.
    pub fn prepare_program(&mut self, program: &Program) -> Result {
        for op in program.ops() {
            if let Op::Compute(kernel @ Kernel::Matmul(_)) = op {
                // Buffers and slots are aligned alike in every plan, so the offset within one decides the alignment.
                self.prepare(&kernel.map(|tensor, _| (tensor.offset_bytes, tensor.shape)))?;
            }
        }
        Ok(())
    }

    pub fn launch(&self, kernel: &Kernel<Operand>) -> Result {
        match kernel {
            &Kernel::Matmul(Matmul { x, weight, y, factor, accumulate }) => {
                let [x, weight, y] = [x, weight, y].map(|operand| (operand.address, operand.shape));
                self.blas.multiply(&self.stream, &Matmul { x, weight, y, factor, accumulate })
            }
            Kernel::Attention(k) => attention::launch(self, k),
            Kernel::AddNorm(k) => self.add_norm(k),
            Kernel::QkNormRope(k) => self.qk_norm_rope(k),
            Kernel::SwiGlu(k) => {
                let Shape { rows, cols, .. } = k.x.values.shape;
                self.by_row(c"swiglu", [rows, cols / 2], &[&matmul(k.x), &feed(k.y)])
            }
            Kernel::Residual(k) => {
                let (branch, gate) = (matmul(k.branch.matmul), m(k.branch.gate));
                self.by_cell(c"gated_residual", k.x, VECTOR, &[&m(k.x), &branch, &gate, &m(k.classes)])
            }
            Kernel::Dequantise(k) => {
                let [blocks, rows, cols] = [k.block_scales, k.row_scales, k.col_scales].map(m);
                self.by_cell(
                    c"dequantise",
                    k.y,
                    VECTOR,
                    &[&m(k.quantised), &blocks, &rows, &cols, &m(k.y), &k.rotation],
                )
            }
            Kernel::Elementwise(k) => {
                let (activation, accumulate) = (k.activation as u32, u32::from(k.accumulate));
                self.by_cell(
                    c"elementwise",
                    k.y,
                    1,
                    &[&m(k.x), &m(k.scale), &m(k.bias), &m(k.y), &activation, &k.factor, &accumulate],
                )
            }
            Kernel::Gather(k) => self.by_cell(c"gather", k.y, 1, &[&m(k.x), &m(k.indices), &m(k.y)]),
            Kernel::Stitch(k) => self.by_cell(
                c"stitch",
                k.y,
                3,
                &[&m(k.tiles), &m(k.bias), &m(k.axes), &m(k.carry), &m(k.y), &k.geometry],
            ),
            Kernel::WeightNorm(k) => {
                let (taps, Shape { rows, cols, .. }) = (k.transpose_taps.unwrap_or(0), k.direction.shape);
                self.by_row(c"weight_norm", [rows, cols], &[&m(k.direction), &m(k.gain), &m(k.y), &taps])
            }
            Kernel::Unfold(k) => {
                self.by_cell(c"unfold", k.y, 1, &[&m(k.x), &m(k.y), &(k.x.shape.rows / k.sequences), &k.window])
            }
            Kernel::UpsampleSnake(k) => {
                let length = k.x.shape.rows / k.sequences;
                self.by_cell(
                    c"upsample_snake",
                    k.y,
                    1,
                    &[&m(k.x), &m(k.filter), &m(k.alpha), &m(k.beta), &m(k.y), &length],
                )
            }
            Kernel::Snake(k) => self.by_cell(c"snake", k.y, 1, &[&m(k.x), &m(k.alpha), &m(k.y)]),
            Kernel::Rope(k) => self.by_cell(c"rope_whole_heads", k.qkv, 2, &[&m(k.qkv), &m(k.bias), &m(k.rope)]),
            Kernel::Interpolate(k) => {
                self.by_cell(c"interpolate", k.y, 1, &[&m(k.table), &m(k.indices), &m(k.shares), &m(k.y)])
            }
            Kernel::Transpose(k) => self.by_cell(c"transpose_rows", k.y, 1, &[&m(k.x), &m(k.y), &k.run]),
            Kernel::GroupNorm(k) => {
                let arguments: [&dyn Argument; _] = [&m(k.x), &m(k.affine), &m(k.y), &k.eps];
                self.on_grid(c"group_norm_silu", [k.groups, k.frames, 1], GROUP_THREADS, &arguments)
            }
            Kernel::UnfoldFrames(k) => self.by_cell(c"unfold_frames", k.y, VECTOR, &[&m(k.x), &m(k.y), &k.window]),
            Kernel::Downsample(k) => {
                self.by_cell(c"downsample", k.y, 1, &[&m(k.x), &m(k.filter), &m(k.y), &(k.x.shape.rows / k.sequences)])
            }
        }
    }

    fn add_norm(&self, &AddNorm { x, branch, norm, classes, y }: &AddNorm<Operand>) -> Result {
        let (gate, branch) = (m(branch.and_then(|branch| branch.gate)), matmul(branch.map(|branch| branch.matmul)));
        let [weight, scale, shift] = norm.map_or([None; 3], |norm| [Some(norm.weight), norm.scale, norm.shift]).map(m);
        let (centred, eps) = norm.map_or((0, 0.0), |norm| (u32::from(norm.centred), norm.eps));
        let arguments: [&dyn Argument; _] =
            [&m(x), &branch, &gate, &weight, &scale, &shift, &m(classes), &feed(y), &centred, &eps];
        self.by_row(c"add_norm", [x.shape.rows, x.shape.cols], &arguments)
    }

    fn qk_norm_rope(&self, k: &QkNormRope<Operand>) -> Result {
        let (size, query_cols) = (k.heads.size, k.heads.query * k.heads.size);
        let normed_cols = query_cols + k.heads.key_value * size;
        let cols = if k.bias.is_some() || k.source.is_some() { k.qkv.shape.cols } else { normed_cols };
        let touched = Operand { shape: Shape { cols, ..k.qkv.shape }, ..k.qkv };
        let source = matmul(k.source.unwrap_or(MatmulOutput::plain(k.qkv, None)));
        let (qkv, bias, weights, rope) = (m(k.qkv), m(k.bias), m(k.weights), m(k.rope));
        let arguments: [&dyn Argument; _] =
            [&qkv, &source, &bias, &weights, &rope, &k.first_position, &cols, &query_cols, &normed_cols, &size, &k.eps];
        self.by_cell(c"qk_norm_rope", touched, VECTOR, &arguments)
    }

    pub fn on_grid(&self, name: &CStr, grid: [u32; 3], threads: u32, arguments: &[&dyn Argument]) -> Result {
        self.module.launch(&self.stream, name, grid, threads, arguments)
    }

    /// A thread for each run of `elements` of `operand`.
    pub fn by_cell(&self, name: &CStr, operand: Operand, elements: u32, arguments: &[&dyn Argument]) -> Result {
        let blocks = (operand.shape.elements() / u64::from(elements)).div_ceil(CELL_THREADS.into());
        let blocks = u32::try_from(blocks).map_err(|_| Error::failed(format!("{name:?} has too many blocks")))?;
        self.on_grid(name, [blocks, 1, 1], CELL_THREADS, arguments)
    }

    /// A block of whole warps for each row.
    fn by_row(&self, name: &CStr, [rows, cols]: [u32; 2], arguments: &[&dyn Argument]) -> Result {
        let threads = cols.div_ceil(HELD_VECTORS * VECTOR).next_multiple_of(WARP_THREADS).min(ROW_THREADS_MAX);
        self.on_grid(name, [rows, 1, 1], threads, arguments)
    }
}
