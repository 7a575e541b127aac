//! The settings that name the weights and the LoRAs.

use super::layer::{Layer, Value, choices, group};
use super::values::{COMMON, lora_strength, share};
use crate::error::{Error, Result};
use crate::weights::{DecoderChoice, LoraChoice, QkvLayout, Store, UpscalerChoice, WeightOptions, find_lora};
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use std::path::{Path, PathBuf};

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Weights")]
pub struct WeightSettings {
    /// A checkpoint in any known layout, ComfyUI's models folder, or a Hub id [default: MiniMaxAI/MiniMax-H3]
    #[arg(long, value_name = "FOLDER|ID", help_heading = COMMON, display_order = 3)]
    pub model_path: Option<PathBuf>,
    /// The DiT from elsewhere: a file, its folder, or another checkpoint
    #[arg(long, value_name = "PATH")]
    pub transformer: Option<PathBuf>,
    /// The text encoder, likewise
    #[arg(long, value_name = "PATH")]
    pub text_encoder: Option<PathBuf>,
    /// The video VAE, likewise
    #[arg(long, value_name = "PATH")]
    pub vae: Option<PathBuf>,
    /// The audio VAE, likewise
    #[arg(long, value_name = "PATH")]
    pub audio_vae: Option<PathBuf>,
    /// A tokenizer.json or its folder [default: the checkpoint's, or else fetched once from the Hub]
    #[arg(long, value_name = "PATH")]
    pub tokenizer: Option<PathBuf>,
    /// The latent upscaler. Giving it also makes it enlarge a smaller --source. `auto` finds or fetches it [default: auto, for --draft-passes]
    #[arg(long, value_name = "auto|FILE", value_parser = PathBufValueParser::new().map(upscaler))]
    pub upscaler: Option<UpscalerChoice>,
    /// A LoRA in any naming style: a file, a name in ComfyUI's loras/, or owner/name/file.safetensors on the Hub. Repeatable. End it with :stacked or :interleaved to give its qkv order
    #[arg(long, value_name = "FILE[:STRENGTH]", visible_alias = "lora-path", help_heading = COMMON, display_order = 4)]
    pub lora: Vec<PathBuf>,
    /// In place of :STRENGTH, once for each --lora [default: 1]
    #[arg(long, value_name = "STRENGTH", value_parser = lora_strength)]
    pub lora_strength: Vec<f32>,
    /// Leaves out the LoRAs of the saved defaults or of --like
    #[arg(long, conflicts_with = "lora")]
    pub no_lora: bool,
    /// The order of the DiT's fused q, k and v rows [default: by the layout]
    #[arg(long, value_enum)]
    pub qkv_layout: Option<QkvLayout>,
    /// For FastH3: the share of video tiles that attention skips [default: the model's]
    #[arg(long, value_name = "0..1", value_parser = share)]
    pub vsa_sparsity: Option<f64>,
}

choices!(QkvLayout);
group!(WeightSettings:
    model_path transformer text_encoder vae audio_vae tokenizer upscaler lora lora_strength no_lora qkv_layout vsa_sparsity
    [lora lora_strength no_lora]);

impl WeightSettings {
    /// Finds each LoRA's file, and settles its strength.
    pub fn options(&self, decoder: DecoderChoice) -> Result<WeightOptions> {
        if !self.lora_strength.is_empty() && self.lora_strength.len() != self.lora.len() {
            return Err(
                Error::bad_input("give one for each --lora, or write --lora FILE:STRENGTH").at("--lora-strength")
            );
        }
        let options = WeightOptions {
            model_path: self.model_path.clone(),
            transformer: self.transformer.clone(),
            text_encoder: self.text_encoder.clone(),
            vae: self.vae.clone(),
            audio_vae: self.audio_vae.clone(),
            tokenizer: self.tokenizer.clone(),
            upscaler: self.upscaler.clone().unwrap_or_default(),
            qkv_layout: self.qkv_layout,
            sparsity: self.vsa_sparsity,
            decoder,
            ..WeightOptions::default()
        };
        let mut loras = Vec::new();
        for (index, given) in self.lora.iter().enumerate() {
            let (name, own_strength, qkv_layout) = split_lora(given)?;
            let flag_strength = self.lora_strength.get(index).copied();
            if own_strength.is_some() && flag_strength.is_some() {
                let problem = format!("--lora {} has a strength, and so has --lora-strength", given.display());
                return Err(Error::bad_input(problem).remedy("give one"));
            }
            let strength = own_strength.or(flag_strength).unwrap_or(1.0);
            loras.push(LoraChoice { path: find_lora(name, &options)?, strength, qkv_layout });
        }
        Ok(WeightOptions { loras, ..options })
    }
}

impl Value for UpscalerChoice {
    fn text(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::File(path) => path.text(),
        }
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

fn upscaler(given: PathBuf) -> UpscalerChoice {
    if given.as_os_str() == "auto" { UpscalerChoice::Auto } else { UpscalerChoice::File(given) }
}

/// A `--lora` as its file, its strength and its order of qkv rows. A file's own name may have colons in it.
fn split_lora(given: &Path) -> Result<(&Path, Option<f32>, Option<QkvLayout>)> {
    let Some(text) = given.to_str() else { return Ok((given, None, None)) };
    if given.exists() {
        return Ok((given, None, None));
    }
    let (rest, qkv_layout) = split_qkv_layout(text);
    if Path::new(rest).exists() {
        return Ok((Path::new(rest), None, qkv_layout));
    }
    let (name, strength) = split_strength(rest);
    // What is left may still be a file and something mistyped.
    let is_lora = |name: &str| Path::new(name).exists() || Store::split_hub_file(Path::new(name)).is_some();
    if !is_lora(name) && name.match_indices(':').any(|(colon, _)| is_lora(&name[..colon])) {
        let remedy = "give a number from -100 to 100, then `stacked` or `interleaved`, or only one of the two";
        return Err(Error::bad_input(format!("--lora {text}: after the colon, {remedy}")));
    }
    Ok((Path::new(name), strength, qkv_layout))
}

/// A `--lora` as its file, and the rest of its text. It goes by the text alone, so it suits files that are elsewhere.
pub fn split_lora_text(text: &str) -> (&str, &str) {
    let (name, _) = split_strength(split_qkv_layout(text).0);
    text.split_at(name.len())
}

fn split_qkv_layout(text: &str) -> (&str, Option<QkvLayout>) {
    match text.rsplit_once(':').map(|(start, ending)| (start, QkvLayout::from_str(ending, true))) {
        Some((start, Ok(layout))) => (start, Some(layout)),
        _ => (text, None),
    }
}

fn split_strength(text: &str) -> (&str, Option<f32>) {
    match text.rsplit_once(':').map(|(start, ending)| (start, lora_strength(ending))) {
        Some((start, Ok(strength))) => (start, Some(strength)),
        _ => (text, None),
    }
}
