//! The dimensions that only a request with pictures, clips or sounds uses. Other requests do not need them to be
//! present, so they are checked apart.

use crate::dims::{Checked, count, positive, product, require, width};
use crate::{AUDIO_HOP_SAMPLES, AudioDims, Component, Heads, Model, VideoDims};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct VisionDims {
    pub depth: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_heads: u32,
    pub out_hidden_size: u32,
    pub num_position_embeddings: u32,
    /// The layers whose outputs are also added to the language model's first layers.
    pub deepstack_visual_indexes: Vec<u32>,
    pub patch_size: u32,
    pub temporal_patch_size: u32,
    pub spatial_merge_size: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct VideoEncoderDims {
    pub block_out_channels: Vec<u32>,
    pub layers_per_block: u32,
    pub norm_num_groups: u32,
    pub norm_eps: f32,
    pub spatial_padding_mode: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct AudioEncoderDims {
    pub encoder_dim: u32,
    pub encoder_rates: Vec<u32>,
    pub num_attention_heads: u32,
}

impl Model {
    /// Like [`Model::check`], for the parts that read the inputs.
    pub fn check_encoders(&self) -> Result<(), (Component, String)> {
        self.vision
            .check(self)
            .map_err(|problem| (Component::TextEncoder, format!("in `vision_config`, {problem}")))?;
        self.vae.encoder.check(&self.vae).map_err(|problem| (Component::VideoVae, problem))?;
        self.audio_vae.encoder.check(&self.audio_vae).map_err(|problem| (Component::AudioVae, problem))
    }
}

impl VisionDims {
    pub fn heads(&self) -> Heads {
        Heads { query: self.num_heads, key_value: self.num_heads, size: self.hidden_size / self.num_heads }
    }

    fn check(&self, model: &Model) -> Checked {
        count("depth", self.depth, 256)?;
        count("num_heads", self.num_heads, 64)?;
        require([64, 72, 128].contains(&self.heads().size), "hidden_size", "give heads of 64, 72 or 128")?;
        require(self.hidden_size.is_multiple_of(self.num_heads), "num_heads", "divide `hidden_size`")?;
        width("intermediate_size", self.intermediate_size)?;
        require(
            self.out_hidden_size == model.text_encoder.hidden_size,
            "out_hidden_size",
            "equal the text encoder's width",
        )?;
        count("num_position_embeddings", self.num_position_embeddings, 1 << 16)?;
        let layers = &self.deepstack_visual_indexes;
        let are_layers =
            layers.is_sorted_by(|a, b| a < b) && layers.iter().all(|&layer| layer < self.depth) && layers.len() <= 16;
        require(are_layers, "deepstack_visual_indexes", "name up to 16 layers in rising order")?;
        let patches = [self.patch_size, self.temporal_patch_size, self.spatial_merge_size];
        require(patches == [16, 2, 2], "patch_size", "be 16, with `temporal_patch_size` and `spatial_merge_size` 2")
    }
}

impl VideoEncoderDims {
    fn check(&self, vae: &VideoDims) -> Checked {
        let levels = self.block_out_channels.len();
        let halves = |factors: &[u32]| factors.len() == levels && factors.iter().all(|factor| *factor <= 2);
        let is_matched =
            levels <= 16 && halves(&vae.spatial_downsample_factors) && halves(&vae.temporal_downsample_factors);
        require(is_matched, "block_out_channels", "have an entry for each downsampling factor, which is 1 or 2")?;
        let mut factors = vae.spatial_downsample_factors.iter().zip(&vae.temporal_downsample_factors);
        require(
            factors.all(|(space, time)| space >= time),
            "temporal_downsample_factors",
            "be 2 only where the spatial one is",
        )?;
        for &channels in &self.block_out_channels {
            count("block_out_channels", channels, 2048)?;
            width("block_out_channels", channels)?;
            require(channels.is_multiple_of(self.norm_num_groups), "norm_num_groups", "divide every width")?;
        }
        count("layers_per_block", self.layers_per_block, 4)?;
        width("latent_channels", 2 * vae.latent_channels)?;
        require(self.spatial_padding_mode == "reflect", "spatial_padding_mode", "be `reflect`")?;
        positive(&[("norm_eps", self.norm_eps)])
    }
}

impl AudioEncoderDims {
    fn check(&self, vae: &AudioDims) -> Checked {
        count("encoder_dim", self.encoder_dim, 256)?;
        product("encoder_rates", &self.encoder_rates, AUDIO_HOP_SAMPLES)?;
        require(self.encoder_rates.iter().all(|rate| *rate > 1), "encoder_rates", "each be at least 2")?;
        width("latent_dim", vae.latent_dim)?;
        let heads = self.num_attention_heads;
        require(
            vae.latent_dim.is_multiple_of(heads) && vae.latent_dim / heads <= 256,
            "num_attention_heads",
            "give whole heads of at most 256",
        )
    }
}
