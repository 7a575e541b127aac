//! How a set of weights differs from the official release, other than in its dimensions.
//!
//! Modules go by their diffusers names, whatever the files call them.

use crate::{QuantFormat, StoredFormat};
use std::collections::BTreeMap;
use std::ops::Range;

/// The module of a LoRA that acts on q, k and v together.
pub const FUSED_QKV: &str = "attn.to_qkv";
/// An affine layer that is in no file, and that the host fits to the official time embedding.
pub const TIME_FIT: &str = "time_fit";
/// The modules of the DiT's output heads, for the video and for the audio.
pub const HEAD_MODULES: [&str; 2] = ["proj_out", "audio_proj_out"];
/// A tensor of each of those that the host computes for [`HeadForm::Factors`]: what each head adds to the DiT's bias.
pub const HEAD_BIAS_OFFSETS: &str = "bias_offsets";

/// The tiles that a DiT with sparse attention was trained with.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SparseLayout {
    /// Tiles of 64 rows. All the conditions together are one dense segment.
    #[default]
    FastH3,
    /// Tiles of 128 rows. Each picture and sound is a dense segment. Each reference clip is a region, of which a query
    /// sees this share.
    Omni { clip_share: f64 },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Variant {
    /// The modules whose weights are quantised.
    pub quantised: BTreeMap<String, StoredQuantisation>,
    /// Whether the DiT's NVFP4 layers were made to be multiplied in 4 bits, as FastVideo's and ModelOpt's are. Its makers
    /// left the other layers unquantised on purpose, so NVFP4 matmuls leave them so too.
    pub is_made_for_nvfp4: bool,
    pub adapters: BTreeMap<String, Vec<Adapter>>,
    pub lokrs: BTreeMap<String, Vec<Lokr>>,
    pub time_curve: TimeCurve,
    /// For a [`TimeCurve::Table`]: whether [`TIME_FIT`] turns its rows into the full embedding, which some LoRAs read.
    pub has_time_fit: bool,
    pub output_heads: Option<OutputHeads>,
    /// With FastH3's gates: the share of video tiles that a tile of video does not attend to.
    pub sparsity: Option<f64>,
    pub sparse_layout: SparseLayout,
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

/// The output heads of a DiT from parallel decoding distillation (PDD). The way from noise to a clean sample is cut into
/// `count` steps, each with a head of its own, and a pass uses the mean of the heads whose steps it covers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutputHeads {
    pub count: u32,
    pub form: HeadForm,
}

/// How the heads are stored. In each form they follow one another, as the rows of one matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeadForm {
    Whole,
    /// The first head is whole, and the others are offsets from it.
    Offsets,
    /// Like `Offsets`, but the first is an offset too, from the DiT's own head. The matrix is `scale * up down`, from
    /// the run's LoRA number `lora`. The arrays are for the video and the audio.
    Factors {
        lora: u32,
        ranks: [u32; 2],
        scales: [f32; 2],
    },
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
    pub format: StoredFormat,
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
        Self::in_format(StoredFormat::Plain(format), rotation)
    }

    pub const fn in_format(format: StoredFormat, rotation: u32) -> Self {
        Self { format, rotation, has_input_scales: false, wants_full_precision: false }
    }
}
