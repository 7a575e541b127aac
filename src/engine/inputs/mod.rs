//! The tables that the host computes before the first op, and that `Upload` ops bring into the arena.

mod encoders;
mod noise;
mod positions;
mod upscaler;

pub use noise::Noise;
pub use upscaler::upscaler_tables;

use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::latents::LatentLayout;
use crate::weights::{Config, Statistics};
use encoders::{Blend, latent_normalisation, normalisation, position_blends, tile_blends};
use h3run_plan::{
    Input, PIXEL_MEAN, PIXEL_STD, Program, Request, RowClass, SamplerState, Sol, SparseTiling, Tiling,
    VISION_PATCH_VALUES,
};
use std::iter::repeat_n;

/// Adds every table that `program` uploads. `inputs` already holds the user's pixels and samples, and the noise or the
/// latents that take its place.
pub fn complete(mut inputs: Inputs, program: &Program, config: &Config, request: &Request) -> Inputs {
    for (input, tensor) in program.inputs() {
        let table = inputs.entry(input).or_insert_with(|| compute(input, config, request));
        assert_eq!(table.len() as u64, tensor.shape.extent_bytes(), "{input:?}");
    }
    inputs
}

/// A table that follows from the model and the request alone.
pub fn compute(input: Input, config: &Config, request: &Request) -> Vec<u8> {
    let (model, conditions) = (&config.model, &request.conditions);
    let tiling = Tiling::new(&model.vae, request);
    let footage = |item: u32| conditions.items[item as usize].footage.expect("only footage has these tables");
    let statistics = |s: &Statistics| bytes_of([&s.latents_mean[..], &s.latents_std[..]].concat());
    let sources =
        |blends: &mut dyn Iterator<Item = Blend>| blends.flatten().flat_map(|tap| tap.0.to_ne_bytes()).collect();
    let shares =
        |blends: &mut dyn Iterator<Item = Blend>| blends.flatten().flat_map(|tap| tap.1.to_ne_bytes()).collect();
    match input {
        Input::TextRope => bytes_of(positions::text_rope(&model.text_encoder, request)),
        Input::TimeFeatures => bytes_of(positions::time_features(&model.transformer, request)),
        Input::TimeSources => positions::time_blends(model, request).flat_map(|(row, _)| row.to_ne_bytes()).collect(),
        Input::TimeShares => {
            positions::time_blends(model, request).flat_map(|(_, share)| share.to_ne_bytes()).collect()
        }
        Input::RowClasses => bytes_of(row_classes(request)),
        Input::SequenceRope => bytes_of(positions::sequence_rope(&model.transformer, request)),
        Input::Sparse(table) => bytes_of(SparseTiling::new(&model.variant, request).table(table)),
        Input::SolTiles => bytes_of(Sol::rows_of_tile(request.rows())),
        Input::VideoStatistics => statistics(&config.video_statistics),
        Input::AudioStatistics => statistics(&config.audio_statistics),
        Input::TileIndices => bytes_of(LatentLayout::new(model.vae.latent_channels, request).tile_indices(&tiling)),
        Input::FrameIndices => bytes_of(LatentLayout::new(model.vae.latent_channels, request).frame_indices()),
        Input::TileRope => bytes_of(positions::tile_rope(&model.vae, &tiling)),
        Input::TileAxes => {
            let down = (0..request.height).map(|pixel| tiling.down.locate(pixel));
            bytes_of(Vec::from_iter(down.chain((0..request.width).map(|pixel| tiling.across.locate(pixel)))))
        }
        Input::VisionRope => bytes_of(positions::vision_rope(&model.vision, conditions)),
        Input::VisionSources => sources(&mut position_blends(&model.vision, conditions)),
        Input::VisionShares => shares(&mut position_blends(&model.vision, conditions)),
        Input::VisionLevels => bytes_of(normalisation(
            &[0.5; VISION_PATCH_VALUES as usize],
            &[0.5; VISION_PATCH_VALUES as usize],
            1.0 / 255.0,
        )),
        Input::PixelLevels => bytes_of(normalisation(&PIXEL_MEAN, &PIXEL_STD, 1.0 / 255.0)),
        Input::VideoNormalisation => bytes_of(latent_normalisation(&config.video_statistics)),
        Input::AudioNormalisation => bytes_of(latent_normalisation(&config.audio_statistics)),
        Input::BlendSources(item) => sources(&mut tile_blends(footage(item))),
        Input::BlendShares(item) => shares(&mut tile_blends(footage(item))),
        Input::PosteriorNoise(item) => bytes_of(encoders::posterior_noise(footage(item), model.vae.latent_channels)),
        Input::AudioPooling => bytes_of(encoders::audio_pooling(&model.audio_vae)),
        Input::State(
            state @ (SamplerState::Velocity(_) | SamplerState::PreviousVelocity(_) | SamplerState::Denoised(_)),
        ) => {
            vec![0; state.size(&model.transformer, request).iter().map(|&size| size as usize).product::<usize>() * 4]
        }
        Input::State(SamplerState::Latents(_))
        | Input::ConditionNoise
        | Input::RedoMask(_)
        | Input::KeptAnchor(_)
        | Input::KeptLatents(_)
        | Input::Patches(_)
        | Input::Pixels(_)
        | Input::Sound(_)
        | Input::Upscaler(_) => {
            unreachable!("{input:?} is made before the others")
        }
    }
}

/// AdaLN's class for each row of the sequence, if the request keeps no rows.
pub fn row_classes(request: &Request) -> Vec<u32> {
    let conditions = &request.conditions;
    let of_conditions = (conditions.items.iter()).flat_map(|item| {
        [(RowClass::ConditionSound, item.sound_rows()), (RowClass::ConditionFootage, item.footage_rows())]
    });
    let generated = [(RowClass::Audio, request.audio_rows()), (RowClass::Video, request.video_rows())];
    let runs = [(RowClass::Text, request.tokens)].into_iter().chain(of_conditions).chain(generated);
    let mut classes = Vec::from_iter(runs.flat_map(|(class, rows)| repeat_n(class as u32, rows as usize)));
    // For AdaLN, the prompt's vision tokens count as video, and so do the marker tokens on either side of them.
    for (footage, &start) in conditions.blocks().zip(&conditions.block_starts) {
        classes[start as usize - 1..=(start + footage.tokens_per_block()) as usize].fill(RowClass::Video as u32);
    }
    classes
}
