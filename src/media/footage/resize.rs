//! Scales pictures in fixed point. The results match those of Pillow and torchvision byte for byte.

use std::f64::consts::PI;
use std::ops::Range;

use super::picture::Picture;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// Matches Pillow 13.
    Lanczos,
    /// Matches torchvision's antialiased resize of 8-bit pictures on the CPU.
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match (self, distance.abs()) {
            (Self::Lanczos, x @ ..3.0) => sinc(x) * sinc(x / 3.0),
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x @ ..2.0) => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            _ => 0.0,
        }
    }

    /// The precision of the fixed-point weights. Pillow's is constant, and torchvision takes the most that fits an i16.
    fn fraction_bits(self, weight_max: f64) -> u32 {
        let fits_i16 = |bits: &u32| (weight_max * f64::from(1 << bits)).round() <= f64::from(i16::MAX);
        match self {
            Self::Lanczos => 22,
            Self::Bicubic => (1..=22).rev().find(fits_i16).unwrap_or(1),
        }
    }
}

/// A filter's weights for scaling along one axis.
struct AxisFilter {
    /// For each output pixel, the input pixels that it draws on and their weights.
    taps: Vec<(Range<usize>, Vec<i32>)>,
    fraction_bits: u32,
}

impl AxisFilter {
    /// Scales a line of `from` pixels to `to` pixels. Only the middle `kept` of those are computed.
    fn new(filter: Filter, from: u32, to: u64, kept: u32) -> Self {
        let step = f64::from(from) / to as f64;
        let (radius, filter_scale) = (filter.radius() * step.max(1.0), step.max(1.0).recip());
        let taps_of = |index: u64| {
            let centre = (index as f64 + 0.5) * step;
            let span = (centre - radius + 0.5) as usize..((centre + radius + 0.5) as usize).min(from as usize);
            let weight_of = |source| filter.weight((source as f64 - centre + 0.5) * filter_scale);
            let weights: Vec<f64> = span.clone().map(weight_of).collect();
            let total: f64 = weights.iter().sum();
            (span, weights.into_iter().map(|weight| weight / total).collect())
        };
        let taps: Vec<(_, Vec<f64>)> = ((to - u64::from(kept)) / 2..).take(kept as usize).map(taps_of).collect();
        let weight_max = taps.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fraction_bits = filter.fraction_bits(weight_max);
        let fixed = |weight: &f64| (weight * f64::from(1 << fraction_bits)).round() as i32;
        let taps = taps.into_iter().map(|(span, weights)| (span, weights.iter().map(fixed).collect())).collect();
        Self { taps, fraction_bits }
    }

    /// Rounds to the nearest level. No sum overflows: the weights' magnitudes add up to less than two.
    fn level(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.fraction_bits - 1))) >> self.fraction_bits).clamp(0, 255) as u8
    }

    fn apply_horizontally(&self, rgb: &[u8], width: usize) -> Vec<u8> {
        let rows = rgb.as_chunks::<3>().0.chunks_exact(width);
        let mut scaled = Vec::with_capacity(rows.len() * self.taps.len());
        for row in rows {
            scaled.extend(self.taps.iter().map(|(span, weights)| {
                let mut sums = [0; 3];
                for (pixel, &weight) in row[span.clone()].iter().zip(weights) {
                    accumulate(&mut sums, pixel, weight);
                }
                sums.map(|sum| self.level(sum))
            }));
        }
        scaled.into_flattened()
    }

    /// Scales the height. `rgb` holds the rows of the source from `first_row` on.
    fn apply_vertically(&self, rgb: &[u8], width: usize, first_row: usize) -> Vec<u8> {
        let mut scaled = Vec::with_capacity(self.taps.len() * width * 3);
        for (span, weights) in &self.taps {
            let mut sums = vec![0; width * 3];
            for (row, &weight) in rgb.chunks_exact(width * 3).skip(span.start - first_row).zip(weights) {
                accumulate(&mut sums, row, weight);
            }
            scaled.extend(sums.iter().map(|&sum| self.level(sum)));
        }
        scaled
    }
}

/// Adds weighted levels to `sums`. The arithmetic wraps only because overflow checks would keep this loop from being
/// vectorised.
fn accumulate(sums: &mut [i32], levels: &[u8], weight: i32) {
    for (sum, &level) in sums.iter_mut().zip(levels) {
        *sum = sum.wrapping_add(weight.wrapping_mul(level.into()));
    }
}

impl Picture {
    /// The most memory that scaling takes at once: the source, the result, the picture between the two passes, which is
    /// no larger than the larger of them, and the filters.
    pub fn resizing_bytes(from: [u32; 2], to: [u32; 2]) -> u64 {
        // Each pixel along an axis has about six weights, as f64 and as i32, or else a list of them.
        const FILTER_BYTES_PER_PIXEL: u64 = 256;
        let [source_bytes, result_bytes] = [from, to].map(|[width, height]| 3 * u64::from(width) * u64::from(height));
        let sides: u64 = from.into_iter().chain(to).map(u64::from).sum();
        source_bytes + result_bytes + source_bytes.max(result_bytes) + FILTER_BYTES_PER_PIXEL * sides
    }

    pub fn resized(&self, size: [u32; 2], filter: Filter) -> Self {
        self.scaled_and_cropped(size.map(u64::from), size, filter)
    }

    /// Scales with Lanczos until `size` is covered, and keeps the middle.
    pub fn covering(&self, size: [u32; 2]) -> Self {
        self.scaled_and_cropped(Self::covering_size(self.size, size), size, Filter::Lanczos)
    }

    /// The least size of the same shape as `from` that covers `to`.
    pub fn covering_size(from: [u32; 2], to: [u32; 2]) -> [u64; 2] {
        let [x, y] = [0, 1].map(|axis| f64::from(to[axis]) / f64::from(from[axis]));
        let length = |axis: usize| (f64::from(from[axis]) * x.max(y)).round_ties_even() as u64;
        [0, 1].map(|axis| length(axis).max(to[axis].into()))
    }

    /// Scales the picture to `scaled`, and crops it to `size`. The pixels that the crop removes are never computed, so
    /// scaling up a thin strip cannot exhaust memory.
    fn scaled_and_cropped(&self, scaled: [u64; 2], size: [u32; 2], filter: Filter) -> Self {
        if size == self.size {
            return self.clone();
        }
        let [columns, rows] = [0, 1].map(|axis| AxisFilter::new(filter, self.size[axis], scaled[axis], size[axis]));
        let (width, new_width) = (self.size[0] as usize, size[0] as usize);
        let (Some((top, _)), Some((bottom, _))) = (rows.taps.first(), rows.taps.last()) else {
            return Self { size, rgb: Vec::new() };
        };
        let used = &self.rgb[top.start * width * 3..bottom.end * width * 3];
        // Each of the two passes rounds and clamps, so their order affects the result. It is chosen as in Pillow 13.
        let [lost_columns, lost_rows] = [0, 1].map(|axis| u64::from(self.size[axis]).saturating_sub(scaled[axis]));
        let rgb = if used.is_empty() || new_width == 0 {
            vec![0; new_width * size[1] as usize * 3]
        } else if filter == Filter::Lanczos && lost_rows > 2 * lost_columns {
            columns.apply_horizontally(&rows.apply_vertically(used, width, top.start), width)
        } else {
            rows.apply_vertically(&columns.apply_horizontally(used, width), new_width, top.start)
        };
        Self { size, rgb }
    }
}
