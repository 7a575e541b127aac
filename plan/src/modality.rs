//! The two things that H3 generates.

/// H3 denoises the video and the audio together, each on its own noise levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Modality {
    Video,
    Audio,
}

impl Modality {
    pub const BOTH: [Self; 2] = [Self::Video, Self::Audio];
}
