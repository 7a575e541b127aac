//! The settings that trade exactness for speed. The preset gives each part that is left out.

use super::layer::{Layer, Value, choices, group};
use super::values::COMMON;
use crate::weights::DecoderChoice;
use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use h3run_plan::{MatmulPrecision, Preset};
use std::path::PathBuf;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Speed, at some loss")]
pub struct LossySettings {
    /// Trades exactness for speed. Each of the flags under "Speed, at some loss" overrides its part [default: exact]
    #[arg(long, value_enum, help_heading = COMMON, display_order = 9)]
    preset: Option<PresetChoice>,
    /// The DiT's matmuls on a GPU. `auto` is int8 for int8 files, nvfp4 for FastVideo's NVFP4 files, and otherwise
    /// exact [default: auto]
    #[arg(long, value_enum)]
    linear: Option<LinearChoice>,
    /// The DiT's attention on a GPU [default: bf16]
    #[arg(long, value_enum)]
    attention: Option<AttentionChoice>,
    /// `sol` is Sol-Attn, for any DiT but FastH3's, which has its own [default: none]
    #[arg(long, value_enum)]
    sparse_attention: Option<SparseChoice>,
    /// Sol-Attn's threshold, in standard deviations. Higher is faster [default: 1.3]
    #[arg(long, value_name = "TAU", value_parser = tau, allow_hyphen_values = true)]
    pub sol_tau: Option<f32>,
    /// Shorter sequences stay dense [default: 12288]
    #[arg(long, value_name = "ROWS")]
    pub sol_min_rows: Option<u32>,
    /// The video's decoder. `sol` finds or fetches Sol-H3-VAE, and `light` TAEH3. A file is one of those, or FastVideo's [default: full]
    #[arg(long, value_name = "full|sol|light|FILE", value_parser = PathBufValueParser::new().map(decoder))]
    decoder: Option<DecoderChoice>,
    /// The video decoder's matmuls on a GPU. `auto` is int8 only for an int8 file [default: auto]
    #[arg(long, value_enum)]
    decoder_linear: Option<DecoderLinearChoice>,
}

#[derive(Clone, Copy, ValueEnum)]
enum PresetChoice {
    /// Nothing lossy but what the weight files are
    Exact,
    /// int8 matmuls in the DiT and the decoder, 8-bit attention, Sol-Attn, and --full-every 2 if there are at least 16
    /// passes
    Fast,
    /// `fast`, with half of the passes at half size, and the Sol decoder
    Faster,
    /// `faster`, with NVFP4 matmuls and the light decoder
    Draft,
}

#[derive(Clone, Copy, ValueEnum)]
enum LinearChoice {
    Auto,
    Bf16,
    Int8,
    Fp8,
    Nvfp4,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum DecoderLinearChoice {
    Auto,
    Int8,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum AttentionChoice {
    Bf16,
    #[value(name = "8bit")]
    EightBit,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum SparseChoice {
    None,
    Sol,
}

choices!(PresetChoice, LinearChoice, DecoderLinearChoice, AttentionChoice, SparseChoice);
group!(LossySettings: preset linear attention sparse_attention sol_tau sol_min_rows decoder decoder_linear);

impl LossySettings {
    pub fn preset(&self) -> Preset {
        match self.preset {
            None | Some(PresetChoice::Exact) => Preset::Exact,
            Some(PresetChoice::Fast) => Preset::Fast,
            Some(PresetChoice::Faster) => Preset::Faster,
            Some(PresetChoice::Draft) => Preset::Draft,
        }
    }

    pub fn matmuls(&self) -> Option<MatmulPrecision> {
        self.linear.map(|choice| match choice {
            LinearChoice::Auto => MatmulPrecision::Auto,
            LinearChoice::Bf16 => MatmulPrecision::Exact,
            LinearChoice::Int8 => MatmulPrecision::Int8,
            LinearChoice::Fp8 => MatmulPrecision::Fp8,
            LinearChoice::Nvfp4 => MatmulPrecision::Nvfp4,
        })
    }

    pub fn is_attention_8bit(&self) -> Option<bool> {
        self.attention.map(|choice| choice == AttentionChoice::EightBit)
    }

    pub fn is_decoder_int8(&self) -> Option<bool> {
        self.decoder_linear.map(|choice| choice == DecoderLinearChoice::Int8)
    }

    pub fn uses_sol(&self) -> Option<bool> {
        self.sparse_attention.map(|choice| choice == SparseChoice::Sol)
    }

    pub fn is_decoder_left_to_preset(&self) -> bool {
        self.decoder.is_none()
    }

    /// The video's decoder. A preset does not ask for the light one in a run that decodes nothing.
    pub fn decoder(&self, decodes: bool) -> DecoderChoice {
        match &self.decoder {
            Some(decoder) => decoder.clone(),
            None if decodes && self.preset().has_light_decoder() => DecoderChoice::Light,
            None if decodes && self.preset() == Preset::Faster => DecoderChoice::Sol,
            None => DecoderChoice::Full,
        }
    }
}

impl Value for DecoderChoice {
    fn text(&self) -> String {
        match self {
            Self::Full => "full".into(),
            Self::Light => "light".into(),
            Self::Sol => "sol".into(),
            Self::File(path) => path.text(),
        }
    }

    fn path(&mut self) -> Option<&mut PathBuf> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

fn tau(text: &str) -> Result<f32, &'static str> {
    text.trim().parse().ok().filter(|tau: &f32| tau.is_finite()).ok_or("give a number, such as 1.3")
}

fn decoder(given: PathBuf) -> DecoderChoice {
    match given.to_str() {
        Some("full") => DecoderChoice::Full,
        Some("light") => DecoderChoice::Light,
        Some("sol") => DecoderChoice::Sol,
        _ => DecoderChoice::File(given),
    }
}
