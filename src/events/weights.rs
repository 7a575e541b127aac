//! Events from finding, fetching, opening and verifying weights.

use std::path::{Path, PathBuf};
use std::time::Duration;

/// The events of opening a checkpoint own their data, because the checkpoint keeps them until it is announced.
#[derive(Clone)]
pub enum WeightsEvent<'a> {
    /// One of several loose files, such as ComfyUI's, was picked for a component.
    FilePicked {
        component: &'static str,
        path: PathBuf,
        reason: PickReason,
    },
    /// A file that is named for H3 cannot be read, so another was picked.
    FilePassedOver {
        cause: String,
    },
    /// The file is of the partition `named`, and the request needs the other one, FL2VA or Ref2VA. `sign` is what shows
    /// that: its "name" or its "tensors".
    DitOfOtherPartition {
        name: String,
        sign: &'static str,
        named: &'static str,
        needed: &'static str,
    },
    /// The same, for a LoRA and by its name.
    LoraNamedForOtherPartition {
        name: String,
        named: &'static str,
        needed: &'static str,
    },
    /// The order of the rows in the DiT's fused qkv tensors.
    QkvLayoutChosen {
        is_interleaved: bool,
        reason: QkvReason,
    },
    /// The user chose an order of qkv rows for a DiT that does not fuse them.
    QkvLayoutIgnored,
    /// The order of the rows in a LoRA's fused qkv tensors.
    LoraQkvLayoutChosen {
        name: String,
        is_interleaved: bool,
        reason: QkvReason,
    },
    /// The user chose an order of qkv rows for a LoRA that has no fused tensor.
    LoraQkvLayoutIgnored {
        name: String,
    },
    /// A file in ComfyUI's `vae_approx/` is named like TAEH3, but has other tensors.
    NotTaeh3 {
        path: PathBuf,
    },
    /// The decoder that a preset asks for cannot be had, so the full one is used.
    DecoderLeftOut {
        cause: String,
    },
    /// A preset's draft passes need the upscaler, which cannot be had.
    UpscalerLeftOut {
        cause: String,
    },
    /// A VAE's file has no latent statistics of its own.
    OfficialStatisticsUsed {
        path: PathBuf,
    },
    /// The file's header and a layer's own tag give different formats, for `tensor` and perhaps for others.
    FormatTagsDiffer {
        path: PathBuf,
        tensor: String,
    },
    LoraScaleInDoubt {
        name: String,
        doubt: ScaleDoubt,
    },
    /// `scales` has the effective scale of each LoRA branch. `scale_source` is the side file or the key of the metadata
    /// that declares them, if one does.
    LoraApplied {
        name: String,
        tensors: usize,
        modules: usize,
        strength: f32,
        scales: Vec<f32>,
        scale_source: Option<&'static str>,
    },
    /// A pruned DiT's table stands in for the time embedding in `source`, with this relative error.
    TimeEmbeddingFitted {
        source: PathBuf,
        error: f32,
    },
    /// The weights were trained for a schedule of their own. The shifts are for video and for audio, and the
    /// sampler is `None` for the default one.
    RecipeRecognised {
        name: String,
        clue: RecipeClue,
        passes: u32,
        shifts: [f64; 2],
        sampler: Option<&'static str>,
    },
    /// The checkpoint's schedulers ask for fresh noise at every pass.
    SchedulersRenoise,
    /// The user chose another sampler than the one that the weights ask for.
    OwnSamplerOverridden {
        own: &'static str,
        used: &'static str,
    },
    /// The name of a file or a folder gives a number of steps, and nothing gives the rest of its schedule.
    PassesTakenFromName {
        name: &'a str,
        passes: u32,
    },
    /// The name of a file or a folder suggests a few-step model, and nothing gives its schedule.
    ScheduleUnknown {
        name: &'a str,
    },

    /// A download begins. `FetchEnded` always follows, whether or not it succeeds.
    FetchBegan {
        total_bytes: u64,
        folder: &'a Path,
        model_page: &'a str,
    },
    /// This many more bytes have arrived.
    FetchAdvanced {
        bytes: u64,
    },
    /// A damaged file must be fetched again, which adds this many bytes to the total.
    FetchExtended {
        bytes: u64,
    },
    FetchEnded,
    /// Something small is being fetched into h3run's own cache.
    FetchingPinned {
        url: &'a str,
        path: &'a Path,
    },
    WaitingForLock {
        path: &'a Path,
    },
    RateLimited {
        answer: &'a str,
        pause: Duration,
    },
    TokenRejected {
        answer: &'a str,
    },
    Refreshed {
        id: &'a str,
        old_commit: &'a str,
        new_commit: &'a str,
    },

    /// The doctor begins to hash a model's files, on several threads. `HashingEnded` always follows.
    HashingBegan {
        total_bytes: u64,
    },
    /// This many more bytes have been hashed.
    HashingAdvanced {
        bytes: u64,
    },
    /// A whole file of this size has been hashed.
    FileHashed {
        bytes: u64,
    },
    HashingEnded,
}

#[derive(Clone, Copy)]
pub enum PickReason {
    OnlyCandidate,
    /// The file has the component's tensors, and a name that suits it.
    HasItsTensors,
    /// No other model has such tensors, so the name does not matter.
    TensorsAlone,
    /// Several files would do, and this is the one that ComfyUI's templates load. `flag` would choose another.
    ComfyDefaultAmong {
        candidates: usize,
        flag: &'static str,
    },
    /// No local file would do, and the Hub has the one that ComfyUI's templates load.
    ComfyDefault,
}

/// What gave away the schedule that a model was trained for.
#[derive(Clone, Debug)]
pub enum RecipeClue {
    /// The name of the weight file.
    FileName(String),
    /// A file of settings beside the weights.
    SideFile(&'static str),
    /// This many output heads.
    OutputHeads(u32),
}

/// Why an order of qkv rows was chosen.
#[derive(Clone, Copy)]
pub enum QkvReason {
    Given,
    /// The user chose it, and the weights show the other one.
    GivenAgainstWeights,
    Metadata,
    Weights,
    /// The weights do not show it, but the file's origin is known. For a LoRA, that is the DiT it was trained on.
    Origin,
    Guess,
}

/// Why a LoRA's scale may not be the one that its trainer meant. A `key` is one of the file's metadata.
#[derive(Clone, Copy)]
pub enum ScaleDoubt {
    /// Each is a source and its alpha.
    AlphasDiffer { used: (&'static str, f32), unused: (&'static str, f32) },
    /// The alpha was applied, although the modules differ in rank.
    OneAlphaForSeveralRanks { key: &'static str, alpha: f32 },
    /// The alpha was left out, because the factors have been converted since it was written.
    TakenAsFolded { key: &'static str, alpha: f32 },
    /// The file declares no alpha, and its name begins with that of another which needs this one.
    NamesakeHasAlpha { alpha: f32 },
    /// PEFT's config was left out, because it lies beside several weight files.
    SharedConfig { file: &'static str },
    /// The Hub could not be asked whether the LoRA has PEFT's config.
    ConfigOutOfReach { file: &'static str },
}
