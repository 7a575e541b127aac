//! The latents of shots that continue one another, joined. They stay in their files, and are read in parts.

use super::about::About;
use super::file::LatentFile;
use super::shape::LatentShape;
use crate::error::Result;
use crate::store::files::PendingFile;
use h3run_plan::{Modality, OVERLAP_FRAMES, audio_latents_in, video_latents_in};
use std::ops::Range;
use std::rc::Rc;

pub struct Reel {
    pub shape: LatentShape,
    /// The pieces that the video is joined from, and those of the audio.
    runs: [Vec<Run>; 2],
}

/// Some steps in time of one file.
struct Run {
    file: Rc<LatentFile>,
    latents: Range<u32>,
}

impl Reel {
    pub fn new(file: Rc<LatentFile>) -> Self {
        let whole = |modality| vec![Run { file: file.clone(), latents: 0..file.shape.latents(modality) }];
        Self { shape: file.shape, runs: Modality::BOTH.map(whole) }
    }

    /// Adds a shot, without the overlap that it began with.
    ///
    /// The sound's length is rounded for the whole reel and not for each shot, so it never drifts from the picture.
    /// That may leave out the shot's last audio latent, or repeat it.
    pub fn append(&mut self, file: Rc<LatentFile>) {
        let joined = LatentShape { frames: self.shape.frames + file.shape.frames - OVERLAP_FRAMES, ..self.shape };
        let overlaps = [video_latents_in(OVERLAP_FRAMES), audio_latents_in(OVERLAP_FRAMES)];
        for (modality, start) in Modality::BOTH.into_iter().zip(overlaps) {
            let end = start + joined.latents(modality) - self.shape.latents(modality);
            let own = file.shape.latents(modality);
            let runs = std::iter::once(start..end.min(own)).chain((own..end).map(|_| own - 1..own));
            self.runs[modality as usize].extend(runs.map(|latents| Run { file: file.clone(), latents }));
        }
        self.shape = joined;
    }

    /// Replaces these latents with those of `other`, which begins at `first_latent` of this reel.
    pub fn replace(&mut self, modality: Modality, latents: Range<u32>, other: &Self, first_latent: u32) {
        let count = self.shape.latents(modality);
        let end = latents.end.min(count).min(first_latent + other.shape.latents(modality));
        let start = latents.start.max(first_latent).min(end);
        let mut runs = self.runs_in(modality, 0..start);
        runs.extend(other.runs_in(modality, start.saturating_sub(first_latent)..end.saturating_sub(first_latent)));
        runs.extend(self.runs_in(modality, end..count));
        self.runs[modality as usize] = runs;
    }

    /// The pieces that hold a range of latents. The last latent stands in for any that rounding puts past the end.
    fn runs_in(&self, modality: Modality, wanted: Range<u32>) -> Vec<Run> {
        let (mut runs, mut start) = (Vec::new(), 0);
        for Run { file, latents } in &self.runs[modality as usize] {
            let own = |latent: u32| (latents.start + latent.saturating_sub(start)).min(latents.end);
            if own(wanted.start) < own(wanted.end) {
                runs.push(Run { file: file.clone(), latents: own(wanted.start)..own(wanted.end) });
            }
            start += latents.len() as u32;
        }
        for _ in start.max(wanted.start)..wanted.end {
            runs.extend(self.runs_in(modality, start - 1..start));
        }
        runs
    }

    /// Reads a range of latents in time, in the order of the arena's rows.
    pub fn rows(&self, modality: Modality, wanted: Range<u32>) -> Result<Vec<f32>> {
        let count = self.shape.planes(modality).0;
        let mut planes = vec![Vec::new(); count as usize];
        for Run { file, latents } in self.runs_in(modality, wanted.clone()) {
            planes.iter_mut().zip(file.read(modality, 0..count, latents)?).for_each(|(plane, part)| plane.extend(part));
        }
        let mut rows = vec![0.0; planes.iter().map(Vec::len).sum()];
        let indices = self.shape.row_indices(modality, wanted.len() as u32);
        indices.zip(planes.into_iter().flatten()).for_each(|(index, value)| rows[index] = value);
        Ok(rows)
    }

    /// Visits the bytes of the video's latents and then of the audio's, in the order of files.
    pub fn for_each_part(&self, visit: &mut dyn FnMut(&[u8]) -> Result) -> Result {
        for (modality, runs) in Modality::BOTH.into_iter().zip(&self.runs) {
            for plane in 0..self.shape.planes(modality).0 {
                for Run { file, latents } in runs {
                    visit(bytemuck::cast_slice(&file.read(modality, plane..plane + 1, latents.clone())?[0]))?;
                }
            }
        }
        Ok(())
    }

    pub fn write(&self, file: PendingFile, about: &About) -> Result {
        LatentFile::write(file, about, self.shape, &[], &|visit| self.for_each_part(visit))
    }
}
