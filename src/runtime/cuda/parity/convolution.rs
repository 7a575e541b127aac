//! Cases for the implicit-GEMM convolution and its group norm, and for the pixel shuffle.

use super::operands::run_on_cpu;
use super::{Data, Parity, limit_for};
use crate::error::Result;
use h3run_plan::DType::{F16, F32, U8};
use h3run_plan::PaddingMode::{Reflect, Zeros};
use h3run_plan::*;

fn window([height, width]: [u32; 2], taps: u32, [time_stride, stride]: [u32; 2]) -> ConvWindow {
    let padding = if stride == 1 { taps / 2 } else { 0 };
    ConvWindow {
        height,
        width,
        upsample_log2: 0,
        taps,
        stride,
        time_stride,
        lead_frames: 0,
        padding,
        padding_mode: Reflect,
    }
}

/// Convolutions as in the light decoder: one frame, with the frames before it apart.
pub fn convolve(t: &mut Parity) -> Result {
    for (size, taps, upsample_log2, [frames, inputs, outputs], has_extras) in [
        ([2, 2], 3, 0, [1, 24, 256], false),
        ([9, 17], 3, 0, [2, 64, 64], true),
        ([5, 9], 3, 1, [1, 40, 12], true),
        ([3, 5], 1, 0, [1, 8, 130], false),
    ] {
        let window = ConvWindow { upsample_log2, padding_mode: Zeros, ..window(size, taps, [1, 1]) };
        let (pixels, size) = (window.height * window.width, [window.output_size().iter().product(), outputs]);
        let x = t.random(F16, [pixels, inputs]).strided(2 * inputs);
        let weight = t.random(F16, [outputs, frames * taps.pow(2) * inputs]);
        let kernel = Convolve {
            earlier: (frames > 1).then(|| t.random(F16, [(frames - 1) * pixels, inputs])),
            bias: has_extras.then(|| t.random(F32, [1, outputs])),
            residual: has_extras.then(|| t.random(F16, size)),
            has_relu: has_extras,
            ..Convolve::new(x, weight, Data::blank(F16, size), window)
        };
        t.check(Kernel::Convolve(kernel))?;
    }
    Ok(())
}

/// Convolutions as in the video encoder: all the frames at once, with a group norm on either side.
pub fn causal(t: &mut Parity) -> Result {
    for (window, [frames, inputs, outputs], [input, output], is_branch) in [
        (window([10, 19], 3, [1, 1]), [4u32, 40, 48], [F16; 2], true),
        (window([2, 2], 3, [1, 1]), [1, 8, 136], [F16; 2], true),
        (window([18, 34], 3, [2, 2]), [5, 16, 72], [F16; 2], false),
        (window([4, 2], 1, [1, 1]), [2, 48, 16], [F16, F32], false),
        (window([10, 19], 3, [1, 1]), [3, 40, 72], [F32; 2], true),
        (window([6, 34], 3, [2, 2]), [3, 8, 24], [F32; 2], false),
        (window([4, 2], 1, [1, 1]), [2, 48, 16], [F32; 2], false),
    ] {
        let (pixels, output_frames) = (window.output_size().iter().product(), frames.div_ceil(window.time_stride));
        let patches = output_frames * window.patches().iter().product::<u32>();
        let x = t.random(input, [frames * window.height * window.width, inputs]);
        let weight = t.random(input, [outputs, window.taps.pow(3) * inputs]);
        let y = t.random(output, [output_frames * pixels, outputs]);
        let kernel = Kernel::Convolve(Convolve {
            norm: is_branch.then(|| t.random(F32, [frames, 2 * inputs])),
            bias: Some(t.random(F32, [1, outputs])),
            moments: Some(Data::blank(F32, [patches, 2 * outputs])),
            accumulate: is_branch,
            ..Convolve::new(x, weight, y, window)
        });
        let moments = Data { values: run_on_cpu(&kernel, 2)?.remove(1), ..Data::blank(F32, [patches, 2 * outputs]) };
        t.check_within(kernel, |dtype| match input {
            // Tensor cores truncate as they add. Leaving out either operand's second part would give about 2e-4.
            F32 => 1.0 / 16384.0,
            // The GPU rounds the normalised input to f16.
            _ if is_branch => 1.0 / 1024.0,
            _ => limit_for(dtype),
        })?;
        let (affine, y) = (t.random(F32, [2, outputs]), Data::blank(F32, [output_frames, 2 * outputs]));
        t.check(Kernel::GroupNorm(GroupNorm { moments, affine, y, pixels, groups: 4, eps: 1e-6 }))?;
    }
    Ok(())
}

/// Convolutions as in the upscaler: a slab of frames, a window that reaches both ways in time, and one norm for all.
pub fn centred(t: &mut Parity) -> Result {
    for (size, [time_taps, taps], lead_frames, [input_frames, frames], channels) in
        [([9, 18], [3, 3], 1, [3, 3], 32), ([4, 6], [3, 3], 2, [4, 2], 72), ([10, 6], [5, 1], 4, [5, 2], 32)]
    {
        let window = ConvWindow { lead_frames, padding_mode: Zeros, ..window(size, taps, [1, 1]) };
        let (pixels, patches) = (window.height * window.width, window.patches().iter().product::<u32>());
        let x = t.random(F16, [input_frames * pixels, channels]);
        let weight = t.random(F16, [channels, time_taps * taps.pow(2) * channels]);
        let kernel = Kernel::Convolve(Convolve {
            norm: Some(t.random(F32, [input_frames, 2 * channels])),
            residual: Some(t.random(F16, [frames * pixels, channels])),
            ..Convolve::new(x, weight, Data::blank(F16, [frames * pixels, channels]), window)
        });
        // The GPU rounds the normalised input to f16.
        t.check_within(kernel, |_| 1.0 / 1024.0)?;

        let (x, moments) = (t.random(F16, [frames * pixels, channels]), [frames * patches, 2 * channels]);
        let kernel = Kernel::PatchMoments(PatchMoments { x, moments: Data::blank(F32, moments), window });
        let moments = Data { values: run_on_cpu(&kernel, 2)?.remove(0), ..Data::blank(F32, moments) };
        t.check(kernel)?;
        let (affine, y) = (t.random(F32, [2, channels]), Data::blank(F32, [1, 2 * channels]));
        t.check(Kernel::GroupNorm(GroupNorm { moments, affine, y, pixels: frames * pixels, groups: 8, eps: 1e-5 }))?;
    }
    Ok(())
}

pub fn pixel_shuffle(t: &mut Parity) -> Result {
    let x = t.random(F16, [5 * 7, 12]);
    t.check(Kernel::PixelShuffle(PixelShuffle { x, y: Data::blank(U8, [10, 14 * 3]) }))
}
