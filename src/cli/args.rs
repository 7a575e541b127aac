//! The flags.

use super::lossy::LossyArgs;
use super::ranks::RankArgs;
use super::values::{
    Seed, aspect, edit_strength, guide, lora_strength, png_path, seconds, seed, seeds, share, shift, span, timestep,
    whole,
};
use crate::doctor::{Check, KernelChoice};
use crate::media::mp4::Quality;
use crate::media::{Fit, ReferenceKind};
use crate::pipeline::{DeviceChoice, IoChoice};
use crate::weights::QkvLayout;
use clap::builder::{BoolishValueParser, OsStringValueParser, PathBufValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, Parser, Subcommand, ValueEnum, value_parser};
use h3run_plan::{Bytes, CONDITION_EDGE_PIXELS_MAX, EDGE_PIXELS_MAX, FRAMES_MAX, PASSES_MAX, PATCH_PIXELS};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// The heading that `--help` begins with.
pub const COMMON: &str = "Common flags";

/// Makes a video with sound from a prompt, with MiniMax H3, inside one planned arena.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub generate: GenerateArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print the memory plan of a request. Reads no weight, and needs no GPU and no prompt
    Plan(Box<PlanArgs>),
    /// Print a skeleton of the prompt that H3 expects for a request. Needs no weights
    Prompt(Box<GenerateArgs>),
    /// Fetch the files that a request needs from the Hub, and stop. Needs no GPU and no prompt
    Pull(Box<PullArgs>),
    /// Run the whole pipeline on a tiny random model. The result is noise
    Demo(DemoArgs),
    /// Make the video of latents that --save-latents wrote
    Decode(Box<DecodeArgs>),
    /// Check this machine and every kernel, and measure the disk and the kernels. Needs no weights
    Doctor(DoctorArgs),
    /// Time the int8 matmuls of a request again, keep the fastest ways, and print the table. Reads no weight
    Tune(Box<GenerateArgs>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    pub take: TakeArgs,
    /// One take for each, with the text encoder read once: 1,2,5-8
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = seeds)]
    #[arg(conflicts_with = "seed", help_heading = "Takes")]
    pub seeds: Vec<RangeInclusive<u64>>,
    /// One take for each line, such as {"prompt": "A fox.", "seed": 1}. Other flags are the lines' defaults
    #[arg(long, value_name = "FILE.jsonl", help_heading = "Takes")]
    pub batch: Option<PathBuf>,
    /// One video of many shots: a line for each, as in a batch. Each continues the last, unless it has "cut": true
    #[arg(long, value_name = "FILE.jsonl", conflicts_with = "batch", help_heading = "Takes")]
    pub film: Option<PathBuf>,
    /// Reports and skips a line that is bad or fails. The exit status is then not 0
    #[arg(long, help_heading = "Takes")]
    pub keep_going: bool,
    /// Takes every setting from this video's tags. Other flags override them
    #[arg(long, value_name = "VIDEO.mp4", help_heading = "Takes")]
    pub like: Option<PathBuf>,
    /// Starts over, even if an earlier run of this command left its state
    #[arg(long, help_heading = "Takes")]
    pub fresh: bool,
    /// Also writes the latents, for `h3run decode`, as soon as sampling ends
    #[arg(long, value_name = "FILE", help_heading = "Takes")]
    pub save_latents: Option<PathBuf>,
    /// Stops once the latents are saved
    #[arg(long, requires = "save_latents", conflicts_with_all = ["dump", "save_frames"], help_heading = "Takes")]
    pub no_decode: bool,
    /// Replaces this file after each pass with a strip of frames of the predicted video
    #[arg(long, value_name = "FILE.png", value_parser = PathBufValueParser::new().try_map(png_path))]
    #[arg(help_heading = "Messages and previews")]
    pub preview: Option<PathBuf>,
    /// Makes no preview, not even on a terminal
    #[arg(long, overrides_with = "preview", help_heading = "Messages and previews")]
    pub no_preview: bool,
    #[command(flatten)]
    pub weights: WeightArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

