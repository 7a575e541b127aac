//! Finds the LoRAs of a fused qkv that are three LoRAs side by side, as ComfyUI's copies of the Turbo LoRAs are. Two
//! thirds of their `up` are zeros, which need not be multiplied.

use crate::error::Result;
use crate::weights::formats::catalog::StoredTensor;
use crate::weights::formats::header::dtype_of;
use crate::weights::formats::tensor_names::{QkvLayout, RowSelection};
use h3run_plan::DType;
use rayon::prelude::*;

const READ_BYTES: usize = 2 << 20;

/// Whether q's rows of `up` use only the first third of its columns, k's only the second and v's only the third. Every
/// value is looked at before the answer is yes. The tensor's shape must have been checked.
pub fn is_block_diagonal(up: &StoredTensor) -> Result<bool> {
    let [rows, cols] = up.matrix_size().map(|size| size as usize);
    let is_stacked = matches!(up.rows, RowSelection::All | RowSelection::Qkv { layout: QkvLayout::Stacked, .. });
    let Some(dtype @ (DType::F32 | DType::F16 | DType::Bf16)) = dtype_of(up.info.dtype) else { return Ok(false) };
    if !is_stacked || !cols.is_multiple_of(3) {
        return Ok(false);
    }
    let (header, start_bytes, row_bytes) = (up.header, up.offset_bytes, cols * dtype.bytes() as usize);
    let has_zeros_from = |first_row: usize, count: usize| -> Result<bool> {
        let count = count.min(rows - first_row);
        let bytes = header.bytes_at(start_bytes + (first_row * row_bytes) as u64, count * row_bytes)?;
        let mut stray_bits = 0;
        for (row, bytes) in (first_row..).zip(bytes.chunks(row_bytes)) {
            let others = bytes.chunks(row_bytes / 3).enumerate().filter(|(third, _)| *third != row / (rows / 3));
            stray_bits |= others.fold(0, |bits, (_, third)| third.iter().fold(bits, |bits, byte| bits | byte));
        }
        Ok(stray_bits == 0)
    };
    // An ordinary LoRA shows in its first row.
    if !has_zeros_from(0, 1)? {
        return Ok(false);
    }
    let rows_at_once = READ_BYTES / row_bytes;
    let reads =
        (0..rows).into_par_iter().step_by(rows_at_once).map(|first_row| has_zeros_from(first_row, rows_at_once));
    reads.try_reduce(|| true, |a, b| Ok(a && b))
}
