//! The weights of a transformer block.

use super::linear::Linear;
use crate::weights::GroupBuilder;
use crate::{DType, DitDims, Heads, Tensor};

pub struct Layer {
    pub attn: SelfAttention,
    pub mlp: Mlp,
}

pub struct SelfAttention {
    pub norm: NormWeights,
    pub qkv: Linear,
    /// Two rows: the weights of q's RMS norm, and of k's.
    pub qk_norm: Option<Tensor>,
    /// FastH3's gate on the coarse term of its sparse attention.
    pub coarse_gate: Option<Linear>,
    pub out: Linear,
}

pub struct Mlp {
    pub norm: NormWeights,
    pub up: Linear,
    pub down: Linear,
}

/// A layer norm if it has a bias, and otherwise an RMS norm.
#[derive(Clone, Copy)]
pub struct NormWeights {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

/// AdaLN for one branch of a block. Each tensor has a row for each class of the sequence's rows.
#[derive(Clone, Copy, Default)]
pub struct Modulation {
    pub shift: Option<Tensor>,
    pub scale: Option<Tensor>,
    pub gate: Option<Tensor>,
}

/// The norm at the start of a branch. The matmuls that read its result decide which forms it has to write.
#[derive(Clone, Copy)]
pub struct PreNorm<'a> {
    pub weights: NormWeights,
    pub modulation: Modulation,
    consumers: [Option<&'a Linear>; 2],
}

impl<'a> PreNorm<'a> {
    pub fn consumers(self) -> impl Iterator<Item = &'a Linear> + Clone {
        self.consumers.into_iter().flatten()
    }
}

impl NormWeights {
    pub fn rms(weight: Tensor) -> Self {
        Self { weight, bias: None }
    }
}

impl SelfAttention {
    pub fn new(norm: NormWeights, qkv: Linear, out: Linear) -> Self {
        Self { norm, qkv, qk_norm: None, coarse_gate: None, out }
    }

    pub fn pre_norm(&self, modulation: Modulation) -> PreNorm<'_> {
        PreNorm { weights: self.norm, modulation, consumers: [Some(&self.qkv), self.coarse_gate.as_ref()] }
    }
}

impl Mlp {
    pub fn pre_norm(&self, modulation: Modulation) -> PreNorm<'_> {
        PreNorm { weights: self.norm, modulation, consumers: [Some(&self.up), None] }
    }
}

impl Layer {
    /// The weights of every layer's first norm, a row for each. The previous layer applies that norm, so its weights
    /// cannot wait until the layer's own group arrives.
    pub fn first_norms(w: &mut GroupBuilder, stack: &str, layers: u32, width: u32) -> Tensor {
        w.vectors(&Vec::from_iter((0..layers).map(|index| format!("{stack}.{index}.norm1.weight"))), width)
    }

    /// A layer whose matrices and norms have diffusers' names.
    pub fn diffusers(w: &mut GroupBuilder, dtype: DType, first_norm: Tensor, heads: Heads, ffn_width: u32) -> Self {
        let (width, inner) = (first_norm.shape.cols, heads.query * heads.size);
        let qkv = [("attn.to_q", inner), ("attn.to_k", inner), ("attn.to_v", inner)];
        Self {
            attn: SelfAttention::new(
                NormWeights::rms(first_norm),
                Linear::stacked(w, dtype, &qkv, &[width]),
                Linear::new(w, dtype, "attn.to_out.0", &[width, inner]),
            ),
            mlp: Mlp {
                norm: NormWeights::rms(w.vector("norm2.weight", width)),
                up: Linear::new(w, dtype, "ff.net.0.proj", &[2 * ffn_width, width]),
                down: Linear::new(w, dtype, "ff.net.2", &[width, ffn_width]),
            },
        }
    }

    pub fn refiner(w: &mut GroupBuilder, dims: &DitDims, first_norm: Tensor) -> Self {
        let qk_norm = w.vectors(&["attn.norm_q.weight", "attn.norm_k.weight"], dims.attention_head_dim);
        let mut layer = Self::diffusers(w, DType::Bf16, first_norm, dims.heads(), dims.ffn_dim);
        layer.attn.qk_norm = Some(qk_norm);
        layer
    }

    pub fn dit(w: &mut GroupBuilder, dims: &DitDims, first_norm: Tensor) -> Self {
        w.matmuls = w.target.matmuls;
        let mut layer = Self::refiner(w, dims, first_norm);
        if w.variant.sparsity.is_some() {
            let gate = Linear::new(w, DType::Bf16, "attn.to_gate_compress", &[layer.attn.out.inputs, dims.hidden_size]);
            // The norm writes only one quantised form. If the gate would need another than qkv's, it stays exact.
            let is_alike = (gate.quantisation, gate.nvfp4) == (layer.attn.qkv.quantisation, layer.attn.qkv.nvfp4);
            layer.attn.coarse_gate =
                Some(if is_alike { gate } else { Linear { quantisation: None, nvfp4: None, ..gate } });
        }
        layer
    }
}
