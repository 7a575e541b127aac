//! The pre-norm transformer block. The vision tower, the text encoder, the refiner, the DiT and the video decoder all
//! use it, and differ only in which of its optional parts they have.
//!
//! It differs from the textbook form in two ways. Matmuls go over the rows in chunks, so that their outputs are never
//! whole. And the kernel that adds a branch to the residual stream also applies the next branch's norm, which saves a
//! pass over the sequence.

use super::activations::{BufferNames, buffer_names};
use super::attention::Attended;
use super::layer::{Layer, Mlp, Modulation, PreNorm, SelfAttention};
use super::linear::{Linear, RowPrecision};
use super::matmul::{PreparedLinear, WEIGHT};
use super::stack::{Hidden, Stack, chunks};
use crate::trace::Tracer;
use crate::{
    ActivationFn, Activations, AddNorm, Elementwise, Gated, Kernel, MatmulOutput, QkNormRope, Residual, Rope, SwiGlu,
    Tensor,
};

const OUT_WEIGHT: BufferNames = buffer_names!("out_weight");
const UP_WEIGHT: BufferNames = buffer_names!("up_weight");
const DOWN_WEIGHT: BufferNames = buffer_names!("down_weight");
/// The input of `out` and of `down`.
const INNER: BufferNames = buffer_names!("inner");

/// `stream` arrives with this block's first norm applied, and leaves with the `next` block's applied.
pub fn block(p: &mut Tracer, stack: &Stack, w: &Layer, stream: &[Hidden], m: [Modulation; 2], next: Option<PreNorm>) {
    let qkv = project_qkv(p, stack, &w.attn, stream);
    let attended = stack.attention.attend(p, qkv, stack.heads);
    let out = w.attn.out.prepare(p, OUT_WEIGHT);
    let coarse_gate = w.attn.coarse_gate.as_ref().map(|gate| gate.prepare(p, WEIGHT));
    for (rows, hidden) in chunks(p, stream, &out) {
        let x = merge_heads(p, attended.rows(&rows), coarse_gate.as_ref(), hidden, &w.attn.out);
        let x = out.forward(p, "branch", x);
        stack.add_norm(p, hidden, Gated { matmul: x, gate: m[0].gate }, Some(w.mlp.pre_norm(m[1])));
    }

    let (up, down) = (w.mlp.up.prepare(p, UP_WEIGHT), w.mlp.down.prepare(p, DOWN_WEIGHT));
    for (_, hidden) in chunks(p, stream, &up) {
        let x = up.forward(p, "up", hidden.normed);
        let x = activate(p, &w.mlp, x, hidden.precision);
        let x = down.forward(p, "branch", x);
        stack.add_norm(p, hidden, Gated { matmul: x, gate: m[1].gate }, next);
    }
}

/// A block with no AdaLN, which applies its own first norm.
pub fn plain_block(p: &mut Tracer, stack: &Stack, w: &Layer, x: Tensor) {
    let hidden = stack.begin(p, x, [w]);
    block(p, stack, w, &[hidden], Default::default(), None);
}

/// Computes the rows of `[q; k; v]` with one matmul, then normalises and rotates q and k.
fn project_qkv(p: &mut Tracer, stack: &Stack, w: &SelfAttention, stream: &[Hidden]) -> Tensor {
    let (Stack { heads, rope, .. }, bias) = (*stack, w.qkv.bias);
    let linear = w.qkv.prepare(p, WEIGHT);
    let all = p.buffer("qkv", stack.dtype, stream.iter().map(|segment| segment.x.shape.rows).sum(), w.qkv.outputs);
    for (rows, hidden) in chunks(p, stream, &linear) {
        let (qkv, x) = (all.rows(&rows), hidden.normed);
        // An exact matmul writes straight into place. A quantised one leaves sums, which the next kernel scales.
        let source = if w.qkv.quantisation_for(hidden.precision).is_none() {
            linear.multiply(p, qkv, x.values.as_slice());
            None
        } else {
            Some(MatmulOutput { bias: None, ..linear.forward(p, "qkv_sums", x) })
        };
        if let Some(eps) = stack.qk_norm_eps {
            let (weights, first_position) = (w.qk_norm, rows.start);
            p.run(Kernel::QkNormRope(QkNormRope { qkv, source, bias, weights, rope, first_position, heads, eps }));
        } else if let Some(rope) = rope {
            p.run(Kernel::Rope(Rope { qkv, bias, rope: rope.rows(&rows) }));
        }
    }
    all
}

/// Turns attention's result into the input of `out`: adds FastH3's gated coarse term if the model has one, and
/// quantises the rows if `out` is a quantised matmul.
fn merge_heads(
    p: &mut Tracer,
    Attended { values: x, coarse }: Attended,
    coarse_gate: Option<&PreparedLinear>,
    hidden: Hidden,
    out: &Linear,
) -> Activations<Tensor> {
    let classes = coarse.map(|coarse| coarse.tile_of_row);
    let branch = coarse_gate.zip(coarse).map(|(gate, coarse)| Gated {
        matmul: gate.forward(p, "coarse_gate", hidden.normed),
        gate: Some(coarse.values),
    });
    let form = out.quantisation_for(hidden.precision);
    if form.is_none() {
        branch.inspect(|&branch| p.run(Kernel::Residual(Residual { x, branch, classes })));
        return Activations::plain(x);
    }
    let y = Activations::quantised_buffers(p, INNER[hidden.precision as usize], [x.shape.rows, out.inputs], form);
    p.run(Kernel::AddNorm(AddNorm { branch, classes, ..AddNorm::convert(x, y) }));
    Activations { values: Some(x), ..y }
}

/// An MLP whose `up` is twice as wide as its `down` takes uses SwiGLU. Any other uses GELU.
fn activate(p: &mut Tracer, mlp: &Mlp, x: MatmulOutput<Tensor>, precision: RowPrecision) -> Activations<Tensor> {
    let y = Activations::buffers(p, INNER, x.values.shape.rows, precision, [&mlp.down]);
    p.run(match y.values.filter(|_| mlp.up.outputs == mlp.down.inputs) {
        Some(y) => Kernel::Elementwise(Elementwise {
            bias: x.bias,
            activation: ActivationFn::GeluTanh,
            ..Elementwise::copy(x.values, y)
        }),
        None => Kernel::SwiGlu(SwiGlu { x, y }),
    });
    y
}
