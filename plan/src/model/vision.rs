//! Qwen3-VL's vision tower, which turns pictures and pairs of frames into tokens for the language model.

use super::affine::{Affine, LayerNorm, rescale};
use super::attention::Method;
use super::block::plain_block;
use super::layer::{Layer, Mlp, NormWeights, SelfAttention};
use super::stack::Stack;
use crate::ActivationFn::{Gelu, Identity};
use crate::Component::TextEncoder;
use crate::DType::{Bf16, F32, I32, U8};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    Conditions, Elementwise, Footage, Input, Interpolate, Item, Kernel, Request, Shape, Tensor, VISION_PATCH_VALUES,
    VISION_PATCHES_PER_TOKEN, VisionDims,
};
use std::ops::Range;

const PREFIX: &str = "model.visual.";
const NORM_EPS: f32 = 1e-6;

/// The tower's result, in parts that each have a row for every vision token. The first part is the tokens' embeddings.
/// The others are the DeepStack features, which are added after the language model's first layers.
#[derive(Clone, Copy)]
pub struct Features {
    all: Tensor,
    tokens: u32,
}

impl Features {
    pub fn shape(p: &Tracer, dims: &VisionDims, conditions: &Conditions) -> Shape {
        let parts = 1 + dims.deepstack_visual_indexes.len() as u32;
        Shape::dense(p.target.float(Bf16), parts * Self::tokens(conditions), dims.out_hidden_size)
    }

    pub fn new(all: Tensor, conditions: &Conditions) -> Self {
        Self { all, tokens: Self::tokens(conditions) }
    }

    fn tokens(conditions: &Conditions) -> u32 {
        conditions.blocks().map(Footage::tokens_per_block).sum()
    }

    pub fn part(self, index: u32) -> Option<Tensor> {
        (index * self.tokens < self.all.shape.rows).then(|| self.all.row_block(index, self.tokens))
    }
}

/// The rows that hold the patches of one picture or clip.
struct Span {
    item: u32,
    rows: Range<u32>,
    block_rows: u32,
}

pub fn encode(p: &mut Tracer, dims: &VisionDims, conditions: &Conditions) -> Features {
    let (dtype, mut patches) = (p.target.float(Bf16), 0);
    let spans = Vec::from_iter(conditions.footage_in_prompt().map(|(item, footage)| {
        patches += footage.vision_patches();
        let block_rows = footage.tokens_per_block() * VISION_PATCHES_PER_TOKEN;
        Span { item, rows: patches - footage.vision_patches()..patches, block_rows }
    }));
    let (tokens, taps) = (patches / VISION_PATCHES_PER_TOKEN, &dims.deepstack_visual_indexes);
    let features = p.buffer("features", dtype, Features::shape(p, dims, conditions).rows, dims.out_hidden_size);
    let hidden = p.buffer("hidden", F32, patches, dims.hidden_size);
    embed(p, dims, &spans, hidden);
    let rope = p.upload("rope", Input::VisionRope, F32, patches, dims.heads().size);
    for index in 0..dims.depth {
        let weights = p.declare(TextEncoder, format!("{PREFIX}blocks.{index}."), |w| layer(w, dims));
        p.with(&weights, |p, w| {
            for Span { rows, block_rows, .. } in &spans {
                let (heads, rope) = (dims.heads(), Some(rope.rows(rows)));
                let attention = Method::Exact { causal: false, sequence_rows: *block_rows };
                let stack = Stack { dtype, heads, norm_eps: NORM_EPS, qk_norm_eps: None, rope, attention };
                plain_block(p, &stack, w, hidden.rows(rows));
            }
        });
        if let Some(tap) = taps.iter().position(|&layer| layer == index) {
            merge(
                p,
                &format!("deepstack_merger_list.{tap}"),
                hidden.reshape(tokens),
                features.row_block(1 + tap as u32, tokens),
            );
        }
    }
    merge(p, "merger", hidden, features.row_block(0, tokens));
    Features::new(features, conditions)
}

/// Runs the tower for each take. It is a fortieth of the text encoder, so it is simply read again each time.
pub fn encode_all(p: &mut Tracer, dims: &VisionDims, takes: &[(u32, &Request)]) {
    for &(take, request) in takes.iter().filter(|(_, request)| request.conditions.needs_vision()) {
        p.take = Some(take);
        let features = encode(p, dims, &request.conditions);
        p.save(take, Item::VisionFeatures, features.all);
    }
}

