//! Convolutions over frames, their group norm, and the pixel shuffle. These are the references for
//! `kernels/convolution.cu`.

use super::math::silu;
use super::memory::{Matrix, Workspace};
use super::rows::combine;
use super::simd::{LANES, accumulate};
use h3run_plan::{CONV_PATCH, ConvWindow, Convolve, GroupNorm, PaddingMode, PixelShuffle};

/// The reference convolution. Output pixels lie across the vector lanes, and the window is summed one tap at a time.
pub fn convolve(kernel: Convolve<Matrix>, workspace: &Workspace) {
    let Convolve { x, earlier, norm, weight, bias, residual, mut y, moments, window, has_relu, accumulate: adds } =
        kernel;
    let (channels, outputs, taps) = (x.cols(), y.cols(), window.taps as usize);
    let [input_pixels, pixels] = [[window.height, window.width], window.output_size()].map(|[h, w]| (h * w) as usize);
    let ((weights, weight_stride), window_frames) = (weight.with_gaps(), weight.cols() / (taps * taps * channels));
    let earlier_frames = earlier.as_ref().map_or(0, |earlier| earlier.rows() / input_pixels);
    let convolve_run = |frame: usize, first: usize, mut tile: Matrix| {
        workspace.with_scratch(|scratch| {
            let (inputs, sums) = scratch[..channels + outputs].split_at_mut(channels);
            sums.fill([0.0; LANES]);
            for tap in 0..window_frames * taps * taps {
                // Frames are counted from the oldest of `earlier`.
                let end = earlier_frames + frame * window.time_stride as usize + window.lead_frames as usize + 1;
                let Some(seen) = (end + tap / (taps * taps)).checked_sub(window_frames) else { continue };
                let (source, seen) = match &earlier {
                    Some(earlier) if seen < earlier_frames => (earlier, seen),
                    _ if (seen - earlier_frames) * input_pixels >= x.rows() => continue,
                    _ => (&x, seen - earlier_frames),
                };
                let mut is_inside = [false; LANES];
                for lane in 0..tile.rows() {
                    if let Some(pixel) = source_pixel(window, first + lane, [tap / taps % taps, tap % taps]) {
                        inputs
                            .iter_mut()
                            .zip(source.row(seen * input_pixels + pixel))
                            .for_each(|(lanes, &value)| lanes[lane] = value);
                        is_inside[lane] = true;
                    }
                }
                for (channel, lanes) in inputs.iter_mut().enumerate() {
                    if let Some(factors) = norm.as_ref().map(|norm| norm.row(seen)) {
                        let (scale, shift) = (factors[channel], factors[channels + channel]);
                        lanes.iter_mut().for_each(|value| *value = silu(*value * scale + shift));
                    }
                    lanes
                        .iter_mut()
                        .zip(is_inside)
                        .for_each(|(value, is_inside)| *value = if is_inside { *value } else { 0.0 });
                }
                accumulate(sums, &weights[tap * channels..], [weight_stride, 1], inputs);
            }
            for lane in 0..tile.rows() {
                let y = tile.row_mut::<f32>(lane);
                y.iter_mut().zip(&*sums).for_each(|(y, sum)| *y = sum[lane] + if adds { *y } else { 0.0 });
                combine(y, &bias, 0, |y, bias| y + bias);
                combine(y, &residual, frame * pixels + first + lane, |y, residual| y + residual);
                if has_relu {
                    y.iter_mut().filter(|y| **y < 0.0).for_each(|y| *y = 0.0);
                }
            }
        });
    };
    y.reborrow().for_each_tile([pixels, outputs], |[top, _], frame| {
        frame.for_each_tile([LANES, outputs], |[first, _], tile| convolve_run(top / pixels, first, tile));
    });
    if let Some(moments) = moments {
        sum_patches(&y, moments, window);
    }
}

pub fn sum_patches(y: &Matrix, moments: Matrix, window: ConvWindow) {
    let [[height, width], [down, across], [patch_height, patch_width]] =
        [window.output_size(), window.patches(), CONV_PATCH].map(|size| size.map(|side| side as usize));
    moments.for_each_row(|patch, moments: &mut [f32]| {
        let (frame, top, left) =
            (patch / (down * across), patch / across % down * patch_height, patch % across * patch_width);
        moments.fill(0.0);
        let (sums, squares) = moments.split_at_mut(y.cols());
        for row in top..height.min(top + patch_height) {
            for col in left..width.min(left + patch_width) {
                for ((sum, square), value) in
                    sums.iter_mut().zip(&mut *squares).zip(y.row((frame * height + row) * width + col))
                {
                    (*sum, *square) = (*sum + value, *square + value * value);
                }
            }
        }
    });
}

pub fn group_norm(GroupNorm { moments, affine, y, pixels, groups, eps }: GroupNorm<Matrix>) {
    let (patches, channels) = (moments.rows() / y.rows(), affine.cols());
    let size = channels / groups as usize;
    y.for_each_row(|frame, y: &mut [f32]| {
        for first in (0..channels).step_by(size) {
            let [mean, mean_square] = [first, channels + first].map(|first| {
                let sums = (frame * patches..).take(patches).flat_map(|patch| &moments.row(patch)[first..][..size]);
                sums.map(|&sum| f64::from(sum)).sum::<f64>() / (f64::from(pixels) * size as f64)
            });
            // Rounding can leave a flat frame with a variance below zero. Unlike `max`, `clamp` keeps a NaN.
            let inverse = (((mean_square - mean * mean) as f32).clamp(0.0, f32::INFINITY) + eps).sqrt().recip();
            for col in first..first + size {
                y[col] = inverse * affine.row(0)[col];
                y[channels + col] = affine.row(1)[col] - mean as f32 * y[col];
            }
        }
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
