//! What a caller asks of [`Checkpoint::open`](super::Checkpoint::open).

use super::formats::tensor_names::QkvLayout;
use std::path::PathBuf;

/// The user's flags about the weights.
#[derive(Clone, Default, PartialEq)]
pub struct WeightOptions {
    /// The source of every component that has no path of its own. `None` means the official release.
    pub model_path: Option<PathBuf>,
    pub transformer: Option<PathBuf>,
    pub text_encoder: Option<PathBuf>,
    pub vae: Option<PathBuf>,
    pub audio_vae: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub qkv_layout: Option<QkvLayout>,
    pub loras: Vec<LoraChoice>,
    pub sparsity: Option<f64>,
    pub decoder: DecoderChoice,
    /// Whether only a preset asks for `decoder`. If it cannot be found or fetched, the video VAE then decodes instead.
    pub is_decoder_optional: bool,
    /// Whether TAEH3 should make previews, if it is at hand. It is never fetched for them.
    pub wants_light_preview: bool,
    pub upscaler: UpscalerChoice,
    pub upscaler_need: UpscalerNeed,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub enum UpscalerChoice {
    /// The published one, wherever it can be found.
    #[default]
    Auto,
    File(PathBuf),
}

/// Whether a run uses the latent upscaler. Of several shots' needs, the greatest counts.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum UpscalerNeed {
    #[default]
    None,
    /// Only a preset asks for it, and does without if it cannot be found or fetched.
    OfPreset,
    Required,
}

/// One `--lora`.
#[derive(Clone, PartialEq)]
pub struct LoraChoice {
    /// A local path, or a file on the Hub.
    pub path: PathBuf,
    pub strength: f32,
    /// The order of its fused qkv rows, if the user gave one.
    pub qkv_layout: Option<QkvLayout>,
}

/// What decodes the video.
#[derive(Clone, Default, PartialEq, Eq)]
pub enum DecoderChoice {
    /// The video VAE.
    #[default]
    Full,
    /// TAEH3, wherever it can be found.
    Light,
    /// Sol-H3-VAE, likewise.
    Sol,
    /// Either of those, or a decoder like the video VAE's, from this file.
    File(PathBuf),
}

/// Why a checkpoint is opened, which decides what may be fetched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Fetch whatever is needed.
    Run,
    /// Fetch nothing large. A component that has neither a path nor a `--model-path` is assumed to be the official one,
    /// so that a plan can be made offline.
    Plan,
    /// Like `Run`, but use the newest commit of each Hub repository. `Checkpoint::finish_refresh` makes that permanent.
    Refresh,
}
