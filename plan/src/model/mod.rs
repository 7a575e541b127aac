//! MiniMax H3, written once. A file named after a stage records that stage; the others hold the layers.

mod affine;
mod attention;
mod audio_decode;
mod audio_encode;
mod block;
mod causal_cnn;
mod conv1d;
mod denoise;
mod layer;
mod modulation;
mod product;
mod stored;
mod text;
mod video_decode;
mod video_encode;
mod vision;

pub use modulation::RowClass;
pub use stored::NVFP4_BLOCK_COLS;
pub use video_decode::{PIXEL_MEAN, PIXEL_STD};

use crate::trace::Tracer;
use crate::{Model, Program, Request, Target};
use denoise::Encoded;

/// The ops of one request. The model and the request have passed their checks.
pub fn trace(model: &Model, request: &Request, target: Target) -> Program {
    let (mut p, conditions) = (Tracer::new(&model.variant, target), &request.conditions);
    let (has_footage, has_sound) = (conditions.footage_rows() > 0, conditions.sound_rows() > 0);
    let features = has_footage.then(|| p.stage("vision", |p| vision::encode(p, &model.vision, conditions)));
    let prompt = p.stage("text", |p| text::encode(p, &model.text_encoder, request, features.as_ref()));
    let encoded = Encoded {
        footage: has_footage.then(|| p.stage("video_encode", |p| video_encode::encode(p, &model.vae, conditions))),
        sound: has_sound.then(|| p.stage("audio_encode", |p| audio_encode::encode(p, &model.audio_vae, conditions))),
    };
    let prepared = p.stage("modulation", |p| modulation::prepare(p, &model.transformer, request, prompt));
    let latents = p.stage("denoise", |p| denoise::sample(p, &model.transformer, request, &prepared, &encoded));
    p.stage("video_decode", |p| video_decode::decode(p, &model.vae, request, latents.video));
    p.stage("audio_decode", |p| audio_decode::decode(p, &model.audio_vae, latents.audio));
    p.finish()
}
