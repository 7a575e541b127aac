//! Sol-H3-VAE: the video decoder's blocks, with attention in shifted windows in place of overlapping tiles.
//!
//! Every cell is embedded once, and the residual stream spans a whole segment. A block goes through it a *slab* at a
//! time, which is the frames of one window. Every other block shifts its windows, so a group's frames may lie in two
//! slabs. The global rows therefore attend to each frame as it passes, and those results are merged after the last slab.

use super::affine::denormalise;
use super::attention::{Attended, Method};
use super::block::{add_attention, mlp_half};
use super::layer::Layer;
use super::prepare::WEIGHT;
use super::stack::{Hidden, Stack, chunks};
use super::video_decode::{PADDING_FRAMES, PIXEL_MEAN, PIXEL_STD, probe};
use super::video_weights::{self, Ends, ScaledLayer};
use crate::DType::{F16, F32, I32, U8};
use crate::geometry::{CHUNK_LATENTS, LATENT_FRAMES, LATENT_PIXELS, TAIL_LATENTS};
use crate::trace::Tracer;
use crate::{
    Elementwise, FrameAttention, FrameResults, GLOBAL_ROWS, Gather, Input, Kernel, MergeFrames, Op, Output, QkNormRope,
    Request, Segment, Stitch, StitchGeometry, Tensor, VideoDims, WINDOW_FRAMES, WINDOW_SIDE, WindowAttention,
    WindowGrid, WindowKernel, WindowRope,
};
use std::ops::Range;

/// The windows of the even blocks, or of the odd ones.
struct Windows {
    grid: WindowGrid,
    /// The first slab begins this many frames before the segment does.
    shift_frames: u32,
    rope: Tensor,
}

/// The residual stream of a segment.
#[derive(Clone, Copy)]
struct Stream {
    cells: Tensor,
    globals: Tensor,
    frames: u32,
}

struct Decoder<'a> {
    request: &'a Request,
    ends: Ends,
    statistics: Tensor,
    indices: Tensor,
    stack: Stack,
}

/// Decodes `latents`, which are the `outer` segment of their clip. A whole clip is cut here just as a film is cut into
/// programs, so both give the same frames.
pub fn decode(p: &mut Tracer, dims: &VideoDims, request: &Request, latents: Tensor, outer: Segment) {
    let (ends, layers) = video_weights::declare(p, dims);
    let windows = [Windows::new(p, "rope", dims, request, false), Windows::new(p, "shifted_rope", dims, request, true)];
    let decoder = Decoder {
        request,
        ends,
        statistics: p.upload("statistics", Input::VideoStatistics, F32, 2, dims.latent_channels),
        indices: p.upload("frame_indices", Input::FrameIndices, I32, windows[0].grid.cells(), dims.latent_channels),
        stack: Stack {
            dtype: p.target.float(F16),
            heads: dims.heads(),
            norm_eps: dims.decoder_norm_eps,
            // This file records the attention itself, so these three are not used.
            qk_norm_eps: None,
            rope: None,
            attention: Method::Exact { causal: false, sequence_rows: 1 },
        },
    };
    let segments = Segment::cut(p.variant, request.frame_chunks());
    for index in p.repeat(0..segments.len() as u32) {
        let (inner, read) = &segments[index as usize];
        let stream = decoder.embed(p, latents, read.start * CHUNK_LATENTS..read.end * CHUNK_LATENTS + TAIL_LATENTS);
        for (layer, windows) in layers.iter().zip(windows.iter().cycle()) {
            p.with(layer, |p, w| decoder.block(p, w, stream, windows));
        }
        let segment = Segment { is_first: outer.is_first && inner.is_first, is_last: outer.is_last && inner.is_last };
        decoder.emit_frames(p, stream, segment.without_context(stream.frames));
    }
}

impl Windows {
    fn new(p: &mut Tracer, name: &'static str, dims: &VideoDims, request: &Request, is_shifted: bool) -> Self {
        let [shift_frames, shift] = if is_shifted { [WINDOW_FRAMES / 2, WINDOW_SIDE / 2] } else { [0, 0] };
        let grid = WindowGrid { height: request.height / LATENT_PIXELS, width: request.width / LATENT_PIXELS, shift };
        let rope = p.buffer(name, F32, WINDOW_FRAMES * grid.cells(), 2 * dims.rotated_pairs());
        p.run(Kernel::Windows(WindowKernel::Rope(WindowRope { y: rope, grid, theta: dims.decoder_rope_theta })));
        Self { grid, shift_frames, rope }
    }
}

/// The rows of some frames or groups, which have `rows` rows each.
fn rows_of(items: &Range<u32>, rows: u32) -> Range<u32> {
    items.start * rows..items.end * rows
}

