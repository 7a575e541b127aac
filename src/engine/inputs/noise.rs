//! All of a shot's noise comes from one generator, in the order and the shapes in which diffusers draws it: that of
//! the pictures and clips, the video's, the audio's, and then any that the sampler adds.
//!
//! A draft draws all of that at its own size. The full size then draws for the keyframes and guides, for the video, and
//! for the sampler. References have one size, and so keep their noise.

use crate::request::Shot;
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::runtime::random::Generator;
use crate::store::latents::LatentLayout;
use h3run_plan::{CONDITION_TIMESTEP, DitDims, Footage, Input, Modality, Phase, Request, Role, SamplerState, Schedule};

pub struct Noise {
    /// The noise for each picture or clip, already scaled.
    conditions: Vec<Vec<f32>>,
    /// The rows of the video and of the audio.
    pub latents: [Vec<f32>; 2],
    generator: Generator,
}

impl Noise {
    /// The noise of a request that has no draft passes, or of a draft.
    pub fn draw(dit: &DitDims, request: &Request, seed: u64) -> Self {
        let mut generator = Generator::new(seed);
        let footage = request.conditions.footage();
        let conditions = footage.map(|(_, footage)| condition_rows(&mut generator, dit, footage)).collect();
        let video = video_rows(&mut generator, LatentLayout::new(dit.in_channels, request));
        let audio = generator.normal((request.audio_rows() * dit.audio_in_channels) as usize);
        Self { conditions, latents: [video, audio], generator }
    }

    pub fn of_phase(dit: &DitDims, shot: &Shot, phase: Phase) -> Self {
        let first = shot.phases().swap_remove(0).request;
        let mut noise = Self::draw(dit, &first, shot.seed);
        if phase == first.schedule.phase() {
            return noise;
        }
        for pass in first.schedule.own_passes() {
            noise.of_next_pass(&first.schedule, pass);
        }
        let conditions = &shot.request.conditions;
        for ((item, footage), rows) in conditions.footage().zip(&mut noise.conditions) {
            if conditions.items[item as usize].role != Role::Reference {
                *rows = condition_rows(&mut noise.generator, dit, footage);
            }
        }
        let layout = LatentLayout::new(dit.in_channels, &shot.request);
        noise.latents[Modality::Video as usize] = video_rows(&mut noise.generator, layout);
        noise
    }

    /// Scales the first noise for a schedule that starts below pure noise. Later phases mix theirs with a draft.
    pub fn start_at_top_of(&mut self, schedule: &Schedule) {
        if schedule.own_passes().start == 0 {
            self.latents.iter_mut().flatten().for_each(|x| *x *= schedule.top_sigma());
        }
    }

    pub fn to_inputs(&self) -> Inputs {
        let latents = SamplerState::LATENTS.map(Input::State).into_iter().zip(&self.latents);
        let mut inputs = Inputs::from_iter(latents.map(|(input, rows)| (input, bytes_of(rows))));
        inputs.insert(Input::ConditionNoise, bytes_of(self.conditions.concat()));
        inputs
    }

    /// The noise that re-noising adds in the next pass, for each modality that gets any. Unlike the first noise, it is
    /// drawn in the order of the rows.
    pub fn of_next_pass(&mut self, schedule: &Schedule, pass: u32) -> Vec<(Modality, Vec<f32>)> {
        let renoised = Modality::BOTH.into_iter().filter(|&modality| schedule.renoises(modality, pass));
        renoised.map(|modality| (modality, self.generator.normal(self.latents[modality as usize].len()))).collect()
    }
}

fn video_rows(generator: &mut Generator, layout: LatentLayout) -> Vec<f32> {
    layout.to_rows(&generator.normal(layout.elements()))
}

fn condition_rows(generator: &mut Generator, dit: &DitDims, footage: Footage) -> Vec<f32> {
    let rows = video_rows(generator, LatentLayout::of_size(dit.in_channels, footage.latent_frames(), footage.size));
    rows.into_iter().map(|noise| (1.0 - CONDITION_TIMESTEP) * noise).collect()
}
