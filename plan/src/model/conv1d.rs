//! The audio VAE's weight-normalised convolution, computed as im2col and a matmul.
//!
//! Rows are samples, the left channel's and then the right's.

use crate::DType::{self, F32};
use crate::trace::Tracer;
use crate::weights::GroupBuilder;
use crate::{AUDIO_CHANNELS, Kernel, Tensor, Unfold, WeightNorm, Window};

pub struct Conv {
    direction: Tensor,
    gain: Option<Tensor>,
    bias: Option<Tensor>,
    window: Window,
    transposed: bool,
}

impl Conv {
    /// A convolution with no bias, whose output is as long as its input. `shape` is `[outputs, inputs, taps]`.
    pub fn unbiased(w: &mut GroupBuilder, name: &str, shape @ [_, _, taps]: [u32; 3], dilation: u32) -> Self {
        let is_folded = w.variant.is_audio_norm_folded;
        let direction = w.matrix(F32, &format!("{name}.{}", if is_folded { "weight" } else { "weight_v" }), &shape);
        let gain = (!is_folded).then(|| w.matrix(F32, &format!("{name}.weight_g"), &[shape[0], 1, 1]));
        let window =
            Window { taps, first: -((taps / 2 * dilation) as i32), step: dilation as i32, upsample: 1, stride: 1 };
        Self { direction, gain, bias: None, window, transposed: false }
    }

    pub fn new(w: &mut GroupBuilder, name: &str, shape: [u32; 3], dilation: u32) -> Self {
        Self { bias: Some(w.vector(&format!("{name}.bias"), shape[0])), ..Self::unbiased(w, name, shape, dilation) }
    }

    /// Divides the sample rate by `stride`.
    pub fn strided(w: &mut GroupBuilder, name: &str, shape: [u32; 3], stride: u32) -> Self {
        let conv = Self::new(w, name, shape, 1);
        Self { window: Window { first: -(stride.div_ceil(2) as i32), stride, ..conv.window }, ..conv }
    }

    /// A transposed convolution, as one that walks backwards over an input with zeros between its samples.
    pub fn transposed(w: &mut GroupBuilder, name: &str, shape @ [_, outputs, taps]: [u32; 3], rate: u32) -> Self {
        let window = Window { taps, first: ((taps - rate) / 2) as i32, step: -1, upsample: rate, stride: 1 };
        let bias = Some(w.vector(&format!("{name}.bias"), outputs));
        Self { bias, window, transposed: true, ..Self::unbiased(w, name, shape, 1) }
    }

    /// Records the convolution as a matmul whose inputs have the type `operands`. The result is f32.
    pub fn apply(&self, p: &mut Tracer, name: &'static str, x: Tensor, operands: DType) -> Tensor {
        let Self { direction, gain, window, .. } = *self;
        let rows = x.shape.rows * window.upsample / window.stride;
        let unfolded = p.buffer("unfolded", operands, rows, x.shape.cols * window.taps);
        p.run(Kernel::Unfold(Unfold { x, y: unfolded, sequences: AUDIO_CHANNELS, window }));

        let outputs = (direction.shape.elements() / u64::from(unfolded.shape.cols)) as u32;
        let weight = p.buffer("weight", operands, outputs, unfolded.shape.cols);
        let transpose_taps = self.transposed.then_some(window.taps);
        p.run(Kernel::WeightNorm(WeightNorm { direction, gain, y: weight, transpose_taps }));

        let y = p.buffer(name, F32, rows, outputs);
        p.matmul_into(y, unfolded, weight);
        self.bias.map_or(y, |bias| p.add_bias(y, bias))
    }
}
