//! The parts of the DiT that do not depend on the latents, run once: the text refiner, and AdaLN for every pass.

use super::affine::Affine;
use super::block::{Layer, Modulation, Stack, block, rms_norm};
use crate::Activation::{Identity, Silu};
use crate::DType::{Bf16, F32};
use crate::trace::Tracer;
use crate::{CONDITION_TIMESTEP, Component, DitDims, Input, Kernel, Request, Tensor};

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
    pub fn block(&self, layer: u32, pass: u32, classes: Tensor) -> [Modulation; 2] {
        let of_pass = self.blocks.row_block(layer, self.classes).col_block(pass, self.blocks.shape.cols / self.passes);
        of_pass.split_cols().map(|of_branch| {
            let [shift, scale, gate] = of_branch.split_cols().map(Some);
            Modulation { shift, scale, gate, classes: Some(classes) }
        })
    }

    pub fn output(&self, class: RowClass, pass: u32) -> Modulation {
        let [shift, scale] = self.output.row(class.clock() * self.passes + pass).split_cols().map(Some);
        Modulation { shift, scale, ..Modulation::default() }
    }
}

pub fn prepare(p: &mut Tracer, dims: &DitDims, request: &Request, prompt: Tensor) -> Prepared {
    let (dtype, passes, width) = (p.target.float(Bf16), request.schedule.passes(), dims.hidden_size);
    let (dit, classes) = (request.transformer(), RowClass::of(request).len() as u32);
    let text = refine(p, dit, dims, prompt);
    let curve = embed_timesteps(p, dit, dims, RowClass::timesteps(request).count() as u32);

    // Each modality's third of a projection meets only that modality's timesteps.
    let blocks = p.buffer("block_table", dtype, dims.num_layers * classes, passes * 6 * width);
    for layer in 0..dims.num_layers {
        let projection = p.declare(dit, format!("transformer_blocks.{layer}."), |w| {
            Affine::new(w, Bf16, "adaln_proj.linear", &[MODALITIES * 6 * width, dims.time_embed_dim])
        });
        p.with(&projection, |p, w| {
            for &class in RowClass::of(request) {
                let tag = class.modality();
                let third =
                    Affine { weight: w.weight.row_block(tag, 6 * width), bias: w.bias.col_block(tag, 6 * width) };
                let rows = blocks.row(layer * classes + class as u32).reshape(passes);
                third.apply_into(p, rows, curve.row_block(class.clock(), passes), Identity);
            }
        });
    }

    let output = p.buffer("output_table", dtype, 2 * passes, 2 * width);
    let projection = p.declare(dit, "", |w| Affine::new(w, Bf16, "norm_out.linear", &[2 * width, dims.time_embed_dim]));
    p.with(&projection, |p, w| w.apply_into(p, output, curve.row_block(0, 2 * passes), Identity));
    Prepared { text, blocks, output, passes, classes }
}

fn refine(p: &mut Tracer, dit: Component, dims: &DitDims, prompt: Tensor) -> Tensor {
    let (dtype, width) = (prompt.shape.dtype, dims.hidden_size);
    let hidden = p.buffer("hidden", dtype, prompt.shape.rows, width);
    let embedder = p.declare(dit, "", |w| Affine::new(w, Bf16, "context_embedder", &[width, dims.text_dim]));
    p.with(&embedder, |p, w| w.apply_into(p, hidden, prompt, Identity));

    let stack = Stack::dit(dims, hidden, None);
    for index in 0..dims.num_refiner_layers {
        let layer = p.declare(dit, format!("token_refiner.refiner_blocks.{index}."), |w| Layer::dit(w, dims));
        p.with(&layer, |p, w| block(p, &stack, w, hidden, Default::default()));
    }

    let text = p.buffer_like("refined_text", dtype, hidden);
    let norm = p.declare(dit, "", |w| w.vector("token_refiner.final_norm.weight", width));
    p.with(&norm, |p, &w| p.run(Kernel::Norm(rms_norm(hidden, w, text, dims.final_norm_eps, Modulation::default()))));
    text
}

/// `silu(time_embedder(t))`, which is all that any AdaLN projection sees of a timestep.
fn embed_timesteps(p: &mut Tracer, dit: Component, dims: &DitDims, count: u32) -> Tensor {
    let (inner_width, width) = (dims.time_embed_hidden_dim, dims.time_embed_dim);
    let embedder = p.declare(dit, "time_embedder.", |w| {
        w.published = F32;
        let first = Affine::new(w, F32, "linear_1", &[inner_width, dims.freq_dim]);
        (first, Affine::new(w, F32, "linear_2", &[width, inner_width]))
    });
    let features = p.upload("time_features", Input::TimeFeatures, F32, count, dims.freq_dim);
    let inner = p.buffer("time_inner", F32, count, inner_width);
    let curve = p.buffer("time_curve", p.target.float(Bf16), count, width);
    p.with(&embedder, |p, (first, second)| {
        first.apply_into(p, inner, features, Silu);
        second.apply_into(p, curve, inner, Silu)
    })
}
