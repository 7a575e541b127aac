//! The weights of a transformer block.

use super::linear::Linear;
use crate::weights::GroupBuilder;
use crate::{DType, DitDims, Heads, NVFP4_TILE, RANKS_MAX, Tensor};

/// The DiT's heads attend in this many groups. At 768p each is 43 waves of blocks on a GB10, and 16 on an H100.
const HEAD_GROUPS: u32 = 4;

/// The heads in one tile of NVFP4's block scales, which can be divided among groups only in whole tiles.
fn heads_per_tile(heads: Heads) -> u32 {
    NVFP4_TILE[0].div_ceil(heads.size)
}

/// The DiT's heads in a group, on one rank.
pub fn usual_group_heads(heads: Heads) -> u32 {
    heads.query.div_ceil(HEAD_GROUPS).next_multiple_of(heads_per_tile(heads))
}

/// The heads in a group, chosen so that each rank has the same number of whole groups.
fn group_heads(heads: Heads, ranks: u32) -> u32 {
    let suits = |size: &u32| size.is_multiple_of(heads_per_tile(heads)) && heads.query.is_multiple_of(size * ranks);
    let largest = (1..=usual_group_heads(heads)).rfind(|size| ranks == 1 || suits(size));
    largest.expect("the number of ranks is one of `rank_counts`")
}

impl DitDims {
    /// The numbers of ranks among which the heads can be shared.
    pub fn rank_counts(&self) -> impl Iterator<Item = u32> + use<> {
        let heads = self.heads();
        (1..=RANKS_MAX).filter(move |&count| count == 1 || heads.query.is_multiple_of(count * heads_per_tile(heads)))
    }
}

pub struct Layer {
    pub attn: SelfAttention,
    pub mlp: Mlp,
}

pub struct SelfAttention {
    pub norm: NormWeights,
    pub qkv: Linear,
    /// If the heads attend in groups: how many are in each. The rows of `qkv` are then `[q; k; v]` for each group in
    /// turn.
    pub group_heads: Option<u32>,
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

/// A norm's weights. It is a layer norm if it has a bias, and otherwise an RMS norm.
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
        Self { norm, qkv, group_heads: None, qk_norm: None, coarse_gate: None, out }
    }

    fn diffusers(w: &mut GroupBuilder, dtype: DType, norm: Tensor, heads: Heads, group_heads: Option<u32>) -> Self {
        let (width, inner) = (norm.shape.cols, heads.query * heads.size);
        let modules = [("attn.to_q", inner), ("attn.to_k", inner), ("attn.to_v", inner)];
        let qkv = Linear::interleaved(w, dtype, &modules, &[width], group_heads.unwrap_or(heads.query) * heads.size);
        let out = Linear::new(w, dtype, "attn.to_out.0", &[width, inner]);
        Self { group_heads, ..Self::new(NormWeights::rms(norm), qkv, out) }
    }

    pub fn pre_norm(&self, modulation: Modulation) -> PreNorm<'_> {
        PreNorm { weights: self.norm, modulation, consumers: [Some(&self.qkv), self.coarse_gate.as_ref()] }
    }
}

impl Mlp {
    fn diffusers(w: &mut GroupBuilder, dtype: DType, norm: Tensor, ffn_width: u32) -> Self {
        Self {
            norm: NormWeights::rms(norm),
            up: Linear::new(w, dtype, "ff.net.0.proj", &[2 * ffn_width, norm.shape.cols]),
            down: Linear::new(w, dtype, "ff.net.2", &[norm.shape.cols, ffn_width]),
        }
    }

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
        let attn = SelfAttention::diffusers(w, dtype, first_norm, heads, None);
        let norm = w.vector("norm2.weight", first_norm.shape.cols);
        Self { attn, mlp: Mlp::diffusers(w, dtype, norm, ffn_width) }
    }

    pub fn refiner(w: &mut GroupBuilder, dims: &DitDims, first_norm: Tensor) -> Self {
        let mut layer = Self::diffusers(w, DType::Bf16, first_norm, dims.heads(), dims.ffn_dim);
        layer.attn.qk_norm = Some(qk_norm(w, dims));
        layer
    }

    /// A layer of the DiT, in two groups. The MLP's norm is in the first, whose last kernel applies it.
    pub fn dit([first, second]: &mut [GroupBuilder; 2], dims: &DitDims, first_norm: Tensor) -> Self {
        (first.matmuls, second.matmuls) = (first.target.matmuls, second.target.matmuls);
        let group_heads = group_heads(dims.heads(), first.target.ranks.count);
        let mut attn = SelfAttention::diffusers(first, DType::Bf16, first_norm, dims.heads(), Some(group_heads));
        attn.qk_norm = Some(qk_norm(first, dims));
        if first.variant.sparsity.is_some() {
            let gate = Linear::new(first, DType::Bf16, "attn.to_gate_compress", &[attn.out.inputs, dims.hidden_size]);
            // The norm writes only one quantised form. If the gate would need another than qkv's, it stays exact.
            let is_alike = (gate.quantisation, gate.nvfp4) == (attn.qkv.quantisation, attn.qkv.nvfp4);
            attn.coarse_gate = Some(if is_alike { gate } else { Linear { quantisation: None, nvfp4: None, ..gate } });
        }
        let norm = first.vector("norm2.weight", dims.hidden_size);
        Self { attn, mlp: Mlp::diffusers(second, DType::Bf16, norm, dims.ffn_dim) }
    }
}

fn qk_norm(w: &mut GroupBuilder, dims: &DitDims) -> Tensor {
    w.vectors(&["attn.norm_q.weight", "attn.norm_k.weight"], dims.attention_head_dim)
}