impl Decoder<'_> {
    fn frame_cells(&self) -> u32 {
        self.indices.shape.rows
    }

    /// Starts the stream of these latent frames.
    fn embed(&self, p: &mut Tracer, latents: Tensor, read: Range<u32>) -> Stream {
        let (w, frames, width) = (&self.ends, read.len() as u32, self.ends.embed.weight.outputs);
        let cells = p.buffer("hidden", F32, frames * self.frame_cells(), width);
        for frame in p.repeat(0..frames) {
            let x = latents.row_block(read.start + frame, self.request.rows_per_frame());
            let gathered = p.buffer_like("gathered", F32, self.indices);
            p.run(Kernel::Gather(Gather { x, indices: self.indices, y: gathered }));
            let denormalised = denormalise(p, gathered, self.statistics);
            let (mixed, y) = (w.post_quant.apply(p, "mixed", denormalised), cells.row_block(frame, self.frame_cells()));
            w.embed.weight.multiply(p, y, mixed);
            p.add_bias(y, w.embed.bias);
        }

        let groups = frames.div_ceil(WINDOW_FRAMES);
        let globals = p.buffer("global_hidden", F32, groups * GLOBAL_ROWS, width);
        let registers = globals.reshape(groups).cols(&(0..w.registers.shape.cols));
        p.elementwise(Elementwise::zero(globals));
        p.elementwise(Elementwise::copy(w.registers.broadcast(groups), registers));
        Stream { cells, globals, frames }
    }

    fn block(&self, p: &mut Tracer, layer @ (w, _): &ScaledLayer, stream: Stream, windows: &Windows) {
        let (Stream { cells, globals, frames }, &Windows { grid, shift_frames, rope }) = (stream, windows);
        let hidden = self.stack.begin(p, globals, [w]);
        let global_qkv = self.project(p, "global_qkv", w, hidden, None);
        let results = FrameResults {
            values: p.buffer("frame_results", F32, frames * GLOBAL_ROWS, cells.shape.cols),
            log_totals: p.buffer("frame_totals", F32, frames * GLOBAL_ROWS, self.stack.heads.query),
        };

        for shifted in p.chunks_of(frames + shift_frames, WINDOW_FRAMES) {
            let slab = shifted.start.saturating_sub(shift_frames)..shifted.end - shift_frames;
            let places = (slab.start + shift_frames) % WINDOW_FRAMES..shifted.len() as u32;
            let hidden = self.stack.begin(p, cells.rows(&rows_of(&slab, grid.cells())), [w]);
            let qkv = self.project(p, "qkv", w, hidden, Some(rope.rows(&rows_of(&places, grid.cells()))));

            let groups = slab.start / WINDOW_FRAMES..slab.end.div_ceil(WINDOW_FRAMES);
            let (globals, own) = (global_qkv.rows(&rows_of(&groups, GLOBAL_ROWS)), rows_of(&slab, GLOBAL_ROWS));
            let y = FrameResults { values: results.values.rows(&own), log_totals: results.log_totals.rows(&own) };
            let first_frame = slab.start % WINDOW_FRAMES;
            p.run(Kernel::Windows(WindowKernel::Frames(FrameAttention { qkv, globals, y, first_frame })));
            p.run(Kernel::Windows(WindowKernel::Cells(WindowAttention { qkv, globals, grid })));
            self.finish_block(p, layer, hidden, qkv.split_cols::<3>()[0]);
        }

        let merged = p.buffer_like("global_result", self.stack.dtype, globals);
        p.run(Kernel::Windows(WindowKernel::Merge(MergeFrames { x: results, y: merged })));
        // The slabs have reused the buffer for normalised rows, so the global rows take it anew.
        let hidden = self.stack.begin(p, globals, [w]);
        self.finish_block(p, layer, hidden, merged);
    }

    /// The rows' `[q; k; v]`, with q and k normalised. `rope` has a row for each, and global rows have none.
    fn project(&self, p: &mut Tracer, name: &'static str, w: &Layer, hidden: Hidden, rope: Option<Tensor>) -> Tensor {
        let (linear, sequence_rows) = (w.attn.qkv.prepare(p, WEIGHT), hidden.x.shape.rows);
        let qkv = p.buffer(name, self.stack.dtype, sequence_rows, w.attn.qkv.outputs);
        for (rows, chunk) in chunks(p, &[hidden], p.target.chunk_rows) {
            let x = linear.forward_into(p, qkv.rows(&rows), chunk.normed, None);
            p.run(Kernel::QkNormRope(QkNormRope {
                qkv: x,
                weights: None,
                rope: rope.map(|all| all.rows(&rows)),
                tile_means: None,
                first_position: 0,
                sequence_rows,
                heads: self.stack.heads,
                eps: self.stack.norm_eps,
            }));
        }
        qkv
    }

    /// Adds attention's result to the rows, and then the MLP's.
    fn finish_block(&self, p: &mut Tracer, (w, scales): &ScaledLayer, hidden: Hidden, attended: Tensor) {
        add_attention(p, &self.stack, w, &[hidden], Attended { values: attended, coarse: None }, *scales);
        mlp_half(p, &self.stack, &w.mlp, &[hidden], scales[1], None);
    }

    /// Sends out the pixels of these latent frames.
    fn emit_frames(&self, p: &mut Tracer, stream: Stream, latents: Range<u32>) {
        let (w, &Request { width, height, .. }) = (&self.ends, self.request);
        let padding_of = |latent| if latent % CHUNK_LATENTS == 0 { PADDING_FRAMES } else { 0 };
        for (latent, first_frame) in p.repeat_by_kind(latents, padding_of) {
            let x = stream.cells.row_block(latent, self.frame_cells());
            let normed = w.norm.apply(p, "output_normed", self.stack.dtype, x);
            let tiles = p.buffer("tiles", self.stack.dtype, x.shape.rows, w.project.weight.outputs);
            w.project.weight.multiply(p, tiles, normed);
            // The smallest frame has four cells, and a probe needs eight rows.
            probe(p, tiles.reshape(2 * x.shape.rows));

            let geometry = StitchGeometry {
                first_frame,
                height,
                tiles_across: 1,
                rows_per_tile: x.shape.rows,
                patches_down: height / LATENT_PIXELS,
                patches_across: width / LATENT_PIXELS,
                patch_pixels: LATENT_PIXELS,
                patch_frames: LATENT_FRAMES,
                pixel_mean: PIXEL_MEAN,
                pixel_std: PIXEL_STD,
            };
            let y = p.buffer("frames", U8, (LATENT_FRAMES - first_frame) * height, 3 * width);
            p.run(Kernel::Stitch(Stitch { tiles, bias: w.project.bias, axes: None, carry: None, y, geometry }));
            p.push(Op::Download(Output::Frames, y));
        }
    }
}
