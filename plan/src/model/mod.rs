//! MiniMax H3, written once. A file named after a stage records that stage; the others hold the layers.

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
mod linear;
mod matmul;
mod modulation;
mod text;
mod video_decode;
mod video_encode;
mod vision;

pub use adaln::RowClass;
pub use linear::NVFP4_BLOCK_COLS;
pub use video_decode::{PIXEL_MEAN, PIXEL_STD};

use crate::trace::Tracer;
use crate::{Model, Program, Request, Stage, Target};
use denoise::{Encoded, Latents};

/// The part of a request that a program does.
#[derive(Clone, Copy, Debug)]
pub struct Scope {
    /// From any but 0, the noise inputs are the latents after the pass before.
    pub first_pass: u32,
    pub decodes: bool,
    pub shared: Option<Shared>,
}

/// Where [`trace_shared`] has left one request's results: under which takes of the spool.
#[derive(Clone, Copy, Debug)]
pub struct Shared {
    prompt: u32,
    tables: u32,
}

impl Shared {
    /// Requests with the same timesteps have the same AdaLN tables.
    pub fn of(requests: &[&Request], index: usize) -> Self {
        let own = requests[index];
        let is_alike = |other: &&Request| other.schedule == own.schedule && RowClass::of(other) == RowClass::of(own);
        Self { prompt: index as u32, tables: requests.iter().position(is_alike).unwrap_or(index) as u32 }
    }
}

/// The ops of one request. The model and the request have passed their checks.
pub fn trace(model: &Model, request: &Request, target: Target) -> Program {
    trace_part(model, request, target, Scope { first_pass: 0, decodes: true, shared: None })
}

pub fn trace_part(model: &Model, request: &Request, target: Target, scope: Scope) -> Program {
    let (mut p, conditions, dit) = (Tracer::new(&model.variant, target), &request.conditions, &model.transformer);
    let (has_footage, has_sound) = (conditions.footage_rows() > 0, conditions.sound_rows() > 0);
    let prompt = if let Some(shared) = scope.shared {
        p.stage(Stage::Text, |p| text::restore(p, &model.text_encoder, request, shared.prompt))
    } else {
        let features = has_footage.then(|| p.stage(Stage::Vision, |p| vision::encode(p, &model.vision, conditions)));
        p.stage(Stage::Text, |p| text::encode(p, &model.text_encoder, request, features))
    };
    let encoded = Encoded {
        footage: has_footage.then(|| p.stage(Stage::VideoEncode, |p| video_encode::encode(p, &model.vae, conditions))),
        sound: has_sound
            .then(|| p.stage(Stage::AudioEncode, |p| audio_encode::encode(p, &model.audio_vae, conditions))),
    };
    let tables = scope.shared.map(|shared| shared.tables);
    let prepared = p.stage(Stage::Modulation, |p| modulation::prepare(p, dit, request, prompt, tables));
    let latents = p.stage(Stage::Denoise, |p| denoise::sample(p, dit, request, scope.first_pass, &prepared, &encoded));
    if scope.decodes {
        p.stage(Stage::VideoDecode, |p| video_decode::decode(p, &model.vae, request, latents.video));
        p.stage(Stage::AudioDecode, |p| audio_decode::decode(p, &model.audio_vae, latents.audio));
    }
    p.finish()
}

/// From finished latents, which come as the noise inputs.
pub fn trace_decoding(model: &Model, request: &Request, target: Target) -> Program {
    let mut p = Tracer::new(&model.variant, target);
    let audio = p.stage(Stage::VideoDecode, |p| {
        let Latents { video, audio } = Latents::upload(p, &model.transformer, request);
        video_decode::decode(p, &model.vae, request, video);
        audio
    });
    p.stage(Stage::AudioDecode, |p| audio_decode::decode(p, &model.audio_vae, audio));
    p.finish()
}

/// The text encoder and the AdaLN projections for several requests on one DiT, with each layer read once. Inputs and
/// results are in the spool, so the arena is no larger than for the largest request alone.
pub fn trace_shared(model: &Model, requests: &[&Request], target: Target) -> Program {
    let mut p = Tracer::new(&model.variant, target);
    let takes = Vec::from_iter((0..).zip(requests.iter().copied()));
    if requests.iter().any(|request| request.conditions.footage_rows() > 0) {
        p.stage(Stage::Vision, |p| vision::encode_all(p, &model.vision, &takes));
    }
    p.stage(Stage::Text, |p| text::encode_all(p, model, &takes));
    let owners =
        Vec::from_iter(takes.into_iter().filter(|&(take, _)| Shared::of(requests, take as usize).tables == take));
    p.stage(Stage::Modulation, |p| adaln::tabulate_all(p, &model.transformer, &owners));
    p.finish()
}
