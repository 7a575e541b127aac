//! How a set of weights differs from the official release, other than in its dimensions.
//!
//! Modules go by their diffusers names, whatever the files call them.

use crate::{
    Component, Device, Model, QuantFormat, ROTATION_MAX, Request, Schedule, Scope, TEXT_LAYERS, Target, groups_of,
    round_frames,
};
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
    /// The audio VAE's convolutions have a plain `weight`, in place of a direction and a gain.
    pub is_audio_norm_folded: bool,
    /// TAEH3 decodes the video, in place of the video VAE.
    pub has_light_decoder: bool,
    /// Whether the light decoder makes a preview after each pass.
    pub has_light_preview: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredQuantisation {
    pub format: QuantFormat,
    /// ConvRot's group of columns, or 1.
    pub rotation: u32,
    /// AWQ's factor for each input.
    pub has_input_scales: bool,
    /// The file asks that this layer's matmul not be quantised.
    pub wants_full_precision: bool,
}

/// One LoRA's change to one matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adapter {
    /// An index into the run's LoRAs.
    pub lora: u32,
    /// `None` for a difference that is stored whole.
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
    /// `None` if it is stored whole, and not as two low-rank matrices.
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

impl Model {
    /// The shape of each of the DiT's tensors, unpacked. The model has passed its check.
    pub fn dit_shapes(&self) -> BTreeMap<String, Vec<u32>> {
        let variant =
            Variant { time_curve: self.variant.time_curve, sparsity: self.variant.sparsity, ..Variant::default() };
        let (schedule, frames) = (Schedule::even(1, [1.0; 2]).expect("one pass is a schedule"), round_frames(1));
        let request = Request { width: 32, height: 32, frames, tokens: 1, schedule, conditions: Default::default() };
        let groups = groups_of(&Self { variant, ..self.clone() }, &request, Target::new(Device::Cpu), Scope::WHOLE);
        let parts =
            groups.into_iter().filter(|group| group.component == Component::Transformer).flat_map(|group| group.parts);
        parts.map(|part| (part.name, part.shape)).collect()
    }

    /// The files that ComfyUI's templates load: a pruned int8 DiT, an NVFP4 text encoder and an int8 video decoder.
    pub fn comfy() -> Self {
        let (mut model, mut quantised) = (Self::official(), BTreeMap::new());
        let mut quantise = |stack: &str, layers: u32, modules: &[&str], stored| {
            for layer in 0..layers {
                quantised.extend(modules.iter().map(|module| (format!("{stack}.{layer}.{module}"), stored)));
            }
        };
        let matrices = ["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2"];
        let convrot = StoredQuantisation::of(QuantFormat::Int8, ROTATION_MAX);
        quantise("transformer_blocks", model.transformer.num_layers, &matrices, convrot);
        quantise("decoder.transformer_blocks", model.vae.decoder_num_layers, &matrices, convrot);

        let (text, nvfp4) = (
            "model.language_model.layers",
            StoredQuantisation { wants_full_precision: true, ..StoredQuantisation::of(QuantFormat::Nvfp4, 1) },
        );
        let unscaled = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.gate_proj"];
        quantise(text, TEXT_LAYERS, &unscaled, nvfp4);
        quantise(
            text,
            TEXT_LAYERS,
            &["self_attn.o_proj", "mlp.down_proj"],
            StoredQuantisation { has_input_scales: true, ..nvfp4 },
        );
        quantised.insert("model.language_model.embed_tokens".into(), StoredQuantisation::of(QuantFormat::Int8, 1));

        model.text_encoder.num_hidden_layers = TEXT_LAYERS;
        let time_curve = TimeCurve::Table { rows: 1025, rank: 8 };
        model.variant = Variant { quantised, time_curve, is_audio_norm_folded: true, ..Variant::default() };
        model
    }

    /// With a LoRA of the size of lightx2v's Turbo LoRAs, in ComfyUI's form: rank 128 on every matrix of the blocks and
    /// of the refiner, and three of those side by side on the fused qkv.
    pub fn with_turbo_lora(mut self) -> Self {
        let (dit, rank) = (&self.transformer, 128);
        let modules = [
            (FUSED_QKV, 3 * rank, dit.hidden_size),
            ("attn.to_out.0", rank, dit.num_attention_heads * dit.attention_head_dim),
            ("ff.net.0.proj", rank, dit.hidden_size),
            ("ff.net.2", rank, dit.ffn_dim),
        ];
        let stacks = [("transformer_blocks", dit.num_layers), ("token_refiner.refiner_blocks", dit.num_refiner_layers)];
        for (stack, layers) in stacks {
            for (layer, (module, rank, inputs)) in (0..layers).flat_map(|layer| modules.map(|module| (layer, module))) {
                let adapter =
                    Adapter { lora: 0, rank: Some(rank), inputs, scale: 1.0, is_block_diagonal: module == FUSED_QKV };
                self.variant.adapters.insert(format!("{stack}.{layer}.{module}"), vec![adapter]);
            }
        }
        self
    }
}
