//! Rotary tables and timestep features. A row is its cosines and then its sines.
//!
//! Angles are f32, as in the reference, so that they round as they did in training.

use super::encoders::vision_patches;
use h3run_plan::{
    Condition, Conditions, DitDims, LATENT_PIXELS, Model, PATCH_PIXELS, Request, Role, RowClass, TextDims, Tiling,
    TimeCurve, VideoDims, VisionDims,
};
use std::f32::consts::TAU;
use std::iter::repeat_n;

/// Time is counted in audio latents: 40 a second, against 24 frames.
const TIME_PER_FRAME: f64 = 5.0 / 3.0;
/// How many frames each video latent stands for. The pattern repeats.
const FRAMES_PER_LATENT: [f64; 5] = [1.0, 4.0, 4.0, 4.0, 4.0];
/// The extent, in rotary positions, of a square canvas's side.
const SPACE_SCALE: f64 = 32.0;

fn frequencies(theta: f32, count: u32) -> Vec<f32> {
    (0..count).map(|index| 1.0 / theta.powf(index as f32 / count as f32)).collect()
}

fn table<const AXES: usize>(positions: impl Iterator<Item = [f32; AXES]>, frequencies: &[f32]) -> Vec<f32> {
    let mut table = Vec::new();
    for position in positions {
        push_row(
            &mut table,
            position.iter().flat_map(|axis| frequencies.iter().map(move |frequency| axis * frequency)),
        );
    }
    table
}

fn push_row(table: &mut Vec<f32>, angles: impl Iterator<Item = f32> + Clone) {
    table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
}

/// Qwen3-VL's interleaved rotary embedding. Text advances all three axes together, and a vision block spreads over two.
pub fn text_rope(dims: &TextDims, request: &Request) -> Vec<f32> {
    let (mut positions, mut next) = (Vec::<[u32; 3]>::new(), 0);
    let text_until = |positions: &mut Vec<[u32; 3]>, next: u32, end: u32| {
        let count = end - positions.len() as u32;
        positions.extend((next..next + count).map(|position| [position; 3]));
        next + count
    };
    for (footage, &start) in request.conditions.blocks().zip(&request.conditions.block_starts) {
        let [width, height] = footage.vision_size().map(|side| side / PATCH_PIXELS);
        next = text_until(&mut positions, next, start);
        positions.extend((0..width * height).map(|token| [next, next + token / width, next + token % width]));
        next += width.max(height);
    }
    text_until(&mut positions, next, request.tokens);

    let axis_of = |pair: usize| if pair / 3 < dims.mrope_section[pair % 3] as usize { pair % 3 } else { 0 };
    let (frequencies, mut table) = (frequencies(dims.rope_theta, dims.head_dim / 2), Vec::new());
    for position in positions {
        push_row(
            &mut table,
            frequencies.iter().enumerate().map(|(pair, frequency)| position[axis_of(pair)] as f32 * frequency),
        );
    }
    table
}

pub fn vision_rope(dims: &VisionDims, conditions: &Conditions) -> Vec<f32> {
    let places = vision_patches(conditions).map(|(place, _)| place.map(|axis| axis as f32));
    table(places, &frequencies(1e4, dims.heads().size / 4))
}

pub fn time_features(dims: &DitDims, request: &Request) -> Vec<f32> {
    table(RowClass::timesteps(request).map(|timestep| [timestep]), &frequencies(1e4, dims.freq_dim / 2))
}

/// For each timestep, the two rows of a pruned model's table that it lies between, each with its share.
pub fn time_blends(model: &Model, request: &Request) -> impl Iterator<Item = (u32, f32)> {
    let TimeCurve::Table { rows, .. } = model.variant.time_curve else { unreachable!("only a table has these inputs") };
    RowClass::timesteps(request).flat_map(move |timestep| {
        let place = timestep.clamp(0.0, 1.0) * (rows - 1) as f32;
        let below = (place as u32).min(rows - 2);
        [(below, 1.0 - (place - below as f32)), (below + 1, place - below as f32)]
    })
}

/// Time, height and width for each row of the packed sequence.
struct Sequence(Vec<[f64; 3]>);

/// The positions of a canvas's rows and columns of patches. They are scaled so that every canvas has the same area.
fn grid(size: [u32; 2]) -> [Vec<f64>; 2] {
    let [width, height] = size.map(|pixels| pixels / LATENT_PIXELS);
    [height, width].map(|count| {
        let extent = f64::from(count) / f64::from(width * height).sqrt();
        let step = extent / f64::from(count / 2);
        Vec::from_iter((0..count / 2).map(|patch| (f64::from(patch) * step + (1.0 - extent) / 2.0) * SPACE_SCALE))
    })
}

fn duration(latent_frames: u32) -> f64 {
    FRAMES_PER_LATENT.iter().cycle().take(latent_frames as usize).map(|frames| frames * TIME_PER_FRAME).sum()
}

impl Sequence {
    /// The left audio channel takes the position of the picture's left edge, and the right channel that of its right.
    fn sound(&mut self, origin: f64, latents: u32, size: [u32; 2]) {
        let [_, across] = grid(size);
        for x in [across[0], across[across.len() - 1]] {
            self.0.extend((0..latents).map(|t| [origin + f64::from(t), 0.0, x]));
        }
    }

    fn frames(&mut self, origin: f64, latent_frames: u32, size: [u32; 2]) {
        let [down, across] = grid(size);
        for t in (0..latent_frames).map(|frame| origin + duration(frame)) {
            self.0.extend(down.iter().flat_map(|&y| across.iter().map(move |&x| [t, y, x])));
        }
    }
}

/// References come one after another, before the video. Keyframes and guides lie at the times of their frames.
pub fn sequence_rope(dims: &DitDims, request: &Request) -> Vec<f32> {
    let (canvas, mut now) = ([request.width, request.height], f64::from(request.tokens));
    let mut sequence = Sequence((0..request.tokens).map(|token| [token.into(), 0.0, 0.0]).collect());
    for &Condition { role, footage, sound_latents } in &request.conditions.items {
        let start = match role {
            Role::LastFrame => now + duration(request.latent_frames()) - TIME_PER_FRAME,
            Role::Guide { frame, .. } => now + f64::from(frame) * TIME_PER_FRAME,
            Role::FirstFrame | Role::Reference | Role::Source => now,
        };
        sequence.sound(start, sound_latents, footage.map_or(canvas, |footage| footage.size));
        let mut span = f64::from(sound_latents);
        if let Some(footage) = footage {
            sequence.frames(start, footage.latent_frames(), footage.size);
            span = span.max(if footage.is_still() { 1.0 } else { duration(footage.latent_frames()) });
        }
        now += if role == Role::Reference { span } else { 0.0 };
    }
    sequence.sound(now, request.audio_latents(), canvas);
    sequence.frames(now, request.latent_frames(), canvas);
    let positions = sequence.0.into_iter().map(|position| position.map(|axis| axis as f32));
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
