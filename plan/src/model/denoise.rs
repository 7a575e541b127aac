//! The DiT over the packed sequence, and an Euler step of the video and the audio after each pass.

use super::adaln::RowClass;
use super::affine::Affine;
use super::attention::Method;
use super::block::{Stack, block, rms_norm};
use super::layer::Layer;
use super::modulation::Prepared;
use crate::DType::{Bf16, F32, I32};
use crate::trace::Tracer;
use crate::{ActivationFn, DitDims, Elementwise, Input, Op, Output, Request, Tensor};
use std::ops::Range;

/// The rows of the conditions, which no pass changes.
pub struct Encoded {
    pub footage: Option<Tensor>,
    pub sound: Option<Tensor>,
}

pub struct Latents {
    pub video: Tensor,
    pub audio: Tensor,
}

impl Latents {
    pub fn upload(p: &mut Tracer, dims: &DitDims, request: &Request) -> Self {
        Self {
            video: p.upload("latents", Input::VideoNoise, F32, request.video_rows(), dims.patch_width()),
            audio: p.upload("audio_latents", Input::AudioNoise, F32, request.audio_rows(), dims.audio_in_channels),
        }
    }
}

/// The video or the audio: its latents, its rows in the sequence, and the way in and out.
struct Stream<'a> {
    class: RowClass,
    latents: Tensor,
    rows: Range<u32>,
    sigmas: &'a [f32],
    embed: Affine,
    project: Affine,
}

pub fn sample(
    p: &mut Tracer,
    dims: &DitDims,
    request: &Request,
    first_pass: u32,
    prepared: &Prepared,
    encoded: &Encoded,
) -> Latents {
    let (rows, width) = (request.rows(), dims.hidden_size);
    let classes = p.upload("row_classes", Input::RowClasses, I32, rows, 1);
    let rope = p.upload("rope", Input::SequenceRope, F32, rows, 6 * dims.rope_freq_dim);
    let Latents { video, audio } = Latents::upload(p, dims, request);

    let (schedule, video_start) = (&request.schedule, rows - request.video_rows());
    let audio_start = video_start - request.audio_rows();
    let ends = p.declare(request.transformer(), "", |w| {
        let output_norm = w.vector("norm_out.norm.weight", width);
        let first_norms = Layer::first_norms(w, "transformer_blocks", dims.num_layers, width);
        w.published = F32;
        let mut stream = |prefix: &str, class, latents: Tensor, rows, sigmas| {
            let embed = Affine::new(w, F32, &format!("{prefix}proj_in"), &[width, latents.shape.cols]);
            let project = Affine::new(w, F32, &format!("{prefix}proj_out"), &[latents.shape.cols, width]);
            Stream { class, latents, rows, sigmas, embed, project }
        };
        let audio = stream("audio_", RowClass::Audio, audio, audio_start..video_start, schedule.audio_sigmas());
        (
            first_norms,
            output_norm,
            [audio, stream("", RowClass::Video, video, video_start..rows, schedule.video_sigmas())],
        )
    });
    let (first_norms, output_norm, streams) = p.keep(ends);
    let layers: Vec<_> = (0..dims.num_layers)
        .map(|index| {
            p.declare(request.transformer(), format!("transformer_blocks.{index}."), |w| {
                Layer::dit(w, dims, first_norms.row(index))
            })
        })
        .collect();
    let stack = Stack::dit(dims, p.target.float(Bf16), Some(rope), Method::for_dit(p, request));

    for pass in first_pass..schedule.passes() {
        // The residual stream passes 1e6, so it can be bf16 but never f16.
        let hidden = p.buffer("hidden", stack.dtype, rows, width);
        p.elementwise(Elementwise::copy(prepared.text, hidden.rows(&(0..request.tokens))));
        embed_conditions(p, request, &streams, encoded, hidden);
        streams.iter().for_each(|stream| stream.embed(p, hidden.rows(&stream.rows), stream.latents));

        let all = layers.iter().map(|layer| &layer.tensors);
        let sequence = stack.begin(p, hidden, Some(classes), all, prepared.tables.block(0, pass)[0]);
        for (index, layer) in (0..).zip(&layers) {
            let next = layers.get(index as usize + 1);
            let next = next.map(|next| (&next.tensors.attention, prepared.tables.block(index + 1, pass)[0]));
            p.with(layer, |p, w| block(p, &stack, w, sequence, prepared.tables.block(index, pass), next));
        }

        for stream in &streams {
            let modulation = prepared.tables.output(stream.class, pass);
            for chunk in p.chunks(stream.latents) {
                let x = hidden.rows(&stream.rows).rows(&chunk);
                let normed = p.buffer_like("output_normed", F32, x);
                rms_norm(p, normed, x, output_norm, dims.final_norm_eps, modulation);
                stream.step(p, pass, normed, &chunk);
            }
        }
        p.push(Op::Download(Output::Latents { pass }, video));
        p.push(Op::Download(Output::AudioLatents { pass }, audio));
        p.push(Op::EndPass);
    }
    Latents { video, audio }
}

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
            self.embed.apply_into(p, hidden.rows(&chunk), latents.rows(&chunk), ActivationFn::Identity);
        }
    }

    /// Moves some rows along their velocity, over this stream's own interval of sigma.
    fn step(&self, p: &mut Tracer, pass: u32, normed: Tensor, rows: &Range<u32>) {
        let velocity = p.buffer_like("velocity", F32, self.latents.rows(rows));
        self.project.weight.multiply(p, velocity, normed);
        let factor = self.sigmas[pass as usize] - self.sigmas[pass as usize + 1];
        let step = Elementwise::add(velocity, self.latents.rows(rows));
        p.elementwise(Elementwise { bias: Some(self.project.bias), factor, ..step });
    }
}
