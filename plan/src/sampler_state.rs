//! What the sampler carries from pass to pass.
//!
//! Every tensor that it carries has a name. All of them leave the arena after each pass and are saved under those
//! names, which is what lets an interrupted run resume to the same bytes.

use crate::{DitDims, Modality, Request};

/// A tensor that the sampler carries from pass to pass. It has the shape of its modality's latents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SamplerState {
    /// The noisy latents, which start as pure noise.
    Latents(Modality),
    /// The DiT's output in the latest full pass. This and the next exist only if passes are skipped, and start as
    /// zeros.
    Velocity(Modality),
    /// Its output in the full pass before that one.
    PreviousVelocity(Modality),
    /// The clean latents that the latest pass predicted. Only `res_multistep` has them, and they start as zeros.
    Denoised(Modality),
}

impl SamplerState {
    pub const LATENTS: [Self; 2] = [Self::Latents(Modality::Video), Self::Latents(Modality::Audio)];
    /// Every state but the latents. A finished take no longer needs these.
    pub const HISTORY: [Self; 6] = [
        Self::Velocity(Modality::Video),
        Self::PreviousVelocity(Modality::Video),
        Self::Velocity(Modality::Audio),
        Self::PreviousVelocity(Modality::Audio),
        Self::Denoised(Modality::Video),
        Self::Denoised(Modality::Audio),
    ];

    /// Its name in files of saved state, which cannot change.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Latents(Modality::Video) => "latents",
            Self::Latents(Modality::Audio) => "audio_latents",
            Self::Velocity(Modality::Video) => "velocity",
            Self::Velocity(Modality::Audio) => "audio_velocity",
            Self::PreviousVelocity(Modality::Video) => "previous_velocity",
            Self::PreviousVelocity(Modality::Audio) => "previous_audio_velocity",
            Self::Denoised(Modality::Video) => "denoised",
            Self::Denoised(Modality::Audio) => "audio_denoised",
        }
    }

    pub fn modality(self) -> Modality {
        let (Self::Latents(modality)
        | Self::Velocity(modality)
        | Self::PreviousVelocity(modality)
        | Self::Denoised(modality)) = self;
        modality
    }

    /// Its rows and columns in the arena.
    pub fn size(self, dims: &DitDims, request: &Request) -> [u32; 2] {
        match self.modality() {
            Modality::Video => [request.video_rows(), dims.patch_width()],
            Modality::Audio => [request.audio_rows(), dims.audio_in_channels],
        }
    }
}
