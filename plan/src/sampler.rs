//! The sampler: how the latents move from one noise level to the next, and what it carries from pass to pass.
//!
//! Every tensor that it carries has a name. All of them leave the arena after each pass and are saved under those
//! names, which is what lets an interrupted run resume to the same bytes.

use crate::DType::F32;
use crate::trace::Tracer;
use crate::{DitDims, Elementwise, Input, Op, Output, Request, Tensor};
use std::ops::Range;

/// H3 denoises the video and the audio together, each on its own noise levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Modality {
    Video,
    Audio,
}

/// A tensor that the sampler carries from pass to pass. It has the shape of its modality's latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SamplerState {
    /// These start as noise.
    Latents(Modality),
}

impl SamplerState {
    pub const LATENTS: [Self; 2] = [Self::Latents(Modality::Video), Self::Latents(Modality::Audio)];

    /// Its name in files of saved state, which cannot change.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Latents(Modality::Video) => "latents",
            Self::Latents(Modality::Audio) => "audio_latents",
        }
    }

    pub fn modality(self) -> Modality {
        let Self::Latents(modality) = self;
        modality
    }

    pub(crate) fn upload(self, p: &mut Tracer, dims: &DitDims, request: &Request) -> Tensor {
        let (rows, cols) = match self.modality() {
            Modality::Video => (request.video_rows(), dims.patch_width()),
            Modality::Audio => (request.audio_rows(), dims.audio_in_channels),
        };
        p.upload(self.name(), Input::State(self), F32, rows, cols)
    }
}

/// Euler's method, for one modality.
pub(crate) struct Sampler<'a> {
    modality: Modality,
    sigmas: &'a [f32],
    pub latents: Tensor,
}

impl<'a> Sampler<'a> {
    /// Uploads the state that the program's first pass starts from.
    pub fn begin(p: &mut Tracer, dims: &DitDims, request: &'a Request, modality: Modality) -> Self {
        let sigmas = match modality {
            Modality::Video => request.schedule.video_sigmas(),
            Modality::Audio => request.schedule.audio_sigmas(),
        };
        Self { modality, sigmas, latents: SamplerState::Latents(modality).upload(p, dims, request) }
    }

    /// Moves some rows of the latents to the next noise level. The DiT's velocity for them is `output + bias`.
    pub fn step(&self, p: &mut Tracer, pass: u32, rows: &Range<u32>, output: Tensor, bias: Tensor) {
        let factor = self.sigmas[pass as usize] - self.sigmas[pass as usize + 1];
        p.elementwise(Elementwise { bias: Some(bias), factor, ..Elementwise::add(output, self.latents.rows(rows)) });
    }

    /// Sends out all the state, once every row has had its step.
    pub fn end_pass(&self, p: &mut Tracer, pass: u32) {
        p.push(Op::Download(Output::State { state: SamplerState::Latents(self.modality), pass }, self.latents));
    }
}
