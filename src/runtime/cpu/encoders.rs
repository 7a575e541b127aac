//! The steps that only the encoders need. These are the references for `kernels/encoders.cu`.

use super::math::silu;
use super::memory::Matrix;
use super::rows::combine;
use super::transformer::apply_rope;
use h3run_plan::{GroupNorm, Interpolate, Rope, Snake, Transpose, UnfoldFrames};

pub fn rope(Rope { qkv, bias, rope }: Rope<Matrix>) {
    qkv.for_each_row(|row, qkv: &mut [f32]| {
        combine(qkv, &bias, 0, |x, bias| x + bias);
        let rotated_cols = qkv.len() / 3 * 2;
        qkv[..rotated_cols].chunks_mut(rope.cols()).for_each(|head| apply_rope(head, rope.row(row)));
    });
}

pub fn interpolate(Interpolate { table, indices, shares, y }: Interpolate<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        y.fill(0.0);
        for (&index, share) in indices.row_of::<u32>(row).iter().zip(shares.row(row)) {
            y.iter_mut().zip(table.row(index as usize)).for_each(|(y, value)| *y += share * value);
        }
    });
}

pub fn transpose(Transpose { x, y, run }: Transpose<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let new_run = y.len() / run as usize;
        for (first, y) in y.chunks_mut(new_run).enumerate() {
            let mut column = x.row(row)[first..].iter().step_by(run as usize);
            y.fill_with(|| column.next().copied().unwrap_or(0.0));
        }
    });
}

pub fn snake(Snake { x, alpha, y }: Snake<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        for ((y, x), alpha) in y.iter_mut().zip(x.row(row)).zip(alpha.row(0)) {
            *y = x + (alpha * x).sin().powi(2) / (alpha + 1e-9);
        }
    });
}

pub fn group_norm(GroupNorm { x, affine, y, frames, groups, eps }: GroupNorm<Matrix>) {
    let size @ [pixels, channels] = [x.rows() / frames as usize, x.cols() / groups as usize];
    y.for_each_tile(size, |[top, left], mut tile| {
        let (cols, count) = (left..left + channels, (pixels * channels) as f64);
        let values = (top..top + pixels).flat_map(|row| &x.row(row)[cols.clone()]).map(|&value| f64::from(value));
        let (sum, squares) = values.fold((0.0, 0.0), |(sum, squares), value| (sum + value, squares + value * value));
        let (mean, variance) = (sum / count, squares / count - (sum / count).powi(2));
        let (mean, inverse) = (mean as f32, (variance as f32 + eps).sqrt().recip());
        let (weights, biases) = (&affine.row(0)[cols.clone()], &affine.row(1)[cols.clone()]);
        for row in 0..pixels {
            let inputs = x.row(top + row)[cols.clone()].iter().zip(weights.iter().zip(biases));
            for (y, (x, (weight, bias))) in tile.row_mut::<f32>(row).iter_mut().zip(inputs) {
                *y = silu((x - mean) * inverse * weight + bias);
            }
        }
    });
}

pub fn unfold_frames(UnfoldFrames { x, y, window }: UnfoldFrames<Matrix>) {
    let [height, width, taps, stride, padding] =
        [window.height, window.width, window.taps, window.stride, window.padding].map(|size| size as usize);
    let reflect = |padded: usize, size: usize| size - 1 - (size - 1).abs_diff(padded.abs_diff(padding));
    y.for_each_row(|row, y: &mut [f32]| {
        let (top, left) = (row / (width / stride) * stride, row % (width / stride) * stride);
        for (tap, y) in y.chunks_mut(x.cols()).enumerate() {
            let (down, across) = (reflect(top + tap / taps % taps, height), reflect(left + tap % taps, width));
            y.copy_from_slice(x.row((tap / (taps * taps) * height + down) * width + across));
        }
    });
}
