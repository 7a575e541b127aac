//! Refuses a model whose dimensions are absurd, disagree, or are beyond the kernels.

use crate::geometry::{AUDIO_HOP_SAMPLES, CHUNK_FRAMES, LATENT_FRAMES, LATENT_PIXELS, SAMPLE_RATE_HZ};
use crate::model::UPSCALER_NORM_GROUPS;
use crate::{
    AudioDims, AudioEncoderDims, Component, DitDims, GLOBAL_ROWS, Model, TEXT_LAYERS, TextDims, TimeCurve, VideoDims,
    VideoEncoderDims, VisionDims,
};

impl Model {
    /// Checks the parts that every request uses. Tracing cannot fail afterwards.
    pub fn check(&self) -> Result<(), (Component, String)> {
        let blame = |component| move |problem| (component, problem);
        self.text_encoder.check().map_err(blame(Component::TextEncoder))?;
        self.vae.check().map_err(blame(Component::VideoVae))?;
        self.audio_vae.check().map_err(blame(Component::AudioVae))?;
        if let Some(channels) = self.variant.upscaler_channels {
            let fits = (1..=2048).contains(&channels) && channels.is_multiple_of(UPSCALER_NORM_GROUPS);
            let rule = format!("have a multiple of {UPSCALER_NORM_GROUPS} outputs, up to 2048, not {channels}");
            require(fits, "conv_in", &rule).map_err(blame(Component::Upscaler))?;
        }
        self.transformer.check(self).map_err(blame(Component::Transformer))
    }

    /// Like [`Model::check`], after [`Model::replace_decoder`].
    pub fn check_replacement_decoder(&self) -> Result<(), (Component, String)> {
        let has_own_registers =
            !self.variant.has_sol_decoder() || self.vae.decoder_num_register_tokens == GLOBAL_ROWS - 1;
        let checked = self.vae.check().and(require(has_own_registers, "register_tokens", "hold four tokens"));
        checked.map_err(|problem| (Component::Decoder, problem))
    }

    /// Like [`Model::check`], for the parts that read the inputs.
    pub fn check_encoders(&self) -> Result<(), (Component, String)> {
        self.vision
            .check(self)
            .map_err(|problem| (Component::TextEncoder, format!("in `vision_config`, {problem}")))?;
        self.vae.encoder.check(&self.vae).map_err(|problem| (Component::VideoVae, problem))?;
        self.audio_vae.encoder.check(&self.audio_vae).map_err(|problem| (Component::AudioVae, problem))
    }
}

type Checked = Result<(), String>;

fn require(holds: bool, field: &str, rule: &str) -> Checked {
    if holds { Ok(()) } else { Err(format!("`{field}` must {rule}")) }
}

fn count(field: &str, value: u32, max: u32) -> Checked {
    require((1..=max).contains(&value), field, &format!("be from 1 to {max}, not {value}"))
}

/// Checks the width of a matrix, which the kernels move eight elements at a time.
fn width(field: &str, value: u32) -> Checked {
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

fn positive(fields: &[(&str, f32)]) -> Checked {
    fields.iter().try_for_each(|&(field, value)| require(value > 0.0 && value.is_finite(), field, "be positive"))
}

fn product(field: &str, factors: &[u32], expected: u32) -> Checked {
    let product = factors.iter().try_fold(1u32, |product, &factor| product.checked_mul(factor));
    require(product == Some(expected), field, &format!("multiply to {expected}"))
}

impl TextDims {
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

impl VisionDims {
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
