//! Convolutions over frames, and the pixel shuffle. These are the references for `kernels/convolution.cu`.

use super::memory::{Matrix, Workspace};
use super::rows::combine;
use super::simd::{LANES, accumulate};
use h3run_plan::{ConvWindow, Convolve, PaddingMode, PixelShuffle};

/// Output pixels lie across the vector lanes, and the window is summed one tap at a time.
pub fn convolve(kernel: Convolve<Matrix>, workspace: &Workspace) {
    let Convolve { x, earlier, weight, bias, residual, y, window, has_relu } = kernel;
    let (channels, outputs, taps) = (x.cols(), y.cols(), window.taps as usize);
    y.for_each_tile([LANES, outputs], |[first, _], mut tile| {
        workspace.with_scratch(|scratch| {
            let (inputs, sums) = scratch[..channels + outputs].split_at_mut(channels);
            sums.fill([0.0; LANES]);
            for tap in 0..weight.cols() / channels {
                let frame_row = tap / (taps * taps) * x.rows();
                let earlier = earlier.as_ref().filter(|earlier| frame_row < earlier.rows());
                inputs.fill([0.0; LANES]);
                for lane in 0..tile.rows() {
                    let Some(pixel) = source_pixel(window, first + lane, [tap / taps % taps, tap % taps]) else {
                        continue;
                    };
                    let values = earlier.map_or_else(|| x.row(pixel), |earlier| earlier.row(frame_row + pixel));
                    inputs.iter_mut().zip(values).for_each(|(lanes, &value)| lanes[lane] = value);
                }
                for (output, sum) in sums.chunks_mut(1).enumerate() {
                    accumulate(sum, &weight.row(output)[tap * channels..][..channels], [0, 1], inputs);
                }
            }
            for lane in 0..tile.rows() {
                let y = tile.row_mut::<f32>(lane);
                y.iter_mut().zip(&*sums).for_each(|(y, sum)| *y = sum[lane]);
                combine(y, &bias, 0, |y, bias| y + bias);
                combine(y, &residual, first + lane, |y, residual| y + residual);
                y.iter_mut().filter(|y| has_relu && **y < 0.0).for_each(|y| *y = 0.0);
            }
        });
    });
}

/// The input pixel under one tap of an output pixel's window, or `None` where that is a padding of zeros.
fn source_pixel(window: ConvWindow, pixel: usize, [tap_down, tap_across]: [usize; 2]) -> Option<usize> {
    let along = |position: usize, tap: usize, stored_size: u32| {
        let (padded, padding) = (position * window.stride as usize + tap, window.padding as usize);
        let last = (stored_size << window.upsample_log2) as usize - 1;
        let enlarged = match window.padding_mode {
            PaddingMode::Zeros => padded.checked_sub(padding).filter(|&position| position <= last)?,
            PaddingMode::Reflect => last - last.abs_diff(padded.abs_diff(padding)),
        };
        Some(enlarged >> window.upsample_log2)
    };
    let output_width = window.output_size()[1] as usize;
    let down = along(pixel / output_width, tap_down, window.height)?;
    Some(down * window.width as usize + along(pixel % output_width, tap_across, window.width)?)
}

pub fn pixel_shuffle(PixelShuffle { x, y }: PixelShuffle<Matrix>) {
    let source_width = y.cols() / 6;
    y.for_each_row(|row, y: &mut [u8]| {
        for (col, rgb) in y.chunks_mut(3).enumerate() {
            let levels = x.row(row / 2 * source_width + col / 2)[row % 2 * 2 + col % 2..].iter().step_by(4);
            rgb.iter_mut().zip(levels).for_each(|(byte, level)| *byte = (level * 255.0).round_ties_even() as u8);
        }
    });
}
