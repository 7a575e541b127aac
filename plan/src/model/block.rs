//! The pre-norm transformer layer. The vision tower, the text encoder, the refiner, the DiT and the video decoder all
//! use it, and differ only in which of its optional parts they have.

use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    Activation, Attention, DType, DitDims, Elementwise, Heads, Kernel, Norm, QkNormRope, Residual, Rope, SwiGlu, Tensor,
};
use std::ops::Range;

/// What all the layers of one stack have in common.
#[derive(Clone, Copy)]
pub struct Stack {
    pub dtype: DType,
    pub heads: Heads,
    pub norm_eps: f32,
    /// `None` where q and k are rotated but not normalised.
    pub qk_norm_eps: Option<f32>,
    pub rope: Option<Tensor>,
    pub causal: bool,
    /// Attention stays within runs of this many rows.
    pub sequence_rows: u32,
}

/// One half of a layer: a norm, a product that widens and a product that narrows.
pub struct Branch {
    pub norm: Tensor,
    /// With one, the norm is a layer norm.
    pub norm_bias: Option<Tensor>,
    pub widen: Tensor,
    pub widen_bias: Option<Tensor>,
    pub narrow: Tensor,
    pub narrow_bias: Option<Tensor>,
}

pub struct Layer {
    pub attention: Branch,
    pub qk_norm: Option<Tensor>,
    pub feed_forward: Branch,
}

/// AdaLN for one branch, with a row for each class of the rows that it acts on.
#[derive(Clone, Copy, Default)]
pub struct Modulation {
    pub shift: Option<Tensor>,
    pub scale: Option<Tensor>,
    pub gate: Option<Tensor>,
    pub classes: Option<Tensor>,
}

impl Modulation {
    fn rows(self, rows: &Range<u32>) -> Self {
        Self { classes: self.classes.map(|classes| classes.rows(rows)), ..self }
    }
}

/// Updates the residual stream `x` in place.
pub fn block(p: &mut Tracer, stack: &Stack, w: &Layer, x: Tensor, modulation: [Modulation; 2]) {
    let (branch, m) = (&w.attention, modulation[0]);
    let qkv = p.buffer("qkv", stack.dtype, x.shape.rows, branch.widen.shape.rows);
    for rows in p.chunks(x) {
        let normed = stack.norm(p, x.rows(&rows), branch, m.rows(&rows));
        p.linear_into(qkv.rows(&rows), normed, branch.widen);
    }
    let attended = stack.attend(p, qkv, w);
    for rows in p.chunks(x) {
        add_branch(p, x.rows(&rows), attended.rows(&rows), branch, m.rows(&rows));
    }

    let (branch, m) = (&w.feed_forward, modulation[1]);
    for rows in p.chunks(x) {
        let normed = stack.norm(p, x.rows(&rows), branch, m.rows(&rows));
        let wide = p.linear("wide", normed, branch.widen);
        let gated = activate(p, wide, branch);
        add_branch(p, x.rows(&rows), gated, branch, m.rows(&rows));
    }
}

/// SwiGLU where the first product is twice as wide as the second takes, and otherwise GELU.
fn activate(p: &mut Tracer, x: Tensor, w: &Branch) -> Tensor {
    let (y, bias) = (p.buffer("gated", x.shape.dtype, x.shape.rows, w.narrow.shape.cols), w.widen_bias);
    p.run(if x.shape.cols == 2 * y.shape.cols {
        Kernel::SwiGlu(SwiGlu { x, bias, y })
    } else {
        Kernel::Elementwise(Elementwise { bias, activation: Activation::GeluTanh, ..Elementwise::copy(x, y) })
    });
    y
}

fn add_branch(p: &mut Tracer, x: Tensor, inner: Tensor, w: &Branch, m: Modulation) {
    let branch = p.linear("branch", inner, w.narrow);
    p.run(Kernel::Residual(Residual { x, branch, bias: w.narrow_bias, gate: m.gate, classes: m.classes }));
}

pub fn rms_norm(x: Tensor, weight: Tensor, y: Tensor, eps: f32, m: Modulation) -> Norm<Tensor> {
    Norm { x, weight, scale: m.scale, shift: m.shift, classes: m.classes, y, centred: false, eps }
}

impl Stack {
    /// The DiT's blocks, and with no `rope` those of its refiner.
    pub fn dit(dims: &DitDims, x: Tensor, rope: Option<Tensor>) -> Self {
        Self {
            dtype: x.shape.dtype,
            heads: dims.heads(),
            norm_eps: dims.norm_eps,
            qk_norm_eps: Some(dims.qk_norm_eps),
            rope,
            causal: false,
            sequence_rows: x.shape.rows,
        }
    }

    fn norm(&self, p: &mut Tracer, x: Tensor, w: &Branch, m: Modulation) -> Tensor {
        let normed = p.buffer_like("normed", self.dtype, x);
        let norm = rms_norm(x, w.norm, normed, self.norm_eps, m);
        p.run(Kernel::Norm(Norm { shift: w.norm_bias.or(m.shift), centred: w.norm_bias.is_some(), ..norm }));
        normed
    }

    fn attend(&self, p: &mut Tracer, qkv: Tensor, w: &Layer) -> Tensor {
        let (Self { heads, rope, causal, .. }, bias) = (*self, w.attention.widen_bias);
        if let Some(eps) = self.qk_norm_eps {
            p.run(Kernel::QkNormRope(QkNormRope { qkv, bias, weights: w.qk_norm, rope, heads, eps }));
        } else if let Some(rope) = rope {
            p.run(Kernel::Rope(Rope { qkv, bias, rope }));
        }
        p.run(Kernel::Attention(Attention { qkv, heads, sequences: qkv.shape.rows / self.sequence_rows, causal }));
        qkv.cols(&(0..heads.query * heads.size))
    }
}

impl Branch {
    pub fn new(norm: Tensor, widen: Tensor, narrow: Tensor) -> Self {
        Self { norm, norm_bias: None, widen, widen_bias: None, narrow, narrow_bias: None }
    }
}

impl Layer {
    /// The matrices and norms of a layer as diffusers names them.
    pub fn diffusers(w: &mut GroupBuilder, dtype: DType, width: u32, heads: Heads, ffn_width: u32) -> Self {
        let inner = heads.query * heads.size;
        let qkv = [("attn.to_q.weight", inner), ("attn.to_k.weight", inner), ("attn.to_v.weight", inner)];
        Self {
            attention: Branch::new(
                w.vector("norm1.weight", width),
                w.stacked(dtype, &qkv, width),
                w.matrix(dtype, "attn.to_out.0.weight", &[width, inner]),
            ),
            qk_norm: None,
            feed_forward: Branch::new(
                w.vector("norm2.weight", width),
                w.matrix(dtype, "ff.net.0.proj.weight", &[2 * ffn_width, width]),
                w.matrix(dtype, "ff.net.2.weight", &[width, ffn_width]),
            ),
        }
    }

    pub fn dit(w: &mut GroupBuilder, dims: &DitDims) -> Self {
        let qk_norm = Some(w.vectors(&["attn.norm_q.weight", "attn.norm_k.weight"], dims.attention_head_dim));
        Self { qk_norm, ..Self::diffusers(w, DType::Bf16, dims.hidden_size, dims.heads(), dims.ffn_dim) }
    }
}
