//! Rotary tables and timestep features. A row is its cosines and then its sines.
//!
//! Angles are f32, as in the reference, so that they round as they did in training.

use h3run_plan::{AUDIO_CHANNELS, DitDims, LATENT_PIXELS, Request, Schedule, TextDims, Tiling, VideoDims};
use std::f32::consts::TAU;
use std::iter::repeat_n;

/// Time is counted in audio latents, of which there are 40 to 24 frames.
const TIME_PER_FRAME: f64 = 5.0 / 3.0;
/// The frames that successive video latents stand for.
const FRAMES_PER_LATENT: [f64; 5] = [1.0, 4.0, 4.0, 4.0, 4.0];
/// The side of a square canvas.
const SPACE_SCALE: f64 = 32.0;

fn frequencies(theta: f32, count: u32) -> Vec<f32> {
    (0..count).map(|index| 1.0 / theta.powf(index as f32 / count as f32)).collect()
}

fn table<const AXES: usize>(positions: impl Iterator<Item = [f32; AXES]>, frequencies: &[f32]) -> Vec<f32> {
    let mut table = Vec::new();
    for position in positions {
        let angles = || position.iter().flat_map(|axis| frequencies.iter().map(move |frequency| axis * frequency));
        table.extend(angles().map(f32::cos).chain(angles().map(f32::sin)));
    }
    table.shrink_to_fit();
    table
}

/// For text, the three axes of Qwen3-VL's rotary embedding are equal.
pub fn text_rope(dims: &TextDims, tokens: u32) -> Vec<f32> {
    table((0..tokens).map(|position| [position as f32]), &frequencies(dims.rope_theta, dims.head_dim / 2))
}

/// The model's timestep is `1 - sigma`.
pub fn time_features(dims: &DitDims, schedule: &Schedule) -> Vec<f32> {
    let passes = schedule.passes() as usize;
    let sigmas = schedule.video_sigmas()[..passes].iter().chain(&schedule.audio_sigmas()[..passes]);
    table(sigmas.map(|sigma| [1.0 - sigma]), &frequencies(1e4, dims.freq_dim / 2))
}

/// Time, height and width for each row of the packed sequence.
pub fn sequence_rope(dims: &DitDims, request: &Request) -> Vec<f32> {
    let latents = [request.height, request.width].map(|pixels| pixels / LATENT_PIXELS);
    let [down, across] = latents.map(|count| {
        let extent = f64::from(count) / f64::from(latents[0] * latents[1]).sqrt();
        let step = extent / f64::from(count / 2);
        Vec::from_iter((0..count / 2).map(|patch| (f64::from(patch) * step + (1.0 - extent) / 2.0) * SPACE_SCALE))
    });
    let origin = f64::from(request.tokens);

    let text = (0..request.tokens).map(|token| [token.into(), 0.0, 0.0]);
    // The left channel lies on the picture's left edge, and the right on its right.
    let edges: [f64; AUDIO_CHANNELS as usize] = [across[0], across[across.len() - 1]];
    let audio =
        edges.into_iter().flat_map(|x| (0..request.audio_latents()).map(move |t| [origin + f64::from(t), 0.0, x]));
    let spans = FRAMES_PER_LATENT.iter().cycle().take(request.latent_frames() as usize);
    let times = spans
        .scan(0.0, |elapsed, frames| Some(origin + std::mem::replace(elapsed, *elapsed + frames * TIME_PER_FRAME)));
    let frame: Vec<[f64; 2]> = down.iter().flat_map(|&y| across.iter().map(move |&x| [y, x])).collect();
    let video = times.flat_map(|t| frame.iter().map(move |&[y, x]| [t, y, x]));

    let positions = text.chain(audio).chain(video).map(|position| position.map(|axis| axis as f32));
    table(positions, &frequencies(dims.rope_theta, dims.rope_freq_dim))
}

/// Positions run from -1 to 1 within each tile. The register and class tokens lie at its centre.
pub fn tile_rope(dims: &VideoDims, tiling: &Tiling) -> Vec<f32> {
    let (frames, height, width) = (Tiling::LATENT_FRAMES, tiling.down.tile_latents(), tiling.across.tile_latents());
    let turn = |index: u32, count: u32| TAU * (2.0 * ((index as f32 + 0.5) / count as f32) - 1.0);
    let patches = (0..tiling.patches_per_tile()).map(|patch| {
        [turn(patch / (height * width), frames), turn(patch / width % height, height), turn(patch % width, width)]
    });
    let suffix = repeat_n([0.0; 3], tiling.suffix_rows as usize);
    table(patches.chain(suffix), &frequencies(dims.decoder_rope_theta, dims.rotated_pairs() / 3))
}
