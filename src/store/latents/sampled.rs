//! The sampler's state on the host, which is saved after each pass.

use super::about::About;
use super::file::LatentFile;
use super::reel::Reel;
use super::shape::LatentShape;
use crate::error::Result;
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::files::PendingFile;
use h3run_plan::{Input, Modality, SamplerState};
use std::collections::BTreeMap;

pub struct Latents {
    pub about: About,
    shape: LatentShape,
    /// The latents and then any history, as the arena has them. A shot that starts from noise has none yet.
    tensors: BTreeMap<SamplerState, Vec<u8>>,
}

impl Latents {
    pub fn new(shape: LatentShape, about: About) -> Self {
        Self { about, shape, tensors: BTreeMap::new() }
    }

    pub fn load(&mut self, file: LatentFile) -> Result {
        self.tensors.extend(file.history()?.into_iter().map(|(state, rows)| (state, bytes_of(rows))));
        let reel = Reel::new(file.into());
        for modality in Modality::BOTH {
            let rows = reel.rows(modality, 0..self.shape.latents(modality))?;
            self.tensors.insert(SamplerState::Latents(modality), bytes_of(rows));
        }
        Ok(())
    }

    /// Takes only the sound from the state of the last draft pass. The video goes through the upscaler, and no history
    /// carries over.
    pub fn load_sound_of_draft(&mut self, file: LatentFile) -> Result {
        let rows = Reel::new(file.into()).rows(Modality::Audio, 0..self.shape.latents(Modality::Audio))?;
        self.tensors.insert(SamplerState::Latents(Modality::Audio), bytes_of(rows));
        Ok(())
    }

    /// Adds the next bytes of one tensor. Returns whether that tensor is now whole.
    pub fn append(&mut self, state: SamplerState, bytes: &[u8]) -> bool {
        let size_bytes = size_of::<f32>() * self.shape.elements(state.modality());
        let rows = self.tensors.entry(state).or_default();
        // The tensor of the pass before stays until this pass's begins to arrive.
        if rows.len() == size_bytes {
            rows.clear();
        }
        rows.reserve_exact(size_bytes - rows.len());
        rows.extend_from_slice(bytes);
        rows.len() == size_bytes
    }

    /// The video's latents and then the audio's, in the order of files.
    fn to_bytes(&self) -> Vec<u8> {
        let elements: usize = Modality::BOTH.map(|modality| self.shape.elements(modality)).iter().sum();
        let mut bytes = Vec::with_capacity(size_of::<f32>() * elements);
        for modality in Modality::BOTH {
            let rows = self.tensors[&SamplerState::Latents(modality)].as_chunks::<4>().0;
            self.shape.row_indices(modality, self.shape.latents(modality)).for_each(|index| bytes.extend(rows[index]));
        }
        bytes
    }

    /// What a program starts from in place of noise.
    pub fn to_inputs(&self) -> Inputs {
        self.tensors.iter().map(|(&state, rows)| (Input::State(state), rows.clone())).collect()
    }

    pub fn write(&self, file: PendingFile) -> Result {
        let (latents, mut history) = (self.to_bytes(), Vec::new());
        // Only a shot that has passes left needs the sampler's history.
        if self.about.passes_done < self.about.passes {
            history.extend(self.tensors.keys().skip(SamplerState::LATENTS.len()));
        }
        LatentFile::write(file, &self.about, self.shape, &history, &|visit| {
            visit(&latents)?;
            history.iter().try_for_each(|state| visit(&self.tensors[state]))
        })
    }
}
