//! The denoising loop: the DiT over the packed sequence, and then a step of the sampler, for each pass.
//!
//! On several ranks, each runs the DiT for its share of the rows. Only the leader has the latents and the sampler.

use super::adaln::RowClass;
use super::affine::Affine;
use super::attention::Method;
use super::block::{add_attention, mlp_half};
use super::layer::Layer;
use super::linear::RowPrecision;
use super::modulation::Prepared;
use super::shares::Shares;
use super::stack::{Stack, rms_norm};
use super::{self_attention, shared_attention};
use crate::DType::{Bf16, F32, I32};
use crate::sampler::Sampler;
use crate::trace::Tracer;
use crate::weights::Declared;
use crate::{ActivationFn, DitDims, Elementwise, Input, Modality, Op, Output, Request, SamplerState, Tensor};
use std::ops::Range;

/// The encoded pictures, clips and sounds of the request. No pass changes them.
pub struct Encoded {
    pub footage: Option<Tensor>,
    pub sound: Option<Tensor>,
}

/// The video or the audio that is being generated.
struct Stream<'a> {
    class: RowClass,
    sampler: Option<Sampler<'a>>,
    channels: u32,
    /// Its rows in the packed sequence.
    rows: Range<u32>,
    proj_in: Affine,
    proj_out: OutputLayer<'a>,
}

enum OutputLayer<'a> {
    Single(Box<Affine>),
    /// One for each pass, fused from several output heads.
    ByPass(&'a [Affine]),
}

#[derive(Clone, Copy, PartialEq)]
enum PassKind {
    Full,
    /// A full pass that uses Sol-Attn.
    Routed,
    Skipped,
}

/// The DiT, with all that it reads besides the latents.
struct Dit<'a> {
    dims: &'a DitDims,
    request: &'a Request,
    prepared: &'a Prepared,
    encoded: &'a Encoded,
    /// The audio and then the video, as in the packed sequence.
    streams: [Stream<'a>; 2],
    /// Each layer, with the groups that its two halves arrive in.
    layers: Vec<([Declared<()>; 2], Layer)>,
    output_norm: Tensor,
    /// The class of each row. Only the leader has them, since an edit changes them.
    classes: Option<Tensor>,
    segments: Vec<(u32, RowPrecision)>,
    shares: Shares,
}

