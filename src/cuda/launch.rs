//! Each op's kernel, grid and arguments.

use super::blas::{Blas, Placed};
use super::driver::{Argument, Module, Span};
use crate::error::{Error, Result};
use cudarc::driver::CudaStream;
use h3run_plan::{Attention, DType, Kernel, Linear, Shape};
use std::ffi::CStr;
use std::sync::Arc;

pub const KERNEL_NAMES: [&CStr; 23] = [
    c"attention_bf16_64",
    c"attention_bf16_128",
    c"attention_f16_64",
    c"attention_f16_128",
    c"norm_modulate",
    c"qk_norm_rope",
    c"swiglu",
    c"gated_residual",
    c"elementwise",
    c"gather",
    c"stitch",
    c"weight_norm",
    c"unfold",
    c"upsample_snake",
    c"downsample",
    c"attention_bf16_72",
    c"attention_f32",
    c"rope_whole_heads",
    c"interpolate",
    c"transpose_rows",
    c"snake",
    c"group_norm_silu",
    c"unfold_frames",
];

/// As in `kernels/common.cuh` and `kernels/attention.cu`.
const VECTOR: u32 = 8;
const ATTENTION_THREADS: u32 = 128;
const ATTENTION_QUERIES: u32 = 128;

const WARP_THREADS: u32 = 32;
const CELL_THREADS: u32 = 256;
const GROUP_THREADS: u32 = 512;
const ROW_THREADS_MAX: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    address: u64,
    shape: Shape,
}

impl Operand {
    pub fn new(span: Span, shape: Shape) -> Self {
        assert!(shape.extent_bytes() <= span.bytes);
        Self { address: span.address, shape }
    }
}

/// `Matrix` of `kernels/common.cuh`. All zeros is an absent operand.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrix {
    address: u64,
    rows: u32,
    cols: u32,
    stride: u32,
    dtype: u32,
}

fn m(operand: impl Into<Option<Operand>>) -> Matrix {
    operand.into().map_or_else(Matrix::default, |Operand { address, shape }| Matrix {
        address,
        rows: shape.rows,
        cols: shape.cols,
        stride: shape.stride,
        dtype: shape.dtype as u32,
    })
}

pub struct Launcher {
    module: Module,
    blas: Blas,
    stream: Arc<CudaStream>,
}

impl Launcher {
    pub fn new(module: Module, stream: Arc<CudaStream>, workspace: Span) -> Result<Self> {
        Ok(Self { module, blas: Blas::new(workspace)?, stream })
    }

    /// Does whatever allocating a later launch of this kernel would need.
    pub fn prepare(&mut self, kernel: &Kernel<Placed>) -> Result {
        if let Kernel::Linear(linear) = kernel { self.blas.prepare(linear) } else { Ok(()) }
    }

    pub fn launch(&self, kernel: &Kernel<Operand>) -> Result {
        match kernel {
            Kernel::Linear(k) => {
                let [x, weight, y] = [k.x, k.weight, k.y].map(|operand| (operand.address, operand.shape));
                self.blas.multiply(&self.stream, &Linear { x, weight, y })
            }
            Kernel::Attention(k) => self.attention(k),
            Kernel::Norm(k) => {
                let (weight, scale, shift, centred) = (m(k.weight), m(k.scale), m(k.shift), u32::from(k.centred));
                self.by_row(
                    c"norm_modulate",
                    k.x,
                    &[&m(k.x), &weight, &scale, &shift, &m(k.classes), &m(k.y), &centred, &k.eps],
                )
            }
            Kernel::QkNormRope(k) => {
                let (size, query_cols) = (k.heads.size, k.heads.query * k.heads.size);
                let normed_cols = query_cols + k.heads.key_value * size;
                let cols = if k.bias.is_some() { k.qkv.shape.cols } else { normed_cols };
                let touched = Operand { shape: Shape { cols, ..k.qkv.shape }, ..k.qkv };
                let (qkv, bias, weights, rope) = (m(k.qkv), m(k.bias), m(k.weights), m(k.rope));
                let arguments: [&dyn Argument; _] =
                    [&qkv, &bias, &weights, &rope, &cols, &query_cols, &normed_cols, &size, &k.eps];
                self.by_cell(c"qk_norm_rope", touched, VECTOR, &arguments)
            }
            Kernel::SwiGlu(k) => self.by_cell(c"swiglu", k.y, VECTOR, &[&m(k.x), &m(k.bias), &m(k.y)]),
            Kernel::Residual(k) => self.by_cell(
                c"gated_residual",
                k.x,
                VECTOR,
                &[&m(k.x), &m(k.branch), &m(k.bias), &m(k.gate), &m(k.classes)],
            ),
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
                let taps = k.transpose_taps.unwrap_or(0);
                self.by_row(c"weight_norm", k.direction, &[&m(k.direction), &m(k.gain), &m(k.y), &taps])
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
                self.module.launch(&self.stream, c"group_norm_silu", [k.groups, k.frames, 1], GROUP_THREADS, &arguments)
            }
            Kernel::UnfoldFrames(k) => self.by_cell(c"unfold_frames", k.y, VECTOR, &[&m(k.x), &m(k.y), &k.window]),
            Kernel::Downsample(k) => {
                self.by_cell(c"downsample", k.y, 1, &[&m(k.x), &m(k.filter), &m(k.y), &(k.x.shape.rows / k.sequences)])
            }
        }
    }

    fn attention(&self, &Attention { qkv, heads, sequences, causal }: &Attention<Operand>) -> Result {
        let length = qkv.shape.rows / sequences;
        // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
        let flash = |name| (name, [length.div_ceil(ATTENTION_QUERIES), heads.query, sequences], ATTENTION_THREADS);
        let (name, grid, threads) = match (qkv.shape.dtype, heads.size) {
            (DType::Bf16, 64) => flash(c"attention_bf16_64"),
            (DType::Bf16, 72) => flash(c"attention_bf16_72"),
            (DType::Bf16, 128) => flash(c"attention_bf16_128"),
            (DType::F16, 64) => flash(c"attention_f16_64"),
            (DType::F16, 128) => flash(c"attention_f16_128"),
            (DType::F32, ..=256) => (c"attention_f32", [qkv.shape.rows, heads.query, 1], WARP_THREADS),
            (dtype, size) => return Err(Error::Failed(format!("no attention kernel takes {dtype:?} heads of {size}"))),
        };
        self.module.launch(&self.stream, name, grid, threads, &[&m(qkv), &heads.key_value, &length, &u32::from(causal)])
    }

    /// A thread for each run of `elements` of `operand`.
    fn by_cell(&self, name: &CStr, operand: Operand, elements: u32, arguments: &[&dyn Argument]) -> Result {
        let blocks = (operand.shape.elements() / u64::from(elements)).div_ceil(CELL_THREADS.into());
        let blocks = u32::try_from(blocks).map_err(|_| Error::Failed(format!("{name:?} has too many blocks")))?;
        self.module.launch(&self.stream, name, [blocks, 1, 1], CELL_THREADS, arguments)
    }

    /// A block of whole warps for each row of `operand`.
    fn by_row(&self, name: &CStr, operand: Operand, arguments: &[&dyn Argument]) -> Result {
        let threads = operand.shape.cols.div_ceil(VECTOR).next_multiple_of(WARP_THREADS).min(ROW_THREADS_MAX);
        self.module.launch(&self.stream, name, [operand.shape.rows, 1, 1], threads, arguments)
    }
}
