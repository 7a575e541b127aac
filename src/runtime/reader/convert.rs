//! Changes the type of floats on their way between a file and the arena.

use crate::runtime::quantise::tiled_offset;
use h3run_plan::{DType, NVFP4_TILE, QUANTISED_COLS_MAX, QuantiseOnLoad};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conversion {
    pub from: DType,
    pub to: DType,
}

/// Whether no value has the bits of a NaN or of an infinity. The folds have no early exit, so they are vectorised.
pub fn is_finite(dtype: DType, bytes: &[u8]) -> bool {
    let halves = |mask: u16| {
        bytes.as_chunks().0.iter().fold(0, |most, &half| (u16::from_le_bytes(half) & mask).max(most)) < mask
    };
    match dtype {
        DType::F32 => bytes.as_chunks().0.iter().fold(true, |all, &word| all & f32::from_le_bytes(word).is_finite()),
        DType::Bf16 => halves(bf16::INFINITY.to_bits()),
        DType::F16 => halves(f16::INFINITY.to_bits()),
        // e4m3 has one NaN of each sign, and no infinity.
        DType::F8 => bytes.iter().fold(0, |most, byte| (byte & 0x7f).max(most)) < 0x7f,
        DType::I32 | DType::U8 | DType::I8 | DType::F4 => true,
    }
}

impl Conversion {
    pub fn is_copy(self) -> bool {
        self.from == self.to
    }

    /// Returns the number of bytes written. Neither side needs to be aligned.
    pub fn apply(self, source: &[u8], target: &mut [u8]) -> usize {
        // Values pass through f32 in runs that fit the L1 cache.
        const RUN: usize = 2048;
        let (from_bytes, to_bytes) = (self.from.bytes() as usize, self.to.bytes() as usize);
        let target = &mut target[..source.len() / from_bytes * to_bytes];
        let (mut floats, mut halves) = ([0f32; RUN], [0u16; RUN]);
        for (source, target) in source.chunks(RUN * from_bytes).zip(target.chunks_mut(RUN * to_bytes)) {
            let (floats, halves) = (&mut floats[..source.len() / from_bytes], &mut halves[..source.len() / from_bytes]);
            if self.from == DType::F32 {
                bytemuck::cast_slice_mut(floats).copy_from_slice(source);
            } else {
                bytemuck::cast_slice_mut(halves).copy_from_slice(source);
            }
            match self.from {
                DType::Bf16 => bytemuck::cast_slice::<_, bf16>(halves).convert_to_f32_slice(floats),
                DType::F16 => bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(floats),
                _ => {}
            }
            match self.to {
                DType::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(halves).convert_from_f32_slice(floats),
                DType::F16 => bytemuck::cast_slice_mut::<_, f16>(halves).convert_from_f32_slice(floats),
                _ => {}
            }
            target.copy_from_slice(if self.to == DType::F32 {
                bytemuck::cast_slice(floats)
            } else {
                bytemuck::cast_slice(halves)
            });
        }
        target.len()
    }

    /// Quantises whole rows to 8 bits, and writes each row's scale.
    pub fn quantise(
        self,
        QuantiseOnLoad { cols, rotation, .. }: QuantiseOnLoad,
        source: &[u8],
        (quantised, scales): (&mut [u8], &mut [u8]),
    ) {
        let (row, cols) = (&mut [0f32; QUANTISED_COLS_MAX as usize][..cols as usize], cols as usize);
        let rows = source.chunks(cols * self.from.bytes() as usize).zip(quantised.chunks_mut(cols));
        for ((source, quantised), scale) in rows.zip(scales.as_chunks_mut().0) {
            Self { to: DType::F32, ..self }.apply(source, bytemuck::cast_slice_mut(row));
            *scale = crate::runtime::quantise::quantise(row, rotation, self.to, quantised).to_ne_bytes();
        }
    }

    /// Allocates the result, so it is not for the hot path.
    pub fn to_vec(self, source: &[u8]) -> Vec<u8> {
        let mut target = vec![0; source.len() / self.from.bytes() as usize * self.to.bytes() as usize];
        self.apply(source, &mut target);
        target
    }
}

/// Puts whole tiles' worth of NVFP4's block scales, in rows of `cols`, into the order in which the kernels read them.
pub fn tile_block_scales(source: &[u8], cols: usize, target: &mut [u8]) {
    let band_bytes = NVFP4_TILE[0] as usize * cols;
    for (source, target) in source.chunks(band_bytes).zip(target.chunks_mut(band_bytes)) {
        for (index, &scale) in source.iter().enumerate() {
            target[tiled_offset(index / cols, index % cols)] = scale;
        }
    }
}

/// Multiplies floats in place. They need not be aligned.
pub fn multiply(dtype: DType, bytes: &mut [u8], factor: f32) {
    match dtype {
        DType::Bf16 => bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .for_each(|x| *x = bf16::from_f32(bf16::from_le_bytes(*x).to_f32() * factor).to_le_bytes()),
        DType::F16 => bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .for_each(|x| *x = f16::from_f32(f16::from_le_bytes(*x).to_f32() * factor).to_le_bytes()),
        _ => bytes.as_chunks_mut().0.iter_mut().for_each(|x| *x = (f32::from_le_bytes(*x) * factor).to_le_bytes()),
    }
}
