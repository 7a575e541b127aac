//! The denoising loop: the DiT over the packed sequence, and then a step of the sampler, for each pass.

use super::adaln::{AdaLnTables, RowClass};
use super::affine::Affine;
use super::attention::Method;
use super::block::block;
use super::layer::Layer;
use super::modulation::Prepared;
use super::stack::{Stack, rms_norm};
use crate::DType::{Bf16, F32, I32};
use crate::sampler::Sampler;
use crate::trace::Tracer;
use crate::weights::Declared;
use crate::{ActivationFn, DitDims, Elementwise, Input, Modality, Op, Request, Tensor};
use std::ops::Range;

/// The encoded pictures, clips and sounds of the request. No pass changes them.
pub struct Encoded {
    pub footage: Option<Tensor>,
    pub sound: Option<Tensor>,
}

/// The video or the audio that is being generated.
struct Stream<'a> {
    class: RowClass,
    sampler: Sampler<'a>,
    /// Its rows in the packed sequence.
    rows: Range<u32>,
    proj_in: Affine,
    proj_out: Affine,
}

/// Runs the passes from `first_pass` on, and returns the video's latents and the audio's.
pub fn sample(
    p: &mut Tracer,
    dims: &DitDims,
    request: &Request,
    first_pass: u32,
    prepared: &Prepared,
    encoded: &Encoded,
) -> [Tensor; 2] {
    let (rows, width) = (request.rows(), dims.hidden_size);
    let classes = p.upload("row_classes", Input::RowClasses, I32, rows, 1);
    let rope = p.upload("rope", Input::SequenceRope, F32, rows, 6 * dims.rope_freq_dim);
    let [video, audio] = [Modality::Video, Modality::Audio].map(|modality| Sampler::begin(p, dims, request, modality));

    let video_rows = rows - request.video_rows()..rows;
    let audio_rows = video_rows.start - request.audio_rows()..video_rows.start;
    let ends = p.declare(request.transformer(), "", |w| {
        let output_norm = w.vector("norm_out.norm.weight", width);
        let first_norms = Layer::first_norms(w, "transformer_blocks", dims.num_layers, width);
        w.published = F32;
        let streams = [("audio_", RowClass::Audio, audio, audio_rows), ("", RowClass::Video, video, video_rows)];
        let streams = streams.map(|(prefix, class, sampler, rows)| {
            let channels = sampler.latents.shape.cols;
            let proj_in = Affine::new(w, F32, &format!("{prefix}proj_in"), &[width, channels]);
            let proj_out = Affine::new(w, F32, &format!("{prefix}proj_out"), &[channels, width]);
            Stream { class, sampler, rows, proj_in, proj_out }
        });
        (first_norms, output_norm, streams)
    });
    let (first_norms, output_norm, streams) = p.keep(ends);
    let [audio, video] = &streams;
    let layers = Vec::from_iter((0..dims.num_layers).map(|index| {
        let prefix = format!("transformer_blocks.{index}.");
        p.declare(request.transformer(), prefix, |w| Layer::dit(w, dims, first_norms.row(index)))
    }));
    let stack = Stack::dit(dims, p.target.float(Bf16), Some(rope), Method::for_dit(p, request));

    for pass in p.repeat(first_pass..request.schedule.passes()) {
        // The residual stream passes 1e6, so it can be bf16 but never f16.
        let hidden = p.buffer("hidden", stack.dtype, rows, width);
        p.elementwise(Elementwise::copy(prepared.text, hidden.rows(&(0..request.tokens))));
        embed_conditions(p, request, &streams, encoded, hidden);
        streams.iter().for_each(|stream| stream.embed(p, hidden.rows(&stream.rows), stream.sampler.latents));

        run_blocks(p, &stack, &layers, hidden, classes, &prepared.tables, pass);

        for Stream { class, sampler, rows, proj_out, .. } in &streams {
            for chunk in p.chunks(sampler.latents) {
                let x = hidden.rows(rows).rows(&chunk);
                let normed = p.buffer_like("output_normed", F32, x);
                rms_norm(p, normed, x, output_norm, dims.final_norm_eps, prepared.tables.output(*class, pass));
                let velocity = p.buffer_like("velocity", F32, sampler.latents.rows(&chunk));
                proj_out.weight.multiply(p, velocity, normed);
                sampler.step(p, pass, &chunk, velocity, proj_out.bias);
            }
        }
        video.sampler.end_pass(p, pass);
        audio.sampler.end_pass(p, pass);
        p.push(Op::EndPass);
    }
    [video.sampler.latents, audio.sampler.latents]
}

fn run_blocks(
    p: &mut Tracer,
    stack: &Stack,
    layers: &[Declared<Layer>],
    x: Tensor,
    classes: Tensor,
    adaln: &AdaLnTables,
    pass: u32,
) {
    let hidden = stack.begin(p, x, Some(classes), layers.iter().map(|layer| &layer.tensors), adaln.block(0, pass)[0]);
    for (index, layer) in (0..).zip(layers) {
        let next = layers.get(index as usize + 1);
        let next = next.map(|next| next.tensors.attn.pre_norm(adaln.block(index + 1, pass)[0]));
        p.with(layer, |p, w| block(p, stack, w, hidden, adaln.block(index, pass), next));
    }
}

/// Each condition's sound and then its footage go after the text, through the audio's and the video's `proj_in`.
fn embed_conditions(p: &mut Tracer, request: &Request, streams: &[Stream; 2], encoded: &Encoded, hidden: Tensor) {
    let (mut row, mut taken) = (request.tokens, [0, 0]);
    for item in &request.conditions.items {
        let parts = [(encoded.sound, item.sound_rows()), (encoded.footage, item.footage_rows())];
        for (((all, count), stream), taken) in parts.into_iter().zip(streams).zip(&mut taken) {
            if let Some(all) = all.filter(|_| count > 0) {
                stream.embed(p, hidden.rows(&(row..row + count)), all.rows(&(*taken..*taken + count)));
                (row, *taken) = (row + count, *taken + count);
            }
        }
    }
}

impl Stream<'_> {
    fn embed(&self, p: &mut Tracer, hidden: Tensor, latents: Tensor) {
        for chunk in p.chunks(latents) {
            self.proj_in.apply_into(p, hidden.rows(&chunk), latents.rows(&chunk), ActivationFn::Identity);
        }
    }
}
