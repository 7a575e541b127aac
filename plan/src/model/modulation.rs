//! The parts of the DiT that do not depend on the latents, run once: the text refiner, and AdaLN for every pass.

use super::affine::Affine;
use super::attention::Method;
use super::block::{Modulation, Stack, plain_block, rms_norm};
use super::layer::Layer;
use super::product::{Ready, WEIGHT};
use super::stored::Projection;
use crate::Activation::{Identity, Silu};
use crate::DType::{Bf16, F16, F32, I32};
use crate::trace::Tracer;
use crate::weights::Weights;
use crate::{
    CONDITION_TIMESTEP, Component, DitDims, Elementwise, Input, Interpolate, Kernel, Request, Tensor, TimeCurve,
};

/// Rows of the packed sequence that share a modality and a timestep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowClass {
    /// With the prompt's vision blocks.
    Video,
    Text,
    Audio,
    ConditionFootage,
    ConditionSound,
}

const MODALITIES: u32 = 3;

impl RowClass {
    /// Those that a request has. A class's number is its place in this list.
    pub fn of(request: &Request) -> &'static [Self] {
        let has =
            [request.conditions.footage_rows(), request.conditions.sound_rows()].map(|rows| usize::from(rows > 0));
        &[Self::Video, Self::Text, Self::Audio, Self::ConditionFootage, Self::ConditionSound][..3 + has[0] + has[1]]
    }

    /// The timesteps that [`Input::TimeFeatures`] holds: one for each pass, of each class but text, which shares the
    /// video's. The model's timestep is `1 - sigma`.
    pub fn timesteps(request: &Request) -> impl Iterator<Item = f32> {
        let (video, audio) = (request.schedule.video_sigmas(), request.schedule.audio_sigmas());
        Self::of(request).iter().filter(|class| **class != Self::Text).flat_map(move |class| {
            (0..request.schedule.passes() as usize).map(move |pass| match class {
                Self::Video | Self::Text => 1.0 - video[pass],
                Self::Audio => 1.0 - audio[pass],
                Self::ConditionFootage => CONDITION_TIMESTEP.max(1.0 - video[pass]),
                Self::ConditionSound => 1.0,
            })
        })
    }

    /// Which run of the timesteps is this class's.
    fn clock(self) -> u32 {
        (self as u32).saturating_sub(1)
    }

    fn modality(self) -> u32 {
        match self {
            Self::Video | Self::ConditionFootage => 0,
            Self::Text => 1,
            Self::Audio | Self::ConditionSound => 2,
        }
    }
}

pub struct Prepared {
    pub text: Tensor,
    /// A row for each layer and class. It holds, pass by pass, shift, scale and gate for both branches.
    blocks: Tensor,
    /// A row for each pass of the video, then of the audio: shift and scale.
    output: Tensor,
    passes: u32,
    classes: u32,
}

impl Prepared {
    pub fn block(&self, layer: u32, pass: u32) -> [Modulation; 2] {
        let of_pass = self.blocks.row_block(layer, self.classes).col_block(pass, self.blocks.shape.cols / self.passes);
        of_pass.split_cols().map(|of_branch| {
            let [shift, scale, gate] = of_branch.split_cols().map(Some);
            Modulation { shift, scale, gate }
        })
    }

    pub fn output(&self, class: RowClass, pass: u32) -> Modulation {
        let [shift, scale] = self.output.row(class.clock() * self.passes + pass).split_cols().map(Some);
        Modulation { shift, scale, gate: None }
    }
}

pub fn prepare(p: &mut Tracer, dims: &DitDims, request: &Request, prompt: Tensor) -> Prepared {
    let (dtype, passes, width) = (p.target.float(Bf16), request.schedule.passes(), dims.hidden_size);
    let (dit, classes) = (request.transformer(), RowClass::of(request).len() as u32);
    let text = refine(p, dit, dims, prompt);
    let curves = time_curves(p, dit, dims, RowClass::timesteps(request).count() as u32);
    let of_clock = |clock, count| Vec::from_iter(curves.iter().map(|curve| curve.row_block(clock, count)));

    // Each modality's third of a projection meets only that modality's timesteps.
    let blocks = p.buffer("block_table", dtype, dims.num_layers * classes, passes * 6 * width);
    for layer in 0..dims.num_layers {
        let name = format!("transformer_blocks.{layer}.adaln_proj.linear");
        let projection = declare_adaln(p, dit, dims, &name, MODALITIES * 6 * width);
        p.with(&projection, |p, w| {
            let weight = w.weight.ready(p, WEIGHT);
            for &class in RowClass::of(request) {
                let (third, bias) =
                    (weight.row_block(class.modality(), 6 * width), w.bias.col_block(class.modality(), 6 * width));
                let rows = blocks.row(layer * classes + class as u32).reshape(passes);
                tabulate(p, rows, &of_clock(class.clock(), passes), &third, bias);
            }
        });
    }

    let output = p.buffer("output_table", dtype, 2 * passes, 2 * width);
    let projection = declare_adaln(p, dit, dims, "norm_out.linear", 2 * width);
    p.with(&projection, |p, w| {
        let weight = w.weight.ready(p, WEIGHT);
        tabulate(p, output, &of_clock(0, 2 * passes), &weight, w.bias);
    });
    Prepared { text, blocks, output, passes, classes }
}

