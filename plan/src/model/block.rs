//! The pre-norm transformer block. The vision tower, the text encoder, the refiner, the DiT and the video decoder all
//! use it, and differ only in which of its optional parts they have.
//!
//! It differs from the textbook form in two ways. Matmuls go over the rows in chunks, so that their outputs are never
//! whole. And the kernel that adds a branch to the residual stream also applies the next branch's norm, which saves a
//! pass over the sequence.

use super::activations::{BufferNames, buffer_names};
use super::attention::Attended;
use super::layer::{Layer, Mlp, Modulation, PreNorm};
use super::linear::Linear;
use super::matmul::PreparedLinear;
use super::prepare::{WEIGHT, WeightNames, weight_names};
use super::self_attention::attend;
use super::stack::{Hidden, Stack, chunks};
use crate::trace::Tracer;
use crate::{ActivationFn, Activations, AddNorm, Elementwise, Gated, Kernel, Residual, SwiGlu, Tensor};

const OUT_WEIGHT: WeightNames = weight_names!("out_weight");
const UP_WEIGHT: WeightNames = weight_names!("up_weight");
const DOWN_WEIGHT: WeightNames = weight_names!("down_weight");
/// The input of `out` and of `down`.
const INNER: BufferNames = buffer_names!("inner");

/// Records one transformer block. `stream` arrives with this block's first norm applied, and leaves with the `next`
/// block's applied.
pub fn block(p: &mut Tracer, stack: &Stack, w: &Layer, stream: &[Hidden], m: [Modulation; 2], next: Option<PreNorm>) {
    let attended = attend(p, stack, &w.attn, stream);
    add_attention(p, stack, w, stream, attended, m);
    mlp_half(p, stack, &w.mlp, stream, m[1], next);
}

/// Adds attention's branch to the stream, and applies the MLP's norm.
pub fn add_attention(
    p: &mut Tracer,
    stack: &Stack,
    w: &Layer,
    stream: &[Hidden],
    attended: Attended,
    m: [Modulation; 2],
) {
    let out = w.attn.out.prepare(p, OUT_WEIGHT);
    let coarse_gate = w.attn.coarse_gate.as_ref().map(|gate| gate.prepare(p, WEIGHT));
    for (rows, hidden) in chunks(p, stream, p.target.chunk_rows) {
        let x = merge_heads(p, attended.rows(&rows), coarse_gate.as_ref(), hidden, &w.attn.out);
        let x = out.forward(p, "branch", x);
        stack.add_norm(p, hidden, Gated { matmul: x, gate: m[0].gate }, Some(w.mlp.pre_norm(m[1])));
    }
}

pub fn mlp_half(p: &mut Tracer, stack: &Stack, w: &Mlp, stream: &[Hidden], m: Modulation, next: Option<PreNorm>) {
    let (up, down) = (w.up.prepare(p, UP_WEIGHT), w.down.prepare(p, DOWN_WEIGHT));
    for (_, hidden) in chunks(p, stream, p.target.chunk_rows) {
        let x = up_and_activate(p, w, &up, hidden);
        let x = down.forward(p, "branch", x);
        stack.add_norm(p, hidden, Gated { matmul: x, gate: m.gate }, next);
    }
}

/// A block with no AdaLN, which applies its own first norm.
pub fn plain_block(p: &mut Tracer, stack: &Stack, w: &Layer, x: Tensor) {
    let hidden = stack.begin(p, x, [w]);
    block(p, stack, w, &[hidden], Default::default(), None);
}

/// Turns attention's result into the input of `out`: adds FastH3's gated coarse term if the model has one.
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
    input_for(p, out, hidden, x, branch, classes)
}

/// The first half of an MLP. It uses SwiGLU if `up` has twice as many outputs as `down` has inputs, and otherwise GELU.
fn up_and_activate(p: &mut Tracer, mlp: &Mlp, up: &PreparedLinear, hidden: Hidden) -> Activations<Tensor> {
    if let Some(x) = up.forward_with_swiglu(p, INNER[hidden.precision as usize].floats, hidden.normed) {
        return input_for(p, &mlp.down, hidden, x, None, None);
    }
    let x = up.forward(p, "up", hidden.normed);
    let y = Activations::buffers(p, INNER, x.values.shape.rows, hidden.precision, [&mlp.down]);
    p.run(match y.values {
        Some(y) if mlp.up.outputs == mlp.down.inputs => Kernel::Elementwise(Elementwise {
            bias: x.bias,
            activation: ActivationFn::GeluTanh,
            ..Elementwise::copy(x.values, y)
        }),
        _ => Kernel::SwiGlu(SwiGlu { x, y }),
    });
    y
}

/// Adds any `branch` to `x`, and quantises it if `consumer` is a quantised matmul. That takes a kernel of its own,
/// because a row's scale depends on all of its columns.
fn input_for(
    p: &mut Tracer,
    consumer: &Linear,
    Hidden { precision, .. }: Hidden,
    x: Tensor,
    branch: Option<Gated<Tensor>>,
    classes: Option<Tensor>,
) -> Activations<Tensor> {
    let form = consumer.quantisation_for(precision);
    if form.is_none() {
        if let Some(branch) = branch {
            p.run(Kernel::Residual(Residual { x, branch, classes }));
        }
        return Activations::plain(x);
    }
    let y = Activations::quantised_buffers(p, INNER[precision as usize], [x.shape.rows, consumer.inputs], form);
    p.run(Kernel::AddNorm(AddNorm { branch, classes, ..AddNorm::convert(x, y) }));
    Activations { values: Some(x), ..y }
}
