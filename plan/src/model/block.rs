//! The pre-norm transformer layer. The vision tower, the text encoder, the refiner, the DiT and the video decoder all
//! use it, and differ only in which of its optional parts they have.

use super::attention::{Coarse, Method};
use super::layer::{Branch, Layer};
use super::linear::Linear;
use super::matmul::{Names, PreparedLinear, WEIGHT};
use crate::trace::Tracer;
use crate::{
    ActivationFn, Activations, AddNorm, DType, DitDims, Elementwise, Gated, Heads, Kernel, MatmulOutput, Norm,
    QkNormRope, Residual, Rope, SwiGlu, Tensor,
};
use std::ops::Range;

const NORMED: Names = ["normed", "normed_codes", "normed_scales"];
const HEADS_WEIGHT: Names = ["heads_weight", "heads_weight_codes", "heads_weight_scales"];
const WIDEN_WEIGHT: Names = ["widen_weight", "widen_weight_codes", "widen_weight_scales"];
const NARROW_WEIGHT: Names = ["narrow_weight", "narrow_weight_codes", "narrow_weight_scales"];
const INNER: Names = ["gated", "inner_codes", "inner_scales"];

/// What all the layers of one stack have in common.
#[derive(Clone, Copy)]
pub struct Stack {
    pub dtype: DType,
    pub heads: Heads,
    pub norm_eps: f32,
    /// `None` where q and k are rotated but not normalised.
    pub qk_norm_eps: Option<f32>,
    pub rope: Option<Tensor>,
    pub attention: Method,
}

/// AdaLN for one branch, with a row for each class of the rows that it acts on.
#[derive(Clone, Copy, Default)]
pub struct Modulation {
    pub shift: Option<Tensor>,
    pub scale: Option<Tensor>,
    pub gate: Option<Tensor>,
}

/// The residual stream. The step that adds a branch to it also normalises it for the next branch.
#[derive(Clone, Copy)]
pub struct Hidden {
    pub x: Tensor,
    normed: Activations<Tensor>,
    classes: Option<Tensor>,
}

/// A branch, and its AdaLN.
pub type Modulated<'a> = (&'a Branch, Modulation);

/// Takes `hidden` normalised for this layer, and leaves it so for `next`.
pub fn block(p: &mut Tracer, stack: &Stack, w: &Layer, hidden: Hidden, m: [Modulation; 2], next: Option<Modulated>) {
    let qkv = stack.project(p, w, hidden);
    let coarse = stack.attention.attend(p, qkv, stack.heads);
    let attended = qkv.col_block(0, w.attention.narrow.inputs);
    let (narrow, gate) =
        (w.attention.narrow.ready(p, HEADS_WEIGHT), w.attention.gate.as_ref().map(|gate| gate.ready(p, WEIGHT)));
    for rows in narrow.chunks(p, hidden.x) {
        let (hidden, coarse) = (hidden.rows(&rows), gate.as_ref().zip(coarse));
        let inner = gather_heads(p, attended, &rows, hidden, coarse, &w.attention.narrow);
        let matmul = narrow.matmul(p, "branch", inner, w.attention.narrow_bias);
        stack.add_norm(p, hidden, Some(Gated { matmul, gate: m[0].gate }), Some((&w.feed_forward, m[1])));
    }

    let (widen, narrow) = (w.feed_forward.widen.ready(p, WIDEN_WEIGHT), w.feed_forward.narrow.ready(p, NARROW_WEIGHT));
    for rows in widen.chunks(p, hidden.x) {
        let hidden = hidden.rows(&rows);
        let wide = widen.matmul(p, "wide", hidden.normed, w.feed_forward.widen_bias);
        let inner = activate(p, wide, &w.feed_forward.narrow);
        let matmul = narrow.matmul(p, "branch", inner, w.feed_forward.narrow_bias);
        stack.add_norm(p, hidden, Some(Gated { matmul, gate: m[1].gate }), next);
    }
}

/// A layer with no AdaLN, which shares no step with its neighbours.
pub fn plain_block(p: &mut Tracer, stack: &Stack, w: &Layer, x: Tensor) {
    let hidden = stack.begin(p, x, None, [w], Modulation::default());
    block(p, stack, w, hidden, Default::default(), None);
}

/// Some rows of the result of attention, with any coarse part added, in the form that `narrow` takes.
fn gather_heads(
    p: &mut Tracer,
    attended: Tensor,
    rows: &Range<u32>,
    hidden: Hidden,
    coarse: Option<(&PreparedLinear, Coarse)>,
    narrow: &Linear,
) -> Activations<Tensor> {
    let (x, classes) = (attended.rows(rows), coarse.map(|(_, coarse)| coarse.tile_of_row.rows(rows)));
    let branch = coarse.map(|(gate, coarse)| Gated {
        matmul: gate.matmul(p, "coarse_gate", hidden.normed, None),
        gate: Some(coarse.values),
    });
    if narrow.coding.is_none() {
        branch.inspect(|&branch| p.run(Kernel::Residual(Residual { x, branch, classes })));
        return Activations::plain(x);
    }
    let y = Activations::code_buffers(p, INNER, x.shape.rows, narrow);
    p.run(Kernel::AddNorm(AddNorm { branch, classes, ..AddNorm::convert(x, y) }));
    Activations { values: Some(x), ..y }
}

