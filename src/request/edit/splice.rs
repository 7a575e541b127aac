//! How what an edit has redone goes back into its source.

use crate::error::Result;
use crate::media::footage::{Picture, Sound};
use crate::media::mp4::{FrameTimes, Mp4Format};
use crate::media::{Fit, MaskFile, SourceClip};
use crate::request::format::format_of;
use crate::store::latents::{LatentFile, Reel};
use h3run_plan::{
    AUDIO_LATENTS_PER_SECOND, CHUNK_FRAMES, CHUNK_LATENTS, FRAMES_PER_SECOND, Modality, audio_latents_in,
};
use std::rc::Rc;

pub enum Splice {
    Clip(ClipSplice),
    Latents(LatentSplice),
}

/// Some seconds of the source that are redone, and the scene that redoes them. They end at `f64::MAX` if they last to
/// the end.
#[derive(serde::Serialize)]
pub struct Span {
    pub scene: usize,
    pub seconds: [f64; 2],
}

/// The video is the clip itself, but for the spans.
pub struct ClipSplice {
    pub clip: Rc<SourceClip>,
    /// The video's length, at 24 frames a second.
    pub frames: u32,
    pub spans: Vec<Span>,
    pub redoes_picture: bool,
    pub redoes_sound: bool,
    pub mask: Option<Rc<MaskFile>>,
    /// The video's size, and how the clip meets that if it is not its own.
    pub size: [u32; 2],
    pub fit: Fit,
    pub times: FrameTimes,
    /// The clip's sound, to the very end of its last frame.
    pub sound: Option<Sound>,
}

/// The video is decoded from the file's latents, with those of the spans replaced.
pub struct LatentSplice {
    pub file: Rc<LatentFile>,
    pub spans: Vec<Span>,
    pub kept: Option<Modality>,
}

impl ClipSplice {
    /// The times of those of a clip's own frames that begin within so many `frames` at 24 a second.
    pub fn times_of(clip: &SourceClip, frames: u32) -> FrameTimes {
        let mut edges_seconds = &clip.picture.edges_seconds[..];
        if frames < clip.picture.frames {
            let last = clip.picture.own_frame_at((f64::from(frames) - 0.01) / f64::from(FRAMES_PER_SECOND));
            edges_seconds = &edges_seconds[..last + 2];
        }
        FrameTimes::new(edges_seconds)
    }

    /// Whether a span meets the source at its start, and at its end. It does not at a cut, nor at the clip's own ends.
    pub fn joins_of(&self, Span { seconds: [start, end], .. }: &Span) -> [bool; 2] {
        let has_edge = |edge: usize, seconds: f64| self.spans.iter().any(|other| other.seconds[edge] == seconds);
        [*start > 0.0 && !has_edge(1, *start), *end < f64::MAX && !has_edge(0, *end)]
    }

    /// The first frame of which a scene's sound is used.
    pub fn first_frame_for(&self, scene: usize) -> u32 {
        let first = self.spans.iter().find(|span| span.scene == scene).map_or(0.0, |span| span.seconds[0]);
        // Resampling reads a little before the span.
        ((first * f64::from(FRAMES_PER_SECOND)) as u32).saturating_sub(1)
    }

    /// The memory that writing the video takes, beyond what a video of `canvas` would.
    pub fn writing_bytes(&self, canvas: [u32; 2]) -> Result<u64> {
        let [width, height] = self.size;
        let encoders_bytes = Mp4Format { width, height, ..format_of(canvas) }.writer_bytes();
        let mask_bytes = self.mask.as_ref().map_or(Ok(0), |mask| mask.loading_bytes(self.size))?;
        let frames_bytes = self.clip.picture.loading_bytes(self.size) + Picture::resizing_bytes(canvas, self.size);
        Ok(encoders_bytes.saturating_sub(format_of(canvas).writer_bytes()) + frames_bytes + mask_bytes)
    }
}

impl LatentSplice {
    /// The source's latents, with those of each span from its scene. Each scene comes with its first frame.
    pub fn join(&self, scenes: &[(u32, &Reel)]) -> Reel {
        let mut whole = Reel::new(self.file.clone());
        let chunks_per_second = f64::from(FRAMES_PER_SECOND) / f64::from(CHUNK_FRAMES);
        for Span { scene, seconds: [start, end] } in &self.spans {
            let (first_frame, reel) = scenes[*scene];
            if self.kept != Some(Modality::Video) {
                let chunks = [start * chunks_per_second, (end * chunks_per_second).ceil()];
                let [first, last] = chunks.map(|chunk| (chunk as u32).saturating_mul(CHUNK_LATENTS));
                whole.replace(Modality::Video, first..last, reel, first_frame / CHUNK_FRAMES * CHUNK_LATENTS);
            }
            if self.kept != Some(Modality::Audio) {
                let [first, last] = [start, end].map(|seconds| seconds * f64::from(AUDIO_LATENTS_PER_SECOND));
                whole.replace(Modality::Audio, first as u32..last.ceil() as u32, reel, audio_latents_in(first_frame));
            }
        }
        whole
    }
}
