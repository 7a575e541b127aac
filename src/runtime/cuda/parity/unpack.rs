//! Cases for the kernels that decode packed weights.

use super::{Data, Parity};
use crate::error::Result;
use h3run_plan::DType::{self, Bf16, F8, F32, I8, U8};
use h3run_plan::*;

/// Any of a byte's values, as `U8` or `I8`.
fn random_bytes(t: &mut Parity, dtype: DType, size: [u32; 2]) -> Data {
    let least = if dtype == I8 { -128.0 } else { 0.0 };
    Data { values: t.indices(size, 256).values.iter().map(|value| value + least).collect(), ..Data::blank(dtype, size) }
}

/// Random bytes, but for the high bytes of the blocks' f16 scales, which keep those finite and of one size.
fn random_blocks(t: &mut Parity, block_type: BlockType, values: u32) -> Data {
    let mut blocks = random_bytes(t, U8, [values / block_type.values(), block_type.bytes()]);
    let high_bytes: &[usize] = match block_type {
        BlockType::Q4_0 | BlockType::Q5_0 | BlockType::Q8_0 => &[1],
        BlockType::Q4_1 | BlockType::Q5_1 | BlockType::Q4K | BlockType::Q5K => &[1, 3],
        BlockType::Q2K => &[81, 83],
        BlockType::Q3K => &[109],
        BlockType::Q6K => &[209],
    };
    for block in blocks.values.chunks_mut(block_type.bytes() as usize) {
        for &place in high_bytes {
            block[place] = f32::from(block[place] as u8 & 0x83 | 0x20);
        }
    }
    blocks
}

pub fn gguf_blocks(t: &mut Parity) -> Result {
    for block_type in BlockType::ALL {
        // Blocks span the rows of the first matrix, and the last has rows of more vectors than a warp has threads.
        for (size @ [rows, cols], dtype, has_delta) in
            [([32, 72], F32, false), ([2, 512], Bf16, false), ([2, 1792], I8, true)]
        {
            let y = match dtype {
                I8 => {
                    let (quantised, scales) = (Some(Data::blank(I8, size)), Some(Data::blank(F32, [rows, 1])));
                    Activations { values: None, quantised, scales, block_scales: None, rotation: ROTATION_MAX }
                }
                _ => Activations::plain(Data::blank(dtype, size)),
            };
            let (blocks, delta) = (random_blocks(t, block_type, rows * cols), has_delta.then(|| t.random(Bf16, size)));
            t.check(Kernel::DecodeBlocks(DecodeBlocks { blocks, block_type, delta, y }))?;
        }
    }
    Ok(())
}

/// Both sides round the same products, so they must agree exactly. Some of those are past ±127.
pub fn grouped_int8(t: &mut Parity) -> Result {
    for (bits, size @ [rows, cols], group_cols, scale_dtype, has_codebook) in [
        (4, [5, 272], 16, F8, true),
        (4, [3, 48], 4, F32, false),
        (4, [1, 16], 8, F32, true),
        (6, [7, 352], 32, F8, false),
    ] {
        let packed = random_bytes(t, I8, [rows, cols * bits / 8]);
        let group_scales = Data::random(&mut t.generator, scale_dtype, [rows, cols / group_cols], 20.0);
        let codebook = has_codebook.then(|| Data::random(&mut t.generator, F32, [1, CODEBOOK_LEVELS], 8.0));
        let kernel = Kernel::ExpandGroups(ExpandGroups { packed, group_scales, codebook, y: Data::blank(I8, size) });
        t.check_within(kernel, |_| 0.0)?;
    }
    Ok(())
}
