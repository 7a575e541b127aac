//! 8-bit and 4-bit codes, and ConvRot's rotation. The reader quantises weights with these, and the CPU decodes them.

use h3run_plan::DType;

pub const E4M3_MAX: f32 = 448.0;
/// The exponent biases of f32 and e4m3 differ by this.
const E4M3_BIAS: u32 = 120;
/// Adding this leaves the nearest integer in the low bits, and unlike a cast it vectorises.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

pub fn from_e4m3(code: u8) -> f32 {
    let bits = u32::from(code & 0x80) << 24 | u32::from(code & 0x7f) << 20;
    if code & 0x7f == 0x7f { f32::NAN } else { f32::from_bits(bits) * f32::from_bits((127 + E4M3_BIAS) << 23) }
}

/// Rounds to the nearest, with ties to the even code, and saturates at 6.
pub fn to_e2m1(value: f32) -> u8 {
    let size = value.abs();
    let steps = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    u8::from(value.is_sign_negative()) << 3 | steps.into_iter().map(u8::from).sum::<u8>()
}

/// The nearest, with ties to even. Larger sizes saturate.
#[inline]
pub fn to_e4m3(value: f32) -> u8 {
    let size = value.abs().min(E4M3_MAX);
    let normal = ((size.to_bits() + 0x7ffff + (size.to_bits() >> 20 & 1)) >> 20).wrapping_sub(E4M3_BIAS << 3);
    let code = if size < 1.0 / 64.0 { (size * 512.0 + ROUNDER).to_bits() } else { normal };
    (value.to_bits() >> 24 & 0x80) as u8 | code as u8
}

pub fn from_e2m1(nibble: u8) -> f32 {
    let size = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(nibble & 7)];
    if nibble & 8 == 0 { size } else { -size }
}

/// Multiplies each run of `group` values by ConvRot's matrix, which is not the Walsh matrix: it is a Kronecker power of
/// one that takes `x[i]` to `sum(x) / 2 - x[3 - i]`.
pub fn rotate(values: &mut [f32], group: u32) {
    /// A distance that the compiler knows lets it vectorise.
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

/// The largest size, and at least `floor`. NaN if any value is.
pub fn largest(values: &[f32], floor: f32) -> f32 {
    f32::from_bits(values.iter().fold(floor.to_bits(), |largest, value| value.abs().to_bits().max(largest)))
}

/// Rotates a row in place, and writes it as `I8` or `F8` codes. Returns their scale, which is NaN if any value is.
pub fn quantise(values: &mut [f32], rotation: u32, dtype: DType, quantised: &mut [u8]) -> f32 {
    rotate(values, rotation);
    let scale = largest(values, 0.0) / if dtype == DType::I8 { 127.0 } else { E4M3_MAX };
    let inverse = if scale > 1e-30 { scale.recip() } else { 0.0 };
    let pairs = quantised.iter_mut().zip(&*values);
    if dtype == DType::I8 {
        pairs.for_each(|(code, value)| *code = (value * inverse + ROUNDER).to_bits() as u8);
    } else {
        pairs.for_each(|(code, value)| *code = to_e4m3(value * inverse));
    }
    scale
}

/// An `I8` or `F8` code.
pub fn decode(dtype: DType, code: u8) -> f32 {
    if dtype == DType::I8 { (code as i8).into() } else { from_e4m3(code) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn e4m3_rounds_to_the_nearest_code_and_ties_to_even() {
        assert_eq!([0x01, 0x08, 0x38, 0x7e, 0xb9].map(from_e4m3), [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.125]);
        for code in 0..0x7e {
            let (low, high) = (from_e4m3(code), from_e4m3(code + 1));
            let middle = 0.5 * (low + high);
            assert_eq!([low, middle.next_down(), middle.next_up()].map(to_e4m3), [code, code, code + 1]);
            assert_eq!([middle, -middle].map(to_e4m3), [0, 0x80].map(|sign| sign | code.next_multiple_of(2)));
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