// A line of a batch or of a film.
#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct LineArgs {
    #[command(flatten)]
    pub take: TakeArgs,
    #[arg(long)]
    pub output: Option<PathBuf>,
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub cut: Option<bool>,
}

// What a line can set too.
#[derive(Args, Clone)]
pub struct TakeArgs {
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
    pub inputs: InputArgs,
    #[command(flatten)]
    pub edit: EditArgs,
    #[command(flatten)]
    pub size: SizeArgs,
    #[command(flatten)]
    pub schedule: ScheduleArgs,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Weights")]
pub struct WeightArgs {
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
    /// A LoRA in any naming style: a file, a name in ComfyUI's loras/, or owner/name/file.safetensors on the Hub. Repeatable. End it with :stacked or :interleaved to give its qkv order
    #[arg(long, value_name = "FILE[:STRENGTH]", visible_alias = "lora-path", help_heading = COMMON, display_order = 4)]
    pub lora: Vec<PathBuf>,
    /// In place of :STRENGTH, once for each --lora [default: 1]
    #[arg(long, value_name = "STRENGTH", value_parser = lora_strength)]
    pub lora_strength: Vec<f32>,
    /// The order of the DiT's fused q, k and v rows [default: by the layout]
    #[arg(long, value_enum)]
    pub qkv_layout: Option<QkvLayout>,
    /// For FastH3: the share of video tiles that attention skips [default: the model's]
    #[arg(long, value_name = "0..1", value_parser = share)]
    pub vsa_sparsity: Option<f64>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Pictures, clips and sounds")]
pub struct InputArgs {
    /// The first frame: PNG, JPEG, WebP, HEIC or AVIF. With no size, the canvas follows it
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

#[derive(Args, Clone)]
#[command(next_help_heading = "Continuing and editing")]
pub struct EditArgs {
    /// Saved latents or any clip, to go on from. The length counts its last 39 frames
    #[arg(long = "continue", value_name = "FILE", allow_hyphen_values = true)]
    pub continues: Option<PathBuf>,
    /// The picture is made to fit this sound, which the MP4 carries as it is
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub soundtrack: Option<PathBuf>,
    /// A clip or saved latents, to edit with the next four flags. It gives the default canvas and length
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub source: Option<PathBuf>,
    /// How far the source is noised. Even 0.25 starts at a sigma of 0.8 [default: 1]
    #[arg(long, value_name = "0..1", value_parser = edit_strength)]
    pub strength: Option<f64>,
    /// Redoes only these seconds
    #[arg(long, value_name = "START:END", value_parser = span, allow_hyphen_values = true)]
    pub redo: Option<[f64; 2]>,
    /// Redoes the picture only where this one is white, or transparent as a mask editor saves it
    #[arg(long, value_name = "PICTURE", allow_hyphen_values = true)]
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

/// Three flags that make one list, since their order counts.
#[derive(Clone, Default)]
pub struct References(pub Vec<(ReferenceKind, PathBuf)>);

impl Args for References {
    fn augment_args(command: clap::Command) -> clap::Command {
        let helps = [
            "A picture to refer to, as <Picture 1> and so on. Repeatable; the order of all references counts",
            "A clip to refer to, as <Video 1>, with its soundtrack as <Audio 1>. Needs ffmpeg",
            "A sound to refer to, as <Audio 1>. Needs ffmpeg",
        ];
        command.args(ReferenceKind::ALL.into_iter().zip(helps).map(|(kind, help)| {
            let arg = Arg::new(kind.flag()).long(kind.flag()).value_name("FILE").help(help);
            arg.action(ArgAction::Append).allow_hyphen_values(true).value_parser(value_parser!(PathBuf))
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for References {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = ReferenceKind::ALL.into_iter().flat_map(|kind| {
            let paths = matches.get_many::<PathBuf>(kind.flag()).into_iter().flatten();
            matches.indices_of(kind.flag()).into_iter().flatten().zip(paths.map(move |path| (kind, path.clone())))
        });
        Ok(Self(BTreeMap::from_iter(given).into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|references| *self = references)
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Size")]
pub struct SizeArgs {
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

#[derive(Args, Clone)]
#[command(next_help_heading = "Schedule")]
pub struct ScheduleArgs {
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
}

#[derive(Clone, Copy, ValueEnum)]
pub enum SamplerChoice {
    Euler,
    #[value(name = "res_multistep")]
    ResMultistep,
    Renoise,
}

#[derive(Args)]
#[command(next_help_heading = "Run")]
pub struct RunArgs {
    /// A folder, in which nothing is overwritten; or an .mp4 file, which is replaced. It may hold {line} and {seed}
    #[arg(short, long, value_name = "FOLDER|FILE", default_value = "outputs", help_heading = COMMON, display_order = 2)]
    pub output: PathBuf,
    /// `auto` takes a GPU if there is one, and the CPU only for a small model
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// Caps the whole forecast, as in 6GiB [default: what is available, less a reserve]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Bytes>,
    /// Plans for the envelope in this file, in place of the baked plans
    #[arg(long, value_name = "FILE.toml")]
    pub plan: Option<PathBuf>,
    /// How weights are read. `direct` leaves the page cache alone
    #[arg(long, value_enum, default_value_t)]
    pub io: IoChoice,
    /// Ignores the saved defaults in $XDG_CONFIG_HOME/h3run/config.toml
    #[arg(long)]
    pub no_config: bool,
    /// Of the MP4's picture
    #[arg(long, value_enum, default_value_t, help_heading = "Outputs")]
    pub quality: Quality,
    /// Leaves the prompt and the settings out of the MP4
    #[arg(long, help_heading = "Outputs")]
    pub no_metadata: bool,
    /// Also writes every frame as a PNG and the sound as a WAV, without loss
    #[arg(long, value_name = "FOLDER", help_heading = "Outputs")]
    pub save_frames: Option<PathBuf>,
    /// Writes each stage's result to a safetensors file
    #[arg(long, value_name = "FILE", help_heading = "Outputs")]
    pub dump: Option<PathBuf>,
    /// Writes times and memory to a JSON file, after a failure too
    #[arg(long, value_name = "FILE", help_heading = "Outputs")]
    pub report: Option<PathBuf>,
    /// `json` writes one event a line to standard error
    #[arg(long, value_enum, default_value = "text", help_heading = "Messages and previews")]
    pub progress: TextFormat,
    /// Says only warnings and errors
    #[arg(short, long, help_heading = "Messages and previews")]
    pub quiet: bool,
    /// Also lists the sigmas
    #[arg(short, long, overrides_with = "quiet", help_heading = "Messages and previews")]
    pub verbose: bool,
    #[command(flatten)]
    pub lossy: LossyArgs,
    #[command(flatten)]
    pub ranks: RankArgs,
}

#[derive(Args)]
pub struct PlanArgs {
    /// `svg` draws addresses against time
    #[arg(long, value_enum, default_value_t)]
    pub format: PlanFormat,
    #[command(flatten)]
    pub generate: GenerateArgs,
}

#[derive(Args)]
pub struct PullArgs {
    /// Moves each cached revision to the Hub's newest commit, once its files are fetched and checked
    #[arg(long)]
    pub refresh: bool,
    #[command(flatten)]
    pub generate: GenerateArgs,
}

#[derive(Args)]
pub struct DecodeArgs {
    /// From --save-latents or --dump, or the state of an unfinished run
    pub latents: PathBuf,
    #[command(flatten)]
    pub flags: DecodeFlags,
}

#[derive(Args)]
pub struct DecodeFlags {
    /// The MP4 carries this sound, in place of the decoded one [default: the one that sampling was given]
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    pub soundtrack: Option<PathBuf>,
    /// The MP4 carries the decoded sound, even if sampling was given a soundtrack
    #[arg(long, overrides_with = "soundtrack")]
    pub no_soundtrack: bool,
    #[command(flatten)]
    pub weights: WeightArgs,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct DemoArgs {
    /// Writes the tiny model to this new folder, and leaves it there
    #[arg(long, value_name = "FOLDER")]
    pub keep_model: Option<PathBuf>,
    #[command(flatten)]
    pub run: RunArgs,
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
    pub ranks: RankArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum TextFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum PlanFormat {
    #[default]
    Text,
    Json,
    Svg,
}
