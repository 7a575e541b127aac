//! A traced request: stages of ops over values, each of which lives in a named buffer.

use crate::{Access, Direction, Group, Kernel, Modality, SamplerState, SparseTable, Stage, Tensor, Transfer};

/// The slots of the ring through which weights stream. One is filled while the other is used.
pub const RING_SLOTS: usize = 2;

/// Tables that the host computes before the first op. A number is an index into the conditions of the request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Input {
    TextRope,
    /// The sinusoidal features of each timestep, in the order of [`RowClass::timesteps`](crate::RowClass::timesteps).
    TimeFeatures,
    /// Where the timestep embedding is a table: the two rows to interpolate for each timestep, and their weights.
    TimeSources,
    TimeShares,
    RowClasses,
    SequenceRope,
    Sparse(SparseTable),
    /// See [`Sol::rows_of_tile`](crate::Sol::rows_of_tile).
    SolTiles,
    /// What the sampler starts from: noise, or the state that an earlier run saved.
    State(SamplerState),
    /// For a request that keeps some rows of its latents: 0 in those rows, and 1 in the others.
    RedoMask(Modality),
    /// What the DiT sees in the kept rows, and what they hold after the last pass. The other rows are zeros.
    KeptAnchor(Modality),
    KeptLatents(Modality),
    /// A row of means and a row of standard deviations.
    VideoStatistics,
    AudioStatistics,
    /// Where each element of each tile lies in a chunk of latents.
    TileIndices,
    /// For the light decoder: where each channel of each latent lies in one frame's rows of patches.
    FrameIndices,
    TileRope,
    TileAxes,
    /// 8-bit pixels, with a row for each of the vision tower's patches.
    Patches(u32),
    VisionRope,
    /// For each patch, the four learned position embeddings to interpolate, and their weights.
    VisionSources,
    VisionShares,
    /// This and the next three each normalise something, with a row of offsets and a row of factors.
    VisionLevels,
    PixelLevels,
    VideoNormalisation,
    AudioNormalisation,
    /// 8-bit pixels, as `[frames * height, width * 3]`.
    Pixels(u32),
    /// For each latent of a frame, in patch order: the latents of up to four tiles to blend, and their weights.
    BlendSources(u32),
    BlendShares(u32),
    PosteriorNoise(u32),
    /// The noise that is added to the rows of all pictures and clips, already scaled.
    ConditionNoise,
    Sound(u32),
    /// The matrix that averages over heads, and then down to the latent channels.
    AudioPooling,
    Upscaler(UpscalerTable),
}

/// The upscaler's tables. A cell is one latent, with all its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UpscalerTable {
    /// Where each channel of each cell of a small frame lies in that frame's rows of patches.
    CellsFromRows,
    /// For each cell of a large frame: the four small ones to interpolate, and their weights.
    ResizeSources,
    ResizeShares,
    /// Where each element of a large frame's rows lies among its cells.
    RowsFromCells,
}

/// Results that leave the arena. Frames and previewed frames are bytes, and the rest is f32. The sampler's state leaves after every pass,
/// and the frames leave a chunk at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    PromptEmbeds,
    State {
        state: SamplerState,
        pass: u32,
    },
    /// The clean rows of all the clips, or of all the sounds. The upscaler's result counts as a clip's.
    Encoded(Modality),
    Frames,
    /// Values that are not finite if any value of a decoder's result is. Frames cannot show that, since they are bytes,
    /// and nor can sound that has been clamped.
    Probes(Modality),
    /// The clean video that a pass predicts, at each of [`Request::preview_latents`](crate::Request::preview_latents).
    /// These are rows of latents, or frames if the light decoder makes the previews.
    Preview {
        pass: u32,
    },
    Audio,
}

/// What waits on disk for one take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spooled {
    pub take: u32,
    pub item: Item,
}