/// A learned grid of positions, stretched over each block, plus a projection of each patch's pixels.
fn embed(p: &mut Tracer, dims: &VisionDims, spans: &[Span], hidden: Tensor) {
    let weights = p.declare(TextEncoder, PREFIX, |w| {
        let positions = w.matrix(F32, "pos_embed.weight", &[dims.num_position_embeddings, dims.hidden_size]);
        let shape = [dims.hidden_size, 3, dims.temporal_patch_size, dims.patch_size, dims.patch_size];
        (positions, Affine::new(w, Bf16, "patch_embed.proj", &shape))
    });
    let indices = p.upload("position_sources", Input::VisionSources, I32, hidden.shape.rows, 4);
    let shares = p.upload("position_shares", Input::VisionShares, F32, hidden.shape.rows, 4);
    let levels = p.upload("levels", Input::VisionLevels, F32, 2, VISION_PATCH_VALUES);
    p.with(&weights, |p, (table, projection)| {
        p.run(Kernel::Interpolate(Interpolate { table: *table, indices, shares, y: hidden }));
        for Span { item, rows, .. } in spans {
            let pixels = p.upload("pixels", Input::Patches(*item), U8, rows.len() as u32, VISION_PATCH_VALUES);
            for chunk in p.chunks(pixels) {
                let patches = p.buffer_like("patches", p.target.float(Bf16), pixels.rows(&chunk));
                rescale(p, patches, pixels.rows(&chunk), levels);
                let x = hidden.rows(rows).rows(&chunk);
                let matmul = p.buffer_like("matmul", F32, x);
                projection.weight.multiply(p, matmul, patches);
                p.elementwise(Elementwise { bias: Some(projection.bias), ..Elementwise::add(matmul, x) });
            }
        }
    });
}

/// Merges every four patches into one token. The norm is over a row of `x`, which holds either one patch or all four.
fn merge(p: &mut Tracer, name: &str, x: Tensor, y: Tensor) {
    let (dtype, rows_per_token) = (y.shape.dtype, x.shape.rows / y.shape.rows);
    let width = rows_per_token * x.shape.cols;
    let weights = p.declare(TextEncoder, format!("{PREFIX}{name}."), |w| {
        let up = Affine::new(w, Bf16, "linear_fc1", &[width, width]);
        (
            LayerNorm::new(w, "norm", x.shape.cols, NORM_EPS),
            up,
            Affine::new(w, Bf16, "linear_fc2", &[y.shape.cols, width]),
        )
    });
    p.with(&weights, |p, (norm, up, down)| {
        for tokens in p.chunks(y) {
            let rows = x.rows(&(tokens.start * rows_per_token..tokens.end * rows_per_token));
            let merged = norm.apply(p, "merged", dtype, rows).reshape(tokens.len() as u32);
            let inner = p.buffer_like("merged_inner", dtype, merged);
            up.apply_into(p, inner, merged, Gelu);
            down.apply_into(p, y.rows(&tokens), inner, Identity);
        }
    });
}

fn layer(w: &mut GroupBuilder, dims: &VisionDims) -> Layer {
    let (width, ffn_width) = (dims.hidden_size, dims.intermediate_size);
    let norm = |w: &mut GroupBuilder, name| {
        let LayerNorm { weight, bias, .. } = LayerNorm::new(w, name, width, NORM_EPS);
        NormWeights { weight, bias: Some(bias) }
    };
    let linear = |w: &mut GroupBuilder, name, shape: [u32; 2]| Affine::new(w, Bf16, name, &shape).into_linear();
    Layer {
        attn: SelfAttention::new(
            norm(w, "norm1"),
            linear(w, "attn.qkv", [3 * width, width]),
            linear(w, "attn.proj", [width, width]),
        ),
        mlp: Mlp {
            norm: norm(w, "norm2"),
            up: linear(w, "mlp.linear_fc1", [ffn_width, width]),
            down: linear(w, "mlp.linear_fc2", [width, ffn_width]),
        },
    }
}
