//! The video decoder: a ViT over overlapping tiles, whose pixels are blended in space and in time.
//!
//! On several ranks, each takes a share of a batch's tiles, and the leader blends them all.

use super::affine::denormalise;
use super::attention::Method;
use super::block::block;
use super::layer::Modulation;
use super::shares::Shares;
use super::stack::{Rows, Stack};
use super::video_weights::{self, Ends, ScaledLayer};
use crate::DType::{F16, F32, I32, U8};
use crate::geometry::*;
use crate::trace::Tracer;
use crate::weights::Declared;
use crate::{
    Elementwise, Gather, Input, Item, Kernel, Modality, Op, Output, Request, Segment, Shape, Spooled, Stitch,
    StitchGeometry, Tensor, Tiling, VideoDims,
};
use std::ops::Range;

/// The frames that are dropped from the start of a chunk. Its first latent decodes to four, and stands for one.
pub const PADDING_FRAMES: u32 = LATENT_FRAMES - 1;
/// ImageNet's mean, by which the VAE's pixels are normalised.
pub const PIXEL_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
pub const PIXEL_STD: [f32; 3] = [0.229, 0.224, 0.225];

const CARRY: Spooled = Spooled::own(Item::DecoderCarry(0));

struct Decoder<'a> {
    request: &'a Request,
    tiling: Tiling,
    ends: Ends,
    statistics: Tensor,
    indices: Tensor,
    axes: Tensor,
    stack: Stack,
}

pub fn decode(p: &mut Tracer, dims: &VideoDims, request: &Request, latents: Tensor, segment: Segment) {
    let (tiling, dtype) = (Tiling::new(dims, request), p.target.float(F16));
    let (tile_rows, chunk_rows) = (tiling.rows_per_tile(), tiling.rows_per_chunk());
    let (ends, layers) = video_weights::declare(p, dims);
    let decoder = Decoder {
        ends,
        statistics: p.upload("statistics", Input::VideoStatistics, F32, 2, dims.latent_channels),
        indices: p.upload("tile_indices", Input::TileIndices, I32, chunk_rows, dims.latent_channels),
        axes: p.upload("tile_axes", Input::TileAxes, I32, request.height + request.width, 4),
        stack: Stack {
            dtype,
            heads: dims.heads(),
            norm_eps: dims.decoder_norm_eps,
            qk_norm_eps: Some(dims.decoder_norm_eps),
            rope: Some(p.upload("rope", Input::TileRope, F32, tile_rows, 2 * dims.rotated_pairs())),
            attention: Method::Exact { causal: false, sequence_rows: tile_rows },
        },
        request,
        tiling,
    };

    let mut carry = (!segment.is_first && p.target.ranks.is_leader()).then(|| {
        let shape = Shape::dense(F32, TAIL_FRAMES * request.height, 3 * request.width);
        p.restore("carry", CARRY.take, CARRY.item, shape)
    });
    for batch in p.chunks_of(request.frame_chunks(), decoder.tiling.chunks_per_batch(p.target)) {
        let shares = Shares::even(p.target.ranks, batch.len() as u32 * decoder.tiling.tiles()).times(tile_rows);
        // As in the reference, the residual stream stays f32.
        let hidden = shares.own_if_any().map(|own| p.buffer("hidden", F32, own.len() as u32, dims.width()));
        let rows_of = |chunk: u32| (chunk - batch.start) * chunk_rows..(chunk - batch.start + 1) * chunk_rows;
        let own_part_of =
            |chunk| hidden.zip(shares.own_part_of(&rows_of(chunk))).map(|(all, [part, rows])| (all.rows(&rows), part));
        for (chunk, (hidden, part)) in batch.clone().filter_map(|chunk| Some((chunk, own_part_of(chunk)?))) {
            decoder.embed(p, hidden, latents, chunk, &part);
        }
        if let Some(hidden) = hidden {
            decoder.run_blocks(p, &layers, hidden);
        }
        for chunk in batch.clone() {
            let tiles = shares.within(&rows_of(chunk)).gather(
                p,
                "tiles",
                dtype,
                decoder.ends.project.weight.outputs,
                |p, tiles| {
                    if let Some((hidden, _)) = own_part_of(chunk) {
                        decoder.project(p, tiles, hidden);
                    }
                },
            );
            if let Some(tiles) = tiles {
                probe(p, tiles);
                carry = decoder.emit_frames(p, tiles, carry, segment.is_last && chunk + 1 == request.frame_chunks());
            }
        }
    }
    if let Some(carry) = carry {
        p.push(Op::Save(CARRY, 0, carry));
    }
}

