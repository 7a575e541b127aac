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

    /// Reads a range of latents in time, in the order of the arena's rows.
    pub fn rows(&self, modality: Modality, wanted: Range<u32>) -> Result<Vec<f32>> {
        let (count, mut start) = (self.shape.planes(modality).0, 0);
        let mut planes = vec![Vec::new(); count as usize];
        for Run { file, latents } in &self.runs[modality as usize] {
            let own = |latent: u32| (latents.start + latent.saturating_sub(start)).min(latents.end);
            if own(wanted.start) < own(wanted.end) {
                let parts = file.read(modality, 0..count, own(wanted.start)..own(wanted.end))?;
                planes.iter_mut().zip(parts).for_each(|(plane, part)| plane.extend(part));
            }
            start += latents.len() as u32;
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
