//! A linear map from a latent's channels to the mean colour of its pixels, fitted by least squares.

use crate::runtime::cache;
use h3run_plan::LATENT_PIXELS;
use serde::{Deserialize, Serialize};
use std::path::Path;

const FORMAT_VERSION: u32 = 1;
/// A ridge for the diagonal, so that any sums can be solved. It weighs as much as a tenth of one sample.
const RIDGE: f64 = 0.1;

/// The normal equations, to which more samples can always be added. With `z` for a latent's channels and then a 1,
/// row `i` sums `z[i]` times each of `z`, and then times red, green and blue.
#[derive(Clone, Deserialize, Serialize)]
pub struct ColourSums {
    version: u32,
    rows: Vec<Vec<f64>>,
}

/// For each channel and then for the constant, its share of red, green and blue.
pub struct ColourTable(Vec<[f32; 3]>);

impl ColourSums {
    pub fn new(channels: u32) -> Self {
        Self { version: FORMAT_VERSION, rows: vec![vec![0.0; channels as usize + 4]; channels as usize + 1] }
    }

    /// Reads saved sums, unless the file is missing or cannot be used.
    pub fn load(path: &Path, channels: u32) -> Option<Self> {
        let (found, empty): (Self, _) = (serde_json::from_slice(&std::fs::read(path).ok()?).ok()?, Self::new(channels));
        let has_shape = found.rows.iter().map(Vec::len).eq(empty.rows.iter().map(Vec::len));
        (found.version == FORMAT_VERSION && has_shape).then_some(found)
    }

    /// Saves the sums. Failure is ignored, and the table is then fitted again next time.
    pub fn save(&self, path: &Path) {
        _ = serde_json::to_vec(self).map(|json| cache::write(path, &json));
    }

    /// Adds one frame's samples. `latents` has the channels of each latent in turn, from left to right and then down.
    pub fn add_frame(&mut self, latents: &[f32], rgb: &[u8], width: u32) {
        let (side, across) = (LATENT_PIXELS as usize, (width / LATENT_PIXELS) as usize);
        for (cell, channels) in latents.chunks(self.rows.len() - 1).enumerate() {
            let lines = rgb.as_chunks::<3>().0.chunks(width as usize).skip(cell / across * side).take(side);
            let pixels = lines.flat_map(|line| &line[cell % across * side..][..side]);
            let sums =
                pixels.fold([0; 3], |sums, pixel| [0, 1, 2].map(|colour| sums[colour] + u32::from(pixel[colour])));
            let mean = sums.map(|sum| f64::from(sum) / f64::from(LATENT_PIXELS.pow(2)));
            // A clipped colour says only that the true one lies somewhere beyond.
            if mean.iter().all(|level| (1.0..254.0).contains(level)) {
                let sample = Vec::from_iter(channels.iter().map(|&value| f64::from(value)).chain([1.0]).chain(mean));
                for (row, own) in self.rows.iter_mut().zip(&sample) {
                    row.iter_mut().zip(&sample).for_each(|(sum, other)| *sum += own * other);
                }
            }
        }
    }

    /// Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting.
    pub fn solve(&self) -> ColourTable {
        let mut rows = self.rows.clone();
        (0..rows.len()).for_each(|index| rows[index][index] += RIDGE);
        for index in 0..rows.len() {
            let pivot = Vec::from_iter(rows[index].iter().map(|value| value / rows[index][index]));
            for row in &mut rows {
                let factor = row[index];
                row.iter_mut().zip(&pivot).for_each(|(value, of_pivot)| *value -= factor * of_pivot);
            }
            rows[index] = pivot;
        }
        ColourTable(rows.iter().map(|row| [0, 1, 2].map(|colour| row[rows.len() + colour] as f32)).collect())
    }
}

impl ColourTable {
    /// A pixel for each latent. `latents` is as in [`ColourSums::add_frame`].
    pub fn paint(&self, latents: &[f32]) -> Vec<u8> {
        let pixel = |channels: &[f32], colour: usize| {
            channels
                .iter()
                .chain(&[1.0])
                .zip(&self.0)
                .map(|(value, shares)| value * shares[colour])
                .sum::<f32>()
                .round()
        };
        latents.chunks(self.0.len() - 1).flat_map(|channels| [0, 1, 2].map(|c| pixel(channels, c) as u8)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::random::Generator;

    #[test]
    fn a_linear_decoder_is_recovered_though_some_of_its_pixels_are_clipped() {
        let truth = ColourTable(vec![[90.0, 0.0, -10.0], [0.0, 20.0, 30.0], [120.0, 100.0, 130.0]]);
        let (latents, mut sums) = (Generator::new(1).normal(4096), ColourSums::new(2));
        for latent in latents.chunks(2) {
            sums.add_frame(latent, &truth.paint(latent).repeat(256), 16);
        }
        let fitted = sums.solve().0;
        assert!(
            fitted.as_flattened().iter().zip(truth.0.as_flattened()).all(|(a, e)| (a - e).abs() < 0.2),
            "{fitted:?}"
        );
    }
}
