//! Qwen3-VL's language model, up to the layer that H3 reads.

use super::attention::Method;
use super::block::plain_block;
use super::layer::{Layer, Mlp, NormWeights, SelfAttention};
use super::linear::Linear;
use super::stack::Stack;
use super::stored_rows::StoredRows;
use super::vision::Features;
use crate::DType::{Bf16, F32};
use crate::trace::Tracer;
use crate::weights::{Declared, GroupBuilder};
use crate::{Component, Elementwise, Input, Item, Model, Op, Output, Request, Shape, TEXT_LAYERS, Tensor, TextDims};

const PREFIX: &str = "model.language_model.";

pub fn encode(p: &mut Tracer, dims: &TextDims, request: &Request, features: Option<Features>) -> Tensor {
    let hidden = embed(p, dims, request, features);
    let stack = stack(p, dims, request);
    for index in 0..TEXT_LAYERS {
        let weights = declare_layer(p, dims, index);
        p.with(&weights, |p, w| plain_block(p, &stack, w, hidden));
        add_deepstack(p, request, features, index, hidden);
    }
    finish(p, hidden)
}

/// Encodes a batch's prompts into the spool. Each layer is applied to every take before the next one is read.
pub fn encode_all(p: &mut Tracer, model: &Model, takes: &[(u32, &Request)]) {
    let dims = &model.text_encoder;
    let features = |p: &mut Tracer, take, Request { conditions, .. }: &Request| {
        let shape = Some(Features::shape(p, &model.vision, conditions)).filter(|shape| shape.rows > 0)?;
        Some(Features::new(p.restore("features", take, Item::VisionFeatures, shape), conditions))
    };
    for &(take, request) in takes {
        p.take = Some(take);
        let features = features(p, take, request);
        let hidden = embed(p, dims, request, features);
        p.save(take, Item::TextHidden, hidden);
    }
    for index in 0..TEXT_LAYERS {
        let (weights, has_deepstack) =
            (declare_layer(p, dims, index), (index as usize) < model.vision.deepstack_visual_indexes.len());
        p.with(&weights, |p, w| {
            for &(take, request) in takes {
                p.take = Some(take);
                let (hidden, stack) = (restore_hidden(p, dims, request, take), stack(p, dims, request));
                plain_block(p, &stack, w, hidden);
                let features = has_deepstack.then(|| features(p, take, request)).flatten();
                add_deepstack(p, request, features, index, hidden);
                p.save(take, Item::TextHidden, hidden);
            }
        });
    }
}

/// Returns what [`encode`] would, from the result that [`encode_all`] left in the spool.
pub fn restore(p: &mut Tracer, dims: &TextDims, request: &Request, take: u32) -> Tensor {
    let hidden = restore_hidden(p, dims, request, take);
    finish(p, hidden)
}

fn restore_hidden(p: &mut Tracer, dims: &TextDims, request: &Request, take: u32) -> Tensor {
    p.restore("hidden", take, Item::TextHidden, Shape::dense(F32, request.tokens, dims.hidden_size))
}

fn embed(p: &mut Tracer, dims: &TextDims, request: &Request, features: Option<Features>) -> Tensor {
    let (dtype, prompt) = (p.target.float(Bf16), [p.take.unwrap_or(0), request.tokens]);
    let table = p.declare(Component::TextEncoder, PREFIX, |w| {
        StoredRows::token_rows(w, dtype, "embed_tokens", [dims.vocab_size, dims.hidden_size], prompt)
    });
    // A prompt is short, so its residual stream can stay f32 through fifty layers.
    let hidden = p.buffer("hidden", F32, request.tokens, dims.hidden_size);
    p.with(&table, |p, rows| rows.dequantise_into(p, hidden));
    if let Some(embeddings) = features.and_then(|features| features.part(0)) {
        into_blocks(p, request, embeddings, hidden, Elementwise::copy);
    }
    hidden
}

fn stack(p: &mut Tracer, dims: &TextDims, request: &Request) -> Stack {
    Stack {
        dtype: p.target.float(Bf16),
        heads: dims.heads(),
        norm_eps: dims.rms_norm_eps,
        qk_norm_eps: Some(dims.rms_norm_eps),
        rope: Some(p.upload("rope", Input::TextRope, F32, request.tokens, dims.head_dim)),
        attention: Method::Exact { causal: true, sequence_rows: request.tokens },
    }
}

fn declare_layer(p: &mut Tracer, dims: &TextDims, index: u32) -> Declared<Layer> {
    p.declare(Component::TextEncoder, format!("{PREFIX}layers.{index}."), |w| layer(w, dims))
}

fn add_deepstack(p: &mut Tracer, request: &Request, features: Option<Features>, layer: u32, hidden: Tensor) {
    if let Some(deepstack) = features.and_then(|features| features.part(1 + layer)) {
        into_blocks(p, request, deepstack, hidden, Elementwise::add);
    }
}

fn finish(p: &mut Tracer, hidden: Tensor) -> Tensor {
    p.push(Op::Download(Output::PromptEmbeds, hidden));
    p.copy("prompt_embeds", p.target.float(Bf16), hidden)
}

/// Copies or adds, as `how` says, the features of each picture or pair of frames to its tokens' rows of the prompt.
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
        attn: SelfAttention {
            norm: NormWeights::rms(w.vector("input_layernorm.weight", width)),
            qkv: Linear::stacked(w, Bf16, &qkv, &[width]),
            out: Linear::new(w, Bf16, "self_attn.o_proj", &[width, q]),
            qk_norm: Some(w.vectors(&["self_attn.q_norm.weight", "self_attn.k_norm.weight"], dims.head_dim)),
            group_heads: None,
            coarse_gate: None,
        },
        mlp: Mlp {
            norm: NormWeights::rms(w.vector("post_attention_layernorm.weight", width)),
            up: Linear::stacked(w, Bf16, &[("mlp.up_proj", ffn_width), ("mlp.gate_proj", ffn_width)], &[width]),
            down: Linear::new(w, Bf16, "mlp.down_proj", &[width, ffn_width]),
        },
    }
}
