//! The weights of a transformer layer.

use super::linear::Linear;
use crate::weights::GroupBuilder;
use crate::{DType, DitDims, Heads, Tensor};

/// One half of a layer: a norm, a product that widens and a product that narrows.
pub struct Branch {
    pub norm: Tensor,
    /// With one, the norm is a layer norm.
    pub norm_bias: Option<Tensor>,
    pub widen: Linear,
    pub widen_bias: Option<Tensor>,
    /// FastH3's gate on the coarse part of attention.
    pub gate: Option<Linear>,
    pub narrow: Linear,
    pub narrow_bias: Option<Tensor>,
}

pub struct Layer {
    pub attention: Branch,
    pub qk_norm: Option<Tensor>,
    pub feed_forward: Branch,
}

impl Branch {
    pub fn new(norm: Tensor, widen: Linear, narrow: Linear) -> Self {
        Self { norm, norm_bias: None, widen, widen_bias: None, gate: None, narrow, narrow_bias: None }
    }

    /// The products that take the norm's result.
    pub fn consumers(&self) -> impl Iterator<Item = &Linear> + Clone {
        [&self.widen].into_iter().chain(&self.gate)
    }
}

impl Layer {
    /// A row for each layer's first norm. The layer before applies it, so it cannot come with the layer's own group.
    pub fn first_norms(w: &mut GroupBuilder, stack: &str, layers: u32, width: u32) -> Tensor {
        w.vectors(&Vec::from_iter((0..layers).map(|index| format!("{stack}.{index}.norm1.weight"))), width)
    }

    /// The matrices and norms of a layer as diffusers names them.
    pub fn diffusers(w: &mut GroupBuilder, dtype: DType, first_norm: Tensor, heads: Heads, ffn_width: u32) -> Self {
        let (width, inner) = (first_norm.shape.cols, heads.query * heads.size);
        let qkv = [("attn.to_q", inner), ("attn.to_k", inner), ("attn.to_v", inner)];
        Self {
            attention: Branch::new(
                first_norm,
                Linear::stacked(w, dtype, &qkv, &[width]),
                Linear::new(w, dtype, "attn.to_out.0", &[width, inner]),
            ),
            qk_norm: None,
            feed_forward: Branch::new(
                w.vector("norm2.weight", width),
                Linear::new(w, dtype, "ff.net.0.proj", &[2 * ffn_width, width]),
                Linear::new(w, dtype, "ff.net.2", &[width, ffn_width]),
            ),
        }
    }

    pub fn refiner(w: &mut GroupBuilder, dims: &DitDims, first_norm: Tensor) -> Self {
        let qk_norm = Some(w.vectors(&["attn.norm_q.weight", "attn.norm_k.weight"], dims.attention_head_dim));
        Self { qk_norm, ..Self::diffusers(w, DType::Bf16, first_norm, dims.heads(), dims.ffn_dim) }
    }

    pub fn dit(w: &mut GroupBuilder, dims: &DitDims, first_norm: Tensor) -> Self {
        w.matmuls = w.target.matmuls;
        let mut layer = Self::refiner(w, dims, first_norm);
        if w.variant.sparsity.is_some() {
            let shape = [layer.attention.narrow.inputs, dims.hidden_size];
            let gate = Linear::new(w, DType::Bf16, "attn.to_gate_compress", &shape);
            // There is one set of codes for both products.
            let coding = gate.coding.filter(|_| gate.coding == layer.attention.widen.coding);
            layer.attention.gate = Some(Linear { coding, ..gate });
        }
        layer
    }
}
