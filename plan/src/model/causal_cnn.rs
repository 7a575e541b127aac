//! The video encoder's network, over one tile. Rows are `[frame, y, x]`, and columns are channels.
//!
//! Each convolution is im2col and a matmul, one output frame at a time. On a GPU the matmul's operands are f16, for the
//! tensor cores, and everything else is f32.

use crate::Component::VideoVae;
use crate::DType::{self, F16, F32};
use crate::trace::Tracer;
use crate::weights::{Declared, GroupBuilder};
use crate::{
    Elementwise, FrameWindow, Gated, GroupNorm, Kernel, MatmulOutput, Residual, Tensor, Transpose, UnfoldFrames,
    VideoDims,
};

/// Red, green and blue are padded to a whole vector.
pub const INPUT_CHANNELS: u32 = 8;

/// Frames of one size.
#[derive(Clone, Copy)]
pub struct Volume {
    pub values: Tensor,
    pub height: u32,
    pub width: u32,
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
    /// In time, and in space.
    strides: [u32; 2],
}

#[derive(Clone, Copy)]
struct Conv3d {
    /// `[outputs, frame, y, x, inputs]`, so that unfolding copies whole vectors and a frame's taps lie together.
    weight: Tensor,
    bias: Tensor,
    taps: u32,
    strides: [u32; 2],
}

struct DownBlock {
    /// Each has two norms and two convolutions, and a shortcut where the width changes.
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
    dtype: DType,
}

fn norm(w: &mut GroupBuilder, name: &str, channels: u32) -> Tensor {
    w.vectors(&[&format!("{name}.weight"), &format!("{name}.bias")], channels)
}

impl CausalCnn {
    /// Every tile uses every weight, so they are reordered once and then stay.
    pub fn load(p: &mut Tracer, dims: &VideoDims) -> Self {
        let (dtype, mut specs) = (p.target.float(F16), Vec::new());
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

    /// From pixels to the means and log-variances of latents.
    pub fn apply(&self, p: &mut Tracer, pixels: Volume) -> Tensor {
        let mut x = self.conv(p, "state", self.first, pixels);
        for DownBlock { resnets, downsample } in &self.levels {
            for &([first_norm, second_norm], [first, second], shortcut) in resnets {
                let activated = self.activate(p, x, first_norm);
                let inner = self.conv(p, "inner", first, activated);
                let activated = self.activate(p, inner, second_norm);
                let branch = self.matmul(p, "inner", self.convs[second], activated).values;
                x = shortcut.map_or(x, |shortcut| self.replace_state(p, shortcut, x));
                let branch = Gated { matmul: MatmulOutput::plain(branch, Some(self.convs[second].bias)), gate: None };
                p.run(Kernel::Residual(Residual { x: x.values, branch, classes: None }));
            }
            x = downsample.map_or(x, |downsample| self.replace_state(p, downsample, x));
        }
        let activated = self.activate(p, x, self.last_norm);
        let inner = self.conv(p, "inner", self.last[0], activated);
        self.conv(p, "state", self.last[1], inner).values
    }

    fn activate(&self, p: &mut Tracer, x: Volume, affine: Tensor) -> Volume {
        let y = p.buffer_like("activated", self.dtype, x.values);
        p.run(Kernel::GroupNorm(GroupNorm {
            x: x.values,
            affine,
            y,
            frames: x.frames(),
            groups: self.groups,
            eps: self.eps,
        }));
        Volume { values: y, ..x }
    }

    fn conv(&self, p: &mut Tracer, name: &'static str, index: usize, x: Volume) -> Volume {
        let y = self.matmul(p, name, self.convs[index], x);
        p.add_bias(y.values, self.convs[index].bias);
        y
    }

    /// A convolution whose result replaces its input in the `state` buffer. The matmul cannot write there while it
    /// reads the input, so it writes to an idle buffer, and the kernel that adds the bias moves the result.
    fn replace_state(&self, p: &mut Tracer, index: usize, x: Volume) -> Volume {
        let y = self.matmul(p, "activated", self.convs[index], x);
        let values = p.buffer_like("state", F32, y.values);
        p.elementwise(Elementwise { bias: Some(self.convs[index].bias), ..Elementwise::copy(y.values, values) });
        Volume { values, ..y }
    }

    /// The convolution without its bias. It is causal, and the taps before the first frame would only multiply zeros,
    /// so they are left out. A single picture then takes a third of the work.
    fn matmul(&self, p: &mut Tracer, name: &'static str, conv: Conv3d, x: Volume) -> Volume {
        let Conv3d { weight, taps, strides: [time_stride, stride], .. } = conv;
        let (frames, height, width) = (x.frames().div_ceil(time_stride), x.height / stride, x.width / stride);
        let window = FrameWindow {
            height: x.height,
            width: x.width,
            taps,
            stride,
            padding: if stride == 1 { taps / 2 } else { 0 },
        };
        let (frame_rows, frame_cols) = (x.height * x.width, weight.shape.cols / taps);
        let y = p.buffer(name, F32, frames * height * width, weight.shape.rows);
        for frame in 0..frames {
            let end = frame * time_stride + 1;
            let seen = taps.min(end);
            let unfolded = p.buffer("unfolded", self.dtype, height * width, seen * frame_cols);
            let x = x.values.rows(&((end - seen) * frame_rows..end * frame_rows));
            p.run(Kernel::UnfoldFrames(UnfoldFrames { x, y: unfolded, window }));
            p.matmul_into(
                y.row_block(frame, height * width),
                unfolded,
                weight.cols(&((taps - seen) * frame_cols..weight.shape.cols)),
            );
        }
        Volume { values: y, height, width }
    }
}
