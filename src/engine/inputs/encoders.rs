//! The tables of the stages that read pictures, clips and sounds.

use crate::runtime::random::Generator;
use crate::weights::Statistics;
use h3run_plan::{AudioDims, Axis, Conditions, Footage, LATENT_PIXELS, VISION_PATCH_PIXELS, VisionDims, by_patch};

/// The posterior of every picture and clip is sampled with this seed, whatever the request's.
const POSTERIOR_SEED: u64 = 42;

/// The four rows of a table to interpolate between, and the weight of each.
pub type Blend = [(u32, f32); 4];

/// For each patch of every vision block: its `[y, x]`, and the height and width of its grid.
pub fn vision_patches(conditions: &Conditions) -> impl Iterator<Item = ([u32; 2], [u32; 2])> {
    conditions.blocks().flat_map(|footage| {
        let [width, height] = footage.vision_size().map(|side| side / VISION_PATCH_PIXELS);
        by_patch([width, height]).map(move |place| (place, [height, width]))
    })
}

/// Bilinear interpolation of the square grid of learned position embeddings, with aligned corners, for each patch.
pub fn position_blends(dims: &VisionDims, conditions: &Conditions) -> impl Iterator<Item = Blend> {
    let side = dims.num_position_embeddings.isqrt();
    vision_patches(conditions).map(move |(place, grid)| {
        let [down, across] = [0, 1].map(|axis| {
            let position = (place[axis] * (side - 1)) as f32 / (grid[axis] - 1) as f32;
            [(position as u32, 1.0 - position.fract()), ((position as u32 + 1).min(side - 1), position.fract())]
        });
        std::array::from_fn(|tap| (down[tap / 2].0 * side + across[tap % 2].0, down[tap / 2].1 * across[tap % 2].1))
    })
}

/// How the encoder's overlapping tiles blend into one frame of latents. It is the blend of `kernels/video.cu`, written
/// as interpolation weights.
pub fn tile_blends(footage: Footage) -> impl Iterator<Item = Blend> {
    let [across, down] = footage.size.map(Axis::new);
    by_patch(footage.size.map(|side| side / LATENT_PIXELS)).map(move |[y, x]| {
        // Along one axis: this tile and the offset in it, the previous tile and the offset there, and this tile's
        // weight.
        let locate = |axis: &Axis, latent: u32| {
            let [tile, pixel, overlap, previous] = axis.locate(latent * LATENT_PIXELS);
            let here = (tile, pixel / LATENT_PIXELS);
            if pixel < overlap {
                (here, (tile - 1, previous / LATENT_PIXELS), pixel as f32 / overlap as f32)
            } else {
                (here, here, 1.0)
            }
        };
        let ((row, above, row_share), (col, left, col_share)) = (locate(&down, y), locate(&across, x));
        let index = |(tile_y, y), (tile_x, x)| {
            ((tile_y * across.tiles() + tile_x) * down.tile_latents() + y) * across.tile_latents() + x
        };
        [
            (index(row, col), row_share * col_share),
            (index(above, col), (1.0 - row_share) * col_share),
            (index(row, left), 1.0 - col_share),
            (index(row, col), 0.0),
        ]
    })
}

/// A row of channels for each latent, in the order of patches.
pub fn posterior_noise(footage: Footage, channels: u32) -> Vec<f32> {
    let ([width, height], frames) = (footage.size.map(|side| side / LATENT_PIXELS), footage.latent_frames());
    let plane = (frames * height * width) as usize;
    let noise = Generator::new(POSTERIOR_SEED).normal(channels as usize * plane);
    let latents =
        (0..frames).flat_map(|frame| by_patch([width, height]).map(move |[y, x]| (frame * height + y) * width + x));
    latents.flat_map(|latent| noise[latent as usize..].iter().step_by(plane).copied()).collect()
}

/// A row of offsets and a row of factors, which take `x * unit` to `(x * unit - mean) / std`.
pub fn normalisation(means: &[f32], deviations: &[f32], unit: f32) -> Vec<f32> {
    let offsets = means.iter().zip(deviations).map(|(mean, deviation)| -mean / deviation);
    offsets.chain(deviations.iter().map(|deviation| unit / deviation)).collect()
}

pub fn latent_normalisation(statistics: &Statistics) -> Vec<f32> {
    normalisation(&statistics.latents_mean, &statistics.latents_std, 1.0)
}

/// The mean over heads, and then PyTorch's adaptive average from a head's size down to the latent channels.
pub fn audio_pooling(dims: &AudioDims) -> Vec<f32> {
    let (heads, channels) = (dims.encoder.num_attention_heads, dims.latent_channels);
    let size = dims.latent_dim / heads;
    let row = |channel: u32| {
        let window = channel * size / channels..((channel + 1) * size).div_ceil(channels);
        let share = 1.0 / (heads as f32 * window.len() as f32);
        (0..dims.latent_dim).map(move |col| if window.contains(&(col % size)) { share } else { 0.0 })
    };
    (0..channels).flat_map(row).collect()
}
