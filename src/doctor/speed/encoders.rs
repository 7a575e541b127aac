//! The time that the vision tower, the video encoder and the audio encoder take over a run's inputs.

use super::tally::{StageTime, tally};
use super::timer::Timer;
use crate::doctor::trial::with_small_text_encoder;
use crate::error::{Error, Result};
use h3run_plan::{
    AUDIO_HOP_SAMPLES, Condition, Conditions, Device, Footage, Model, Request, Role, SAMPLE_RATE_HZ, Schedule, Stage,
    Target, round_frames, trace,
};
use serde::Serialize;

const STAGES: [Stage; 3] = [Stage::Vision, Stage::VideoEncode, Stage::AudioEncode];

#[derive(Serialize)]
pub struct EncodedInput {
    pub input: &'static str,
    pub width: u32,
    pub height: u32,
    pub frames: u32,
    pub sound_seconds: f64,
    /// The time of each encoder. Only kernels count, since the encoders' weights are small.
    pub stages: Vec<StageTime>,
}

/// A picture and a clip on the request's canvas, and a sound of its length. The clip is short, because the encoders
/// take a long one in equal chunks.
pub fn inputs(request: &Request) -> [(&'static str, Condition); 2] {
    let footage = |frames| Some(Footage { size: [request.width, request.height], frames });
    let sound_latents = request.audio_latents();
    [
        ("picture", Condition { role: Role::Reference, footage: footage(1), sound_latents: 0 }),
        ("clip", Condition { role: Role::Reference, footage: footage(round_frames(1)), sound_latents }),
    ]
}

pub fn time(timer: &mut Timer, model: &Model, input: &'static str, condition: Condition) -> Result<EncodedInput> {
    // The encoders run only as part of a request, so the rest of that request is made as small as it can be.
    let mut model = with_small_text_encoder(model);
    let dit = &mut model.transformer;
    (dit.num_layers, dit.num_attention_heads, dit.hidden_size, dit.ffn_dim) = (1, 1, 64, 64);
    let (conditions, label_tokens) = Conditions::with_assumed_labels(vec![condition]);
    let schedule = Schedule::even(1, [1.0; 2]).map_err(Error::failed)?;
    let request =
        Request { width: 32, height: 32, frames: round_frames(1), tokens: label_tokens + 1, schedule, conditions };
    let target = Target::new(Device::Cuda);
    timer.time(&model, &request, target, false, |stage| STAGES.contains(&stage))?;

    let mut stages = Vec::new();
    for stage in trace(&model, &request, target).stages.iter().filter(|stage| STAGES.contains(&stage.id)) {
        let steps = tally(stage, &timer.samples, 1.0)?;
        let seconds = steps.iter().map(|step| step.seconds).sum();
        stages.push(StageTime { name: stage.id, seconds, kernel_seconds: seconds, read_seconds: None, steps });
    }
    let ([width, height], frames) = condition.footage.map_or(([0; 2], 0), |footage| (footage.size, footage.frames));
    let sound_seconds = f64::from(condition.sound_latents * AUDIO_HOP_SAMPLES) / f64::from(SAMPLE_RATE_HZ);
    Ok(EncodedInput { input, width, height, frames, sound_seconds, stages })
}
