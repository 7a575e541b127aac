//! The settings that all the takes of a command share.

use super::framing::Framing;
use super::layer::{Layer, choices, group};
use super::lossy::LossySettings;
use super::ranks::RankSettings;
use super::values::{COMMON, MusicChoice, Seeds, music, png_path, seeds};
use crate::media::mp4::Quality;
use clap::builder::{OsStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Args, ValueEnum};
use h3run_plan::Bytes;
use std::path::PathBuf;

const MESSAGES: &str = "Messages and previews";

/// Which takes are made, and how far.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Takes")]
pub struct TakeSettings {
    /// One take for each, with the text encoder read once: 1,2,5-8 or random:8
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = seeds, conflicts_with = "seed")]
    pub seeds: Vec<Seeds>,
    /// One take for each line: a prompt, or JSON such as {"prompt": "A fox.", "seed": 1}. Other flags are the defaults
    #[arg(long, value_name = "FILE")]
    pub batch: Option<PathBuf>,
    /// One video of many shots: a line for each, as in a batch. Each continues the last, unless it has "cut": true
    #[arg(long, value_name = "FILE.jsonl", conflicts_with = "batch")]
    pub film: Option<PathBuf>,
    /// Takes every setting from a video or latents of h3run's, or from an MP4, a PNG or an API workflow of ComfyUI's.
    /// Other flags override them
    #[arg(long, value_name = "FILE")]
    pub like: Option<PathBuf>,
    /// Mixes this under the sound, at a gain such as 0.5 or -6dB. It changes no shot [default gain: 0.25]
    #[arg(long, value_name = "FILE[:GAIN]", value_parser = OsStringValueParser::new().try_map(music))]
    #[arg(conflicts_with = "no_decode")]
    pub music: Option<MusicChoice>,
    /// Also writes a contact sheet, with a labelled strip of frames for each take. Needs ffmpeg
    #[arg(long, value_name = "FILE.png", value_parser = PathBufValueParser::new().try_map(png_path))]
    #[arg(conflicts_with = "no_decode")]
    pub sheet: Option<PathBuf>,
    /// Starts over, even if an earlier run of this command left its state
    #[arg(long)]
    pub fresh: bool,
    /// Also writes the latents, for `h3run decode`, as soon as sampling ends
    #[arg(long, value_name = "FILE")]
    pub save_latents: Option<PathBuf>,
    /// Stops once the latents are saved
    #[arg(long, requires = "save_latents", conflicts_with_all = ["dump", "save_frames"])]
    pub no_decode: bool,
}

/// Preferences that only a command which samples has a use for.
#[derive(Args, Clone, Default)]
pub struct SamplingPreferences {
    /// Reports and skips a line that is bad or fails. The exit status is then not 0
    #[arg(long, help_heading = "Takes")]
    pub keep_going: bool,
    /// Replaces this file after each pass with a strip of frames of the predicted video
    #[arg(long, value_name = "FILE.png", value_parser = PathBufValueParser::new().try_map(png_path))]
    #[arg(help_heading = MESSAGES)]
    pub preview: Option<PathBuf>,
    /// Makes no preview, not even on a terminal
    #[arg(long, overrides_with = "preview", help_heading = MESSAGES)]
    pub no_preview: bool,
}

#[derive(Args, Clone, Default)]
pub struct RunSettings {
    #[command(flatten)]
    pub preferences: Preferences,
    /// Plans for the envelope in this file, in place of the baked plans
    #[arg(long, value_name = "FILE.toml", help_heading = "Run")]
    pub plan: Option<PathBuf>,
    /// Ignores the saved defaults in $XDG_CONFIG_HOME/h3run/config.toml
    #[arg(long, help_heading = "Run")]
    pub no_config: bool,
    /// Of the MP4's picture [default: high]
    #[arg(long, value_enum, help_heading = "Outputs")]
    pub quality: Option<Quality>,
    #[command(flatten)]
    pub framing: Framing,
    /// Also writes every frame as a PNG and the sound as a WAV, without loss
    #[arg(long, value_name = "FOLDER", help_heading = "Outputs")]
    pub save_frames: Option<PathBuf>,
    /// Writes each stage's result to a safetensors file
    #[arg(long, value_name = "FILE", help_heading = "Outputs")]
    pub dump: Option<PathBuf>,
    /// Writes times and memory to a JSON file, after a failure too
    #[arg(long, value_name = "FILE", help_heading = "Outputs")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub lossy: LossySettings,
    #[command(flatten)]
    pub ranks: RankSettings,
}

/// Settings that can be saved as defaults, and that change neither the frames nor the sound.
#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Run")]
pub struct Preferences {
    /// A folder, in which nothing is overwritten; or an .mp4 file, which is replaced. It may hold {line},
    /// {take}, {seed} and {image} [default: outputs]
    #[arg(short, long, value_name = "FOLDER|FILE", help_heading = COMMON, display_order = 2)]
    pub output: Option<PathBuf>,
    /// `auto` takes a GPU if there is one, and the CPU only for a small model [default: auto]
    #[arg(long, value_enum)]
    pub device: Option<DeviceChoice>,
    /// Caps the whole forecast, as in 6GiB [default: what is available, less a reserve]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// How weights are read. `direct` leaves the page cache alone, and `mapped` reads through it [default: auto]
    #[arg(long, value_enum)]
    pub io: Option<IoChoice>,
    /// The most that is cached of prompts' embeddings and AdaLN's tables. 0 turns the cache off [default: 4GiB]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    pub prompt_cache: Option<Bytes>,
    /// Leaves the prompt and the settings out of the MP4, and the prompt out of the cache
    #[arg(long, help_heading = "Outputs")]
    pub no_metadata: bool,
    /// `json` writes one event a line to standard error [default: text]
    #[arg(long, value_enum, help_heading = MESSAGES)]
    pub progress: Option<TextFormat>,
    /// Says only warnings and errors
    #[arg(short, long, help_heading = MESSAGES)]
    pub quiet: bool,
    /// Also lists the sigmas
    #[arg(short, long, overrides_with = "quiet", help_heading = MESSAGES)]
    pub verbose: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum IoChoice {
    #[default]
    Auto,
    Direct,
    Mapped,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum TextFormat {
    Text,
    Json,
}

choices!(DeviceChoice, IoChoice, Quality, TextFormat);
group!(TakeSettings: seeds batch film like music sheet fresh save_latents no_decode);
group!(SamplingPreferences: keep_going preview no_preview [preview no_preview]);
group!(RunSettings: preferences plan no_config quality framing save_frames dump report lossy ranks);
group!(Preferences: output device memory io prompt_cache no_metadata progress quiet verbose [quiet verbose]);

impl Preferences {
    pub fn prompt_cache_bytes(&self) -> u64 {
        self.prompt_cache.map_or(4 << 30, |size| size.0)
    }
}

fn cache_size(text: &str) -> Result<Bytes, String> {
    if text.trim() == "0" { Ok(Bytes(0)) } else { text.parse() }
}

impl RunSettings {
    pub fn quality(&self) -> Quality {
        self.quality.unwrap_or_default()
    }
}
