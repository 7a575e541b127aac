//! Events from resolving, resuming and running the takes of a command.

use crate::error::Error;
use h3run_plan::{Forecast, Numerics, Stage};
use indicatif::FormattedDuration;
use std::fmt;
use std::path::Path;
use std::time::Duration;

pub enum JobEvent<'a> {
    FramesRoundedUp {
        asked: u32,
        frames: u32,
    },
    /// H3 was not trained on clips of this length.
    UntrainedLength {
        frames: u32,
    },
    /// An edit's first noise levels, for the video and the audio.
    StartsFromSigmas {
        sigmas: [f32; 2],
    },
    /// `--strength` leaves nothing of the source.
    SourceIgnored {
        path: &'a Path,
    },
    /// The MP4 takes this clip or sound as it is, so the saved latents do not hold it.
    NotInLatents {
        path: &'a Path,
    },
    /// There is a GPU, but it or its driver is too old, which leaves only the CPU.
    GpuUnusable {
        reason: &'a str,
    },
    CublasLtOutdated {
        warning: &'a str,
    },
    QuantisingIgnoredOnCpu,
    /// A part of the preset cannot be had on this GPU, or with this model.
    PresetReduced {
        left_out: &'static str,
        instead: &'static str,
        reason: &'a str,
    },
    /// Sol-Attn was asked for, but the sequence is too short for it.
    TooShortForSol {
        rows: u32,
        min_rows: u32,
    },
    /// Sol-Attn was asked for, but `--exact-passes` leaves it no pass.
    EveryPassIsExact,
    OwnSparsityInExactPasses,
    NoPassIsSkipped {
        passes: u32,
        exact_passes: u32,
    },
    ExactPassesUnused,
    SkippingFewSteps {
        passes: u32,
    },
    /// The latents that are to be decoded come from a run that did not finish.
    LatentsUnfinished {
        passes_done: u32,
        passes: u32,
    },
    /// The latents name the checkpoint that sampled them, and no flag names another.
    ModelPathRemembered {
        path: &'a Path,
    },
    /// The latents that are to be decoded were sampled to this soundtrack, and no flag says otherwise.
    SoundtrackRemembered {
        path: &'a Path,
    },
    /// Latents of an earlier release name a soundtrack, but it cannot be found, or they do not say which part is theirs.
    SoundtrackUnknown {
        name: &'a str,
    },

    /// Another run is using this state, so this one waits until that has ended.
    WaitingForOtherRun {
        state: &'a Path,
    },
    /// A run in the output folder ended without a word. `last_seen` is from its journal, if that can be read.
    EarlierRunKilled {
        last_seen: Option<LastSeen<'a>>,
    },
    /// The output folder has `count` resume states that belong to no take of this command.
    OtherStatesFound {
        first: &'a Path,
        count: usize,
    },
    StateDamaged {
        problem: &'a Error,
        moved_to: &'a Path,
    },
    /// An earlier run of the same batch finished this take.
    TakeAlreadyMade {
        path: &'a Path,
    },

    /// The cache had this many prompts' embeddings, and this many of AdaLN's tables.
    PromptsCached {
        prompts: usize,
        tables: usize,
    },

    ArenaShared {
        takes: usize,
        forecast: Forecast,
    },
    /// A batch has come to the lines that have these LoRAs, this preset and this quality.
    PartBegan {
        flags: &'a str,
        forecast: Forecast,
        numerics: &'a Numerics,
    },
    SheetWritten {
        path: &'a Path,
    },
    /// Less memory is available than when the run was planned, so the arena shrinks.
    BudgetFell {
        budget: &'a dyn fmt::Display,
        forecast: Forecast,
    },
    AllocationRefused {
        refused_bytes: u64,
        next_bytes: u64,
    },
    /// Comes a few seconds after the watchdog has cancelled a job. A job that has not ended by then is stuck, and only
    /// the end of the process would free its memory.
    GraceExpired {
        cause: &'a Error,
    },

    /// `place` names the line of a batch file.
    TakeBegan {
        number: usize,
        count: usize,
        place: Option<&'a str>,
        seed: u64,
    },
    /// A film has come to its next shot. `is_made` says that an earlier run has sampled it.
    ShotBegan {
        number: usize,
        count: usize,
        place: Option<&'a str>,
        seed: u64,
        is_made: bool,
    },
    /// A take is finished, and its file of `flag` got this name.
    SideFileNumbered {
        flag: &'a str,
        path: &'a Path,
    },
    /// A keyframe or a guide lies at a frame of the source that is not sampled.
    OutsideWindows {
        flag: &'a str,
        path: &'a Path,
    },
    /// A film is finished, and this shot has these frames of it. Shots count from 1.
    ShotPlaced {
        number: usize,
        place: Option<&'a str>,
        frames: [u32; 2],
    },
    /// A film is finished, and the latents of its shots stay here.
    ShotsKept {
        folder: &'a Path,
    },
    /// This shot's arithmetic is not that of the command's first shot.
    OtherNumerics {
        numerics: &'a Numerics,
    },
    Resuming {
        passes_done: u32,
        passes: u32,
        state: &'a Path,
    },
    /// With `--keep-going`, a line is bad or a take has failed.
    Skipped {
        problem: &'a Error,
    },
    /// `--like` names a video that was made with a file which is not among these weights. `flag` has no dashes.
    WeightsDiffer {
        flag: &'a str,
        name: &'a str,
    },
    /// `--like` found no file with the contents of an input, and takes this one for its name.
    InputDiffers {
        flag: &'a str,
        path: &'a Path,
    },
    /// `--like` names a video of the first release, whose tags list its inputs but not their flags.
    InputsUnexplained {
        names: &'a [String],
    },
    /// `--like` names a video whose sound was added by `h3run decode`.
    SoundAddedLater {
        video: &'a Path,
        name: &'a str,
    },
    /// Some of a graph of ComfyUI's is not carried over. `node` has its id and its class.
    NodeNotFollowed {
        node: &'a str,
        problem: &'a str,
    },
    /// The settings come from ComfyUI, which draws other noise for the sound.
    NoiseDiffersFromComfyUi,
    /// The source is a video of h3run's own, and gives these settings.
    SettingsInherited {
        source: &'a Path,
        settings: &'a dyn fmt::Display,
    },
    /// `--steps` is the number of passes that a few-step model is named for, and so gives one too few.
    StepsAreNotPasses {
        steps: u32,
    },
    /// A strip of `size` is ready, and is in `path` if a file was asked for. `scaled` gives its RGB at any size.
    Previewed {
        passes_done: u32,
        passes: u32,
        path: Option<&'a Path>,
        size: [u32; 2],
        scaled: &'a dyn Fn([u32; 2]) -> Vec<u8>,
    },
    /// The video's first frame has been decoded.
    FirstFrame {
        size: [u32; 2],
        rgb: &'a [u8],
    },
    PreviewFailed {
        problem: &'a Error,
    },
    /// A take has failed or was interrupted, and can be resumed.
    StateKept {
        state: &'a Path,
    },
    /// Comes ten times a second.
    StageAdvanced(StageProgress),
    /// Follows every stage. `took` is `None` if the stage did not finish.
    StageEnded {
        stage: Stage,
        took: Option<Duration>,
    },
}

