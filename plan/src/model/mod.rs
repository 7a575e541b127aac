//! MiniMax H3, written once. A file named after a stage records that stage; the others hold the layers.

mod activations;
mod adaln;
mod affine;
mod attention;
mod audio_decode;
mod audio_encode;
mod block;
mod causal_cnn;
mod conv1d;
mod denoise;
mod layer;
mod light_decode;
mod linear;
mod lokr;
mod lora;
mod matmul;
mod modulation;
mod module_rows;
mod output_heads;
mod prepare;
mod self_attention;
mod shared_attention;
mod shares;
mod sol_decode;
mod stack;
mod stored_rows;
mod text;
mod upscale;
mod video_decode;
mod video_encode;
mod video_weights;
mod vision;

pub use adaln::RowClass;
pub use light_decode::LIGHT_DECODER_CHANNELS;
pub(crate) use upscale::NORM_GROUPS as UPSCALER_NORM_GROUPS;
pub use video_decode::{PIXEL_MEAN, PIXEL_STD};

use crate::numerics::source_dtype;
use crate::trace::{Detail, Tracer};
use crate::{
    AUDIO_CHANNELS, Component, DType, Device, Group, Input, Modality, Model, Op, Outline, Output, Program, Ranks,
    Request, SamplerState, Segment, Stage, Target, Tensor, Variant, round_frames,
};
use denoise::Encoded;
use std::collections::BTreeMap;

/// The part of a request that a program carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Sample {
        /// The pass to start at, unless the request's phase begins later. Any but 0 starts from saved state.
        first_pass: u32,
        decodes: bool,
        /// Where the prompt and the AdaLN tables are, if [`trace_shared`] has already computed them.
        shared: Option<Shared>,
    },
    /// Only the two decoders, on finished latents.
    Decode,
    /// Only the two encoders, on the request's conditions. An edit starts from what they give.
    Encode,
    /// Only the video decoder. A film is decoded in segments, so that its length changes no buffer.
    DecodeFrames(Segment),
    /// Only the video decoder, on a whole clip that is so small that the leader decodes it without the other ranks.
    DecodeAlone,
    /// Only the audio decoder, on this many latents of each channel.
    DecodeSound { latents: u32 },
    /// Only the upscaler, from latents of this canvas to the request's.
    Upscale { from: [u32; 2] },
}

impl Scope {
    pub const WHOLE: Self = Self::Sample { first_pass: 0, decodes: true, shared: None };

    /// Whether a follower has any part in it. The leader runs the light decoder, the Sol decoder and the audio decoder
    /// alone, and encodes or enlarges what a shot starts from.
    pub fn has_followers(self, variant: &Variant) -> bool {
        match self {
            Self::Sample { .. } => true,
            Self::Decode | Self::DecodeFrames(_) => !variant.has_light_decoder && !variant.has_sol_decoder(),
            Self::Encode | Self::DecodeAlone | Self::DecodeSound { .. } | Self::Upscale { .. } => false,
        }
    }
}

/// The takes of the spool under which [`trace_shared`] has left one request's results.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shared {
    pub prompt: u32,
    pub tables: u32,
}

impl Shared {
    /// Requests with the same DiT and timesteps use the AdaLN tables of the first of them.
    pub fn of(requests: &[&Request], index: usize) -> Self {
        let own = requests[index];
        let key = |request: &Request| (request.transformer(), RowClass::of(request));
        let is_alike = |other: &&Request| other.schedule == own.schedule && key(other) == key(own);
        Self { prompt: index as u32, tables: requests.iter().position(is_alike).unwrap_or(index) as u32 }
    }
}

/// The ops of a whole request. The model and the request must have passed their checks, here and below.
pub fn trace(model: &Model, request: &Request, target: Target) -> Program {
    trace_part(model, request, target, Scope::WHOLE)
}

pub fn trace_part(model: &Model, request: &Request, target: Target, scope: Scope) -> Program {
    record(Tracer::new(&model.variant, target, Detail::Whole), model, request, scope).0
}

