//! The video encoder's network, over one tile. Rows are `[frame, y, x]`, and columns are channels.
//!
//! Each convolution is one kernel over all the frames, which also does the work of the group norms on either side of
//! it.

use crate::Component::VideoVae;
use crate::DType::{self, F32};
use crate::trace::Tracer;
use crate::weights::{Declared, GroupBuilder};
use crate::{ConvWindow, Convolve, GroupNorm, Kernel, PaddingMode, Tensor, Transpose, VideoDims};

/// The channels of a pixel: red, green and blue, padded to a whole vector.
pub const INPUT_CHANNELS: u32 = 8;

/// Frames of one size.
#[derive(Clone, Copy)]
pub struct Volume {
    pub values: Tensor,
    pub height: u32,
    pub width: u32,
    /// See [`Convolve::moments`].
    pub moments: Option<Tensor>,
}

impl Volume {
    fn frames(self) -> u32 {
        self.values.shape.rows / (self.height * self.width)
    }
}

/// A convolution as the checkpoint has it: `[outputs, inputs, taps, taps, taps]`.
struct ConvSpec {
    name: String,
    shape: [u32; 3],
    /// The stride in time, and in space.
    strides: [u32; 2],
}

#[derive(Clone, Copy)]
struct Conv3d {
    /// `[outputs, frame, y, x, inputs]`, as [`Convolve`] takes it.
    weight: Tensor,
    bias: Tensor,
    taps: u32,
    strides: [u32; 2],
}

struct DownBlock {
    /// The residual blocks. Each has two norms and two convolutions, and a shortcut where the width changes.
    resnets: Vec<([Tensor; 2], [usize; 2], Option<usize>)>,
    downsample: Option<usize>,
}

pub struct CausalCnn {
    convs: Vec<Conv3d>,
    first: usize,
    levels: Vec<DownBlock>,
    last_norm: Tensor,
    last: [usize; 2],
    groups: u32,
    eps: f32,
    /// The type of the frames and the weights.
    pub dtype: DType,
}

fn norm(w: &mut GroupBuilder, name: &str, channels: u32) -> Tensor {
    w.vectors(&[&format!("{name}.weight"), &format!("{name}.bias")], channels)
}

impl CausalCnn {
    /// Loads the weights and reorders them, once, since every tile uses all of them.
    pub fn load(p: &mut Tracer, dims: &VideoDims, dtype: DType) -> Self {
        let mut specs = Vec::new();
        let vectors = p.declare(VideoVae, "", |w| {
            let network = Self::describe(w, dims, dtype, &mut specs);
            (network, Vec::from_iter(specs.iter().map(|spec| w.vector(&format!("{}.bias", spec.name), spec.shape[0]))))
        });
        let (mut network, biases) = p.keep(vectors);

        let size = |&ConvSpec { shape: [outputs, inputs, taps], .. }: &ConvSpec| {
            outputs * taps.pow(3) * inputs.next_multiple_of(INPUT_CHANNELS)
        };
        let (all, mut start) = (p.buffer("weights", dtype, 1, specs.iter().map(size).sum()), 0);
        for (spec @ &ConvSpec { shape: [outputs, inputs, taps], strides, .. }, bias) in specs.iter().zip(biases) {
            let stored: Declared<Tensor> = p.declare(VideoVae, "", |w| {
                w.matrix(dtype, &format!("{}.weight", spec.name), &[outputs, inputs, taps, taps, taps])
            });
            let weight = all.cols(&(start..start + size(spec))).reshape(outputs);
            p.with(&stored, |p, &x| p.run(Kernel::Transpose(Transpose { x, y: weight, run: taps.pow(3) })));
            network.convs.push(Conv3d { weight, bias, taps, strides });
            start += size(spec);
        }
        network
    }

