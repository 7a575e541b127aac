//! How a set of weights differs from the official release, other than in its dimensions.
//!
//! Modules go by their diffusers names, whatever the files call them.

use crate::QuantFormat;
use std::collections::BTreeMap;
use std::ops::Range;

/// The module of a LoRA that acts on q, k and v together.
pub const FUSED_QKV: &str = "attn.to_qkv";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variant {
    /// The modules whose weights are quantised.
    pub quantised: BTreeMap<String, StoredQuantisation>,
    pub adapters: BTreeMap<String, Vec<Adapter>>,
    pub lokrs: BTreeMap<String, Vec<Lokr>>,
    pub time_curve: TimeCurve,
    /// With FastH3's gates: the share of video tiles that a tile of video does not attend to.
    pub sparsity: Option<f64>,
    /// Whether the audio VAE's convolutions have a plain `weight`, in place of a direction and a gain.
    pub is_audio_norm_folded: bool,
    /// Whether TAEH3 decodes the video, in place of the video VAE.
    pub has_light_decoder: bool,
    /// Whether the light decoder makes a preview after each pass.
    pub has_light_preview: bool,
    /// The width of the latent upscaler, if the run has one.
    pub upscaler_channels: Option<u32>,
    pub replacement_decoder: Option<ReplacementDecoder>,
}

/// A transformer from a file of its own, which decodes in place of the video VAE's. The model's
/// [`VideoDims`](crate::VideoDims) then describe it, and its modules have the names of those that they replace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplacementDecoder {
    /// The video VAE's decoder with fewer or retrained blocks, such as FastVideo's.
    Tiled { layers: u32 },
    /// Sol-H3-VAE.
    Sol,
}

impl Variant {
    pub fn has_sol_decoder(&self) -> bool {
        self.replacement_decoder == Some(ReplacementDecoder::Sol)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredQuantisation {
    pub format: QuantFormat,
    /// ConvRot's group of columns, or 1.
    pub rotation: u32,
    /// Whether it has AWQ's factor for each input.
    pub has_input_scales: bool,
    /// Whether the file asks that this layer's matmul not be quantised.
    pub wants_full_precision: bool,
}

/// One LoRA's change to one matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    /// An index into the run's LoRAs.
    pub lora: u32,
    /// The rank, or `None` for a difference that is stored whole.
    pub rank: Option<u32>,
    pub inputs: u32,
    /// The strength, times alpha over the rank.
    pub scale: f32,
    /// For [`FUSED_QKV`]: q, k and v each use only their own third of the rank.
    pub is_block_diagonal: bool,
}

/// One LoKr file's change to one matrix: `scale * kron(w1, w2)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Lokr {
    /// An index into the run's LoRAs.
    pub lora: u32,
    pub w1: LokrFactor,
    pub w2: LokrFactor,
    /// The rows of the Kronecker product, in the order in which the module has them. Unlike a LoRA's rows, they cannot
    /// be reordered as they are read.
    pub row_order: Vec<Range<u32>>,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LokrFactor {
    pub rows: u32,
    pub cols: u32,
    /// The rank of the two matrices that make the factor, or `None` if it is stored whole.
    pub rank: Option<u32>,
}

/// How a timestep becomes the input of the AdaLN projections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeCurve {
    /// `silu(time_embedder(t))`.
    #[default]
    Embedded,
    /// FastVideo's form: the same embedding, projected on a low-rank basis.
    Reduced { rank: u32 },
    /// ComfyUI's form: interpolated between the rows of a table.
    Table { rows: u32, rank: u32 },
}

impl StoredQuantisation {
    pub const fn of(format: QuantFormat, rotation: u32) -> Self {
        Self { format, rotation, has_input_scales: false, wants_full_precision: false }
    }
}
