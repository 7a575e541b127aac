//! The audio VAE's steps around its matmuls. These are the references for `kernels/audio.cu`.

use super::math::{exp, mean_of};
use super::memory::Matrix;
use h3run_plan::{Downsample, Unfold, UpsampleSnake, WeightNorm};

pub fn weight_norm(WeightNorm { direction, gain, y, transpose_taps }: WeightNorm<Matrix>) {
    let scaled = |row: usize| {
        let values = direction.row(row);
        let length = || (mean_of(values, |value| value * value) * values.len() as f32).sqrt();
        let factor = gain.as_ref().map_or(1.0, |gain| gain.row(row)[0] / length());
        values.iter().map(move |value| value * factor)
    };
    let Some(taps) = transpose_taps.map(|taps| taps as usize) else {
        return y.for_each_row(|row, y: &mut [f32]| y.iter_mut().zip(scaled(row)).for_each(|(y, value)| *y = value));
    };
    let size = [y.rows(), taps];
    y.for_each_tile(size, |[_, col], mut tile| {
        scaled(col / taps).enumerate().for_each(|(index, value)| tile.row_mut(index / taps)[index % taps] = value);
    });
}

pub fn unfold(Unfold { x, y, sequences, window }: Unfold<Matrix>) {
    let (taps, upsample) = (window.taps as usize, window.upsample as usize);
    let stuffed_length = x.rows() / sequences as usize * upsample;
    y.for_each_row(|row, y: &mut [f32]| {
        let row = row * window.stride as usize;
        let time = row % stuffed_length;
        for tap in 0..taps {
            let position = time.checked_add_signed(window.first as isize + tap as isize * window.step as isize);
            let column = y[tap..].iter_mut().step_by(taps);
            match position.filter(|position| *position < stuffed_length && position.is_multiple_of(upsample)) {
                Some(position) => column.zip(x.row((row - time + position) / upsample)).for_each(|(y, x)| *y = *x),
                None => column.for_each(|y| *y = 0.0),
            }
        }
    });
}

pub fn upsample_snake(UpsampleSnake { x, filter, alpha, beta, y, sequences }: UpsampleSnake<Matrix>) {
    let (length, filter) = (x.rows() / sequences as usize, filter.row(0));
    y.for_each_row(|row, y: &mut [f32]| {
        let centre = row % (2 * length) + filter.len() / 2 - 1;
        // Every other tap would meet a zero that upsampling puts between the samples, and so is skipped.
        let taps = (centre % 2..filter.len()).step_by(2).map(|tap| (filter[tap], centre.saturating_sub(tap) / 2));
        convolve(y, &x, row / (2 * length), length, taps);
        for (y, (&alpha, &beta)) in y.iter_mut().zip(alpha.row(0).iter().zip(beta.row(0))) {
            let value = 2.0 * *y;
            *y = value + (value * exp(alpha)).sin().powi(2) / (exp(beta) + 1e-9);
        }
    });
}

pub fn downsample(Downsample { x, filter, y, sequences }: Downsample<Matrix>) {
    let (length, filter) = (x.rows() / sequences as usize, filter.row(0));
    y.for_each_row(|row, y: &mut [f32]| {
        let position = |tap: usize| (2 * row % length + tap).saturating_sub(filter.len() / 2 - 1);
        convolve(y, &x, 2 * row / length, length, (0..filter.len()).map(|tap| (filter[tap], position(tap))));
    });
}

/// A weighted sum of positions in one sequence. A position past the end reads the last sample.
fn convolve(y: &mut [f32], x: &Matrix, sequence: usize, length: usize, taps: impl Iterator<Item = (f32, usize)>) {
    y.fill(0.0);
    for (weight, position) in taps {
        y.iter_mut().zip(x.row(sequence * length + position.min(length - 1))).for_each(|(y, x)| *y += weight * x);
    }
}
