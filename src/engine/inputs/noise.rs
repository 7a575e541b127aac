//! All of a shot's noise comes from one generator, in the order and the shapes in which diffusers draws it: that of
//! the pictures and clips, the video's, the audio's, and then any that the sampler adds.

use crate::runtime::inputs::{Inputs, bytes_of};
use crate::runtime::random::Generator;
use crate::store::latents::LatentLayout;
use h3run_plan::{CONDITION_TIMESTEP, DitDims, Input, Request, SamplerState};

pub struct Noise {
    /// The noise for the pictures and clips, already scaled.
    conditions: Vec<f32>,
    /// The rows of the video and of the audio.
    pub latents: [Vec<f32>; 2],
    generator: Generator,
}

impl Noise {
    pub fn draw(dit: &DitDims, request: &Request, seed: u64) -> Self {
        let mut generator = Generator::new(seed);
        let mut rows = |layout: LatentLayout| layout.to_rows(&generator.normal(layout.elements()));
        let footage = request.conditions.footage();
        let footage = footage.map(|(_, f)| LatentLayout::of_size(dit.in_channels, f.latent_frames(), f.size));
        let conditions = Vec::from_iter(footage.flat_map(&mut rows).map(|noise| (1.0 - CONDITION_TIMESTEP) * noise));
        let video = rows(LatentLayout::new(dit.in_channels, request));
        let audio = generator.normal((request.audio_rows() * dit.audio_in_channels) as usize);
        Self { conditions, latents: [video, audio], generator }
    }

    pub fn to_inputs(&self) -> Inputs {
        let latents = SamplerState::LATENTS.map(Input::State).into_iter().zip(&self.latents);
        latents
            .chain([(Input::ConditionNoise, &self.conditions)])
            .map(|(input, rows)| (input, bytes_of(rows)))
            .collect()
    }

    /// The noise that re-noising adds in the next pass. Unlike the first noise, it is drawn in the order of the rows.
    pub fn of_next_pass(&mut self) -> [Vec<f32>; 2] {
        self.latents.each_ref().map(|rows| self.generator.normal(rows.len()))
    }
}
