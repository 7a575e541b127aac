//! The model's dimensions. Fields are named as in the checkpoint's `config.json` files.

use crate::request::{AUDIO_HOP_SAMPLES, CHUNK_FRAMES, LATENT_FRAMES, LATENT_PIXELS, SAMPLE_RATE_HZ};
use crate::{AudioEncoderDims, Component, Heads, TimeCurve, Variant, VideoEncoderDims, VisionDims};
use serde::{Deserialize, Serialize};

/// H3 is conditioned on the output of this many layers of Qwen3-VL, before any final norm.
pub const TEXT_LAYERS: u32 = 50;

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

    /// For the files that are compiled in, which the tests parse.
    pub fn from_toml(text: &'static str) -> Self {
        toml::from_str(text).expect("a built-in model description is valid")
    }

    /// Refuses dimensions that are absurd, disagree, or are beyond the kernels. Tracing cannot fail afterwards.
    pub fn check(&self) -> Result<(), (Component, String)> {
        let blame = |component| move |problem| (component, problem);
        self.text_encoder.check().map_err(blame(Component::TextEncoder))?;
        self.vae.check().map_err(blame(Component::VideoVae))?;
        self.audio_vae.check().map_err(blame(Component::AudioVae))?;
        self.transformer.check(self).map_err(blame(Component::Transformer))
    }
}

pub(crate) type Checked = Result<(), String>;

pub(crate) fn require(holds: bool, field: &str, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(format!("`{field}` must {rule}")) }
}

pub(crate) fn count(field: &str, value: u32, max: u32) -> Checked {
    require((1..=max).contains(&value), field, &format!("be from 1 to {max}, not {value}"))
}

/// The kernels move eight elements at a time.
pub(crate) fn width(field: &str, value: u32) -> Checked {
    count(field, value, 1 << 16)?;
    require(value.is_multiple_of(8), field, &format!("be a multiple of 8, not {value}"))
}

fn head_size(field: &str, value: u32) -> Checked {
    require(matches!(value, 64 | 128), field, &format!("be 64 or 128, not {value}"))
}

fn rotated_pairs(field: &str, pairs: u32, head_size: u32) -> Checked {
    let fits = pairs > 0 && pairs <= head_size / 2 && pairs.is_multiple_of(24);
    require(fits, field, "rotate a multiple of 8 pairs for each of three axes, within one head")
}

pub(crate) fn positive(fields: &[(&str, f32)]) -> Checked {
    fields.iter().try_for_each(|&(field, value)| require(value > 0.0 && value.is_finite(), field, "be positive"))
}

pub(crate) fn product(field: &str, factors: &[u32], expected: u32) -> Checked {
    let product = factors.iter().try_fold(1u32, |product, &factor| product.checked_mul(factor));
    require(product == Some(expected), field, &format!("multiply to {expected}"))
}

impl TextDims {
    pub fn heads(&self) -> Heads {
        Heads { query: self.num_attention_heads, key_value: self.num_key_value_heads, size: self.head_dim }
    }