impl Decoder<'_> {
    /// Cuts one chunk of latents into tiles, each followed by the register tokens and a class token of zeros. `part` is
    /// the rows of those tiles that `hidden` has.
    fn embed(&self, p: &mut Tracer, hidden: Tensor, latents: Tensor, chunk: u32, part: &Range<u32>) {
        let (w, rows_per_frame) = (&self.ends, self.request.rows_per_frame());
        let (first_row, indices) = (chunk * CHUNK_LATENTS * rows_per_frame, self.indices.rows(part));
        let x = latents.rows(&(first_row..first_row + Tiling::LATENT_FRAMES * rows_per_frame));
        let cut = p.buffer_like("cut", F32, indices);
        p.run(Kernel::Gather(Gather { x, indices, y: cut }));
        let denormalised = denormalise(p, cut, self.statistics);
        let mixed = w.post_quant.apply(p, "mixed", denormalised);
        w.embed.weight.multiply(p, hidden, mixed);
        p.add_bias(hidden, w.embed.bias);

        let by_tile = hidden.reshape(hidden.shape.rows / self.tiling.rows_per_tile());
        let registers_start = self.tiling.patches_per_tile() * hidden.shape.cols;
        let class_start = registers_start + w.registers.shape.cols;
        let registers = w.registers.broadcast(by_tile.shape.rows);
        p.elementwise(Elementwise::copy(registers, by_tile.cols(&(registers_start..class_start))));
        p.elementwise(Elementwise::zero(by_tile.cols(&(class_start..by_tile.shape.cols))));
    }

    fn run_blocks(&self, p: &mut Tracer, layers: &[Declared<ScaledLayer>], hidden: Tensor) {
        let stream = self.stack.begin(p, hidden, layers.iter().map(|layer| &layer.tensors.0));
        for (index, layer) in layers.iter().enumerate() {
            let next = layers.get(index + 1).map(|next| next.tensors.0.attn.pre_norm(Modulation::default()));
            p.with(layer, |p, (w, scales)| {
                for rows in p.chunks_of(hidden.shape.rows, self.tiling.rows_at_once(p.target)) {
                    block(p, &self.stack, w, &[stream.rows(&rows)], *scales, next);
                }
            });
        }
    }

    fn project(&self, p: &mut Tracer, tiles: Tensor, hidden: Tensor) {
        let w = &self.ends;
        for rows in p.chunks(hidden) {
            let normed = w.norm.apply(p, "output_normed", self.stack.dtype, hidden.rows(&rows));
            w.project.weight.multiply(p, tiles.rows(&rows), normed);
        }
    }

    /// Sends out a chunk's frames. Its tail ends the clip, or is returned for the next chunk to fade in from.
    fn emit_frames(&self, p: &mut Tracer, tiles: Tensor, carry: Option<Tensor>, is_last: bool) -> Option<Tensor> {
        let (height, row_width) = (self.request.height, self.request.width * 3);
        let stitch = |p: &mut Tracer, y, first_frame, carry| {
            let (bias, geometry) = (self.ends.project.bias, self.geometry(first_frame));
            p.run(Kernel::Stitch(Stitch { tiles, bias, axes: Some(self.axes), carry, y, geometry }));
        };
        let frames = p.buffer("frames", U8, CHUNK_FRAMES * height, row_width);
        stitch(p, frames, PADDING_FRAMES, carry);
        p.push(Op::Download(Output::Frames, frames));

        let (name, dtype) = if is_last { ("frames", U8) } else { ("carry", F32) };
        let tail = p.buffer(name, dtype, TAIL_FRAMES * height, row_width);
        stitch(p, tail, CHUNK_LATENTS * LATENT_FRAMES + PADDING_FRAMES, None);
        if is_last {
            p.push(Op::Download(Output::Frames, tail));
        }
        (!is_last).then_some(tail)
    }

    fn geometry(&self, first_frame: u32) -> StitchGeometry {
        StitchGeometry {
            first_frame,
            height: self.request.height,
            tiles_across: self.tiling.across.tiles(),
            rows_per_tile: self.tiling.rows_per_tile(),
            patches_down: self.tiling.down.tile_latents(),
            patches_across: self.tiling.across.tile_latents(),
            patch_pixels: LATENT_PIXELS,
            patch_frames: LATENT_FRAMES,
            pixel_mean: PIXEL_MEAN,
            pixel_std: PIXEL_STD,
        }
    }
}

/// Sends out a few sums for each row of `x`, so that the host sees a NaN or an infinity anywhere in it. Multiplying by
/// some of its own rows needs no other operand, and f16 products cannot overflow the f32 sums.
pub fn probe(p: &mut Tracer, x: Tensor) {
    const SUMS: u32 = 8;
    let sums = p.buffer("probes", F32, x.shape.rows, SUMS);
    p.matmul_into(sums, x, x.rows(&(0..SUMS)));
    p.push(Op::Download(Output::Probes(Modality::Video), sums));
}
