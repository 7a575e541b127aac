//! What a kernel is called in the report, and how much it has to do.

use h3run_plan::{Access, AttentionKernel, DType, Feed, Kernel, Shape, Tensor};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Products,
    Attention,
    /// Those that wait on memory.
    Other,
}

#[derive(Clone, Debug, Serialize)]
pub struct Work {
    pub name: &'static str,
    pub family: Family,
    /// Of a product's operands, and otherwise of the result.
    pub dtype: String,
    /// Rows come first. A product then has its outputs and its inputs, and attention its heads, their size and the
    /// number of sequences.
    pub shape: Vec<u32>,
    /// On tensor cores, or zero for a kernel that waits on memory.
    pub flops: f64,
    /// Each operand is counted once, and twice if it is updated.
    pub bytes: u64,
}

/// Equal for kernels that take the same time, wherever their operands lie.
pub fn signature(kernel: &Kernel<Tensor>) -> String {
    format!("{:?}", kernel.map(|tensor, _| tensor.shape))
}

impl Work {
    pub fn of(kernel: &Kernel<Tensor>) -> Self {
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
        let fed = |y: Feed<Shape>| y.codes.or(y.values).unwrap_or(result);
        match kernel {
            Kernel::Linear(k) => {
                let (shape, flops) =
                    (vec![k.y.rows, k.y.cols, k.x.cols], 2.0 * product(&[k.y.rows, k.y.cols, k.x.cols]));
                Self { family: Family::Products, shape, flops, ..streaming("product", k.x) }
            }
            Kernel::Attention(AttentionKernel::Exact(k)) => {
                let shape = vec![k.qkv.rows / k.sequences, k.heads.query, k.heads.size, k.sequences];
                let flops = if k.causal { 2.0 } else { 4.0 } * f64::from(shape[0]) * product(&shape);
                Self { family: Family::Attention, shape, flops, ..streaming("attention", k.qkv) }
            }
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
            _ => streaming("other", result),
        }
    }

    /// The chunks of one step differ only in their rows.
    pub fn is_same_step(&self, other: &Self) -> bool {
        (self.name, &self.dtype, &self.shape[1..]) == (other.name, &other.dtype, &other.shape[1..])
    }
}

fn size_bytes(shape: Shape) -> u64 {
    shape.elements() * shape.dtype.bytes()
}

fn product(factors: &[u32]) -> f64 {
    factors.iter().copied().map(f64::from).product()
}
