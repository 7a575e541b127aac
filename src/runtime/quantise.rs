//! The 8-bit and 4-bit number formats, and ConvRot's rotation. The reader uses them to quantise weights as they load,
//! and the CPU back end uses them to dequantise.

use h3run_plan::{DType, NVFP4_BLOCK_COLS};

pub const E4M3_MAX: f32 = 448.0;
const E2M1_MAX: f32 = 6.0;
/// The smallest scale. A smaller one cannot be inverted, and its values become zeros.
const SCALE_MIN: f32 = 1e-30;
/// The exponent biases of f32 and e4m3 differ by this.
const E4M3_BIAS: u32 = 120;
/// Adding this to a float leaves the nearest integer in the sum's low bits. Unlike a cast, that vectorises.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub fn from_e4m3(byte: u8) -> f32 {
    let bits = u32::from(byte & 0x80) << 24 | u32::from(byte & 0x7f) << 20;
    if byte & 0x7f == 0x7f { f32::NAN } else { f32::from_bits(bits) * f32::from_bits((127 + E4M3_BIAS) << 23) }
}

/// Rounds to nearest, with ties to even, and saturates at 6.
pub fn to_e2m1(value: f32) -> u8 {
    let magnitude = value.abs();
    let steps = [
        magnitude > 0.25,
        magnitude >= 0.75,
        magnitude > 1.25,
        magnitude >= 1.75,
        magnitude > 2.5,
        magnitude >= 3.5,
        magnitude > 5.0,
    ];
    u8::from(value.is_sign_negative()) << 3 | steps.into_iter().map(u8::from).sum::<u8>()
}

/// Rounds to nearest, with ties to even, and saturates at 448.
#[inline]
pub fn to_e4m3(value: f32) -> u8 {
    let magnitude = value.abs().min(E4M3_MAX);
    let normal = ((magnitude.to_bits() + 0x7ffff + (magnitude.to_bits() >> 20 & 1)) >> 20).wrapping_sub(E4M3_BIAS << 3);
    let byte = if magnitude < 1.0 / 64.0 { (magnitude * 512.0 + ROUNDER).to_bits() } else { normal };
    (value.to_bits() >> 24 & 0x80) as u8 | byte as u8
}

pub fn from_e2m1(nibble: u8) -> f32 {
    let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(nibble & 7)];
    if nibble & 8 == 0 { magnitude } else { -magnitude }
}

/// Multiplies each run of `group` values by ConvRot's matrix, which is not the Walsh matrix: it is a Kronecker power of
/// one that takes `x[i]` to `sum(x) / 2 - x[3 - i]`.
pub fn rotate(values: &mut [f32], group: u32) {
    /// Applies one 4x4 factor. The distance is a constant so that the loop vectorises.
    fn factor<const DISTANCE: usize>(values: &mut [f32]) {
        for [a, b, c, d] in values.as_chunks_mut::<DISTANCE>().0.as_chunks_mut::<4>().0 {
            for i in 0..DISTANCE {
                let half = 0.5 * ((a[i] + b[i]) + (c[i] + d[i]));
                (a[i], b[i], c[i], d[i]) = (half - d[i], half - c[i], half - b[i], half - a[i]);
            }
        }
    }
    let factors = [factor::<1>, factor::<4>, factor::<16>, factor::<64>];
    factors[..group.ilog(4) as usize].iter().for_each(|factor| factor(values));
}

/// The largest magnitude, or `floor` if that is larger. It is NaN if any value is.
pub fn largest(values: &[f32], floor: f32) -> f32 {
    f32::from_bits(values.iter().fold(floor.to_bits(), |largest, value| value.abs().to_bits().max(largest)))
}

/// Rotates a row in place, and quantises it to `I8` or `F8`. Returns its scale, which is NaN if any value is.
pub fn quantise(values: &mut [f32], rotation: u32, dtype: DType, quantised: &mut [u8]) -> f32 {
    rotate(values, rotation);
    let scale = largest(values, 0.0) / if dtype == DType::I8 { 127.0 } else { E4M3_MAX };
    let inverse = if scale > SCALE_MIN { scale.recip() } else { 0.0 };
    let pairs = quantised.iter_mut().zip(&*values);
    if dtype == DType::I8 {
        pairs.for_each(|(byte, value)| *byte = (value * inverse + ROUNDER).to_bits() as u8);
    } else {
        pairs.for_each(|(byte, value)| *byte = to_e4m3(value * inverse));
    }
    scale
}

/// The scale with which a row's largest block gets the largest block scale. It is NaN if any value is.
pub fn nvfp4_row_scale(values: &[f32]) -> f32 {
    largest(values, 0.0) * (1.0 / (E2M1_MAX * E4M3_MAX))
}

/// Quantises one block of a row to NVFP4. Returns its e4m3 scale and its values, with the even column in each byte's
/// high nibble.
pub fn to_nvfp4(block: &[f32; NVFP4_BLOCK_COLS as usize], row_scale: f32) -> (u8, [u8; NVFP4_BLOCK_COLS as usize / 2]) {
    let divide = |value: f32, scale: f32| if scale > SCALE_MIN { value / scale } else { 0.0 };
    let block_scale = to_e4m3(divide(largest(block, 0.0) / E2M1_MAX, row_scale));
    let nibble = |col: usize| to_e2m1(divide(block[col], row_scale * from_e4m3(block_scale)));
    (block_scale, std::array::from_fn(|pair| nibble(2 * pair) << 4 | nibble(2 * pair + 1)))
}

/// Where one of NVFP4's block scales lies among those of its 128 rows, which are stored in swizzled tiles of 4 blocks.
pub fn tiled_offset(row: usize, block: usize) -> usize {
    block / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4
}

/// The value of an `I8` or `F8` byte, before any scale is applied.
pub fn decode(dtype: DType, byte: u8) -> f32 {
    if dtype == DType::I8 { (byte as i8).into() } else { from_e4m3(byte) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_rounds_to_nearest_and_ties_to_even() {
        assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xb9].map(from_e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]);
        for byte in 0..0x7e {
            let (low, high) = (from_e4m3(byte), from_e4m3(byte + 1));
            let middle = 0.5 * (low + high);
            assert_eq!([low, middle.next_down(), middle.next_up()].map(to_e4m3), [byte, byte, byte + 1]);
            assert_eq!([middle, -middle].map(to_e4m3), [0, 0x80].map(|sign| sign | byte.next_multiple_of(2)));
        }
        assert_eq!(to_e4m3(1e9), 0x7e);
    }

    #[test]
    fn quantising_keeps_zero_and_does_not_hide_nan() {
        for dtype in [DType::I8, DType::F8] {
            let mut quantised = [1; 16];
            assert_eq!((quantise(&mut [0.0; 16], 16, dtype, &mut quantised), quantised), (0.0, [0; 16]));
            assert!(quantise(&mut [1.0, f32::NAN, 2.0, 3.0], 1, dtype, &mut quantised).is_nan());
        }
    }
}
