//! The parts of the DiT that do not depend on the latents, run once: the text refiner, and AdaLN for every pass.

use super::affine::Affine;
use super::block::{Layer, Modulation, Stack, block, rms_norm};
use crate::Activation::{Identity, Silu};
use crate::Component::Transformer;
use crate::DType::{Bf16, F32};
use crate::trace::Tracer;
use crate::{DitDims, Input, Kernel, Request, Tensor};

/// Rows of the packed sequence that share a modality and a timestep. The numbers are the model's modality tags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowClass {
    Video = 0,
    Text = 1,
    Audio = 2,
}

impl RowClass {
    const ALL: [Self; 3] = [Self::Video, Self::Text, Self::Audio];

    /// Which half of [`Input::TimeFeatures`] is this class's: text follows the video's timestep.
    fn clock(self) -> u32 {
        u32::from(self == Self::Audio)
    }
}

const CLASSES: u32 = RowClass::ALL.len() as u32;

pub struct Conditions {
    pub text: Tensor,
    /// A row for each layer and class. It holds, pass by pass, shift, scale and gate for both branches.
    blocks: Tensor,
    /// A row for each clock and pass: shift and scale.
    output: Tensor,
    passes: u32,
}

impl Conditions {
    pub fn block(&self, layer: u32, pass: u32, classes: Tensor) -> [Modulation; 2] {
        let of_pass = self.blocks.row_block(layer, CLASSES).col_block(pass, self.blocks.shape.cols / self.passes);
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

pub fn prepare(p: &mut Tracer, dims: &DitDims, request: &Request, prompt: Tensor) -> Conditions {
    let (dtype, passes, width) = (p.target.float(Bf16), request.schedule.passes(), dims.hidden_size);
    let text = refine(p, dims, prompt);
    let curve = embed_timesteps(p, dims, passes);

    // Each modality's third of a projection meets only that modality's timesteps.
    let blocks = p.buffer("block_table", dtype, dims.num_layers * CLASSES, passes * 6 * width);
    for layer in 0..dims.num_layers {
        let projection = p.declare(Transformer, format!("transformer_blocks.{layer}."), |w| {
            Affine::new(w, Bf16, "adaln_proj.linear", &[CLASSES * 6 * width, dims.time_embed_dim])
        });
        p.with(&projection, |p, w| {
            for class in RowClass::ALL {
                let tag = class as u32;
                let third =
                    Affine { weight: w.weight.row_block(tag, 6 * width), bias: w.bias.col_block(tag, 6 * width) };
                let rows = blocks.row(layer * CLASSES + tag).reshape(passes);
                third.apply_into(p, rows, curve.row_block(class.clock(), passes), Identity);
            }
        });
    }

    let output = p.buffer("output_table", dtype, 2 * passes, 2 * width);
    let projection =
        p.declare(Transformer, "", |w| Affine::new(w, Bf16, "norm_out.linear", &[2 * width, dims.time_embed_dim]));
    p.with(&projection, |p, w| w.apply_into(p, output, curve, Identity));
    Conditions { text, blocks, output, passes }
}

fn refine(p: &mut Tracer, dims: &DitDims, prompt: Tensor) -> Tensor {
    let (dtype, width) = (prompt.shape.dtype, dims.hidden_size);
    let hidden = p.buffer("hidden", dtype, prompt.shape.rows, width);
    let embedder = p.declare(Transformer, "", |w| Affine::new(w, Bf16, "context_embedder", &[width, dims.text_dim]));
    p.with(&embedder, |p, w| w.apply_into(p, hidden, prompt, Identity));

    let stack = Stack::dit(dims, hidden, None);
    for index in 0..dims.num_refiner_layers {
        let layer = p.declare(Transformer, format!("token_refiner.refiner_blocks.{index}."), |w| Layer::dit(w, dims));
        p.with(&layer, |p, w| block(p, &stack, w, hidden, Default::default()));
    }

    let text = p.buffer_like("refined_text", dtype, hidden);
    let norm = p.declare(Transformer, "", |w| w.vector("token_refiner.final_norm.weight", width));
    p.with(&norm, |p, &w| p.run(Kernel::Norm(rms_norm(hidden, w, text, dims.final_norm_eps, Modulation::default()))));
    text
}

/// `silu(time_embedder(t))`, which is all that any AdaLN projection sees of a timestep.
fn embed_timesteps(p: &mut Tracer, dims: &DitDims, passes: u32) -> Tensor {
    let (inner_width, width) = (dims.time_embed_hidden_dim, dims.time_embed_dim);
    let embedder = p.declare(Transformer, "time_embedder.", |w| {
        w.published = F32;
        let first = Affine::new(w, F32, "linear_1", &[inner_width, dims.freq_dim]);
        (first, Affine::new(w, F32, "linear_2", &[width, inner_width]))
    });
    let features = p.upload("time_features", Input::TimeFeatures, F32, 2 * passes, dims.freq_dim);
    let inner = p.buffer("time_inner", F32, 2 * passes, inner_width);
    let curve = p.buffer("time_curve", p.target.float(Bf16), 2 * passes, width);
    p.with(&embedder, |p, (first, second)| {
        first.apply_into(p, inner, features, Silu);
        second.apply_into(p, curve, inner, Silu)
    })
}
