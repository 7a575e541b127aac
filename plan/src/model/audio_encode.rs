//! From sounds to rows of the packed sequence: a strided CNN, one causal attention layer, and the posterior's mean.

use super::affine::{Affine, LayerNorm, rescale};
use super::conv1d::Conv;
use super::linear::Linear;
use crate::Component::AudioVae;
use crate::DType::{self, F32};
use crate::trace::Tracer;
use crate::weights::{Declared, GroupBuilder};
use crate::{
    AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, ActivationFn, Attention, AudioDims, Conditions, Elementwise, Heads, Input,
    Kernel, Snake, Tensor,
};

/// The taps of the first convolution and of the dilated ones. The reference fixes this and the next two in code,
/// not in its configuration.
const TAPS: u32 = 7;
const DILATIONS: [u32; 3] = [1, 3, 9];
const NORM_EPS: f32 = 1e-5;

/// An activation, and the convolution after it.
struct SnakeConv {
    alpha: Tensor,
    conv: Conv,
}

struct Level {
    units: [[SnakeConv; 2]; DILATIONS.len()],
    downsample: SnakeConv,
}

/// Projects the CNN's output down to the latent channels.
struct LatentHead {
    norms: [LayerNorm; 4],
    skip: Affine,
    qkv: Affine,
    attended: Affine,
    mlp: [Affine; 3],
    mean: Affine,
}

/// The rows of all the sounds, one after another. `operands` is the type in which the convolutions multiply.
pub fn encode(p: &mut Tracer, dims: &AudioDims, conditions: &Conditions, operands: DType) -> Tensor {
    let (rates, mut width) = (&dims.encoder.encoder_rates, dims.encoder.encoder_dim);
    let first = p.declare(AudioVae, "", |w| Conv::new(w, "encoder.block.0", [width, 1, TAPS], 1));
    let levels: Vec<Declared<Level>> = Vec::from_iter((1..).zip(rates).map(|(index, &rate)| {
        width *= 2;
        p.declare(AudioVae, format!("encoder.block.{index}.block."), |w| Level::new(w, width / 2, rate))
    }));
    let last = p.declare(AudioVae, "encoder.block.", |w| {
        SnakeConv::new(w, "", rates.len() + 1, width, |w, name| Conv::new(w, name, [dims.latent_dim, width, 3], 1))
    });
    let head = p.declare(AudioVae, "", |w| LatentHead::new(w, dims));
    let normalisation = p.upload("normalisation", Input::AudioNormalisation, F32, 2, dims.latent_channels);
    let pooling = p.upload("pooling", Input::AudioPooling, F32, dims.latent_channels, dims.latent_dim);

    let (all, mut start) = (p.buffer("rows", F32, conditions.sound_rows(), dims.latent_channels), 0);
    for (item, condition) in (0..).zip(&conditions.items).filter(|(_, condition)| condition.sound_latents > 0) {
        let (used, encoded) = (condition.sound_latents, condition.encoded_sound_latents());
        let samples = p.upload("samples", Input::Sound(item), F32, AUDIO_CHANNELS * encoded * AUDIO_HOP_SAMPLES, 1);
        let mut x = p.with(&first, |p, conv| conv.apply(p, "state", samples, operands));
        for level in &levels {
            x = p.with(level, |p, level| level.apply(p, x, operands));
        }
        let x = p.with(&last, |p, conv| conv.apply(p, "inner", x, operands));
        let mean = p.with(&head, |p, head| head.apply(p, dims, x, pooling));
        for channel in 0..AUDIO_CHANNELS {
            let x = mean.row_block(channel, encoded).rows(&(0..used));
            rescale(p, all.rows(&(start..start + used)), x, normalisation);
            start += used;
        }
    }
    all
}

impl SnakeConv {
    /// Entries `index` and `index + 1` of a sequence of modules.
    fn new(
        w: &mut GroupBuilder,
        prefix: &str,
        index: usize,
        width: u32,
        conv: impl FnOnce(&mut GroupBuilder, &str) -> Conv,
    ) -> Self {
        Self {
            alpha: w.matrix(F32, &format!("{prefix}{index}.alpha"), &[1, width, 1]),
            conv: conv(w, &format!("{prefix}{}", index + 1)),
        }
    }

