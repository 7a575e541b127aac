//! The audio decoder: BigVGAN in f32. Rows are samples, the left channel's and then the right's.

use super::affine::{Affine, denormalise};
use super::conv1d::Conv;
use crate::Component::AudioVae;
use crate::DType::F32;
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{
    AUDIO_CHANNELS, ActivationFn, AudioDims, Downsample, Elementwise, Input, Kernel, Modality, Op, Output, Tensor,
    UpsampleSnake,
};

/// The taps of the first and the last convolution. BigVGAN fixes this and `FILTER_TAPS` in code, not in its
/// configuration.
const END_TAPS: u32 = 7;
const FILTER_TAPS: u32 = 12;

pub fn decode(p: &mut Tracer, dims: &AudioDims, latents: Tensor) {
    let statistics = p.upload("statistics", Input::AudioStatistics, F32, 2, dims.latent_channels);
    let denormalised = denormalise(p, latents, statistics);
    let first = p.declare(AudioVae, "", |w| {
        let proj_in = Affine::new(w, F32, "dec_in_proj", &[dims.latent_dim, dims.latent_channels, 1]);
        (proj_in, Conv::new(w, "decoder.conv_pre", [dims.decoder_dim, dims.latent_dim, END_TAPS], 1))
    });
    let mut x = p.with(&first, |p, (proj_in, conv)| {
        let projected = proj_in.apply(p, "signal", denormalised);
        conv.apply(p, "mean", projected, F32)
    });

    for level in 0..dims.decoder_rates.len() {
        x = upsample(p, dims, level, x);
    }

    let last = p.declare(AudioVae, "decoder.", |w| {
        let conv = Conv::unbiased(w, "conv_post", [1, x.shape.cols, END_TAPS], 1);
        (SmoothSnake::new(w, "activation_post", x.shape.cols), conv)
    });
    let raw = p.with(&last, |p, (snake, conv)| {
        let activated = snake.apply(p, x);
        conv.apply(p, "inner", activated, F32)
    });
    p.push(Op::Download(Output::Probes(Modality::Audio), raw));
    let audio = p.buffer_like("signal", F32, raw);
    p.elementwise(Elementwise { activation: ActivationFn::Clamp, ..Elementwise::copy(raw, audio) });
    p.push(Op::Download(Output::Audio, audio));
}

impl AudioDims {
    /// How many latents away a decoded sample can depend on. A long sound can be decoded in windows that overlap by
    /// this much, with the same result.
    pub fn decoder_reach_latents(&self) -> u32 {
        // Each of the activation's two filters runs at twice the rate, and so reaches a quarter of its taps.
        const SNAKE_REACH: u32 = FILTER_TAPS / 2 + 1;
        let stacks = self.resblock_kernel_sizes.iter().zip(&self.resblock_dilation_sizes);
        let stack_reach = stacks
            .map(|(taps, dilations)| dilations.iter().map(|dilation| taps / 2 * (dilation + 1) + 2 * SNAKE_REACH).sum())
            .fold(0, u32::max);
        let levels = self.decoder_rates.iter().zip(&self.decoder_kernel_sizes).rev();
        let last_reach = SNAKE_REACH + END_TAPS / 2;
        levels.fold(last_reach, |reach, (&rate, taps)| (reach + stack_reach + taps).div_ceil(rate)) + END_TAPS / 2
    }
}

/// Raises the sample rate and halves the channels, then averages residual stacks of several kernel sizes.
fn upsample(p: &mut Tracer, dims: &AudioDims, level: usize, x: Tensor) -> Tensor {
    let (channels, stacks) = (x.shape.cols / 2, dims.resblock_kernel_sizes.len());
    let conv = p.declare(AudioVae, format!("decoder.ups.{level}."), |w| {
        Conv::transposed(w, "0", [x.shape.cols, channels, dims.decoder_kernel_sizes[level]], dims.decoder_rates[level])
    });
    let signal = p.with(&conv, |p, conv| conv.apply(p, "signal", x, F32));

    let mean = p.buffer_like("mean", F32, signal);
    for (stack, &taps) in dims.resblock_kernel_sizes.iter().enumerate() {
        let state = p.copy("state", F32, signal);
        for (unit, &dilation) in dims.resblock_dilation_sizes[stack].iter().enumerate() {
            let halves = p.declare(AudioVae, format!("decoder.resblocks.{}.", level * stacks + stack), |w| {
                [(0, dilation), (1, 1)].map(|(half, dilation)| {
                    let snake = SmoothSnake::new(w, &format!("activations.{}", 2 * unit + half), channels);
                    (snake, Conv::new(w, &format!("convs{}.{unit}", half + 1), [channels, channels, taps], dilation))
                })
            });
            p.with(&halves, |p, halves| {
                let branch = halves.iter().fold(state, |x, (snake, conv)| {
                    let activated = snake.apply(p, x);
                    conv.apply(p, "inner", activated, F32)
                });
                p.elementwise(Elementwise::add(branch, state));
            });
        }
        let factor = 1.0 / stacks as f32;
        p.elementwise(Elementwise { factor, accumulate: stack > 0, ..Elementwise::copy(state, mean) });
    }
    mean
}

/// A periodic activation, applied at twice the sample rate so that it does not alias.
struct SmoothSnake {
    up_filter: Tensor,
    alpha: Tensor,
    beta: Tensor,
    down_filter: Tensor,
}

impl SmoothSnake {
    fn new(w: &mut GroupBuilder, name: &str, channels: u32) -> Self {
        Self {
            up_filter: w.matrix(F32, &format!("{name}.upsample.filter"), &[1, 1, FILTER_TAPS]),
            alpha: w.vector(&format!("{name}.act.alpha"), channels),
            beta: w.vector(&format!("{name}.act.beta"), channels),
            down_filter: w.matrix(F32, &format!("{name}.downsample.lowpass.filter"), &[1, 1, FILTER_TAPS]),
        }
    }

    fn apply(&self, p: &mut Tracer, x: Tensor) -> Tensor {
        let (Self { up_filter, alpha, beta, down_filter }, sequences) = (self, AUDIO_CHANNELS);
        let doubled = p.buffer("doubled", F32, 2 * x.shape.rows, x.shape.cols);
        let (filter, alpha, beta) = (*up_filter, *alpha, *beta);
        p.run(Kernel::UpsampleSnake(UpsampleSnake { x, filter, alpha, beta, y: doubled, sequences }));
        let y = p.buffer_like("activated", F32, x);
        p.run(Kernel::Downsample(Downsample { x: doubled, filter: *down_filter, y, sequences }));
        y
    }
}
