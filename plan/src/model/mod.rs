//! MiniMax H3, written once. Each file records one stage; `block` is the transformer layer that they share.

mod affine;
mod audio;
mod block;
mod denoise;
mod modulation;
mod text;
mod video;

pub use modulation::RowClass;

use crate::trace::Tracer;
use crate::{Model, Program, Request, Target};

/// The ops of one request. The model and the request have passed their `check`.
pub fn trace(model: &Model, request: &Request, target: Target) -> Program {
    let mut p = Tracer::new(target);
    let prompt = p.stage("text", |p| text::encode(p, &model.text_encoder, request));
    let conditions = p.stage("modulation", |p| modulation::prepare(p, &model.transformer, request, prompt));
    let latents = p.stage("denoise", |p| denoise::sample(p, &model.transformer, request, &conditions));
    p.stage("video_decode", |p| video::decode(p, &model.vae, request, latents.video));
    p.stage("audio_decode", |p| audio::decode(p, &model.audio_vae, latents.audio));
    p.finish()
}