    fn apply(&self, p: &mut Tracer, name: &'static str, x: Tensor, operands: DType) -> Tensor {
        let y = p.buffer_like("activated", F32, x);
        p.run(Kernel::Snake(Snake { x, alpha: self.alpha, y }));
        self.conv.apply(p, name, y, operands)
    }
}

impl Level {
    fn new(w: &mut GroupBuilder, width: u32, rate: u32) -> Self {
        let units = std::array::from_fn(|unit| {
            [(0, TAPS, DILATIONS[unit]), (2, 1, 1)].map(|(index, taps, dilation)| {
                SnakeConv::new(w, &format!("{unit}.block."), index, width, |w, name| {
                    Conv::new(w, name, [width, width, taps], dilation)
                })
            })
        });
        let strided = |w: &mut GroupBuilder, name: &str| Conv::strided(w, name, [2 * width, width, 2 * rate], rate);
        Self { units, downsample: SnakeConv::new(w, "", DILATIONS.len(), width, strided) }
    }

    fn apply(&self, p: &mut Tracer, x: Tensor, operands: DType) -> Tensor {
        for convs in &self.units {
            let branch = convs.iter().fold(x, |x, conv| conv.apply(p, "inner", x, operands));
            p.elementwise(Elementwise::add(branch, x));
        }
        self.downsample.apply(p, "state", x, operands)
    }
}

impl LatentHead {
    fn new(w: &mut GroupBuilder, dims: &AudioDims) -> Self {
        let (width, channels) = (dims.latent_dim, dims.latent_channels);
        let mut affine = |name: &str, shape: [u32; 2]| Affine::new(w, F32, &format!("pre_block.{name}"), &shape);
        let (skip, attended) = (affine("proj", [channels, width]), affine("attn.proj", [channels, channels]));
        let mlp = [
            affine("mlp.w0", [2 * channels, channels]),
            affine("mlp.w1", [2 * channels, channels]),
            affine("mlp.w2", [channels, 2 * channels]),
        ];
        let biases = ["pre_block.attn.q_bias", "pre_block.attn.zero_k_bias", "pre_block.attn.v_bias"];
        let qkv = Affine {
            weight: Linear::new(w, F32, "pre_block.attn.qkv", &[3 * width, width]),
            bias: w.vectors(&biases, width).reshape(1),
        };
        let norms = [("norm3", width), ("norm1", width), ("norm2", channels), ("mlp.norm", channels)]
            .map(|(name, width)| LayerNorm::new(w, &format!("pre_block.{name}"), width, NORM_EPS));
        Self { norms, skip, qkv, attended, mlp, mean: Affine::new(w, F32, "mean_proj", &[channels, channels, 1]) }
    }

    fn apply(&self, p: &mut Tracer, dims: &AudioDims, x: Tensor, pooling: Tensor) -> Tensor {
        let [skip_norm, attention_norm, outer_norm, inner_norm] = &self.norms;
        let normed = skip_norm.apply(p, "normed", F32, x);
        let hidden = self.skip.apply(p, "hidden", normed);

        let normed = attention_norm.apply(p, "normed", F32, x);
        let (qkv, count) = (self.qkv.apply(p, "qkv", normed), dims.encoder.num_attention_heads);
        let heads = Heads { query: count, key_value: count, size: dims.latent_dim / count };
        p.run(Attention { qkv, heads, sequences: AUDIO_CHANNELS, causal: true }.into());
        let pooled = p.matmul("pooled", qkv.col_block(0, dims.latent_dim), pooling);
        let branch = self.attended.apply(p, "branch", pooled);
        p.elementwise(Elementwise::add(branch, hidden));

        let normed = outer_norm.apply(p, "pooled", F32, hidden);
        let normed = inner_norm.apply(p, "normed", F32, normed);
        let [to_gate, to_value, down] = &self.mlp;
        let value = to_value.apply(p, "value", normed);
        let (gate, gated) = (p.buffer_like("gate", F32, value), p.buffer_like("gated", F32, value));
        to_gate.apply_into(p, gate, normed, ActivationFn::GeluTanh);
        p.elementwise(Elementwise { scale: Some(gate), ..Elementwise::copy(value, gated) });
        let branch = down.apply(p, "branch", gated);
        p.elementwise(Elementwise::add(branch, hidden));
        self.mean.apply(p, "branch", hidden)
    }
}
