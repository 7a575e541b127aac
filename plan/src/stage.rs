//! The stages of a run. They follow one another over the same bytes of the arena.

use std::fmt;

/// A part of a run that has the arena to itself. Stages are listed in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stage {
    /// Qwen3-VL's vision tower, for a request with pictures or clips.
    Vision,
    /// Qwen3-VL's language model.
    Text,
    VideoEncode,
    AudioEncode,
    /// The parts of the DiT that do not depend on the latents: the text refiner, and AdaLN for every pass.
    Modulation,
    /// The latent upscaler.
    Upscale,
    /// The DiT's passes.
    Denoise,
    VideoDecode,
    AudioDecode,
}

impl Stage {
    /// The stage's name. It appears in released JSON and in the fingerprint of saved state, so it cannot change.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Vision => "vision",
            Self::Text => "text",
            Self::VideoEncode => "video_encode",
            Self::AudioEncode => "audio_encode",
            Self::Modulation => "modulation",
            Self::Upscale => "upscale",
            Self::Denoise => "denoise",
            Self::VideoDecode => "video_decode",
            Self::AudioDecode => "audio_decode",
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl serde::Serialize for Stage {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