/// Runs the phase's passes from `first_pass` on, and returns the video's latents and the audio's to the leader.
pub fn sample(
    p: &mut Tracer,
    dims: &DitDims,
    request: &Request,
    first_pass: u32,
    prepared: &Prepared,
    encoded: &Encoded,
) -> Option<[Tensor; 2]> {
    let (rows, width, is_leader) = (request.rows(), dims.hidden_size, p.target.ranks.is_leader());
    let passes = first_pass.max(request.schedule.own_passes().start)..request.schedule.own_passes().end;
    let classes = is_leader.then(|| p.upload("row_classes", Input::RowClasses, I32, rows, 1));
    let rope = p.upload("rope", Input::SequenceRope, F32, rows, 6 * dims.rope_freq_dim);
    let [video, audio] = Modality::BOTH.map(|modality| {
        let [_, channels] = SamplerState::Latents(modality).size(dims, request);
        let heads = prepared.heads.as_ref().map(|both| &both[modality as usize]);
        (is_leader.then(|| Sampler::begin(p, dims, request, modality, passes.start)), channels, heads)
    });

    let (video_rows, audio_rows) = (request.video_range(), request.audio_range());
    let ends = p.declare(request.transformer(), "", |w| {
        let output_norm = w.vector("norm_out.norm.weight", width);
        let first_norms = Layer::first_norms(w, "transformer_blocks", dims.num_layers, width);
        w.published = F32;
        let streams = [("audio_", RowClass::Audio, audio, audio_rows), ("", RowClass::Video, video, video_rows)];
        let streams = streams.map(|(prefix, class, (sampler, channels, heads), rows)| {
            let proj_in = Affine::new(w, F32, &format!("{prefix}proj_in"), &[width, channels]);
            let proj_out = match heads {
                Some(heads) => OutputLayer::ByPass(heads),
                None => {
                    OutputLayer::Single(Affine::new(w, F32, &format!("{prefix}proj_out"), &[channels, width]).into())
                }
            };
            Stream { class, sampler, channels, rows, proj_in, proj_out }
        });
        (first_norms, output_norm, streams)
    });
    let (first_norms, output_norm, streams) = p.keep(ends);
    let layers = Vec::from_iter((0..dims.num_layers).map(|index| {
        let prefix = format!("transformer_blocks.{index}.");
        p.declare_halves(request.transformer(), &prefix, |w| Layer::dit(w, dims, first_norms.row(index)))
    }));
    let segments = segments(p, request);
    let shares = Shares::of_sequence(p.target.ranks, &segments);
    let dit = Dit { dims, request, prepared, encoded, streams, layers, output_norm, classes, segments, shares };
    let stack = Stack::dit(dims, p.target.float(Bf16), Some(rope), Method::for_dit(p, request));
    let routed = Method::sol(p, request).map(|attention| Stack { attention, ..stack });

    let (schedule, [audio, video]) = (&request.schedule, dit.streams.each_ref().map(|stream| stream.sampler.as_ref()));
    let kind_of = |pass| match (schedule.is_full(pass), routed) {
        (false, _) => PassKind::Skipped,
        (true, Some(_)) if pass >= schedule.shortcuts().exact_passes => PassKind::Routed,
        (true, _) => PassKind::Full,
    };
    for (pass, kind) in p.repeat_by_kind(passes, kind_of) {
        match kind {
            PassKind::Full => dit.run(p, &stack, pass),
            PassKind::Routed => dit.run(p, &routed.unwrap_or(stack), pass),
            PassKind::Skipped => [video, audio].iter().flatten().for_each(|sampler| sampler.step_without_dit(p, pass)),
        }
        let [clean, _] = [video, audio].map(|sampler| sampler?.end_pass(p, pass));
        if let Some(clean) = clean {
            preview(p, request, prepared, clean, pass);
        }
        p.push(Op::EndPass(pass));
    }
    Some([video?.latents, audio?.latents])
}

/// Records a pass's preview. It comes after the state has left, so nothing in it can change the result.
fn preview(p: &mut Tracer, request: &Request, prepared: &Prepared, clean: Tensor, pass: u32) {
    for latent in request.preview_latents() {
        let rows = clean.row_block(latent, request.rows_per_frame());
        let shown = prepared.previewer.as_ref().map_or(rows, |decoder| decoder.decode_alone(p, request, rows));
        p.push(Op::Download(Output::Preview { pass }, shown));
    }
}

/// The sequence as runs of one precision. Text and sound stay above 4 bits, at which the sound would suffer most.
fn segments(p: &Tracer, request: &Request) -> Vec<(u32, RowPrecision)> {
    let usual = RowPrecision::AboveFourBit;
    let of_video = if p.target.uses_nvfp4() { RowPrecision::FourBit } else { usual };
    let conditions =
        request.conditions.items.iter().flat_map(|item| [(item.sound_rows(), usual), (item.footage_rows(), of_video)]);
    let generated = [(request.audio_rows(), usual), (request.video_rows(), of_video)];
    let runs = [(request.tokens, usual)].into_iter().chain(conditions).chain(generated);
    let runs = Vec::from_iter(runs.filter(|&(rows, _)| rows > 0));
    runs.chunk_by(|a, b| a.1 == b.1).map(|alike| (alike.iter().map(|run| run.0).sum(), alike[0].1)).collect()
}

