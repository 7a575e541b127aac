//! The latent upscaler: a 3D CNN with a bilinear resize in the middle. Rows are `[frame, y, x]`, and columns are channels.
//!
//! Its group norms span all the frames, so a whole clip's activations are kept, in two buffers. A convolution runs in
//! slabs of frames, which bounds the time of a launch and changes no value.

use super::affine::{Affine, rescale};
use crate::ActivationFn::{Identity, Silu};
use crate::Component::Upscaler;
use crate::DType::{self, F16, F32, I32};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    ConvWindow, Convolve, Elementwise, Gather, GroupNorm, Input, Interpolate, Kernel, LATENT_PIXELS, Modality, Model,
    Op, Output, PaddingMode, PatchMoments, Request, SamplerState, Tensor, Transpose, UpscalerTable,
};

/// The blocks before the resize, and those after it. Every third is temporal, from the second on.
const BLOCKS: u32 = 18;
const EMBEDDING_WIDTH: u32 = 64;
pub(crate) const NORM_GROUPS: u32 = 32;
const NORM_EPS: f32 = 1e-5;
const TEMPORAL_TAPS: u32 = 5;
/// The pixels of a slab, as a multiple of [`Target::chunk_rows`](crate::Target::chunk_rows). That is about 4 TFLOP.
const SLAB_CHUNKS: u32 = 32;

/// The activations of a whole clip.
#[derive(Clone, Copy)]
struct Volume {
    values: Tensor,
    height: u32,
    width: u32,
    /// See [`Convolve::moments`].
    moments: Option<Tensor>,
}

#[derive(Clone, Copy)]
struct Conv3d {
    /// `[outputs, frame, y, x, inputs]`, as [`Convolve`] takes it.
    weight: Tensor,
    bias: Tensor,
    /// The window's frames, and its height and width.
    taps: [u32; 2],
}