/// SwiGLU where the first product is twice as wide as the second takes, and otherwise GELU.
fn activate(p: &mut Tracer, x: MatmulOutput<Tensor>, narrow: &Linear) -> Activations<Tensor> {
    let y = Activations::buffers(p, INNER, x.values.shape.rows, [narrow]);
    p.run(match y.values.filter(|_| x.values.shape.cols == narrow.inputs) {
        Some(y) => Kernel::Elementwise(Elementwise {
            bias: x.bias,
            activation: ActivationFn::GeluTanh,
            ..Elementwise::copy(x.values, y)
        }),
        None => Kernel::SwiGlu(SwiGlu { x, y }),
    });
    y
}

pub fn rms_norm(p: &mut Tracer, y: Tensor, x: Tensor, weight: Tensor, eps: f32, m: Modulation) -> Tensor {
    let norm = Some(Norm { weight, scale: m.scale, shift: m.shift, centred: false, eps });
    p.run(Kernel::AddNorm(AddNorm { norm, ..AddNorm::convert(x, Activations::plain(y)) }));
    y
}

impl Hidden {
    pub fn rows(self, rows: &Range<u32>) -> Self {
        Self { x: self.x.rows(rows), normed: self.normed.rows(rows), classes: self.classes.map(|all| all.rows(rows)) }
    }
}

impl Stack {
    /// The DiT's blocks, and with no `rope` those of its refiner.
    pub fn dit(dims: &DitDims, dtype: DType, rope: Option<Tensor>, attention: Method) -> Self {
        Self {
            dtype,
            heads: dims.heads(),
            norm_eps: dims.norm_eps,
            qk_norm_eps: Some(dims.qk_norm_eps),
            rope,
            attention,
        }
    }

    /// Normalises `x` for the first of `layers`, whose AdaLN is `m`.
    pub fn begin<'a>(
        &self,
        p: &mut Tracer,
        x: Tensor,
        classes: Option<Tensor>,
        layers: impl IntoIterator<Item = &'a Layer>,
        m: Modulation,
    ) -> Hidden {
        let branches = Vec::from_iter(layers.into_iter().flat_map(|layer| [&layer.attention, &layer.feed_forward]));
        let normed =
            Activations::buffers(p, NORMED, x.shape.rows, branches.iter().flat_map(|branch| branch.consumers()));
        let hidden = Hidden { x, normed, classes };
        self.add_norm(p, hidden, None, Some((branches[0], m)));
        hidden
    }

    fn add_norm(&self, p: &mut Tracer, hidden: Hidden, branch: Option<Gated<Tensor>>, next: Option<Modulated>) {
        let Hidden { x, normed, classes } = hidden;
        if let Some((w, m)) = next {
            let (shift, centred) = (w.norm_bias.or(m.shift), w.norm_bias.is_some());
            let norm = Some(Norm { weight: w.norm, scale: m.scale, shift, centred, eps: self.norm_eps });
            p.run(Kernel::AddNorm(AddNorm { x, branch, norm, classes, y: normed.for_only(w.consumers()) }));
        } else if let Some(branch) = branch {
            p.run(Kernel::Residual(Residual { x, branch, classes }));
        }
    }

    /// Rows of `[q; k; v]` from one product, normalised and rotated.
    fn project(&self, p: &mut Tracer, w: &Layer, hidden: Hidden) -> Tensor {
        let (Self { heads, rope, .. }, bias) = (*self, w.attention.widen_bias);
        let widen = w.attention.widen.ready(p, WEIGHT);
        let all = p.buffer("qkv", self.dtype, hidden.x.shape.rows, w.attention.widen.outputs);
        for rows in widen.chunks(p, all) {
            let (qkv, x) = (all.rows(&rows), hidden.normed.rows(&rows));
            let source = (!widen.is_exact()).then(|| widen.matmul(p, "qkv_sums", x, None));
            if source.is_none() {
                widen.multiply(p, qkv, x.values.as_slice());
            }
            if let Some(eps) = self.qk_norm_eps {
                let (weights, first_position) = (w.qk_norm, rows.start);
                p.run(Kernel::QkNormRope(QkNormRope { qkv, source, bias, weights, rope, first_position, heads, eps }));
            } else if let Some(rope) = rope {
                p.run(Kernel::Rope(Rope { qkv, bias, rope: rope.rows(&rows) }));
            }
        }
        all
    }
}
