//! Turns pictures and clips into rows of the packed sequence. It encodes overlapping tiles, blends them, samples the
//! VAE's posterior, and adds a little noise.

use super::affine::rescale;
use super::causal_cnn::{CausalCnn, INPUT_CHANNELS, Volume};
use crate::DType::{self, F32, I32, U8};
use crate::geometry::*;
use crate::tensor::chunks;
use crate::trace::Tracer;
use crate::{
    ActivationFn, Axis, CONDITION_TIMESTEP, Conditions, Elementwise, Footage, Input, Interpolate, Item, Kernel,
    Modality, Op, Output, Spooled, Tensor, Transpose, VideoDims,
};
use std::ops::Range;

const LATENTS_PER_ROW: u32 = (PATCH_PIXELS / LATENT_PIXELS).pow(2);

/// The rows of all the footage, one after another, as the DiT takes them.
pub fn encode(p: &mut Tracer, dims: &VideoDims, conditions: &Conditions, dtype: DType) -> Tensor {
    let encoder = Encoder::new(p, dims, dtype);
    let cols = LATENTS_PER_ROW * dims.latent_channels;
    let (all, mut start) = (p.upload("rows", Input::ConditionNoise, F32, conditions.footage_rows(), cols), 0);
    for (item, footage @ Footage { size: [width, height], .. }) in conditions.footage() {
        let pixels = p.upload("pixels", Input::Pixels(item), U8, footage.encoded_frames() * height, 3 * width);
        let clean = encoder.apply(p, item, footage, &|_, frames| {
            pixels.rows(&(frames.start * height..frames.end.min(footage.encoded_frames()) * height))
        });
        let rows = all.rows(&(start..start + footage.rows()));
        p.elementwise(Elementwise { factor: CONDITION_TIMESTEP, ..Elementwise::add(clean, rows) });
        start += footage.rows();
    }
    all
}

/// Sends out the clean rows of the clips that an edit starts from. Their pixels wait in the spool, and come in a chunk
/// at a time.
pub fn encode_sources(p: &mut Tracer, dims: &VideoDims, conditions: &Conditions, dtype: DType) {
    let encoder = Encoder::new(p, dims, dtype);
    for (item, footage @ Footage { size: [width, height], .. }) in conditions.footage() {
        let clean = encoder.apply(p, item, footage, &|p, frames| {
            let pixels = p.buffer("pixels", U8, frames.len() as u32 * height, 3 * width);
            let offset_bytes = u64::from(frames.start) * u64::from(3 * width * height);
            p.push(Op::Restore(Spooled::own(Item::Input(Input::Pixels(item))), offset_bytes, pixels));
            pixels
        });
        p.push(Op::Download(Output::Encoded(Modality::Video), clean));
    }
}

/// Gives the pixels of a range of frames. It may give fewer, if the clip ends sooner.
type ChunkPixels<'a> = &'a dyn Fn(&mut Tracer, &Range<u32>) -> Tensor;

struct Encoder {
    network: CausalCnn,
    levels: Tensor,
    normalisation: Tensor,
}

impl Encoder {
    fn new(p: &mut Tracer, dims: &VideoDims, dtype: DType) -> Self {
        Self {
            network: CausalCnn::load(p, dims, dtype),
            levels: p.upload("levels", Input::PixelLevels, F32, 2, 3),
            normalisation: p.upload("normalisation", Input::VideoNormalisation, F32, 2, dims.latent_channels),
        }
    }

    /// A sample of the posterior, normalised and in rows of patches.
    fn apply(&self, p: &mut Tracer, item: u32, footage: Footage, pixels: ChunkPixels) -> Tensor {
        let channels = self.normalisation.shape.cols;
        let [mean, log_variance] = encode_tiles(p, self, item, footage, pixels, 2 * channels).split_cols();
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
        let x = rescale(p, normalised, sample, self.normalisation).reshape(footage.rows());
        let patches = p.buffer_like("patches", F32, x);
        p.run(Kernel::Transpose(Transpose { x, y: patches, run: channels }));
        patches
    }
}

/// A row of `moment_cols` for each latent, in the order of patches.
fn encode_tiles(
    p: &mut Tracer,
    Encoder { network, levels, .. }: &Encoder,
    item: u32,
    footage: Footage,
    pixels: ChunkPixels,
    moment_cols: u32,
) -> Tensor {
    let [width, height] = footage.size;
    let (down, across) = (Axis::new(height), Axis::new(width));
    let (tile_latents, frame_latents) =
        (down.tile_latents() * across.tile_latents(), width / LATENT_PIXELS * height / LATENT_PIXELS);
    let tiles = down.tiles() * across.tiles();
    let indices = p.upload("blend_sources", Input::BlendSources(item), I32, frame_latents, 4);
    let shares = p.upload("blend_shares", Input::BlendShares(item), F32, frame_latents, 4);
    let moments = p.buffer("moments", F32, footage.latent_frames() * frame_latents, moment_cols);

    // The reference pads the tail to a whole chunk and drops the latents that this adds. Being causal, the rest agree.
    let frames = if footage.is_still() { 1 } else { footage.whole_chunks() * CHUNK_FRAMES + TAIL_FRAMES };
    for (chunk, frames) in (0..).zip(chunks(frames, CHUNK_FRAMES)) {
        let (pixels, frames) = (pixels(p, &frames), frames.len() as u32);
        let latent_frames = frames.div_ceil(LATENT_FRAMES);
        let tiled = p.buffer("tiles", F32, latent_frames * tiles * tile_latents, moment_cols);
        let corners = down.starts.iter().flat_map(|&top| across.starts.iter().map(move |&left| (top, left)));
        for (tile, (top, left)) in (0..).zip(corners) {
            let area = [top..top + down.tile_pixels, left..left + across.tile_pixels];
            let input = cut(p, pixels, height, frames, area, *levels, network.dtype);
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
    frames: u32,
    [rows, cols]: [Range<u32>; 2],
    levels: Tensor,
    dtype: DType,
) -> Volume {
    let (height, width, last) = (rows.len() as u32, cols.len() as u32, pixels.shape.rows / frame_height - 1);
    let raw = p.buffer("cut", F32, frames * height, 3 * width);
    for frame in 0..frames {
        let source = pixels.row_block(frame.min(last), frame_height).rows(&rows).cols(&(3 * cols.start..3 * cols.end));
        p.elementwise(Elementwise::copy(source, raw.row_block(frame, height)));
    }
    let values = p.buffer("input", dtype, raw.shape.rows * width, INPUT_CHANNELS);
    p.elementwise(Elementwise::zero(values));
    rescale(p, values.cols(&(0..3)), raw.reshape(values.shape.rows), levels);
    Volume { values, height, width, moments: None }
}
