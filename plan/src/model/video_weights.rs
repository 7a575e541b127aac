//! The weights of the video VAE's decoder, which the Sol decoder has too.

use super::affine::{Affine, LayerNorm};
use super::layer::{Layer, Modulation};
use crate::DType::{self, F16, F32};
use crate::geometry::{LATENT_FRAMES, LATENT_PIXELS};
use crate::trace::Tracer;
use crate::weights::{Declared, GroupBuilder};
use crate::{Component, MatmulPrecision, Tensor, VideoDims};

const BLOCKS: &str = "decoder.transformer_blocks";

/// The weights before and after the blocks.
pub struct Ends {
    pub post_quant: Affine,
    pub embed: Affine,
    /// All the register tokens, in one row.
    pub registers: Tensor,
    first_norms: Tensor,
    pub norm: LayerNorm,
    pub project: Affine,
}

/// A layer with biases, and the learned scale of each branch.
pub type ScaledLayer = (Layer, [Modulation; 2]);

/// Declares all the weights, and keeps the ends until the stage is over.
pub fn declare(p: &mut Tracer, dims: &VideoDims) -> (Ends, Vec<Declared<ScaledLayer>>) {
    let component = if p.variant.replacement_decoder.is_some() { Component::Decoder } else { Component::VideoVae };
    let dtype = p.target.float(F16);
    let ends = p.declare(component, "", |w| Ends::new(w, dims, dtype));
    let ends = p.keep(ends);
    let layers = Vec::from_iter((0..dims.decoder_num_layers).map(|index| {
        p.declare(component, format!("{BLOCKS}.{index}."), |w| layer(w, dims, dtype, ends.first_norms.row(index)))
    }));
    (ends, layers)
}

impl Ends {
    fn new(w: &mut GroupBuilder, dims: &VideoDims, dtype: DType) -> Self {
        let (channels, width) = (dims.latent_channels, dims.width());
        let patch_values = 3 * LATENT_FRAMES * LATENT_PIXELS * LATENT_PIXELS;
        Self {
            post_quant: Affine::new(w, F32, "post_quant_conv", &[channels, channels, 1, 1, 1]),
            embed: Affine::new(w, F32, "decoder.proj_in", &[width, channels]),
            registers: w.matrix(F32, "decoder.register_tokens", &[1, dims.decoder_num_register_tokens, width]),
            first_norms: Layer::first_norms(w, BLOCKS, dims.decoder_num_layers, width),
            norm: LayerNorm::new(w, "decoder.norm_out", width, dims.decoder_norm_eps),
            project: Affine::new(w, dtype, "decoder.proj_out", &[patch_values, width]),
        }
    }
}

fn layer(w: &mut GroupBuilder, dims: &VideoDims, dtype: DType, first_norm: Tensor) -> ScaledLayer {
    w.matmuls = match w.target.matmuls {
        _ if w.target.is_decoder_int8 => MatmulPrecision::Int8,
        MatmulPrecision::Exact => MatmulPrecision::Exact,
        _ => MatmulPrecision::Auto,
    };
    let (width, ffn_width) = (dims.width(), dims.width() * dims.decoder_ffn_mult);
    let mut layer = Layer::diffusers(w, dtype, first_norm, dims.heads(), ffn_width);
    let qkv_bias = w.vectors(&["attn.to_q.bias", "attn.to_k.bias", "attn.to_v.bias"], width);
    layer.attn.qkv.bias = Some(qkv_bias.reshape(1));
    layer.attn.out.bias = Some(w.vector("attn.to_out.0.bias", width));
    layer.mlp.up.bias = Some(w.vector("ff.net.0.proj.bias", 2 * ffn_width));
    layer.mlp.down.bias = Some(w.vector("ff.net.2.bias", width));
    (layer, ["scale1", "scale2"].map(|name| Modulation { gate: Some(w.vector(name, width)), ..Modulation::default() }))
}
