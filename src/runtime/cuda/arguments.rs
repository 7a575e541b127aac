//! Operands in the form that kernels take them. An absent operand is all zeros.

use super::driver::{DeviceSpan, TensorMap};
use super::layout::{cuda_structs, cuda_types};
use h3run_plan::{
    ActivationFn, Activations, BlockType, ConvWindow, MatmulOutput, PaddingMode, Pattern, PooledKey, QuantisedTiles,
    Shape, StitchGeometry, Window, WindowGrid,
};

/// A tensor in device memory.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: u64,
    pub shape: Shape,
}

impl Operand {
    pub fn new(span: DeviceSpan, shape: Shape) -> Self {
        assert!(shape.extent_bytes() <= span.bytes);
        Self { address: span.address, shape }
    }

    pub fn rows(self, first: u32, count: u32) -> Self {
        assert!(first + count <= self.shape.rows);
        let skipped_bytes = self.shape.dtype.bytes_of(u64::from(first) * u64::from(self.shape.stride));
        Self { address: self.address + skipped_bytes, shape: Shape { rows: count, ..self.shape } }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct DevicePointer(u64);

/// The number of a [`DType`](h3run_plan::DType), at the width of the CUDA enum.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct DTypeTag(u32);

cuda_types!(DevicePointer => "void*", DTypeTag => "DType", TensorMap => "TensorMap");
cuda_types!(ActivationFn => "ActivationFn", BlockType => "BlockType", PaddingMode => "PaddingMode");

cuda_structs! {
    #[derive(Default)]
    struct MatrixArg as "Matrix" { data: DevicePointer, rows: u32, cols: u32, stride: u32, dtype: DTypeTag }

    #[derive(Default)]
    struct MatmulOutputArg as "MatmulOutput" {
        values: MatrixArg, row_scales: MatrixArg, col_scales: MatrixArg, lora: MatrixArg, bias: MatrixArg,
    }

    struct ActivationsArg as "Activations" {
        values: MatrixArg, quantised: MatrixArg, scales: MatrixArg, block_scales: MatrixArg, rotation: u32,
    }

    #[derive(Default)]
    struct PooledKeyArg as "PooledKey" { scores: MatrixArg, values: MatrixArg, key_means: MatrixArg }

    #[derive(Default)]
    struct PatternArg as "Pattern" { rows_of_tile: MatrixArg, kept: MatrixArg, dense_tiles: u32, pooled: PooledKeyArg }

    struct QuantisedTilesArg as "QuantisedTiles" { keys: MatrixArg, values: MatrixArg, tile_info: MatrixArg }

    extern {
        Window { taps, first, step, upsample, stride },
        WindowGrid { height, width, shift },
        ConvWindow { height, width, upsample_log2, taps, stride, time_stride, lead_frames, padding, padding_mode },
        StitchGeometry {
            first_frame, height, tiles_across, rows_per_tile, patches_down, patches_across, patch_pixels, patch_frames,
            pixel_mean, pixel_std,
        },
    }
}

impl From<Operand> for MatrixArg {
    fn from(Operand { address, shape: Shape { dtype, rows, cols, stride } }: Operand) -> Self {
        Self { data: DevicePointer(address), rows, cols, stride, dtype: DTypeTag(dtype as u32) }
    }
}

impl From<Option<Operand>> for MatrixArg {
    fn from(operand: Option<Operand>) -> Self {
        operand.map(Self::from).unwrap_or_default()
    }
}

impl From<MatmulOutput<Operand>> for MatmulOutputArg {
    fn from(MatmulOutput { values, row_scales, col_scales, lora, bias }: MatmulOutput<Operand>) -> Self {
        Self {
            values: values.into(),
            row_scales: row_scales.into(),
            col_scales: col_scales.into(),
            lora: lora.into(),
            bias: bias.into(),
        }
    }
}

impl From<Activations<Operand>> for ActivationsArg {
    fn from(Activations { values, quantised, scales, block_scales, rotation }: Activations<Operand>) -> Self {
        Self {
            values: values.into(),
            quantised: quantised.into(),
            scales: scales.into(),
            block_scales: block_scales.into(),
            rotation,
        }
    }
}

impl From<Pattern<Operand>> for PatternArg {
    fn from(Pattern { rows_of_tile, kept, dense_tiles, pooled }: Pattern<Operand>) -> Self {
        let pooled = pooled.map(|PooledKey { scores, values, key_means }| PooledKeyArg {
            scores: scores.into(),
            values: values.into(),
            key_means: key_means.into(),
        });
        Self { rows_of_tile: rows_of_tile.into(), kept: kept.into(), dense_tiles, pooled: pooled.unwrap_or_default() }
    }
}

impl From<QuantisedTiles<Operand>> for QuantisedTilesArg {
    fn from(QuantisedTiles { keys, values, tile_info }: QuantisedTiles<Operand>) -> Self {
        Self { keys: keys.into(), values: values.into(), tile_info: tile_info.into() }
    }
}
