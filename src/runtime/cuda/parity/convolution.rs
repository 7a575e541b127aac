//! Cases for the implicit-GEMM convolution, and for the pixel shuffle.

use super::{Data, Parity};
use crate::error::Result;
use h3run_plan::DType::{F16, F32, U8};
use h3run_plan::PaddingMode::{Reflect, Zeros};
use h3run_plan::*;

pub fn convolve(t: &mut Parity) -> Result {
    let window = |[height, width]: [u32; 2], taps, upsample_log2, stride, padding_mode| {
        let padding = if stride == 1 { taps / 2 } else { 0 };
        ConvWindow { height, width, upsample_log2, taps, stride, padding, padding_mode }
    };
    for (window, [frames, inputs, outputs], output, has_extras) in [
        // As in the light decoder.
        (window([2, 2], 3, 0, 1, Zeros), [1, 24, 256], F16, false),
        (window([9, 15], 3, 0, 1, Zeros), [2, 64, 64], F16, true),
        (window([5, 7], 3, 1, 1, Zeros), [1, 40, 12], F16, true),
        (window([3, 5], 1, 0, 1, Zeros), [1, 8, 130], F16, false),
        // As in a causal encoder.
        (window([6, 5], 3, 0, 1, Reflect), [3, 8, 48], F32, true),
        (window([8, 6], 3, 0, 2, Reflect), [2, 16, 72], F32, false),
    ] {
        let (pixels, size) = (window.height * window.width, [window.output_size().iter().product(), outputs]);
        let kernel = Convolve {
            x: t.random(F16, [pixels, inputs]).strided(2 * inputs),
            earlier: (frames > 1).then(|| t.random(F16, [(frames - 1) * pixels, inputs])),
            weight: t.random(F16, [outputs, frames * window.taps.pow(2) * inputs]),
            bias: has_extras.then(|| t.random(F32, [1, outputs])),
            residual: has_extras.then(|| t.random(output, size)),
            y: Data::blank(output, size),
            window,
            has_relu: has_extras,
        };
        t.check(Kernel::Convolve(kernel))?;
    }
    Ok(())
}

pub fn pixel_shuffle(t: &mut Parity) -> Result {
    let x = t.random(F16, [5 * 7, 12]);
    t.check(Kernel::PixelShuffle(PixelShuffle { x, y: Data::blank(U8, [10, 14 * 3]) }))
}
