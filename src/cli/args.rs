//! The subcommands, and their own flags. Those that describe a request are its [`Settings`].

use crate::doctor::{Check, KernelChoice};
use crate::request::settings::values::{MusicChoice, music, seconds, whole};
use crate::request::settings::{RankSettings, RunSettings, Settings, TextFormat, WeightSettings};
use crate::server::ServerOptions;
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum};
use h3run_plan::{Bytes, PASSES_MAX};
use std::path::PathBuf;

/// Makes a video with sound from a prompt, with MiniMax H3, inside one planned arena.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the memory plan of a request. Reads no weight, and needs no GPU and no prompt
    Plan(Box<PlanArgs>),
    /// Print a skeleton of the prompt that H3 expects for a request. Needs no weights
    Prompt(Box<Settings>),
    /// Fetch the files that a request needs from the Hub, and stop. Needs no GPU and no prompt
    Pull(Box<PullArgs>),
    /// Run the whole pipeline on a tiny random model. The result is noise
    Demo(Box<DemoArgs>),
    /// Make the video of latents that --save-latents wrote
    Decode(Box<DecodeArgs>),
    /// Enlarge a finished video to --short-edge 1080 (the default) or 1440, refine it, and keep its sound
    Upscale(Box<UpscaleArgs>),
    /// Make videos for a browser, or for a client of OpenAI's video API. The other flags are the defaults of its jobs
    Serve(Box<ServeArgs>),
    /// Print the prompt and the settings that made a video or latents, as a command. Reads ComfyUI's files too
    Info(InfoArgs),
    /// Check this machine and every kernel, and measure the disk and the kernels. Needs no weights
    Doctor(DoctorArgs),
    /// Time the int8 matmuls of a request again, keep the fastest ways, and print the table. Reads no weight
    Tune(Box<Settings>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct PlanArgs {
    /// `svg` draws addresses against time
    #[arg(long, value_enum, default_value_t)]
    pub format: PlanFormat,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct PullArgs {
    /// Moves each cached revision to the Hub's newest commit, once its files are fetched and checked
    #[arg(long)]
    pub refresh: bool,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct DecodeArgs {
    /// From --save-latents or --dump, or the state of an unfinished run
    pub latents: PathBuf,
    /// The MP4 carries this sound, in place of the decoded one [default: the one that sampling was given]
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub soundtrack: Option<PathBuf>,
    /// The MP4 carries the decoded sound, even if sampling was given a soundtrack
    #[arg(long, overrides_with = "soundtrack")]
    pub no_soundtrack: bool,
    /// Mixes this under the sound, at a gain such as 0.5 or -6dB [default gain: 0.25]
    #[arg(long, value_name = "FILE[:GAIN]", value_parser = OsStringValueParser::new().try_map(music))]
    pub music: Option<MusicChoice>,
    #[command(flatten)]
    pub weights: WeightSettings,
    #[command(flatten)]
    pub run: RunSettings,
}

#[derive(Args)]
pub struct UpscaleArgs {
    /// A video or saved latents. One that h3run made gives the prompt, the weights and the LoRAs
    #[arg(value_name = "VIDEO|LATENTS")]
    pub file: PathBuf,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct ServeArgs {
    /// Serves a tiny random model, which needs no GPU and no download. Its videos are noise
    #[arg(long)]
    pub demo: bool,
    #[command(flatten)]
    pub options: ServerOptions,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct InfoArgs {
    /// An MP4 or latents of h3run's, or an MP4, a PNG or an API workflow of ComfyUI's
    pub file: PathBuf,
    #[arg(long, value_enum, default_value = "text")]
    pub format: TextFormat,
}

#[derive(Args)]
pub struct DemoArgs {
    /// Writes the tiny model to this new folder, and leaves it there
    #[arg(long, value_name = "FOLDER")]
    pub keep_model: Option<PathBuf>,
    #[command(flatten)]
    pub run: RunSettings,
}

#[derive(Args)]
pub struct DoctorArgs {
    /// Also checks this model's parts, and its files by the hashes in the Hub's cache. Nothing is downloaded
    #[arg(long, value_name = "FOLDER|ID")]
    pub model_path: Option<PathBuf>,
    /// Checks to leave out
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    pub skip: Vec<Check>,
    /// Fails if there is no usable GPU, instead of skipping what needs one
    #[arg(long)]
    pub require_gpu: bool,
    /// The tensor-core kernels to check and time
    #[arg(long, value_enum, default_value_t = KernelChoice::Auto)]
    pub kernels: KernelChoice,
    /// Caps the budget, as in a run
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// How much to read from the disk
    #[arg(long, value_name = "SIZE", default_value = "2GiB")]
    pub read: Bytes,
    /// The width of the request that is checked at full size and timed
    #[arg(long, value_name = "PIXELS", default_value_t = 1344)]
    pub width: u32,
    /// Its height
    #[arg(long, value_name = "PIXELS", default_value_t = 768)]
    pub height: u32,
    /// Its frames
    #[arg(long, value_name = "N", default_value_t = 124)]
    pub num_frames: u32,
    /// Its length, in place of --num-frames
    #[arg(long, conflicts_with = "num_frames", value_parser = seconds)]
    pub seconds: Option<f64>,
    /// Its DiT passes. They scale the expected time, and do not make the doctor take longer
    #[arg(long, value_name = "N", default_value_t = 49)]
    #[arg(value_parser = whole(1, PASSES_MAX))]
    pub passes: u32,
    /// The length of its prompt
    #[arg(long, value_name = "N", default_value_t = 512)]
    pub tokens: u32,
    #[arg(long, value_enum, default_value = "text")]
    pub format: TextFormat,
    #[command(flatten)]
    pub ranks: RankSettings,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum PlanFormat {
    #[default]
    Text,
    Json,
    Svg,
}
