//! The model's dimensions. Fields are named as in the checkpoint's `config.json` files.

use crate::{AudioEncoderDims, Heads, ReplacementDecoder, Variant, VideoEncoderDims, VisionDims};
use serde::{Deserialize, Serialize};

/// H3 is conditioned on the output of this many layers of Qwen3-VL, before any final norm.
pub const TEXT_LAYERS: u32 = 50;
/// The blocks of the published Sol-H3-VAE, whose other dimensions are those of the official decoder.
const SOL_DECODER_LAYERS: u32 = 24;

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Model {
    pub text_encoder: TextDims,
    pub vision: VisionDims,
    pub transformer: DitDims,
    pub vae: VideoDims,
    pub audio_vae: AudioDims,
    #[serde(skip)]
    pub variant: Variant,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct TextDims {
    pub vocab_size: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_hidden_layers: u32,
    pub num_attention_heads: u32,
    pub num_key_value_heads: u32,
    pub head_dim: u32,
    pub rms_norm_eps: f32,
    pub rope_theta: f32,
    /// How many rotated pairs follow time, height and width.
    pub mrope_section: [u32; 3],
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct DitDims {
    pub hidden_size: u32,
    pub ffn_dim: u32,
    pub num_layers: u32,
    pub num_refiner_layers: u32,
    pub num_attention_heads: u32,
    pub attention_head_dim: u32,
    pub in_channels: u32,
    pub audio_in_channels: u32,
    pub patch_size: [u32; 3],
    pub text_dim: u32,
    pub freq_dim: u32,
    pub time_embed_hidden_dim: u32,
    pub time_embed_dim: u32,
    pub rope_freq_dim: u32,
    pub rope_theta: f32,
    pub norm_eps: f32,
    pub qk_norm_eps: f32,
    pub final_norm_eps: f32,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct VideoDims {
    pub latent_channels: u32,
    pub spatial_downsample_factors: Vec<u32>,
    pub temporal_downsample_factors: Vec<u32>,
    pub clip_length: u32,
    pub token_drop: u32,
    pub decoder_num_layers: u32,
    pub decoder_num_attention_heads: u32,
    pub decoder_attention_head_dim: u32,
    pub decoder_num_register_tokens: u32,
    pub decoder_ffn_mult: u32,
    pub decoder_rope_theta: f32,
    pub decoder_rope_dim_ratio: f32,
    pub decoder_norm_eps: f32,
    #[serde(flatten)]
    pub encoder: VideoEncoderDims,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct AudioDims {
    pub latent_channels: u32,
    pub latent_dim: u32,
    pub decoder_dim: u32,
    pub decoder_rates: Vec<u32>,
    pub decoder_kernel_sizes: Vec<u32>,
    pub resblock_kernel_sizes: Vec<u32>,
    pub resblock_dilation_sizes: Vec<Vec<u32>>,
    pub sampling_rate: u32,
    #[serde(flatten)]
    pub encoder: AudioEncoderDims,
}

impl Model {
    /// The dimensions of `MiniMaxAI/MiniMax-H3`.
    pub fn official() -> Self {
        Self::from_toml(include_str!("../envelopes/models/official.toml"))
    }

    /// Parses a description that is compiled in. It panics on a bad one, which the tests rule out.
    pub fn from_toml(text: &'static str) -> Self {
        toml::from_str(text).expect("a built-in model description is valid")
    }

    /// Puts another decoder in the place of the video VAE's. It has the `decoder_*` fields of `dims`, and float weights.
    pub fn replace_decoder(&mut self, decoder: ReplacementDecoder, dims: VideoDims) {
        let own = self.vae.clone();
        self.vae = VideoDims {
            latent_channels: own.latent_channels,
            spatial_downsample_factors: own.spatial_downsample_factors,
            temporal_downsample_factors: own.temporal_downsample_factors,
            encoder: own.encoder,
            ..dims
        };
        self.variant.replacement_decoder = Some(decoder);
        self.variant.quantised.retain(|module, _| !module.starts_with("decoder."));
    }

    /// Makes NVIDIA's Sol-H3-VAE the decoder, so that it can be planned for without being read.
    pub fn assume_sol_decoder(&mut self) {
        let dims = VideoDims { decoder_num_layers: SOL_DECODER_LAYERS, ..Self::official().vae };
        self.replace_decoder(ReplacementDecoder::Sol, dims);
    }
}

impl TextDims {
    pub fn heads(&self) -> Heads {
        Heads { query: self.num_attention_heads, key_value: self.num_key_value_heads, size: self.head_dim }
    }
}

impl DitDims {
    pub fn heads(&self) -> Heads {
        Heads { query: self.num_attention_heads, key_value: self.num_attention_heads, size: self.attention_head_dim }
    }

    /// The values in one row of video latents.
    pub fn patch_width(&self) -> u32 {
        self.in_channels * self.patch_size.iter().product::<u32>()
    }
}

impl VideoDims {
    pub fn heads(&self) -> Heads {
        let count = self.decoder_num_attention_heads;
        Heads { query: count, key_value: count, size: self.decoder_attention_head_dim }
    }

    pub fn width(&self) -> u32 {
        self.decoder_num_attention_heads * self.decoder_attention_head_dim
    }

    pub fn rotated_pairs(&self) -> u32 {
        (self.decoder_attention_head_dim as f32 * self.decoder_rope_dim_ratio) as u32 / 2
    }
}