struct Network {
    dtype: DType,
    channels: u32,
    /// `silu(embed(growth))`, which modulates every residual block.
    embedding: Tensor,
    /// The name of the buffer that holds the residual stream, and that of the other.
    buffers: [&'static str; 2],
}

/// Enlarges latents of the canvas `from` to that of `request`, and sends out their rows.
pub fn enlarge(p: &mut Tracer, model: &Model, request: &Request, from: [u32; 2]) {
    let (latent_channels, frames) = (model.vae.latent_channels, request.latent_frames());
    let channels = p.variant.upscaler_channels.expect("only a model with an upscaler enlarges");
    let growth = [0, 1].map(|axis| request.canvas()[axis] as f32 / from[axis] as f32).iter().sum::<f32>() / 2.0 - 1.0;
    let (dtype, embedding) = (p.target.float(F16), embed(p, growth));
    let mut network = Network { dtype, channels, embedding, buffers: ["state", "other_state"] };

    let small = Request::of_size(from, request.frames);
    let rows = SamplerState::Latents(Modality::Video).upload(p, &model.transformer, &small);
    let cells = p.buffer("cells", F32, rows.shape.elements() as u32 / latent_channels, latent_channels);
    reorder_frames(p, UpscalerTable::CellsFromRows, frames, rows, cells);
    // The network was trained on latents that were normalised a second time.
    let normalisation = p.upload("normalisation", Input::VideoNormalisation, F32, 2, latent_channels);
    let input = p.buffer_like("input", dtype, cells);
    let [width, height] = from.map(|side| side / LATENT_PIXELS);
    let input = Volume { values: rescale(p, input, cells, normalisation), height, width, moments: None };

    let x = network.conv_in(p, input);
    let x = network.blocks(p, "in_blocks", x);
    let x = network.resize(p, x, request.canvas());
    let x = network.blocks(p, "out_blocks", x);
    let x = network.conv_out(p, x, latent_channels);

    let statistics = p.upload("statistics", Input::VideoStatistics, F32, 2, latent_channels);
    let cells = p.buffer_like("cells", F32, x);
    rescale(p, cells, x, statistics);
    let rows = p.buffer("rows", F32, request.video_rows(), model.transformer.patch_width());
    reorder_frames(p, UpscalerTable::RowsFromCells, frames, cells, rows);
    p.push(Op::Download(Output::Encoded(Modality::Video), rows));
}

/// Gathers each frame of `y` from the same frame of `x`.
fn reorder_frames(p: &mut Tracer, table: UpscalerTable, frames: u32, x: Tensor, y: Tensor) {
    let [x_rows, y_rows] = [x, y].map(|all| all.shape.rows / frames);
    let indices = p.upload("frame_indices", Input::Upscaler(table), I32, y_rows, y.shape.cols);
    for frame in p.repeat(0..frames) {
        p.run(Kernel::Gather(Gather { x: x.row_block(frame, x_rows), indices, y: y.row_block(frame, y_rows) }));
    }
}

fn embed(p: &mut Tracer, growth: f32) -> Tensor {
    let weights = p.declare(Upscaler, "embed.", |w| {
        let first = (w.matrix(F32, "0.weight", &[EMBEDDING_WIDTH, 1]).reshape(1), w.vector("0.bias", EMBEDDING_WIDTH));
        (first, Affine::new(w, F32, "2", &[EMBEDDING_WIDTH; 2]))
    });
    p.with(&weights, |p, &((weight, bias), ref second)| {
        let [scaled, inner, embedding] =
            ["growth", "embedding_inner", "embedding"].map(|name| p.buffer(name, F32, 1, EMBEDDING_WIDTH));
        p.elementwise(Elementwise { factor: growth, ..Elementwise::copy(weight, scaled) });
        p.elementwise(Elementwise { bias: Some(bias), activation: Silu, ..Elementwise::copy(scaled, inner) });
        second.apply_into(p, embedding, inner, Silu)
    })
}

impl Network {
    fn conv_in(&self, p: &mut Tracer, input: Volume) -> Volume {
        let shape = [self.channels, input.values.shape.cols];
        let weights = p.declare(Upscaler, "", |w| Conv3d::stored(w, self.dtype, "conv_in", shape));
        p.with(&weights, |p, conv| {
            let y = p.buffer(self.buffers[0], self.dtype, input.values.shape.rows, self.channels);
            conv.reordered(p).apply(p, input, None, y, Skip::None)
        })
    }

    fn blocks(&mut self, p: &mut Tracer, list: &str, mut x: Volume) -> Volume {
        for index in 0..BLOCKS {
            let prefix = format!("{list}.{index}.");
            x = if index % 3 == 1 { self.temporal_block(p, prefix, x) } else { self.residual_block(p, prefix, x) };
        }
        x
    }

    fn residual_block(&self, p: &mut Tracer, prefix: String, x: Volume) -> Volume {
        let (dtype, channels) = (self.dtype, self.channels);
        let weights = p.declare(Upscaler, prefix, |w| {
            let norms = ["in_layers.0", "out_norm"].map(|name| norm(w, name, channels));
            let convs = ["in_layers.2", "out_layers.2"].map(|name| Conv3d::stored(w, dtype, name, [channels; 2]));
            (norms, convs, Affine::new(w, F32, "emb_layers.1", &[2 * channels, EMBEDDING_WIDTH]))
        });
        p.with(&weights, |p, ([first_norm, second_norm], [first, second], modulation)| {
            let (normed, inner) = (group_norm(p, x, *first_norm), p.buffer_like(self.buffers[1], dtype, x.values));
            let inner = first.reordered(p).apply(p, x, Some(normed), inner, Skip::None);
            let second_norm = modulated(p, *second_norm, modulation, self.embedding);
            let normed = group_norm(p, inner, second_norm);
            second.reordered(p).apply(p, inner, Some(normed), x.values, Skip::InPlace)
        })
    }