    fn check(&self) -> Checked {
        count("vocab_size", self.vocab_size, 1 << 22)?;
        width("hidden_size", self.hidden_size)?;
        width("intermediate_size", self.intermediate_size)?;
        require(self.num_hidden_layers >= TEXT_LAYERS, "num_hidden_layers", &format!("be at least {TEXT_LAYERS}"))?;
        count("num_attention_heads", self.num_attention_heads, 256)?;
        let grouped = self.num_attention_heads.is_multiple_of(self.num_key_value_heads);
        require(grouped, "num_key_value_heads", "divide `num_attention_heads`")?;
        head_size("head_dim", self.head_dim)?;
        positive(&[("rms_norm_eps", self.rms_norm_eps), ("rope_theta", self.rope_theta)])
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

    fn check(&self, model: &Model) -> Checked {
        width("hidden_size", self.hidden_size)?;
        width("ffn_dim", self.ffn_dim)?;
        count("num_layers", self.num_layers, 256)?;
        require(self.num_refiner_layers <= 256, "num_refiner_layers", "be at most 256")?;
        count("num_attention_heads", self.num_attention_heads, 256)?;
        head_size("attention_head_dim", self.attention_head_dim)?;
        require(self.in_channels == model.vae.latent_channels, "in_channels", "equal the video VAE's channels")?;
        let audio_agrees = self.audio_in_channels == model.audio_vae.latent_channels;
        require(audio_agrees, "audio_in_channels", "equal the audio VAE's channels")?;
        require(self.patch_size == [1, 2, 2], "patch_size", "be [1, 2, 2]")?;
        require(self.text_dim == model.text_encoder.hidden_size, "text_dim", "equal the text encoder's width")?;
        width("freq_dim", self.freq_dim)?;
        width("time_embed_hidden_dim", self.time_embed_hidden_dim)?;
        width("time_embed_dim", self.time_embed_dim)?;
        match model.variant.time_curve {
            TimeCurve::Embedded => {}
            TimeCurve::Reduced { rank } => count("adaln_rank", rank, self.time_embed_dim)?,
            TimeCurve::Table { rows, rank } => {
                let is_table = (2..=1 << 16).contains(&rows) && (1..=4096).contains(&rank);
                require(is_table, "adaln_t_table", "have from 2 to 65536 rows of at most 4096 numbers")?;
            }
        }
        rotated_pairs("rope_freq_dim", self.rope_freq_dim.saturating_mul(3), self.attention_head_dim)?;
        positive(&[
            ("rope_theta", self.rope_theta),
            ("norm_eps", self.norm_eps),
            ("qk_norm_eps", self.qk_norm_eps),
            ("final_norm_eps", self.final_norm_eps),
        ])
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

    fn check(&self) -> Checked {
        count("latent_channels", self.latent_channels, 256)?;
        product("spatial_downsample_factors", &self.spatial_downsample_factors, LATENT_PIXELS)?;
        product("temporal_downsample_factors", &self.temporal_downsample_factors, LATENT_FRAMES)?;
        require(self.clip_length == CHUNK_FRAMES, "clip_length", &format!("be {CHUNK_FRAMES}"))?;
        require(self.token_drop == 3, "token_drop", "be 3")?;
        count("decoder_num_layers", self.decoder_num_layers, 256)?;
        count("decoder_num_attention_heads", self.decoder_num_attention_heads, 256)?;
        head_size("decoder_attention_head_dim", self.decoder_attention_head_dim)?;
        count("decoder_num_register_tokens", self.decoder_num_register_tokens, 256)?;
        count("decoder_ffn_mult", self.decoder_ffn_mult, 16)?;
        rotated_pairs("decoder_rope_dim_ratio", self.rotated_pairs(), self.decoder_attention_head_dim)?;
        positive(&[("decoder_rope_theta", self.decoder_rope_theta), ("decoder_norm_eps", self.decoder_norm_eps)])
    }
}

impl AudioDims {
    fn check(&self) -> Checked {
        count("latent_channels", self.latent_channels, 256)?;
        require(self.latent_channels.is_multiple_of(8), "latent_channels", "be a multiple of 8")?;
        count("latent_dim", self.latent_dim, 1 << 16)?;
        count("decoder_dim", self.decoder_dim, 1 << 16)?;
        require(self.sampling_rate == SAMPLE_RATE_HZ, "sampling_rate", &format!("be {SAMPLE_RATE_HZ}"))?;
        product("decoder_rates", &self.decoder_rates, AUDIO_HOP_SAMPLES)?;
        let levels = self.decoder_rates.len();
        require(levels <= self.decoder_dim.ilog2() as usize, "decoder_dim", "last through a halving for each rate")?;
        let upsamples_exactly = self.decoder_kernel_sizes.len() == levels
            && (self.decoder_rates.iter().zip(&self.decoder_kernel_sizes))
                .all(|(&rate, &taps)| (rate..=2048).contains(&taps) && (taps - rate).is_multiple_of(2));
        require(upsamples_exactly, "decoder_kernel_sizes", "exceed each of `decoder_rates` by an even number")?;
        let branches = &self.resblock_kernel_sizes;
        let centred = (1..=16).contains(&branches.len()) && branches.iter().all(|taps| taps % 2 == 1 && *taps < 256);
        require(centred, "resblock_kernel_sizes", "hold 1 to 16 odd sizes below 256")?;
        let dilations = &self.resblock_dilation_sizes;
        let dilated = dilations.len() == branches.len()
            && dilations.iter().all(|list| list.len() <= 16 && list.iter().all(|step| (1..256).contains(step)));
        require(dilated, "resblock_dilation_sizes", "hold, for each kernel size, up to 16 dilations below 256")
    }
}