    /// Declares the norms and lists the convolutions in `specs`. The result refers to each convolution by its index.
    fn describe(w: &mut GroupBuilder, dims: &VideoDims, dtype: DType, specs: &mut Vec<ConvSpec>) -> Self {
        let mut conv = |name: String, shape, strides| {
            specs.push(ConvSpec { name, shape, strides });
            specs.len() - 1
        };
        let (encoder, moments) = (&dims.encoder, 2 * dims.latent_channels);
        let mut inputs = encoder.block_out_channels[0];
        let first = conv("encoder.conv_in".into(), [inputs, 3, 3], [1, 1]);
        let levels = Vec::from_iter(encoder.block_out_channels.iter().enumerate().map(|(level, &outputs)| {
            let resnets = Vec::from_iter((0..encoder.layers_per_block).map(|index| {
                let name = |part: &str| format!("encoder.down_blocks.{level}.resnets.{index}.{part}");
                let inputs = std::mem::replace(&mut inputs, outputs);
                let norms = [norm(w, &name("norm1"), inputs), norm(w, &name("norm2"), outputs)];
                let convs = [("conv1", inputs), ("conv2", outputs)]
                    .map(|(part, inputs)| conv(name(part), [outputs, inputs, 3], [1, 1]));
                (norms, convs, (inputs != outputs).then(|| conv(name("conv_shortcut"), [outputs, inputs, 1], [1, 1])))
            }));
            let strides = [dims.temporal_downsample_factors[level], dims.spatial_downsample_factors[level]];
            let name = format!("encoder.down_blocks.{level}.downsamplers.0.conv");
            DownBlock { resnets, downsample: (strides != [1, 1]).then(|| conv(name, [outputs, outputs, 3], strides)) }
        }));
        let last = [
            conv("encoder.conv_out".into(), [moments, inputs, 3], [1, 1]),
            conv("quant_conv".into(), [moments, moments, 1], [1, 1]),
        ];
        let last_norm = norm(w, "encoder.norm_out", inputs);
        Self {
            convs: Vec::new(),
            first,
            levels,
            last_norm,
            last,
            groups: encoder.norm_num_groups,
            eps: encoder.norm_eps,
            dtype,
        }
    }

    /// Turns pixels into the means and log-variances of latents.
    pub fn apply(&self, p: &mut Tracer, pixels: Volume) -> Tensor {
        // A convolution cannot write over its input, so the residual stream moves between two buffers.
        let [mut state, mut spare] = ["state", "other_state"];
        let mut x = self.conv(p, self.first, pixels, None, Destination::New(state));
        let mut replace = |p: &mut Tracer, index, x| {
            (state, spare) = (spare, state);
            self.conv(p, index, x, None, Destination::New(state))
        };
        for DownBlock { resnets, downsample } in &self.levels {
            for &([first_norm, second_norm], [first, second], shortcut) in resnets {
                let normed = self.group_norm(p, x, first_norm);
                let skipped = shortcut.map_or(x, |shortcut| replace(p, shortcut, x));
                let inner = self.conv(p, first, x, Some(normed), Destination::New("inner"));
                let normed = self.group_norm(p, inner, second_norm);
                x = self.conv(p, second, inner, Some(normed), Destination::AddedTo(skipped.values));
            }
            x = downsample.map_or(x, |downsample| replace(p, downsample, x));
        }
        let normed = self.group_norm(p, x, self.last_norm);
        let inner = self.conv(p, self.last[0], x, Some(normed), Destination::New("inner"));
        self.conv(p, self.last[1], inner, None, Destination::Latents).values
    }

    /// The factors with which the next convolution normalises `x`.
    fn group_norm(&self, p: &mut Tracer, x: Volume, affine: Tensor) -> Tensor {
        let moments = x.moments.expect("a norm follows a convolution");
        let y = p.buffer("norm_factors", F32, x.frames(), moments.shape.cols);
        let Self { groups, eps, .. } = *self;
        p.run(Kernel::GroupNorm(GroupNorm { moments, affine, y, pixels: x.height * x.width, groups, eps }));
        y
    }

    fn conv(&self, p: &mut Tracer, index: usize, x: Volume, norm: Option<Tensor>, to: Destination) -> Volume {
        let Conv3d { weight, bias, taps, strides: [time_stride, stride] } = self.convs[index];
        let window = ConvWindow {
            height: x.height,
            width: x.width,
            upsample_log2: 0,
            taps,
            stride,
            time_stride,
            lead_frames: 0,
            padding: if stride == 1 { taps / 2 } else { 0 },
            padding_mode: PaddingMode::Reflect,
        };
        let (frames, [height, width], outputs) =
            (x.frames().div_ceil(time_stride), window.output_size(), weight.shape.rows);
        let (y, accumulate) = match to {
            Destination::New(name) => (p.buffer(name, self.dtype, frames * height * width, outputs), false),
            Destination::AddedTo(y) => (y, true),
            Destination::Latents => (p.buffer("encoded", F32, frames * height * width, outputs), false),
        };
        // No norm follows a 1x1 convolution.
        let patches = frames * window.patches().iter().product::<u32>();
        let moments = (taps > 1).then(|| p.buffer("patch_moments", F32, patches, 2 * outputs));
        let plain = Convolve::new(x.values, weight, y, window);
        p.run(Kernel::Convolve(Convolve { norm, bias: Some(bias), moments, accumulate, ..plain }));
        Volume { values: y, height, width, moments }
    }
}

/// Where a convolution's result goes.
enum Destination {
    /// Into the buffer of this name.
    New(&'static str),
    AddedTo(Tensor),
    /// Into the network's result, which is f32.
    Latents,
}