pub struct LastSeen<'a> {
    pub stage: &'a str,
    pub progress: &'a str,
    pub plan: &'a str,
    pub available_at_start_bytes: u64,
    pub available_bytes: u64,
}

/// How far a stage has got. A step is one layer in one pass, or one tile.
#[derive(Clone, Copy)]
pub struct StageProgress {
    pub stage: Stage,
    pub steps: usize,
    pub steps_done: usize,
    /// Both of these count the passes that an earlier run made.
    pub passes: usize,
    pub passes_done: usize,
    pub elapsed: Duration,
    /// Until this take is finished, and until the command's last is, if others follow.
    pub take_left: Duration,
    pub batch_left: Option<Duration>,
}

/// The journal stores this text too, for the next run to read out.
impl fmt::Display for StageProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { steps, steps_done, passes, passes_done, take_left, batch_left, .. } = *self;
        write!(f, "{:>3} %", 100 * steps_done / steps.max(1))?;
        if passes > 0 {
            write!(f, ", pass {} of {passes}", passes.min(passes_done + 1))?;
        }
        write!(f, ", {} left", FormattedDuration(take_left))?;
        if let Some(left) = batch_left {
            write!(f, ", {} in the batch", FormattedDuration(left))?;
        }
        Ok(())
    }
}
