//! The small tables that the host computes before the first op, and that `Upload` ops bring into the arena.

mod latents;
mod noise;
mod positions;

pub use latents::LatentLayout;
pub use noise::Generator;

use crate::checkpoint::{Config, Statistics};
use h3run_plan::{Input, Program, Request, RowClass, Tiling};
use std::collections::BTreeMap;
use std::iter::repeat_n;

/// Every table has 32-bit elements.
pub struct Inputs(BTreeMap<Input, Vec<u32>>);

impl Inputs {
    pub fn new(program: &Program, config: &Config, request: &Request, seed: u64) -> Self {
        let (model, dit) = (&config.model, &config.model.transformer);
        let (layout, tiling) = (LatentLayout::new(dit.in_channels, request), Tiling::new(&model.vae, request));
        // One stream of noise, drawn in the order and the shapes of the reference.
        let mut generator = Generator::new(seed);
        let mut video_noise = layout.to_rows(&generator.normal(layout.elements()));
        let mut audio_noise = generator.normal((request.audio_rows() * dit.audio_in_channels) as usize);

        let floats = bytemuck::cast_vec::<f32, u32>;
        let statistics = |s: &Statistics| floats([&s.latents_mean[..], &s.latents_std[..]].concat());
        let tables = program.inputs().map(|(input, tensor)| {
            let table = match input {
                Input::TextRope => floats(positions::text_rope(&model.text_encoder, request.tokens)),
                Input::TimeFeatures => floats(positions::time_features(dit, &request.schedule)),
                Input::RowClasses => row_classes(request),
                Input::SequenceRope => floats(positions::sequence_rope(dit, request)),
                Input::VideoNoise => floats(std::mem::take(&mut video_noise)),
                Input::AudioNoise => floats(std::mem::take(&mut audio_noise)),
                Input::VideoStatistics => statistics(&config.video_statistics),
                Input::AudioStatistics => statistics(&config.audio_statistics),
                Input::TileIndices => layout.tile_indices(&tiling),
                Input::TileRope => floats(positions::tile_rope(&model.vae, &tiling)),
                Input::TileAxes => {
                    let down = (0..request.height).map(|pixel| tiling.down.locate(pixel));
                    down.chain((0..request.width).map(|pixel| tiling.across.locate(pixel))).flatten().collect()
                }
            };
            assert_eq!(size_of_val(&table[..]) as u64, tensor.shape.extent_bytes(), "{input:?}");
            (input, table)
        });
        Self(tables.collect())
    }

    pub fn bytes(&self, input: Input) -> &[u8] {
        bytemuck::cast_slice(&self.0[&input])
    }
}

fn row_classes(request: &Request) -> Vec<u32> {
    let runs = [
        (RowClass::Text, request.tokens),
        (RowClass::Audio, request.audio_rows()),
        (RowClass::Video, request.video_rows()),
    ];
    runs.into_iter().flat_map(|(class, rows)| repeat_n(class as u32, rows as usize)).collect()
}
