//! What a kernel is called in the report, and how much it has to do.

use h3run_plan::{
    Access, Activations, AttentionKernel, DType, Kernel, Op, Request, Shape, SparseTiling, StageOps, TILE_ROWS, Tensor,
};
use serde::Serialize;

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
    /// On tensor cores, or zero for a kernel that waits on memory.
    pub flops: f64,
    /// Each operand is counted once, and twice if it is updated.
    pub bytes: u64,
}

pub fn kernels(stage: &StageOps) -> impl Iterator<Item = &Kernel<Tensor>> {
    stage.ops.iter().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None })
}

/// Equal for kernels that take the same time, wherever their operands lie.
pub fn signature(kernel: &Kernel<Tensor>) -> String {
    format!("{:?}", kernel.map(|tensor, _| tensor.shape))
}

/// Of all the pairs of a tile of queries and a tile of keys.
pub fn kept_share(request: &Request, sparsity: Option<f64>) -> f64 {
    let tiling = SparseTiling::new(request);
    let skipped_tiles = sparsity.map_or(0, |sparsity| tiling.video_tiles() - tiling.kept_tiles(sparsity));
    1.0 - product(&[tiling.video_tiles(), skipped_tiles]) / product(&[tiling.tiles(); 2])
}

impl Work {
    /// Sparse attention is credited with only the `kept_share` of dense attention's arithmetic.
    pub fn of(kernel: &Kernel<Tensor>, kept_share: f64) -> Self {
        let (mut bytes, mut result) = (0, Shape::dense(DType::F32, 0, 0));
        let kernel = kernel.map(|&Tensor { shape, .. }, access| {
            bytes += shape.extent_bytes().min(size_bytes(shape)) * if access == Access::Update { 2 } else { 1 };
            if access != Access::Read && shape.elements() > result.elements() {
                result = shape;
            }
            shape
        });
        let streaming = |name, Shape { dtype, rows, cols, .. }| Self {
            name,
            family: Family::Other,
            dtype: format!("{dtype:?}").to_lowercase(),
            shape: vec![rows, cols],
            flops: 0.0,
            bytes,
        };
        let preparation = |name, shape| Self { family: Family::Attention, ..streaming(name, shape) };
        let attention = |name, operand, shape: [u32; 4], share: f64| {
            let flops = 4.0 * share * f64::from(shape[0]) * product(&shape);
            Self { shape: shape.into(), flops, ..preparation(name, operand) }
        };
        let fed = |y: Activations<Shape>| y.quantised.or(y.values).unwrap_or(result);
        match kernel {
            Kernel::Matmul(k) => {
                let (shape, flops) =
                    (vec![k.y.rows, k.y.cols, k.x.cols], 2.0 * product(&[k.y.rows, k.y.cols, k.x.cols]));
                Self { family: Family::Matmul, shape, flops, ..streaming("product", k.x) }
            }
            Kernel::Attention(AttentionKernel::Exact(k)) => {
                let shape = [k.qkv.rows / k.sequences, k.heads.query, k.heads.size, k.sequences];
                attention("attention", k.qkv, shape, if k.causal { 0.5 } else { 1.0 })
            }
            Kernel::Attention(AttentionKernel::Sparse(k)) => {
                attention("attention_sparse", k.qkv, [k.qkv.rows, k.heads.query, k.heads.size, 1], kept_share)
            }
            Kernel::Attention(AttentionKernel::Quantised(k)) => {
                let (name, share) =
                    k.pattern.map_or(("attention_8bit", 1.0), |_| ("attention_8bit_sparse", kept_share));
                let size = k.quantised.keys.cols / TILE_ROWS;
                attention(name, k.quantised.keys, [k.queries.rows, k.queries.cols / size, size, 1], share)
            }
            Kernel::Attention(AttentionKernel::TileMeans(k)) => preparation("tile_means", k.x),
            Kernel::Attention(AttentionKernel::SelectTiles(k)) => preparation("select_tiles", k.means),
            Kernel::Attention(AttentionKernel::QuantiseTiles(k)) => preparation("quantise_tiles", k.keys),
            Kernel::AddNorm(k) => match (k.branch, k.norm) {
                (Some(_), Some(_)) => streaming("add_norm", fed(k.y)),
                (None, Some(_)) => streaming("norm", fed(k.y)),
                (_, None) => streaming("quantise", fed(k.y)),
            },
            Kernel::QkNormRope(k) => {
                let is_v_untouched = k.source.is_none() && k.bias.is_none();
                let v = Shape { cols: if is_v_untouched { k.heads.key_value * k.heads.size } else { 0 }, ..k.qkv };
                Self { bytes: bytes - 2 * size_bytes(v), ..streaming("qk_norm_rope", k.qkv) }
            }
            Kernel::SwiGlu(k) => streaming("swiglu", fed(k.y)),
            Kernel::Residual(_) => streaming("residual", result),
            Kernel::Elementwise(_) => streaming("elementwise", result),
            Kernel::Stitch(_) => streaming("stitch", result),
            Kernel::Unfold(_) => streaming("unfold", result),
            Kernel::UnfoldFrames(_) => streaming("unfold_frames", result),
            Kernel::GroupNorm(_) => streaming("group_norm", result),
            Kernel::Rope(_) => streaming("rope", result),
            Kernel::Snake(_) => streaming("snake", result),
            _ => streaming("other", result),
        }
    }

    /// The chunks of one step differ only in their rows.
    pub fn is_same_step(&self, other: &Self) -> bool {
        (self.name, &self.dtype, &self.shape[1..]) == (other.name, &other.dtype, &other.shape[1..])
    }
}

fn size_bytes(shape: Shape) -> u64 {
    shape.dtype.bytes_of(shape.elements())
}

fn product(factors: &[u32]) -> f64 {
    factors.iter().copied().map(f64::from).product()
}
