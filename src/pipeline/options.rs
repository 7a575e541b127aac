//! What a caller asks of the pipeline. `None` stands for the default, which may depend on the inputs or the weights.

use super::ranks::RankOptions;
use super::resume::WeightRecords;
use crate::error::{Error, Result};
use crate::media::mp4::Quality;
use crate::media::{Fit, ReferenceKind};
use crate::weights::WeightOptions;
use h3run_plan::{Bytes, MatmulPrecision, Modality, Preset, Role, SamplerMethod};
use serde_json::{Map, Value};
use std::path::PathBuf;
use std::rc::Rc;

pub struct Options {
    pub takes: TakeList,
    pub weights: WeightOptions,
    /// What the MP4's tags say about the weights and the arithmetic.
    pub run_tags: Map<String, Value>,
    /// For `--like`: the weights that the earlier video was made with.
    pub expected_weights: WeightRecords,
    pub run: RunOptions,
}

/// The takes that a command asks for, and the files that it asks for them with.
pub struct TakeList {
    /// One for each line of a batch file, or else just one. A line that cannot be read has its error.
    pub lines: Vec<Result<TakeOptions>>,
    /// Every file that a flag or a line gives to be read, even if that line is bad. No output may replace one.
    pub inputs: Vec<NamedFile>,
}

#[derive(Clone)]
pub struct NamedFile {
    /// What names it, such as `--image`, for messages.
    pub source: String,
    pub path: PathBuf,
}

/// One take for each of the seeds.
pub struct TakeOptions {
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    /// Of that line, or else 1.
    pub number: usize,
    pub seeds: Vec<u64>,
    /// Whether `--seed random` drew its one seed.
    pub is_seed_random: bool,
    /// In place of [`RunOptions::output`].
    pub output: Option<PathBuf>,
    pub continues: Option<PathBuf>,
    pub soundtrack: Option<PathBuf>,
    /// One for each line of a film, or else just one.
    pub shots: Vec<Rc<ShotOptions>>,
    pub is_film: bool,
}

pub struct ShotOptions {
    /// The line of a batch or of a film, for messages.
    pub place: Option<String>,
    pub prompt: Option<String>,
    /// In place of the take's.
    pub seed: Option<u64>,
    /// Whether it starts afresh, and does not continue the shot before.
    pub is_cut: bool,
    pub size: SizeOptions,
    pub inputs: InputOptions,
    pub edit: EditOptions,
    pub schedule: ScheduleOptions,
    /// For the MP4's tags: the flags that gave these options, apart from the prompt, the seed and the size; and the
    /// files that they name.
    pub flags: Vec<String>,
    pub paths: Vec<PathBuf>,
}

impl TakeOptions {
    pub fn blame(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::at)
    }
}

impl ShotOptions {
    pub fn blame(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::at)
    }
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
pub struct SizeOptions {
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub short_edge: Option<u32>,
    /// Width over height.
    pub aspect: Option<f64>,
    /// Not yet rounded to a length that H3 can make.
    pub frames: Option<u32>,
}

impl SizeOptions {
    /// Whether the canvas takes its shape from an input, or else is 16:9.
    pub fn is_shape_default(&self) -> bool {
        self.width.is_none() && self.height.is_none() && self.aspect.is_none()
    }
}

#[derive(PartialEq)]
pub struct InputOptions {
    pub keyframes: Vec<(Role, PathBuf)>,
    pub fit: Fit,
    pub references: Vec<(ReferenceKind, PathBuf)>,
    pub reference_image_short_edge: Option<u32>,
    /// Each with its frame, which counts from the end if it is negative.
    pub guides: Vec<(i64, PathBuf)>,
}

pub struct EditOptions {
    pub source: Option<PathBuf>,
    /// Multiplies the positions of the schedule.
    pub strength: Option<f64>,
    /// The start and the end, in seconds.
    pub redo: Option<[f64; 2]>,
    pub mask: Option<PathBuf>,
    pub keep: Option<Modality>,
}

pub struct ScheduleOptions {
    pub passes: Option<u32>,
    /// Whether they were given as `--steps`, which counts one more.
    pub is_in_steps: bool,
    /// Positions out of 1000, before the shift.
    pub timesteps: Vec<f64>,
    pub video_shift: Option<f64>,
    pub audio_shift: Option<f64>,
    pub full_every: Option<u32>,
    pub exact_passes: Option<u32>,
    pub method: Option<SamplerMethod>,
}

/// What all the takes of a command share.
pub struct RunOptions {
    pub device: DeviceChoice,
    pub ranks: RankOptions,
    pub lossy: LossyOptions,
    pub memory: Option<Bytes>,
    pub envelope: Option<PathBuf>,
    pub io: IoChoice,
    /// A folder or an MP4 file.
    pub output: PathBuf,
    pub decodes: bool,
    pub save_latents: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    pub report: Option<PathBuf>,
    pub save_frames: Option<PathBuf>,
    pub preview: Option<PathBuf>,
    /// Whether previews are wanted even without a file.
    pub shows_previews: bool,
    pub quality: Quality,
    pub has_metadata: bool,
    /// Whether the takes come from a batch file.
    pub is_batch: bool,
    pub keeps_going: bool,
    /// Whether to discard the state that an earlier run left.
    pub is_fresh: bool,
}

/// The arithmetic of the DiT and the video decoder. The preset gives each part that is left out.
#[derive(Clone, Copy)]
pub struct LossyOptions {
    pub preset: Preset,
    pub matmuls: Option<MatmulPrecision>,
    pub is_attention_8bit: Option<bool>,
    pub is_decoder_int8: Option<bool>,
    pub uses_sol: Option<bool>,
    pub sol_tau: Option<f32>,
    pub sol_min_rows: Option<u32>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DeviceChoice {
    #[default]
    Auto,
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum IoChoice {
    #[default]
    Auto,
    Direct,
    Mapped,
}