/// What [`trace_part`]'s program would need, in a time that hardly depends on the size of the request.
pub fn outline(model: &Model, request: &Request, target: Target, scope: Scope) -> Outline {
    Outline::of(&sketch(model, request, target, scope).0)
}

/// The ops of the outline, which must never be run, and how many ops of the whole program each stands for.
pub fn sketch(model: &Model, request: &Request, target: Target, scope: Scope) -> (Program, Vec<u64>) {
    record(Tracer::new(&model.variant, target, Detail::Outline), model, request, scope)
}

/// The weights that [`trace_part`]'s program would read.
pub fn groups_of(model: &Model, request: &Request, target: Target, scope: Scope) -> Vec<Group> {
    sketch(model, request, target, scope).0.groups
}

fn record(mut p: Tracer, model: &Model, request: &Request, scope: Scope) -> (Program, Vec<u64>) {
    let [video_state, audio_state] = SamplerState::LATENTS;
    let upload = |p: &mut Tracer, state: SamplerState| {
        p.target.ranks.is_leader().then(|| state.upload(p, &model.transformer, request))
    };
    if scope == Scope::DecodeAlone {
        p.target.ranks = Ranks::ONE;
    }
    match scope {
        Scope::Sample { first_pass, decodes, shared } => {
            let latents = sample(&mut p, model, request, first_pass, shared);
            if decodes {
                decode(&mut p, model, request, |_| latents.map_or([None; 2], |both| both.map(Some)));
            }
        }
        Scope::Decode => decode(&mut p, model, request, |p| [upload(p, video_state), upload(p, audio_state)]),
        Scope::Encode => encode_sources(&mut p, model, request),
        Scope::Upscale { from } => p.stage(Stage::Upscale, |p| upscale::enlarge(p, model, request, from)),
        Scope::DecodeFrames(_) | Scope::DecodeAlone => p.stage(Stage::VideoDecode, |p| {
            let segment = if let Scope::DecodeFrames(segment) = scope { segment } else { Segment::WHOLE };
            let latents = upload(p, video_state);
            decode_frames(p, model, request, latents, segment);
        }),
        Scope::DecodeSound { latents } => p.stage(Stage::AudioDecode, |p| {
            let (rows, cols) = (AUDIO_CHANNELS * latents, model.audio_vae.latent_channels);
            let latents = p.upload(audio_state.name(), Input::State(audio_state), DType::F32, rows, cols);
            audio_decode::decode(p, &model.audio_vae, latents);
        }),
    }
    p.finish()
}

/// Records both decoders. `latents` gives the leader those of the video and the audio, once the first stage has begun.
fn decode(p: &mut Tracer, model: &Model, request: &Request, latents: impl FnOnce(&mut Tracer) -> [Option<Tensor>; 2]) {
    if !p.target.ranks.is_leader() && !Scope::Decode.has_followers(&model.variant) {
        return;
    }
    let audio = p.stage(Stage::VideoDecode, |p| {
        let [video, audio] = latents(p);
        decode_frames(p, model, request, video, Segment::WHOLE);
        audio
    });
    if let Some(audio) = audio {
        p.stage(Stage::AudioDecode, |p| audio_decode::decode(p, &model.audio_vae, audio));
    }
}

fn decode_frames(p: &mut Tracer, model: &Model, request: &Request, latents: Option<Tensor>, segment: Segment) {
    if model.variant.has_light_decoder {
        if let Some(latents) = latents {
            light_decode::decode(p, request, latents, segment);
        }
    } else if model.variant.has_sol_decoder() {
        if let Some(latents) = latents {
            sol_decode::decode(p, &model.vae, request, latents, segment);
        }
    } else {
        let size = SamplerState::Latents(Modality::Video).size(&model.transformer, request);
        let latents = shares::broadcast(p, "latents", latents, DType::F32, size);
        video_decode::decode(p, &model.vae, request, latents, segment);
    }
}

