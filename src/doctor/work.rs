//! What a kernel is called in the report, and how much it has to do.

use h3run_plan::{
    Activations, Arithmetic, AttentionKernel, Cost, DType, Kernel, Op, Shape, StageOps, TILE_ROWS, Tensor, WindowKernel,
};
use serde::Serialize;

/// The share of tiles that FastH3 was trained to skip. Sparse attention is checked and timed at it.
pub const FASTH3_SPARSITY: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    #[serde(rename = "products")]
    Matmul,
    Attention,
    /// Kernels whose speed is bound by memory.
    Other,
}

#[derive(Clone, Debug, Serialize)]
pub struct Work {
    pub name: &'static str,
    pub family: Family,
    /// The type of the operands for matmuls and attention, and otherwise that of the result.
    pub dtype: String,
    /// Rows come first. A matmul then has its outputs and its inputs, and attention its heads, their size and the
    /// number of sequences.
    pub shape: Vec<u32>,
    #[serde(skip)]
    pub arithmetic: Option<Arithmetic>,
    /// The arithmetic, or zero for a kernel whose speed is bound by memory.
    pub flops: f64,
    /// The memory traffic. Each operand is counted once, and twice if it is updated.
    pub bytes: u64,
}

pub fn kernels(stage: &StageOps) -> impl Iterator<Item = &Kernel<Tensor>> {
    stage.ops.iter().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None })
}

/// A key that is equal for kernels that take the same time, wherever their operands lie.
pub fn signature(kernel: &Kernel<Tensor>) -> String {
    format!("{:?}", kernel.map(|tensor, _| tensor.shape))
}

impl Work {
    /// Describes a kernel. `kept_share` is that of [`Cost::of`].
    pub fn of(kernel: &Kernel<Tensor>, kept_share: f64) -> Self {
        let (Cost { flops, lora_flops, bytes }, mut result) =
            (Cost::of(kernel, kept_share), Shape::dense(DType::F32, 0, 0));
        let kernel = kernel.map(|&Tensor { shape, .. }, access| {
            if access.is_result() && shape.elements() > result.elements() {
                result = shape;
            }
            shape
        });
        let streaming = |name, Shape { dtype, rows, cols, .. }| Self {
            name,
            family: Family::Other,
            dtype: format!("{dtype:?}").to_lowercase(),
            shape: vec![rows, cols],
            arithmetic: flops.map(|(kind, _)| kind),
            flops: flops.iter().chain(&lora_flops).fold(0.0, |sum, (_, flops)| sum + flops),
            bytes,
        };
        let matmul =
            |name, x, shape: [u32; 3]| Self { family: Family::Matmul, shape: shape.into(), ..streaming(name, x) };
        let preparation = |name, shape| Self { family: Family::Attention, ..streaming(name, shape) };
        let attention = |name, operand, shape: [u32; 4]| Self { shape: shape.into(), ..preparation(name, operand) };
        let written = |y: Activations<Shape>| y.quantised.or(y.values).unwrap_or(result);
        match kernel {
            Kernel::Matmul(k) => matmul("product", k.x, [k.y.rows, k.y.cols, k.x.cols]),
            Kernel::Int8Matmul(k) => matmul("product", k.x, [k.y.rows, k.weight.rows, k.x.cols]),
            Kernel::Convolve(k) => matmul("convolve", k.x, [k.y.rows, k.y.cols, k.weight.cols]),
            Kernel::Attention(AttentionKernel::Exact(k)) => {
                attention("attention", k.qkv, [k.qkv.rows / k.sequences, k.heads.query, k.heads.size, k.sequences])
            }
            Kernel::Attention(AttentionKernel::Sparse(k)) => {
                attention("attention_sparse", k.qkv, [k.qkv.rows, k.heads.query, k.heads.size, 1])
            }
            Kernel::Attention(AttentionKernel::Quantised(k)) => {
                let (name, size) = (
                    k.pattern.map_or("attention_8bit", |_| "attention_8bit_sparse"),
                    k.quantised.keys.cols / TILE_ROWS,
                );
                attention(name, k.quantised.keys, [k.queries.rows, k.queries.cols / size, size, 1])
            }
            Kernel::Attention(AttentionKernel::TileMeans(k)) => preparation("tile_means", k.x),
            Kernel::Attention(AttentionKernel::SelectTiles(k)) => preparation("select_tiles", k.means),
            Kernel::Attention(AttentionKernel::SplitTiles(k)) => preparation("split_tiles", k.y),
            Kernel::Attention(AttentionKernel::ColumnMoments(k)) => preparation("column_moments", k.x),
            Kernel::Attention(AttentionKernel::RouteTiles(k)) => preparation("route_tiles", k.means),
            Kernel::Attention(AttentionKernel::QuantiseTiles(k)) => preparation("quantise_tiles", k.keys),
            Kernel::Windows(WindowKernel::Cells(k)) => preparation("attention_windows", k.qkv),
            Kernel::Windows(WindowKernel::Frames(k)) => preparation("attention_frames", k.qkv),
            Kernel::AddNorm(k) => match (k.branch, k.norm) {
                (Some(_), Some(_)) => streaming("add_norm", written(k.y)),
                (None, Some(_)) => streaming("norm", written(k.y)),
                (_, None) => streaming("quantise", written(k.y)),
            },
            Kernel::Requantise(k) => streaming("requantise", written(k.y)),
            Kernel::DecodeBlocks(k) => streaming("decode_blocks", written(k.y)),
            Kernel::ExpandGroups(k) => streaming("expand_groups", k.y),
            Kernel::QkNormRope(k) => streaming("qk_norm_rope", k.qkv.values),
            Kernel::SwiGlu(k) => streaming("swiglu", written(k.y)),
            Kernel::Residual(_) => streaming("residual", result),
            Kernel::Elementwise(_) => streaming("elementwise", result),
            Kernel::MixBlocks(_) => streaming("mix_blocks", result),
            Kernel::Stitch(_) => streaming("stitch", result),
            Kernel::PixelShuffle(_) => streaming("pixel_shuffle", result),
            Kernel::Unfold(_) => streaming("unfold", result),
            Kernel::GroupNorm(_) => streaming("group_norm", result),
            Kernel::Rope(_) => streaming("rope", result),
            Kernel::Snake(_) => streaming("snake", result),
            _ => streaming("other", result),
        }
    }

    /// Whether the two are chunks of one step, which differ only in their rows.
    pub fn is_same_step(&self, other: &Self) -> bool {
        (self.name, &self.dtype, &self.shape[1..]) == (other.name, &other.dtype, &other.shape[1..])
    }
}
