//! Turns pictures and clips into rows of the packed sequence. It encodes overlapping tiles, blends them, samples the
//! VAE's posterior, and adds a little noise.

use super::affine::rescale;
use super::causal_cnn::{CausalCnn, INPUT_CHANNELS, Volume};
use crate::DType::{F16, F32, I32, U8};
use crate::request::*;
use crate::tensor::chunks;
use crate::trace::Tracer;
use crate::{
    ActivationFn, Axis, CONDITION_TIMESTEP, Conditions, Elementwise, Footage, Input, Interpolate, Kernel, Op, Tensor,
    Transpose, VideoDims,
};
use std::ops::Range;

const LATENTS_PER_ROW: u32 = (PATCH_PIXELS / LATENT_PIXELS).pow(2);

/// The rows of all the footage, one after another.
pub fn encode(p: &mut Tracer, dims: &VideoDims, conditions: &Conditions) -> Tensor {
    let (network, channels) = (CausalCnn::load(p, dims), dims.latent_channels);
    let levels = p.upload("levels", Input::PixelLevels, F32, 2, 3);
    let normalisation = p.upload("normalisation", Input::VideoNormalisation, F32, 2, channels);
    let all = p.upload("rows", Input::ConditionNoise, F32, conditions.footage_rows(), LATENTS_PER_ROW * channels);
    let mut start = 0;
    for (item, footage) in conditions.footage() {
        let moments = encode_tiles(p, &network, levels, item, footage, 2 * channels);
        let [mean, log_variance] = moments.split_cols();
        let deviation = p.buffer_like("deviation", F32, mean);
        p.elementwise(Elementwise {
            activation: ActivationFn::Deviation,
            ..Elementwise::copy(log_variance, deviation)
        });
        let noise = p.upload("noise", Input::PosteriorNoise(item), F32, mean.shape.rows, channels);
        let sample = p.buffer_like("sample", F32, mean);
        let (scale, bias, activation) = (Some(deviation), Some(mean), ActivationFn::RoundToF16);
        p.elementwise(Elementwise { scale, bias, activation, ..Elementwise::copy(noise, sample) });

        let normalised = p.buffer_like("normalised", F32, sample);
        let x = rescale(p, normalised, sample, normalisation).reshape(footage.rows());
        let patches = p.buffer_like("patches", F32, x);
        p.run(Kernel::Transpose(Transpose { x, y: patches, run: channels }));
        let rows = all.rows(&(start..start + footage.rows()));
        p.elementwise(Elementwise { factor: CONDITION_TIMESTEP, ..Elementwise::add(patches, rows) });
        start += footage.rows();
    }
    all
}

/// A row of `moment_cols` for each latent, in the order of patches.
fn encode_tiles(
    p: &mut Tracer,
    network: &CausalCnn,
    levels: Tensor,
    item: u32,
    footage: Footage,
    moment_cols: u32,
) -> Tensor {
    let [width, height] = footage.size;
    let (down, across) = (Axis::new(height), Axis::new(width));
    let (tile_latents, frame_latents) =
        (down.tile_latents() * across.tile_latents(), width / LATENT_PIXELS * height / LATENT_PIXELS);
    let tiles = down.tiles() * across.tiles();
    let pixels = p.upload("pixels", Input::Pixels(item), U8, footage.encoded_frames() * height, 3 * width);
    let indices = p.upload("blend_sources", Input::BlendSources(item), I32, frame_latents, 4);
    let shares = p.upload("blend_shares", Input::BlendShares(item), F32, frame_latents, 4);
    let moments = p.buffer("moments", F32, footage.latent_frames() * frame_latents, moment_cols);

    // The reference pads the tail to a whole chunk and drops the latents that this adds. Being causal, the rest agree.
    let frames = if footage.is_still() { 1 } else { footage.whole_chunks() * CHUNK_FRAMES + TAIL_FRAMES };
    for (chunk, frames) in (0..).zip(chunks(frames, CHUNK_FRAMES)) {
        let latent_frames = (frames.len() as u32).div_ceil(LATENT_FRAMES);
        let tiled = p.buffer("tiles", F32, latent_frames * tiles * tile_latents, moment_cols);
        let corners = down.starts.iter().flat_map(|&top| across.starts.iter().map(move |&left| (top, left)));
        for (tile, (top, left)) in (0..).zip(corners) {
            let area = [top..top + down.tile_pixels, left..left + across.tile_pixels];
            let input = cut(p, pixels, height, &frames, area, levels);
            let encoded = network.apply(p, input);
            for frame in 0..latent_frames {
                let place = tiled.row_block(frame * tiles + tile, tile_latents);
                p.elementwise(Elementwise::copy(encoded.row_block(frame, tile_latents), place));
            }
            p.push(Op::EndTile);
        }
        for frame in 0..latent_frames {
            let y = moments.row_block(chunk * CHUNK_LATENTS + frame, frame_latents);
            p.run(Kernel::Interpolate(Interpolate {
                table: tiled.row_block(frame, tiles * tile_latents),
                indices,
                shares,
                y,
            }));
        }
    }
    moments
}

/// One tile of some frames, normalised. The last frame stands in for those after it.
fn cut(
    p: &mut Tracer,
    pixels: Tensor,
    frame_height: u32,
    frames: &Range<u32>,
    [rows, cols]: [Range<u32>; 2],
    levels: Tensor,
) -> Volume {
    let (height, width, last) = (rows.len() as u32, cols.len() as u32, pixels.shape.rows / frame_height - 1);
    let raw = p.buffer("cut", F32, frames.len() as u32 * height, 3 * width);
    for (index, frame) in (0..).zip(frames.clone()) {
        let source = pixels.row_block(frame.min(last), frame_height).rows(&rows).cols(&(3 * cols.start..3 * cols.end));
        p.elementwise(Elementwise::copy(source, raw.row_block(index, height)));
    }
    let values = p.buffer("input", p.target.float(F16), raw.shape.rows * width, INPUT_CHANNELS);
    p.elementwise(Elementwise::zero(values));
    rescale(p, values.cols(&(0..3)), raw.reshape(values.shape.rows), levels);
    Volume { values, height, width, moments: None }
}
