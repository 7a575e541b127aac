//! Helpers that several kernels use to read one row of an operand.

use super::memory::Matrix;
use h3run_plan::DType;
use std::ops::Range;

/// Reads some columns of a bf16 or f32 weight as f32.
pub fn load_floats(floats: &mut [f32], weight: &Matrix, row: usize, cols: &Range<usize>) {
    if weight.dtype() == DType::Bf16 {
        let bits = &weight.row_of::<u16>(row)[cols.clone()];
        floats.iter_mut().zip(bits).for_each(|(value, &bits)| *value = f32::from_bits(u32::from(bits) << 16));
    } else {
        floats.copy_from_slice(&weight.row(row)[cols.clone()]);
    }
}

/// Replaces each value by `apply(value, operand[row, col])`. Without an operand it does nothing.
pub fn combine(values: &mut [f32], operand: &Option<Matrix>, row: usize, apply: impl Fn(f32, f32) -> f32) {
    if let Some(operand) = operand {
        values.iter_mut().zip(operand.row(row)).for_each(|(value, &other)| *value = apply(*value, other));
    }
}