impl Spooled {
    /// The key of an item that only the running take has, and that the next one overwrites.
    pub const fn own(item: Item) -> Self {
        Self { take: u32::MAX, item }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Input(Input),
    VisionFeatures,
    TextHidden,
    TimeCurve(u32),
    BlockTable,
    OutputTable,
    /// The noise that re-noising adds, for one pass after another.
    PassNoise(Modality),
    /// What the video decoder hands from one segment of a film to the next.
    DecoderCarry(u32),
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every op is a kernel")]
pub enum Op {
    Compute(Kernel<Tensor>),
    Upload(Input, Tensor),
    Download(Output, Tensor),
    /// This and `Restore` copy to and from the spool, at an offset in bytes within the item.
    Save(Spooled, u64, Tensor),
    Restore(Spooled, u64, Tensor),
    /// Transfers to and from other ranks, which all run at once. The op ends when the last of them does.
    Exchange(Vec<Transfer>),
    /// Waits until a group of weights is in the arena.
    Acquire(u32),
    /// Lets the reader reuse a group's slot.
    Release(u32),
    /// The ops up to `EndConversion` only fill the [converted](Group::converted) bytes of the acquired group. They are
    /// skipped if the group has stayed in place since they last ran.
    BeginConversion,
    EndConversion,
    EndPass(u32),
    /// A point of progress in a stage whose weights do not stream.
    EndTile,
    /// Fills a buffer with NaN. Only tests ask for this.
    Poison(u32),
}

impl Op {
    pub fn for_each_operand(&self, mut visit: impl FnMut(&Tensor, Access)) {
        match self {
            Self::Compute(kernel) => drop(kernel.map(visit)),
            Self::Upload(_, tensor) | Self::Restore(_, _, tensor) => visit(tensor, Access::Write),
            Self::Download(_, tensor) | Self::Save(_, _, tensor) => visit(tensor, Access::Read),
            Self::Exchange(transfers) => transfers.iter().for_each(|Transfer { direction, tensor, .. }| {
                visit(tensor, if *direction == Direction::Send { Access::Read } else { Access::Write });
            }),
            Self::BeginConversion | Self::EndConversion => {}
            Self::Acquire(_) | Self::Release(_) | Self::EndPass(_) | Self::EndTile | Self::Poison(_) => {}
        }
    }
}

/// One use of a buffer: alive from its first write to its last use.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    /// An index into [`Program::buffers`].
    pub buffer: u32,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct StageOps {
    pub id: Stage,
    pub ops: Vec<Op>,
    /// The slots through which weights stream.
    pub ring: Value,
    /// The size of each slot. They differ only where layers stream in halves.
    pub slots_bytes: [u64; RING_SLOTS],
    /// The small group that stays for the whole stage, and its place.
    pub kept: Option<(u32, Value)>,
}

#[derive(Clone, Debug)]
pub struct Program {
    pub stages: Vec<StageOps>,
    /// Names have no layer, pass or tile index, so every iteration lands on the same bytes.
    pub buffers: Vec<String>,
    pub values: Vec<Value>,
    pub groups: Vec<Group>,
    /// The back end's scratch: cuBLASLt's workspace, or the CPU's packing panels.
    pub workspace: Value,
    /// The host memory that the ops and the values take. An outline counts those that it leaves out too.
    pub(crate) list_bytes: u64,
}

impl Program {
    /// Memory that is in use from a stage's first op to its last. The reader writes outside the order of ops.
    pub fn held(&self, stage: &StageOps) -> impl Iterator<Item = Value> {
        [self.workspace, stage.ring].into_iter().chain(stage.kept.map(|(_, place)| place))
    }

    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.stages.iter().flat_map(|stage| &stage.ops)
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &[Transfer]> {
        self.ops().filter_map(|op| if let Op::Exchange(transfers) = op { Some(&transfers[..]) } else { None })
    }

    /// Each upload of an input. One that is uploaded several times is listed as often.
    pub fn inputs(&self) -> impl Iterator<Item = (Input, &Tensor)> {
        self.ops().filter_map(|op| if let Op::Upload(input, tensor) = op { Some((*input, tensor)) } else { None })
    }
}
