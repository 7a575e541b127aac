//! Qwen3-VL's language model, up to the layer that H3 reads.

use super::attention::Method;
use super::block::{Stack, plain_block};
use super::layer::{Branch, Layer};
use super::stored::{Projection, Slab};
use super::vision::Features;
use crate::DType::{Bf16, F32};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{Component, Elementwise, Input, Kernel, Op, Output, Request, TEXT_LAYERS, Tensor, TextDims};

const PREFIX: &str = "model.language_model.";

pub fn encode(p: &mut Tracer, dims: &TextDims, request: &Request, features: Option<&Features>) -> Tensor {
    let (dtype, tokens) = (p.target.float(Bf16), request.tokens);
    let embeddings = p.declare(Component::TextEncoder, PREFIX, |w| {
        Slab::token_rows(w, dtype, "embed_tokens", [dims.vocab_size, dims.hidden_size], [0, tokens])
    });
    // A prompt is short, so its residual stream can stay f32 through fifty layers.
    let hidden = p.buffer("hidden", F32, tokens, dims.hidden_size);
    p.with(&embeddings, |p, rows| p.run(Kernel::Widen(rows.widen_into(hidden))));

    if let Some(features) = features {
        into_blocks(p, request, features.embeddings, hidden, Elementwise::copy);
    }

    let stack = Stack {
        dtype,
        heads: dims.heads(),
        norm_eps: dims.rms_norm_eps,
        qk_norm_eps: Some(dims.rms_norm_eps),
        rope: Some(p.upload("rope", Input::TextRope, F32, tokens, dims.head_dim)),
        attention: Method::Exact { causal: true, sequence_rows: tokens },
    };
    for index in 0..TEXT_LAYERS {
        let weights = p.declare(Component::TextEncoder, format!("{PREFIX}layers.{index}."), |w| layer(w, dims));
        p.with(&weights, |p, w| plain_block(p, &stack, w, hidden));
        if let Some(&deepstack) = features.and_then(|features| features.deepstack.get(index as usize)) {
            into_blocks(p, request, deepstack, hidden, Elementwise::add);
        }
    }
    p.push(Op::Download(Output::PromptEmbeds, hidden));
    p.copy("prompt_embeds", dtype, hidden)
}

/// Applies `how` from the rows of each vision block to that block's place in the prompt.
fn into_blocks(
    p: &mut Tracer,
    request: &Request,
    from: Tensor,
    hidden: Tensor,
    how: fn(Tensor, Tensor) -> Elementwise<Tensor>,
) {
    let mut first = 0;
    for (footage, &start) in request.conditions.blocks().zip(&request.conditions.block_starts) {
        let count = footage.tokens_per_block();
        p.elementwise(how(from.rows(&(first..first + count)), hidden.rows(&(start..start + count))));
        first += count;
    }
}

fn layer(w: &mut GroupBuilder, dims: &TextDims) -> Layer {
    let (width, ffn_width) = (dims.hidden_size, dims.intermediate_size);
    let (q, kv) = (dims.num_attention_heads * dims.head_dim, dims.num_key_value_heads * dims.head_dim);
    let qkv = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
    Layer {
        attention: Branch::new(
            w.vector("input_layernorm.weight", width),
            Projection::stacked(w, Bf16, &qkv, &[width]),
            Projection::new(w, Bf16, "self_attn.o_proj", &[width, q]),
        ),
        qk_norm: Some(w.vectors(&["self_attn.q_norm.weight", "self_attn.k_norm.weight"], dims.head_dim)),
        feed_forward: Branch::new(
            w.vector("post_attention_layernorm.weight", width),
            Projection::stacked(w, Bf16, &[("mlp.up_proj", ffn_width), ("mlp.gate_proj", ffn_width)], &[width]),
            Projection::new(w, Bf16, "mlp.down_proj", &[width, ffn_width]),
        ),
    }
}