fn declare_adaln(p: &mut Tracer, dit: Component, dims: &DitDims, name: &str, outputs: u32) -> Weights<Affine> {
    p.declare(dit, "", |w| match w.variant.time_curve {
        TimeCurve::Embedded => Affine::new(w, Bf16, name, &[outputs, dims.time_embed_dim]),
        // So few terms would not average out bf16's rounding.
        TimeCurve::Reduced { rank } | TimeCurve::Table { rank, .. } => {
            w.published = F16;
            Affine::new(w, F32, name, &[outputs, rank])
        }
    })
}

/// Computes in f32, LoRAs included, and rounds once.
fn tabulate(p: &mut Tracer, table: Tensor, curves: &[Tensor], weight: &Ready, bias: Tensor) {
    let product = p.buffer_like("product", F32, table);
    weight.multiply(p, product, curves);
    p.elementwise(Elementwise { bias: Some(bias), ..Elementwise::copy(product, table) });
}

fn refine(p: &mut Tracer, dit: Component, dims: &DitDims, prompt: Tensor) -> Tensor {
    let (dtype, width) = (prompt.shape.dtype, dims.hidden_size);
    let hidden = p.buffer("hidden", dtype, prompt.shape.rows, width);
    let embedder = p.declare(dit, "", |w| Affine::new(w, Bf16, "context_embedder", &[width, dims.text_dim]));
    p.with(&embedder, |p, w| w.apply_into(p, hidden, prompt, Identity));

    let stack = Stack::dit(dims, dtype, None, Method::Exact { causal: false, sequence_rows: hidden.shape.rows });
    for index in 0..dims.num_refiner_layers {
        let layer = p.declare(dit, format!("token_refiner.refiner_blocks.{index}."), |w| {
            let first_norm = w.vector("norm1.weight", width);
            Layer::refiner(w, dims, first_norm)
        });
        p.with(&layer, |p, w| plain_block(p, &stack, w, hidden));
    }

    let text = p.buffer_like("refined_text", dtype, hidden);
    let norm = p.declare(dit, "", |w| w.vector("token_refiner.final_norm.weight", width));
    p.with(&norm, |p, &w| rms_norm(p, text, hidden, w, dims.final_norm_eps, Modulation::default()))
}

/// What the AdaLN projections see of each timestep. Under a reduced curve comes the whole one, for LoRAs.
fn time_curves(p: &mut Tracer, dit: Component, dims: &DitDims, count: u32) -> Vec<Tensor> {
    match p.variant.time_curve {
        TimeCurve::Embedded => {
            let curve = p.buffer("time_curve", p.target.float(Bf16), count, dims.time_embed_dim);
            vec![embed_timesteps(p, dit, dims, curve)]
        }
        TimeCurve::Reduced { rank } => {
            let whole = p.buffer("time_curve", F32, count, dims.time_embed_dim);
            embed_timesteps(p, dit, dims, whole);
            let basis = p.declare(dit, "", |w| Projection::new(w, F32, "adaln_basis", &[rank, dims.time_embed_dim]));
            let curve = p.buffer("reduced_curve", F32, count, rank);
            vec![p.with(&basis, |p, w| w.multiply(p, curve, whole)), whole]
        }
        TimeCurve::Table { rows, rank } => {
            let table = p.declare(dit, "", |w| w.matrix(F32, "adaln_t_table", &[rows, rank]));
            let indices = p.upload("time_sources", Input::TimeSources, I32, count, 2);
            let shares = p.upload("time_shares", Input::TimeShares, F32, count, 2);
            let y = p.buffer("reduced_curve", F32, count, rank);
            p.with(&table, |p, &table| p.run(Kernel::Interpolate(Interpolate { table, indices, shares, y })));
            vec![y]
        }
    }
}

/// `silu(time_embedder(t))`.
fn embed_timesteps(p: &mut Tracer, dit: Component, dims: &DitDims, curve: Tensor) -> Tensor {
    let (inner_width, count) = (dims.time_embed_hidden_dim, curve.shape.rows);
    let embedder = p.declare(dit, "time_embedder.", |w| {
        w.published = F32;
        let first = Affine::new(w, F32, "linear_1", &[inner_width, dims.freq_dim]);
        (first, Affine::new(w, F32, "linear_2", &[dims.time_embed_dim, inner_width]))
    });
    let features = p.upload("time_features", Input::TimeFeatures, F32, count, dims.freq_dim);
    let inner = p.buffer("time_inner", F32, count, inner_width);
    p.with(&embedder, |p, (first, second)| {
        first.apply_into(p, inner, features, Silu);
        second.apply_into(p, curve, inner, Silu)
    })
}
