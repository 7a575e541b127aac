//! Writes what the decoders make as it arrives: the MP4, any frames or dump that were asked for, and previews.

mod chapters;
mod dump;
mod frames;
mod limiter;
mod mix;
mod movie;
pub mod preview;
mod sheet;
mod splicer;
mod stills;
mod track;
mod video;

pub use frames::FrameBuffer;
pub use movie::Movie;
pub use sheet::Sheet;
pub use splicer::Splicer;

use crate::request::format_of;
use h3run_plan::{AUDIO_HOP_SAMPLES, Model, Request, SamplerMethod};

/// A bound on the host memory of a program's outputs. Latents are held as rows, and again while they are saved.
pub fn host_bytes(model: &Model, request: &Request) -> u64 {
    let frame_bytes = 3 * u64::from(request.width * request.height);
    let sound_bytes = 4 * u64::from(request.audio_rows() * AUDIO_HOP_SAMPLES);
    let latent_bytes = 4 * u64::from(request.video_rows()) * u64::from(model.transformer.patch_width());
    format_of(request.canvas()).writer_bytes()
        + frame_bytes
        + preview::host_bytes(model, request)
        + 2 * (sound_bytes + latent_bytes)
        + if request.schedule.skips_passes() { 2 * latent_bytes } else { 0 }
        + if request.schedule.method() == SamplerMethod::ResMultistep { latent_bytes } else { 0 }
}
