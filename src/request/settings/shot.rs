//! The settings that describe one shot. A line of a batch or of a film can give any of them.

use super::layer::{Layer, choices, group};
use super::references::References;
use super::values::{
    COMMON, Seed, aspect, edit_strength, frames_in, guide, seconds, seed, shift, span, timestep, whole,
};
use crate::media::Fit;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use h3run_plan::{
    CONDITION_EDGE_PIXELS_MAX, EDGE_PIXELS_MAX, FRAMES_MAX, Modality, PASSES_MAX, PATCH_PIXELS, Role, SamplerMethod,
};
use std::path::{Path, PathBuf};

#[derive(Args, Clone, Default)]
pub struct ShotSettings {
    /// What the video shows, and what is heard
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, help_heading = COMMON, display_order = 0)]
    pub prompt: Option<String>,
    /// A UTF-8 file that holds one prompt, of any number of lines. Here and for other files, - is standard input
    #[arg(long, value_name = "FILE", conflicts_with = "prompt", help_heading = COMMON, display_order = 1)]
    pub prompt_file: Option<PathBuf>,
    /// Gives the same noise as PyTorch's CPU generator [default: 0]
    #[arg(long, value_name = "N|random", value_parser = seed, help_heading = COMMON, display_order = 8)]
    pub seed: Option<Seed>,
    #[command(flatten)]
    pub inputs: InputSettings,
    #[command(flatten)]
    pub edit: EditSettings,
    #[command(flatten)]
    pub size: SizeSettings,
    #[command(flatten)]
    pub schedule: ScheduleSettings,
    /// Whether a film's shot starts afresh, and does not continue the one before. Only a line can give it.
    #[arg(skip)]
    pub cut: Option<bool>,
}

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Pictures, clips and sounds")]
pub struct InputSettings {
    /// The first frame: PNG, JPEG, WebP, HEIC or AVIF. With no size, the canvas follows it. A folder makes a take of each
    #[arg(long, value_name = "FILE", allow_hyphen_values = true, help_heading = COMMON, display_order = 5)]
    pub image: Option<PathBuf>,
    /// The last frame
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub last_image: Option<PathBuf>,
    /// How the first keyframe, a source, a mask or a continued clip meets a canvas of another shape. A second keyframe is always cropped [default: auto]
    #[arg(long, value_enum)]
    pub fit: Option<Fit>,
    #[command(flatten)]
    pub references: References,
    /// Reference images are scaled to this. Smaller is faster [default: 2048]
    #[arg(long, value_name = "PIXELS", value_parser = whole(PATCH_PIXELS, CONDITION_EDGE_PIXELS_MAX / 4))]
    pub reference_image_short_edge: Option<u32>,
    /// A picture, a clip or a sound at this frame, counted from the end if negative. Repeatable
    #[arg(long, value_name = "FRAME:FILE", allow_hyphen_values = true)]
    #[arg(value_parser = OsStringValueParser::new().try_map(guide))]
    pub guide: Vec<(i64, PathBuf)>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Continuing and editing")]
pub struct EditSettings {
    /// Saved latents or any clip, to go on from. The length counts its last 39 frames
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub r#continue: Option<PathBuf>,
    /// The picture is made to fit this sound, which the MP4 carries as it is
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub soundtrack: Option<PathBuf>,
    /// Leaves out the soundtrack that the latents of --continue or --source were made to fit
    #[arg(long, conflicts_with = "soundtrack")]
    pub no_soundtrack: bool,
    /// A clip or saved latents, to edit with the next four flags. It gives the default size and length, and
    /// the default prompt and settings if h3run made it
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub source: Option<PathBuf>,
    /// How far the source is noised. Even 0.25 starts at a sigma of 0.8 [default: 1]
    #[arg(long, value_name = "0..1", value_parser = edit_strength)]
    pub strength: Option<f64>,
    /// Redoes only these seconds. Repeatable
    #[arg(long, value_name = "START:END", value_parser = span, allow_hyphen_values = true)]
    pub redo: Vec<[f64; 2]>,
    /// Redoes the picture only where this picture or clip is white, or transparent as a mask editor saves it
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub mask: Option<PathBuf>,
    /// Leaves all of the source's picture, or all of its sound, as it is
    #[arg(long, value_enum)]
    pub keep: Option<KeepChoice>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum KeepChoice {
    Video,
    Audio,
}

#[derive(Args, Clone, Copy, Default, PartialEq, serde::Serialize)]
#[command(next_help_heading = "Size")]
pub struct SizeSettings {
    /// A multiple of 32 [default: 768, from --short-edge]
    #[arg(long, value_name = "PIXELS")]
    pub height: Option<u32>,
    /// A multiple of 32 [default: 1344, from --short-edge]
    #[arg(long, value_name = "PIXELS")]
    pub width: Option<u32>,
    /// The shorter side of any canvas that is taken from a ratio [default: 768]
    #[arg(long, value_name = "PIXELS", value_parser = whole(PATCH_PIXELS, EDGE_PIXELS_MAX))]
    #[arg(help_heading = COMMON, display_order = 7)]
    pub short_edge: Option<u32>,
    /// The canvas's shape, as in 9:16 [default: an input's, or else 16:9]
    #[arg(long, value_name = "W:H", value_parser = aspect, help_heading = COMMON, display_order = 7)]
    pub aspect: Option<f64>,
    /// At 24 a second, rounded up to 17n + 5 [default: 124]
    #[arg(long, value_name = "N", value_parser = whole(1, FRAMES_MAX))]
    pub num_frames: Option<u32>,
    /// The length, in place of --num-frames [default: 5.17]
    #[arg(long, conflicts_with = "num_frames", value_parser = seconds, help_heading = COMMON, display_order = 6)]
    pub seconds: Option<f64>,
}

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Schedule")]
pub struct ScheduleSettings {
    /// Sigma points, as FastVideo and diffusers count: one more than the DiT passes [default: 50, or a
    /// few-step model's own]
    #[arg(long, value_name = "N", group = "length", value_parser = whole(2, PASSES_MAX + 1))]
    pub steps: Option<u32>,
    /// DiT passes, as ComfyUI and the Turbo LoRAs count
    #[arg(long, value_name = "N", group = "length", value_parser = whole(1, PASSES_MAX))]
    pub passes: Option<u32>,
    /// One pass at each position out of 1000, before the shift: 999,749,500,250
    #[arg(long, value_name = "LIST", group = "length", value_delimiter = ',', value_parser = timestep)]
    pub timesteps: Vec<f64>,
    /// Moves the video's passes towards high noise [default: the checkpoint's]
    #[arg(long, value_name = "SHIFT", value_parser = shift)]
    pub video_shift: Option<f64>,
    /// The same for the sound [default: the checkpoint's]
    #[arg(long, value_name = "SHIFT", value_parser = shift)]
    pub audio_shift: Option<f64>,
    /// ComfyUI's templates use res_multistep, and DMAD was trained for renoise [default: the model's, or euler]
    #[arg(long, value_enum)]
    pub sampler: Option<SamplerChoice>,
    /// After the exact passes, runs the DiT at every Nth pass and at the last, and extrapolates the rest. Lossy
    /// [default: 1]
    #[arg(long, value_name = "N", value_parser = whole(1, PASSES_MAX))]
    pub full_every: Option<u32>,
    /// The first K passes are neither skipped nor use Sol-Attn [default: a fifth of the passes]
    #[arg(long, value_name = "K", value_parser = whole(0, PASSES_MAX))]
    pub exact_passes: Option<u32>,
    /// The first K passes run at half the width and height, and the upscaler enlarges their result. Lossy [default: 0]
    #[arg(long, value_name = "K", value_parser = whole(0, PASSES_MAX))]
    pub draft_passes: Option<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SamplerChoice {
    Euler,
    #[value(name = "res_multistep")]
    ResMultistep,
    Renoise,
}

choices!(Fit, KeepChoice, SamplerChoice);
group!(ShotSettings: prompt prompt_file seed inputs edit size schedule cut [prompt prompt_file]);
group!(InputSettings: image last_image fit references reference_image_short_edge guide [image last_image references]);
group!(EditSettings: r#continue soundtrack no_soundtrack source strength redo mask keep [soundtrack no_soundtrack]);
group!(SizeSettings: height width short_edge aspect num_frames seconds [num_frames seconds]);
group!(ScheduleSettings:
    steps passes timesteps video_shift audio_shift sampler full_every exact_passes draft_passes [steps passes timesteps]);

impl InputSettings {
    pub fn keyframes(&self) -> Vec<(Role, &Path)> {
        let both = [(Role::FirstFrame, &self.image), (Role::LastFrame, &self.last_image)];
        both.into_iter().filter_map(|(role, path)| Some((role, path.as_deref()?))).collect()
    }
}

impl EditSettings {
    pub fn kept_modality(&self) -> Option<Modality> {
        self.keep.map(|choice| match choice {
            KeepChoice::Video => Modality::Video,
            KeepChoice::Audio => Modality::Audio,
        })
    }
}

impl SizeSettings {
    /// The length that is asked for, before it is rounded to one that H3 can make.
    pub fn frames(&self) -> Option<u32> {
        self.num_frames.or(self.seconds.map(frames_in))
    }

    /// Whether a flag gives the canvas's shape. If none does, it follows an input, or else is 16:9.
    pub fn has_shape(&self) -> bool {
        self.width.is_some() || self.height.is_some() || self.aspect.is_some()
    }
}

impl ScheduleSettings {
    /// The same schedule, less the settings that skip passes or run them at half size.
    pub fn without_lossy_passes(self) -> Self {
        Self { full_every: None, exact_passes: None, draft_passes: None, ..self }
    }

    pub fn pass_count(&self) -> Option<u32> {
        self.passes.or(self.steps.map(|steps| steps - 1))
    }

    pub fn method(&self) -> Option<SamplerMethod> {
        self.sampler.map(|choice| match choice {
            SamplerChoice::Euler => SamplerMethod::Euler,
            SamplerChoice::ResMultistep => SamplerMethod::ResMultistep,
            SamplerChoice::Renoise => SamplerMethod::Renoise,
        })
    }
}
