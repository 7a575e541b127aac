//! RGB to limited-range BT.709 in 4:2:0. The H.264 crate's own conversion is BT.601.

use openh264::formats::YUVSlices;

const FRACTION_BITS: u32 = 16;
const RED_SHARE: f64 = 0.2126;
const BLUE_SHARE: f64 = 0.0722;
const GREEN_SHARE: f64 = 1.0 - RED_SHARE - BLUE_SHARE;

const LUMA: MatrixRow = MatrixRow::new([RED_SHARE, GREEN_SHARE, BLUE_SHARE], 219.0, 16);
const BLUE_DIFFERENCE: MatrixRow =
    MatrixRow::new([-RED_SHARE, -GREEN_SHARE, 1.0 - BLUE_SHARE], 112.0 / (1.0 - BLUE_SHARE), 128);
const RED_DIFFERENCE: MatrixRow =
    MatrixRow::new([1.0 - RED_SHARE, -GREEN_SHARE, -BLUE_SHARE], 112.0 / (1.0 - RED_SHARE), 128);

/// One row of the colour matrix, in fixed point.
struct MatrixRow {
    weights: [i32; 3],
    level_of_black: i32,
}

impl MatrixRow {
    const fn new([red, green, blue]: [f64; 3], gain: f64, level_of_black: i32) -> Self {
        let scale = gain / 255.0 * (1 << FRACTION_BITS) as f64;
        let weights = [(red * scale).round() as i32, (green * scale).round() as i32, (blue * scale).round() as i32];
        Self { weights, level_of_black }
    }

    /// Converts the mean of several pixels, given their sum. `pixels` is their number, and must be a power of two.
    fn level(&self, rgb_sum: [i32; 3], pixels: u32) -> u8 {
        let shift = FRACTION_BITS + pixels.ilog2();
        let weighted: i32 = self.weights.iter().zip(rgb_sum).map(|(weight, value)| weight * value).sum();
        (self.level_of_black + ((weighted + (1 << (shift - 1))) >> shift)) as u8
    }
}

pub struct Yuv420 {
    width: usize,
    height: usize,
    luma: Vec<u8>,
    blue_difference: Vec<u8>,
    red_difference: Vec<u8>,
}

impl Yuv420 {
    /// Converts a picture, both of whose sides must be even.
    pub fn from_rgb(rgb: &[u8], width: usize, height: usize) -> Self {
        let (pixels, _) = rgb.as_chunks::<3>();
        let luma = pixels.iter().map(|pixel| LUMA.level(pixel.map(i32::from), 1)).collect();
        let [mut blue_difference, mut red_difference] = [(); 2].map(|()| vec![0; width * height / 4]);
        for (chroma_row, two_rows) in pixels.chunks_exact(2 * width).enumerate() {
            for column in (0..width).step_by(2) {
                // H.264 sites chroma on the even columns and halfway between two rows, so the filter is [1, 2, 1]
                // horizontally and [1, 1] vertically.
                let mut sum = [0; 3];
                for tap in [column.saturating_sub(1), column, column, column + 1] {
                    let (upper, lower) = (two_rows[tap], two_rows[width + tap]);
                    sum = std::array::from_fn(|i| sum[i] + i32::from(upper[i]) + i32::from(lower[i]));
                }
                let index = (chroma_row * width + column) / 2;
                blue_difference[index] = BLUE_DIFFERENCE.level(sum, 8);
                red_difference[index] = RED_DIFFERENCE.level(sum, 8);
            }
        }
        Self { width, height, luma, blue_difference, red_difference }
    }

    pub fn planes(&self) -> YUVSlices<'_> {
        let strides = (self.width, self.width / 2, self.width / 2);
        YUVSlices::new((&self.luma, &self.blue_difference, &self.red_difference), (self.width, self.height), strides)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colour_bars_have_their_bt709_levels() {
        for (rgb, expected) in [
            ([255, 255, 255], [235, 128, 128]),
            ([255, 255, 0], [219, 16, 138]),
            ([0, 255, 255], [188, 154, 16]),
            ([0, 255, 0], [173, 42, 26]),
            ([255, 0, 255], [78, 214, 230]),
            ([255, 0, 0], [63, 102, 240]),
            ([0, 0, 255], [32, 240, 118]),
            ([128, 128, 128], [126, 128, 128]),
            ([0, 0, 0], [16, 128, 128]),
        ] {
            let picture = Yuv420::from_rgb(&rgb.repeat(4), 2, 2);
            assert_eq!([picture.luma[3], picture.blue_difference[0], picture.red_difference[0]], expected, "{rgb:?}");
        }
    }

    #[test]
    fn chroma_is_centred_on_the_even_columns() {
        let blue_difference_with_blue_column = |column: usize| {
            let mut row = [[0; 3]; 6];
            row[column] = [0, 0, 255];
            Yuv420::from_rgb(&row.as_flattened().repeat(2), 6, 2).blue_difference
        };
        assert_eq!(blue_difference_with_blue_column(2), [128, 184, 128]);
        assert_eq!(blue_difference_with_blue_column(3), [128, 156, 156]);
    }
}
