//! The arithmetic that a kernel does and the bytes that it moves, from which its time can be estimated.

use crate::{
    AttentionKernel, Convolve, DType, GLOBAL_ROWS, Kernel, Request, Shape, Sol, SparseTiling, TILE_ROWS, Target,
    Tensor, Variant, WindowKernel,
};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operation {
    Matmul,
    Attention,
    Convolution,
}

/// A kind of FLOP. Each kind runs at a rate of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arithmetic {
    pub operation: Operation,
    /// The type of the operands. For 8-bit attention it is that of the keys.
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug)]
pub struct Cost {
    /// The kernel's arithmetic, or `None` if its speed is bound by memory.
    pub flops: Option<(Arithmetic, f64)>,
    /// The bf16 matmul within an int8 one.
    pub lora_flops: Option<(Arithmetic, f64)>,
    /// The memory traffic. Each operand is counted once, and twice if it is updated. Scratch is left out.
    pub bytes: u64,
}

/// The share of dense attention's arithmetic that the request's sparse attention does, or is expected to do.
pub fn kept_share(variant: &Variant, target: Target, request: &Request) -> f64 {
    if let Some(sol) = Sol::used_by(variant, target, request) {
        return sol.expected_share(request);
    }
    let tiling = SparseTiling::new(variant, request);
    let skipped_tiles = tiling.video_tiles() - tiling.kept_tiles();
    1.0 - product(&[tiling.video_tiles(), skipped_tiles]) / product(&[tiling.tiles(); 2])
}

impl Cost {
    /// The cost of one kernel. Sparse attention is credited with only the `kept_share` of dense attention's arithmetic.
    pub fn of(kernel: &Kernel<Tensor>, kept_share: f64) -> Self {
        let mut bytes = 0;
        let kernel = kernel.map(|&Tensor { shape, .. }, access| {
            bytes += shape.extent_bytes().min(size_bytes(shape))
                * (u64::from(access.is_input()) + u64::from(access.is_result()));
            shape
        });
        let of = |operation, operand: Shape, flops| Some((Arithmetic { operation, dtype: operand.dtype }, flops));
        let attention =
            |keys, sizes: [u32; 3], share: f64| of(Operation::Attention, keys, 4.0 * share * product(&sizes));
        let mut lora_flops = None;
        let flops = match kernel {
            Kernel::Int8Matmul(k) => {
                let matmul = |x: Shape| of(Operation::Matmul, x, 2.0 * product(&[x.rows, k.weight.rows, x.cols]));
                lora_flops = k.lora_inner.and_then(matmul);
                matmul(k.x)
            }
            Kernel::Matmul(k) => of(Operation::Matmul, k.x, 2.0 * product(&[k.y.rows, k.y.cols, k.x.cols])),
            Kernel::Convolve(k) => of(Operation::Convolution, k.x, convolution_flops(&k)),
            Kernel::Attention(AttentionKernel::Exact(k)) => {
                let sizes = [k.qkv.rows, k.qkv.rows / k.sequences, k.heads.query * k.heads.size];
                attention(k.qkv, sizes, if k.causal { 0.5 } else { 1.0 })
            }
            Kernel::Attention(AttentionKernel::Sparse(k)) => {
                attention(k.qkv, [k.qkv.rows, k.qkv.rows, k.heads.query * k.heads.size], kept_share)
            }
            Kernel::Attention(AttentionKernel::Quantised(k)) => {
                let sizes = [k.queries.rows, k.queries.rows, k.queries.cols];
                attention(k.quantised.keys, sizes, k.pattern.map_or(1.0, |_| kept_share))
            }
            Kernel::Attention(AttentionKernel::RouteTiles(k)) => {
                let tiles = k.rows.div_ceil(TILE_ROWS);
                attention(k.means, [tiles, tiles, k.heads.query * k.heads.size], 1.0)
            }
            Kernel::Windows(WindowKernel::Cells(k)) => {
                let pairs = k.grid.pairs(k.qkv.rows / k.grid.cells()) + product(&[k.qkv.rows, k.globals.rows]);
                of(Operation::Attention, k.qkv, 4.0 * pairs * f64::from(k.qkv.cols / 3))
            }
            Kernel::Windows(WindowKernel::Frames(k)) => {
                // The cells' queries are not read.
                bytes -= size_bytes(k.qkv) / 3;
                attention(k.qkv, [GLOBAL_ROWS, k.qkv.rows, k.qkv.cols / 3], 1.0)
            }
            Kernel::QkNormRope(k) if k.qkv.is_finished() => {
                // The columns of v are then not written, and are read only for the means.
                let spared = if k.tile_means.is_some() { 1 } else { 2 };
                bytes -= spared * size_bytes(Shape { cols: k.heads.key_value * k.heads.size, ..k.qkv.values });
                None
            }
            _ => None,
        };
        Self { flops, lora_flops, bytes }
    }
}

/// These names are keys in JSON, so they cannot change.
impl fmt::Display for Arithmetic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operation = match self.operation {
            Operation::Matmul => "matmul",
            Operation::Attention => "attention",
            Operation::Convolution => "convolution",
        };
        let dtype = match self.dtype {
            DType::F32 => "f32",
            DType::Bf16 => "bf16",
            DType::F16 => "f16",
            DType::I8 | DType::U8 | DType::I32 if self.operation == Operation::Attention => "8bit",
            DType::I8 | DType::U8 | DType::I32 => "int8",
            DType::F8 => "fp8",
            DType::F4 => "nvfp4",
        };
        write!(f, "{operation}_{dtype}")
    }
}

/// The arithmetic of a convolution. The taps that lie outside the frames are skipped.
fn convolution_flops(&Convolve { x, earlier, weight, y, window, .. }: &Convolve<Shape>) -> f64 {
    let (pixels, frame_cols) = (window.output_size().iter().product::<u32>(), window.taps.pow(2) * x.cols);
    let earlier_frames = earlier.map_or(0, |earlier| earlier.rows / (window.height * window.width));
    let all_frames = earlier_frames + x.rows / (window.height * window.width);
    let frames_read = |frame: u32| {
        let end = earlier_frames + frame * window.time_stride + window.lead_frames + 1;
        end.min(all_frames) - end.saturating_sub(weight.cols / frame_cols)
    };
    2.0 * product(&[(0..y.rows / pixels).map(frames_read).sum(), pixels, y.cols, frame_cols])
}

fn size_bytes(shape: Shape) -> u64 {
    shape.dtype.bytes_of(shape.elements())
}

fn product(factors: &[u32]) -> f64 {
    factors.iter().copied().map(f64::from).product()
}
