//! The values that GGUF's blocks stand for. The CPU back end decodes matrices with this, and the host the few other
//! tensors that a file may have quantised.
//!
//! A value is `scale * (level - zero) + offset`. A level's bits lie in one or two *planes*, in each of which a byte has
//! a field for each of several values. The K types also have a small integer scale for each 16 or 32 values.
//!
//! | Type | Bytes of a block, in order |
//! |---|---|
//! | Q8_0 | scale (2), signed levels (32) |
//! | Q4_0, Q4_1, Q5_0, Q5_1 | scale (2), offset (2, in `_1`), fifth bits (4, in `Q5`), low bits (16) |
//! | Q2_K | integer scales and minima (16), levels (64), scale (2), the minima's scale (2) |
//! | Q3_K | third bits (32), low bits (64), integer scales (12), scale (2) |
//! | Q4_K, Q5_K | scale (2), the minima's scale (2), integer scales and minima (12), fifth bits (32, in `Q5`), low bits (128) |
//! | Q6_K | low bits (128), top bits (64), signed integer scales (16), scale (2) |

use h3run_plan::BlockType::{self, *};
use half::f16;

/// This many neighbouring values share their scales in every type, and lie in neighbouring bytes of each plane.
pub const RUN_VALUES: usize = 8;

struct Levels {
    bytes: [u8; RUN_VALUES],
    scale: f32,
    zero: f32,
    offset: f32,
}

/// The values of one block from number `first` on, which must be a multiple of [`RUN_VALUES`].
pub fn decode_run(block_type: BlockType, block: &[u8], first: usize) -> [f32; RUN_VALUES] {
    let Levels { bytes, scale, zero, offset } = match block_type {
        Q8_0 => Levels {
            bytes: fields(block, 2 + first, 0, 8).map(|byte| byte ^ 128),
            ..Levels::centred(half(block, 0), 128.0)
        },
        Q4_0 | Q4_1 | Q5_0 | Q5_1 => small_levels(block_type, block, first),
        Q2K => q2_k(block, first),
        Q3K => q3_k(block, first),
        Q4K | Q5K => q4_k_or_q5_k(block_type, block, first),
        Q6K => q6_k(block, first),
    };
    bytes.map(|level| scale * (f32::from(level) - zero) + offset)
}

/// All the values of whole blocks. It allocates the result, so it is not for the hot path.
pub fn decode_all(block_type: BlockType, blocks: &[u8]) -> Vec<f32> {
    let mut values = Vec::new();
    for block in blocks.chunks_exact(block_type.bytes() as usize) {
        for first in (0..block_type.values() as usize).step_by(RUN_VALUES) {
            values.extend(decode_run(block_type, block, first));
        }
    }
    values
}

impl Levels {
    fn centred(scale: f32, zero: f32) -> Self {
        Self { bytes: [0; RUN_VALUES], scale, zero, offset: 0.0 }
    }
}

fn small_levels(block_type: BlockType, block: &[u8], first: usize) -> Levels {
    let (has_offset, has_fifth_bits) = (matches!(block_type, Q4_1 | Q5_1), matches!(block_type, Q5_0 | Q5_1));
    let (scale, start) = (half(block, 0), if has_offset { 4 } else { 2 });
    let mut bytes = fields(block, start + if has_fifth_bits { 4 } else { 0 } + first % 16, first / 16 * 4, 4);
    if has_fifth_bits {
        bytes = joined(bytes, std::array::from_fn(|bit| block[start + first / 8] >> bit & 1), 4);
    }
    if has_offset {
        return Levels { bytes, scale, zero: 0.0, offset: half(block, 2) };
    }
    Levels { bytes, ..Levels::centred(scale, if has_fifth_bits { 16.0 } else { 8.0 }) }
}

fn q2_k(block: &[u8], first: usize) -> Levels {
    let (scale, minimum) = (block[first / 16] & 15, block[first / 16] >> 4);
    let (scale, offset) = (half(block, 80) * f32::from(scale), -half(block, 82) * f32::from(minimum));
    Levels { bytes: two_bit_fields(block, 16, first), scale, zero: 0.0, offset }
}

fn q3_k(block: &[u8], first: usize) -> Levels {
    let group = first / 16;
    let scale = (block[96 + group % 8] >> (group / 8 * 4) & 15) | (block[104 + group % 4] >> (group / 4 * 2) & 3) << 4;
    let bytes = joined(two_bit_fields(block, 32, first), fields(block, first % 32, first / 32, 1), 2);
    Levels { bytes, ..Levels::centred(half(block, 108) * (f32::from(scale) - 32.0), 4.0) }
}

fn q4_k_or_q5_k(block_type: BlockType, block: &[u8], first: usize) -> Levels {
    // Scales and minima have six bits. Those of the last four groups borrow the top two bits of the first four's bytes.
    let group = first / 32;
    let [of_scale, of_minimum, of_both] = [4, 8, 12].map(|start| block[start + group % 4]);
    let (scale, minimum) = match group {
        ..4 => (of_scale & 63, of_minimum & 63),
        _ => ((of_both & 15) | (of_scale >> 6) << 4, (of_both >> 4) | (of_minimum >> 6) << 4),
    };
    let start = if block_type == Q5K { 48 } else { 16 };
    let mut bytes = fields(block, start + first / 64 * 32 + first % 32, group % 2 * 4, 4);
    if block_type == Q5K {
        bytes = joined(bytes, fields(block, 16 + first % 32, group, 1), 4);
    }
    Levels { bytes, scale: half(block, 0) * f32::from(scale), zero: 0.0, offset: -half(block, 2) * f32::from(minimum) }
}

fn q6_k(block: &[u8], first: usize) -> Levels {
    let low = fields(block, first / 128 * 64 + first % 64, first % 128 / 64 * 4, 4);
    let scale = half(block, 208) * f32::from(block[192 + first / 16] as i8);
    Levels { bytes: joined(low, two_bit_fields(block, 128, first), 4), ..Levels::centred(scale, 32.0) }
}

fn half(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// A field of `bits` bits from each of the bytes at `offset`.
fn fields(block: &[u8], offset: usize, shift: usize, bits: u32) -> [u8; RUN_VALUES] {
    std::array::from_fn(|index| block[offset + index] >> shift & u8::MAX >> (8 - bits))
}

/// The fields in a plane at `start`, each 32 bytes of which hold four runs of 32 values.
fn two_bit_fields(block: &[u8], start: usize, first: usize) -> [u8; RUN_VALUES] {
    fields(block, start + first / 128 * 32 + first % 32, first % 128 / 32 * 2, 2)
}

fn joined(low: [u8; RUN_VALUES], high: [u8; RUN_VALUES], low_bits: u32) -> [u8; RUN_VALUES] {
    std::array::from_fn(|index| low[index] | high[index] << low_bits)
}
