//! The part of a shot that is made anew. All its other rows keep the latents that they are given.

use crate::media::MaskFile;
use h3run_plan::{AUDIO_CHANNELS, AUDIO_LATENTS_PER_SECOND, FRAMES_PER_SECOND, Modality, Request, first_frame_of};
use std::ops::Range;

/// The latents and patches that are redone. Its JSON goes into the fingerprint of saved state.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Region {
    /// The latents in time, of the video and of the audio.
    spans: [Range<u32>; 2],
    /// For each row of a frame, whether it is redone. A mask that moves gives the rows of every frame.
    patches: Vec<bool>,
    /// The latents within the spans that lie between two ranges of `--redo`, and so are kept.
    #[serde(skip_serializing_if = "has_no_gaps")]
    gaps: [Vec<u32>; 2],
}

fn has_no_gaps(gaps: &[Vec<u32>; 2]) -> bool {
    gaps.iter().all(Vec::is_empty)
}

impl Region {
    pub fn whole(request: &Request) -> Self {
        let spans = [0..request.latent_frames(), 0..request.audio_latents()];
        Self { spans, patches: vec![true; request.rows_per_frame() as usize], gaps: Default::default() }
    }

    /// The same span of time, and all of each frame of another canvas.
    pub fn on_canvas_of(&self, request: &Request) -> Self {
        Self { spans: self.spans.clone(), ..Self::whole(request) }
    }

    /// Leaves only the latents whose time overlaps any of these ranges of seconds.
    pub fn limit_to_seconds(&mut self, ranges: &[[f64; 2]]) {
        let edges: [fn(u32) -> f64; 2] = [
            |latent| f64::from(first_frame_of(latent)) / f64::from(FRAMES_PER_SECOND),
            |latent| f64::from(latent) / f64::from(AUDIO_LATENTS_PER_SECOND),
        ];
        for ((span, gaps), edge) in self.spans.iter_mut().zip(&mut self.gaps).zip(edges) {
            let is_inside =
                |latent: &u32| ranges.iter().any(|&[start, end]| edge(latent + 1) > start && edge(*latent) < end);
            *span = match (span.clone().find(is_inside), span.clone().rfind(is_inside)) {
                (Some(first), Some(last)) => first..last + 1,
                _ => 0..0,
            };
            *gaps = span.clone().filter(|latent| !is_inside(latent)).collect();
        }
    }

    /// Leaves only the patches in which the mask marks a pixel. The shot begins at the mask's frame `first_frame`.
    pub fn limit_to_mask(&mut self, mask: &MaskFile, first_frame: u32, request: &Request) {
        let latents = if mask.clip().is_some() { request.latent_frames() } else { 1 };
        let frames_of = |latent: u32| first_frame + first_frame_of(latent)..first_frame + first_frame_of(latent + 1);
        self.patches = (0..latents).flat_map(|latent| mask.patches_in(frames_of(latent))).collect();
    }

    /// Keeps all of a modality up to this latent.
    pub fn keep_until(&mut self, modality: Modality, latent: u32) {
        let span = &mut self.spans[modality as usize];
        span.start = latent.clamp(span.start, span.end);
    }

    pub fn keep_all(&mut self, modality: Modality) {
        self.keep_until(modality, u32::MAX);
    }

    pub fn is_empty(&self) -> bool {
        self.spans.iter().all(Range::is_empty)
    }

    pub fn keeps_any(&self, modality: Modality, request: &Request) -> bool {
        self.kept_rows(modality, request).any(|is_kept| is_kept)
    }

    /// For each of a modality's rows in the packed sequence, whether it is kept.
    pub fn kept_rows(&self, modality: Modality, request: &Request) -> impl Iterator<Item = bool> {
        let (span, gaps) = (&self.spans[modality as usize], &self.gaps[modality as usize]);
        let (patches, latents) = (request.rows_per_frame(), request.audio_latents());
        let is_redone = |latent: u32| span.contains(&latent) && gaps.binary_search(&latent).is_err();
        let rows = if modality == Modality::Video { request.video_rows() } else { AUDIO_CHANNELS * latents };
        (0..rows).map(move |row| match modality {
            Modality::Video => !(is_redone(row / patches) && self.patches[row as usize % self.patches.len()]),
            Modality::Audio => !is_redone(row % latents),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_of_seconds_takes_each_latent_that_it_touches() {
        let spans = |seconds| {
            let mut region = Region::whole(&Request::of_size([32, 32], 56));
            region.limit_to_seconds(&[seconds]);
            region.spans
        };
        // Frames 14.6 to 35.8 lie in the latents that start at frames 13 and 35.
        assert_eq!(spans([0.61, 1.49]), [4..12, 24..60]);
        assert_eq!(spans([0.0, 1.0 / 24.0]), [0..1, 0..2]);
        assert_eq!(spans([2.3, f64::INFINITY]), [16..17, 92..93]);
        assert_eq!(spans([2.4, 9.0]), [0..0, 0..0]);
    }
}
