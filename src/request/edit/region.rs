//! The part of a shot that is made anew. All its other rows keep the latents that they are given.

use crate::error::{Error, Result};
use crate::events::{MediaEvent, emit};
use crate::media::Fit;
use crate::media::footage::Mask;
use h3run_plan::{AUDIO_CHANNELS, AUDIO_LATENTS_PER_SECOND, FRAMES_PER_SECOND, Modality, Request, first_frame_of};
use std::ops::Range;
use std::path::Path;

/// The latents and patches that are redone. Its JSON goes into the fingerprint of saved state.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Region {
    /// The latents in time, of the video and of the audio.
    spans: [Range<u32>; 2],
    /// For each row of a frame, whether it is redone.
    patches: Vec<bool>,
}

impl Region {
    pub fn whole(request: &Request) -> Self {
        let spans = [0..request.latent_frames(), 0..request.audio_latents()];
        Self { spans, patches: vec![true; request.rows_per_frame() as usize] }
    }

    /// The same span of time, and all of each frame of another canvas.
    pub fn on_canvas_of(&self, request: &Request) -> Self {
        Self { spans: self.spans.clone(), ..Self::whole(request) }
    }

    /// Leaves only the latents whose time overlaps these seconds.
    pub fn limit_to_seconds(&mut self, [start, end]: [f64; 2]) {
        let edges: [fn(u32) -> f64; 2] = [
            |latent| f64::from(first_frame_of(latent)) / f64::from(FRAMES_PER_SECOND),
            |latent| f64::from(latent) / f64::from(AUDIO_LATENTS_PER_SECOND),
        ];
        for (span, edge) in self.spans.iter_mut().zip(edges) {
            let inside = Vec::from_iter(span.clone().filter(|&latent| edge(latent + 1) > start && edge(latent) < end));
            *span = inside.first().map_or(0..0, |&first| first..first + inside.len() as u32);
        }
    }

    /// Leaves only the patches in which the mask marks a pixel.
    pub fn limit_to_mask(&mut self, path: &Path, canvas: [u32; 2], fit: Fit) -> Result {
        let mask = Mask::read(path)?;
        fit.announce_scaling(path, mask.size, canvas);
        self.patches = fit.marked_patches(&mask, canvas);
        let marked = self.patches.iter().filter(|&&is_marked| is_marked).count();
        if marked == 0 {
            let error = Error::bad_file(path, "all that it marks is cropped off, so it would redo nothing");
            return Err(error.remedy("give a mask of the canvas's shape, or --fit stretch"));
        }
        emit(MediaEvent::MaskRead { path, is_in_alpha: mask.is_in_alpha, marked, patches: self.patches.len() });
        Ok(())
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
        let (span, patches, latents) =
            (&self.spans[modality as usize], request.rows_per_frame(), request.audio_latents());
        let rows = if modality == Modality::Video { request.video_rows() } else { AUDIO_CHANNELS * latents };
        (0..rows).map(move |row| match modality {
            Modality::Video => !(span.contains(&(row / patches)) && self.patches[(row % patches) as usize]),
            Modality::Audio => !span.contains(&(row % latents)),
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
            region.limit_to_seconds(seconds);
            region.spans
        };
        // Frames 14.6 to 35.8 lie in the latents that start at frames 13 and 35.
        assert_eq!(spans([0.61, 1.49]), [4..12, 24..60]);
        assert_eq!(spans([0.0, 1.0 / 24.0]), [0..1, 0..2]);
        assert_eq!(spans([2.3, f64::INFINITY]), [16..17, 92..93]);
        assert_eq!(spans([2.4, 9.0]), [0..0, 0..0]);
    }
}