impl Dit<'_> {
    /// Predicts the velocity of each stream, and has its sampler take a step with it.
    fn run(&self, p: &mut Tracer, stack: &Stack, pass: u32) {
        // The residual stream exceeds 1e6, so it can be bf16 but never f16.
        let hidden = p.buffer("hidden", stack.dtype, self.shares.own().len() as u32, self.dims.hidden_size);
        if let Some([part, rows]) = self.shares.own_part_of(&(0..self.request.tokens)) {
            p.elementwise(Elementwise::copy(self.prepared.text.rows(&part), hidden.rows(&rows)));
        }
        self.embed_conditions(p, hidden);
        for stream in &self.streams {
            let whole = stream.sampler.as_ref().map(|sampler| sampler.latents);
            let latents = self.shares.within(&stream.rows).scatter(p, "own_latents", whole, F32, stream.channels);
            if let Some((latents, [_, rows])) = latents.zip(self.shares.own_part_of(&stream.rows)) {
                stream.embed(p, hidden.rows(&rows), latents);
            }
        }

        self.run_blocks(p, stack, hidden, pass);

        for stream in &self.streams {
            let output = self.project_out(p, stream, hidden, pass);
            let Some((sampler, output)) = stream.sampler.as_ref().zip(output) else { continue };
            for chunk in p.chunks(output) {
                sampler.step(p, pass, &chunk, output.rows(&chunk), stream.proj_out(pass).bias);
            }
        }
    }

    fn run_blocks(&self, p: &mut Tracer, stack: &Stack, x: Tensor, pass: u32) {
        let (adaln, shares) = (self.prepared.tables.load_pass(p, pass), &self.shares);
        let (classes, layers) =
            (shares.scatter(p, "row_classes", self.classes, I32, 1), self.layers.iter().map(|(_, w)| w));
        let (sequence, stream) = stack.begin_segments(p, (x, classes), &self.segments, shares, layers, adaln[0][0]);
        for (index, ([first_half, second_half], w)) in self.layers.iter().enumerate() {
            let next = self.layers.get(index + 1).map(|(_, next)| next.attn.pre_norm(adaln[index + 1][0]));
            p.with(first_half, |p, ()| {
                let attended = match p.target.ranks.count {
                    1 => self_attention::attend(p, stack, &w.attn, &stream),
                    _ => shared_attention::attend(p, stack, &w.attn, shares, &sequence, &stream),
                };
                add_attention(p, stack, w, &stream, attended, adaln[index]);
            });
            p.with(second_half, |p, ()| mlp_half(p, stack, &w.mlp, &stream, adaln[index][1], next));
        }
    }

    /// The stream's velocity without its bias. Only the leader gets it.
    fn project_out(&self, p: &mut Tracer, stream: &Stream, hidden: Tensor, pass: u32) -> Option<Tensor> {
        let (m, own) = (self.prepared.tables.output(stream.class, pass), self.shares.own_part_of(&stream.rows));
        self.shares.within(&stream.rows).gather(p, "output", F32, stream.channels, |p, output| {
            let [_, rows] = own.expect("only a rank with some of these rows fills any");
            for chunk in p.chunks(output) {
                let x = hidden.rows(&rows).rows(&chunk);
                let normed = p.buffer_like("output_normed", F32, x);
                rms_norm(p, normed, x, self.output_norm, self.dims.final_norm_eps, m);
                stream.proj_out(pass).weight.multiply(p, output.rows(&chunk), normed);
            }
        })
    }

    /// Embeds each condition's sound and then its footage after the text, through the audio's and the video's
    /// `proj_in`.
    fn embed_conditions(&self, p: &mut Tracer, hidden: Tensor) {
        let (mut row, mut taken) = (self.request.tokens, [0, 0]);
        for item in &self.request.conditions.items {
            let parts = [(self.encoded.sound, item.sound_rows()), (self.encoded.footage, item.footage_rows())];
            for (((all, count), stream), taken) in parts.into_iter().zip(&self.streams).zip(&mut taken) {
                if let Some((all, [part, rows])) = all.zip(self.shares.own_part_of(&(row..row + count))) {
                    stream.embed(p, hidden.rows(&rows), all.rows(&(*taken + part.start..*taken + part.end)));
                }
                (row, *taken) = (row + count, *taken + count);
            }
        }
    }
}

impl Stream<'_> {
    fn proj_out(&self, pass: u32) -> &Affine {
        match &self.proj_out {
            OutputLayer::Single(layer) => layer,
            OutputLayer::ByPass(layers) => &layers[pass as usize],
        }
    }

    fn embed(&self, p: &mut Tracer, hidden: Tensor, latents: Tensor) {
        for chunk in p.chunks(latents) {
            self.proj_in.apply_into(p, hidden.rows(&chunk), latents.rows(&chunk), ActivationFn::Identity);
        }
    }
}