fn encode_sources(p: &mut Tracer, model: &Model, request @ Request { conditions, .. }: &Request) {
    let [video_dtype, audio_dtype] =
        Modality::BOTH.map(|modality| source_dtype(p.variant, p.target, request, modality));
    if conditions.footage_rows() > 0 {
        p.stage(Stage::VideoEncode, |p| video_encode::encode_sources(p, &model.vae, conditions, video_dtype));
    }
    if conditions.sound_rows() > 0 {
        p.stage(Stage::AudioEncode, |p| {
            let rows = audio_encode::encode(p, &model.audio_vae, conditions, audio_dtype);
            p.push(Op::Download(Output::Encoded(Modality::Audio), rows));
        });
    }
}

/// Every stage up to the finished latents, of the video and of the audio. Only the leader gets them.
fn sample(
    p: &mut Tracer,
    model: &Model,
    request: &Request,
    first_pass: u32,
    shared: Option<Shared>,
) -> Option<[Tensor; 2]> {
    let (conditions, dit) = (&request.conditions, &model.transformer);
    let (has_footage, has_sound) = (conditions.footage_rows() > 0, conditions.sound_rows() > 0);
    let prompt = if let Some(shared) = shared {
        p.stage(Stage::Text, |p| text::restore(p, &model.text_encoder, request, shared.prompt))
    } else {
        let features =
            conditions.needs_vision().then(|| p.stage(Stage::Vision, |p| vision::encode(p, &model.vision, conditions)));
        p.stage(Stage::Text, |p| text::encode(p, &model.text_encoder, request, features))
    };
    let dtype = p.target.float(DType::F16);
    let footage =
        has_footage.then(|| p.stage(Stage::VideoEncode, |p| video_encode::encode(p, &model.vae, conditions, dtype)));
    let sound = has_sound
        .then(|| p.stage(Stage::AudioEncode, |p| audio_encode::encode(p, &model.audio_vae, conditions, dtype)));
    let tables = shared.map(|shared| shared.tables);
    let prepared = p.stage(Stage::Modulation, |p| modulation::prepare(p, dit, request, prompt, tables));
    p.stage(Stage::Denoise, |p| denoise::sample(p, dit, request, first_pass, &prepared, &Encoded { footage, sound }))
}

/// The text encoder for `prompts` and the AdaLN projections for `tables`, with each layer read only once. Each request
/// comes with its take in the spool, where inputs and results wait. So the arena is no larger than for the largest
/// request alone. All of `tables` must use the same DiT.
pub fn trace_shared(model: &Model, prompts: &[(u32, &Request)], tables: &[(u32, &Request)], target: Target) -> Program {
    let mut p = Tracer::new(&model.variant, target, Detail::Whole);
    if prompts.iter().any(|(_, request)| request.conditions.needs_vision()) {
        p.stage(Stage::Vision, |p| vision::encode_all(p, &model.vision, prompts));
    }
    if !prompts.is_empty() {
        p.stage(Stage::Text, |p| text::encode_all(p, model, prompts));
    }
    if !tables.is_empty() {
        p.stage(Stage::Modulation, |p| adaln::tabulate_all(p, &model.transformer, tables));
    }
    p.finish().0
}

impl Model {
    /// The shape of each of the DiT's tensors, unpacked. The model has passed its check.
    pub fn dit_shapes(&self) -> BTreeMap<String, Vec<u32>> {
        let variant =
            Variant { time_curve: self.variant.time_curve, sparsity: self.variant.sparsity, ..Variant::default() };
        let request = Request::of_size([32, 32], round_frames(1));
        let groups = groups_of(&Self { variant, ..self.clone() }, &request, Target::new(Device::Cpu), Scope::WHOLE);
        let parts =
            groups.into_iter().filter(|group| group.component == Component::Transformer).flat_map(|group| group.parts);
        parts.map(|part| (part.name, part.shape)).collect()
    }
}