    /// A depthwise convolution over time, and then a pointwise one. Nothing lies between them, so they run as one dense
    /// convolution. That adds 4 % to the network's FLOPs, and saves two trips through memory.
    fn temporal_block(&mut self, p: &mut Tracer, prefix: String, x: Volume) -> Volume {
        let (dtype, channels) = (self.dtype, self.channels);
        let weights = p.declare(Upscaler, prefix, |w| {
            let depthwise = w.matrix(F32, "dwconv.weight", &[channels, 1, TEMPORAL_TAPS, 1, 1]).reshape(1);
            let pointwise = w.matrix(F32, "pwconv.weight", &[channels, channels, 1, 1, 1]);
            let biases = ["dwconv.bias", "pwconv.bias"].map(|name| w.vector(name, channels));
            (norm(w, "norm", channels), depthwise, pointwise, biases)
        });
        self.buffers.reverse();
        p.with(&weights, |p, &(norm, depthwise, pointwise, [depthwise_bias, pointwise_bias])| {
            let by_tap = p.buffer_like("depthwise", F32, depthwise);
            p.run(Kernel::Transpose(Transpose { x: depthwise, y: by_tap, run: TEMPORAL_TAPS }));
            let weight = p.buffer("weight", dtype, channels, TEMPORAL_TAPS * channels);
            for tap in 0..TEMPORAL_TAPS {
                let scale = Some(by_tap.col_block(tap, channels));
                p.elementwise(Elementwise { scale, ..Elementwise::copy(pointwise, weight.col_block(tap, channels)) });
            }
            let bias = p.matmul("bias", depthwise_bias, pointwise);
            let conv = Conv3d { weight, bias: p.add_bias(bias, pointwise_bias), taps: [TEMPORAL_TAPS, 1] };
            let (normed, y) = (group_norm(p, x, norm), p.buffer_like(self.buffers[0], dtype, x.values));
            conv.apply(p, x, Some(normed), y, Skip::Input)
        })
    }

    fn resize(&mut self, p: &mut Tracer, x: Volume, canvas: [u32; 2]) -> Volume {
        let [width, height] = canvas.map(|side| side / LATENT_PIXELS);
        let indices = p.upload("resize_sources", Input::Upscaler(UpscalerTable::ResizeSources), I32, height * width, 4);
        let shares = p.upload("resize_shares", Input::Upscaler(UpscalerTable::ResizeShares), F32, height * width, 4);
        self.buffers.reverse();
        let values = p.buffer(self.buffers[0], self.dtype, x.frames() * height * width, self.channels);
        let resized = Volume { values, height, width, moments: None };
        let (window, moments) = (resized.window(1, 0), resized.new_moments(p));
        for frame in p.repeat(0..x.frames()) {
            let (table, y) = (x.values.row_block(frame, x.pixels()), values.row_block(frame, resized.pixels()));
            p.run(Kernel::Interpolate(Interpolate { table, indices, shares, y }));
            let moments = moments.row_block(frame, resized.patches());
            p.run(Kernel::PatchMoments(PatchMoments { x: y, moments, window }));
        }
        Volume { moments: Some(moments), ..resized }
    }

    fn conv_out(&self, p: &mut Tracer, x: Volume, outputs: u32) -> Tensor {
        let weights = p.declare(Upscaler, "", |w| {
            (norm(w, "norm_out", self.channels), Conv3d::stored(w, self.dtype, "conv_out", [outputs, self.channels]))
        });
        p.with(&weights, |p, (norm, conv)| {
            let (normed, y) = (group_norm(p, x, *norm), p.buffer("output", F32, x.values.shape.rows, outputs));
            conv.reordered(p).apply(p, x, Some(normed), y, Skip::None).values
        })
    }
}

/// A norm's weight and its bias, as two rows.
fn norm(w: &mut GroupBuilder, name: &str, channels: u32) -> Tensor {
    w.vectors(&[format!("{name}.weight"), format!("{name}.bias")], channels)
}

/// The weight and the bias of a norm whose result is then scaled and shifted by the embedding.
fn modulated(p: &mut Tracer, norm: Tensor, modulation: &Affine, embedding: Tensor) -> Tensor {
    let both = p.buffer("modulation", F32, 1, 2 * norm.shape.cols);
    let [scale, shift] = modulation.apply_into(p, both, embedding, Identity).split_cols();
    let y = p.buffer_like("modulated_norm", F32, norm);
    p.elementwise(Elementwise { scale: Some(scale), bias: Some(norm), ..Elementwise::copy(norm, y) });
    p.elementwise(Elementwise::add(shift, y.row(1)));
    y
}

/// The factors with which the next convolution normalises `x`. They are the same for every frame.
fn group_norm(p: &mut Tracer, x: Volume, affine: Tensor) -> Tensor {
    let moments = x.moments.expect("only the network's input has no moments");
    let (y, pixels) = (p.buffer("norm_factors", F32, 1, moments.shape.cols), x.values.shape.rows);
    p.run(Kernel::GroupNorm(GroupNorm { moments, affine, y, pixels, groups: NORM_GROUPS, eps: NORM_EPS }));
    y
}

/// What a convolution's result is added to.
#[derive(Clone, Copy, PartialEq)]
enum Skip {
    None,
    /// What its destination holds already.
    InPlace,
    /// Its own input, before the norm.
    Input,
}

impl Conv3d {
    /// A 3x3x3 convolution in the order of the file, which [`Self::reordered`] must change.
    fn stored(w: &mut GroupBuilder, dtype: DType, name: &str, [outputs, inputs]: [u32; 2]) -> Self {
        let weight = w.matrix(dtype, &format!("{name}.weight"), &[outputs, inputs, 3, 3, 3]);
        Self { weight, bias: w.vector(&format!("{name}.bias"), outputs), taps: [3, 3] }
    }

    fn reordered(self, p: &mut Tracer) -> Self {
        let weight = p.buffer_like("weight", self.weight.shape.dtype, self.weight);
        p.run(Kernel::Transpose(Transpose { x: self.weight, y: weight, run: self.taps[0] * self.taps[1].pow(2) }));
        Self { weight, ..self }
    }

    /// Convolves `x` into `y`. The window is centred on each frame, and sees zeros before and after the clip.
    fn apply(self, p: &mut Tracer, x: Volume, norm: Option<Tensor>, y: Tensor, skip: Skip) -> Volume {
        let (result, reach) = (Volume { values: y, ..x }, self.taps[0] / 2);
        let moments = result.new_moments(p);
        for slab in p.chunks_of(x.frames(), (SLAB_CHUNKS * p.target.chunk_rows / x.pixels()).max(1)) {
            let read = slab.start.saturating_sub(reach)..x.frames().min(slab.end + reach);
            let window = x.window(self.taps[1], slab.start - read.start + reach);
            let of_slab = |all: Tensor, rows: u32| all.rows(&(slab.start * rows..slab.end * rows));
            let input = x.values.rows(&(read.start * x.pixels()..read.end * x.pixels()));
            p.run(Kernel::Convolve(Convolve {
                norm: norm.map(|factors| factors.broadcast(read.len() as u32)),
                bias: Some(self.bias),
                residual: (skip == Skip::Input).then(|| of_slab(x.values, x.pixels())),
                moments: Some(of_slab(moments, x.patches())),
                accumulate: skip == Skip::InPlace,
                ..Convolve::new(input, self.weight, of_slab(y, x.pixels()), window)
            }));
        }
        Volume { moments: Some(moments), ..result }
    }
}

impl Volume {
    fn pixels(self) -> u32 {
        self.height * self.width
    }

    fn frames(self) -> u32 {
        self.values.shape.rows / self.pixels()
    }

    /// The patches of one frame.
    fn patches(self) -> u32 {
        self.window(1, 0).patches().iter().product()
    }

    fn new_moments(self, p: &mut Tracer) -> Tensor {
        p.buffer("patch_moments", F32, self.frames() * self.patches(), 2 * self.values.shape.cols)
    }

    fn window(self, taps: u32, lead_frames: u32) -> ConvWindow {
        ConvWindow {
            height: self.height,
            width: self.width,
            upsample_log2: 0,
            taps,
            stride: 1,
            time_stride: 1,
            lead_frames,
            padding: taps / 2,
            padding_mode: PaddingMode::Zeros,
        }
    }
}
