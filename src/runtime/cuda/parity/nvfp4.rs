//! Cases for 4-bit activations and matmuls.

use super::operands::run_on_cpu;
use super::{Data, Parity};
use crate::error::Result;
use h3run_plan::DType::{Bf16, F4, F8, F32, I8};
use h3run_plan::*;

/// Blank outputs for a matrix in NVFP4.
pub fn blank([rows, cols]: [u32; 2], rotation: u32) -> Activations<Data> {
    Activations {
        values: None,
        quantised: Some(Data::blank(F4, [rows, cols])),
        scales: Some(Data::blank(F32, [rows, 1])),
        block_scales: Some(Data::blank(F8, [rows.next_multiple_of(NVFP4_TILE[0]), cols / NVFP4_BLOCK_COLS])),
        rotation,
    }
}

/// Random values whose blocks each have a size of their own, so that a scale in the wrong place shows.
fn uneven(t: &mut Parity, size: [u32; 2]) -> Data {
    let mut x = t.random(F32, size);
    for block in x.values.chunks_mut(NVFP4_BLOCK_COLS as usize) {
        let factor = (-6.0 * t.generator.uniform()).exp2();
        block.iter_mut().for_each(|value| *value *= factor);
    }
    x
}

pub fn quantising(t: &mut Parity) -> Result {
    for size in [[1, 64], [131, 192], [3, QUANTISED_COLS_MAX]] {
        let x = uneven(t, size);
        t.check(Kernel::AddNorm(AddNorm::convert(x, blank(size, 1))))?;
        let (weight, row_scales) = (t.quantised(I8, size), Some(t.random(F32, [1, size[0]])));
        for delta in [None, Some(t.random(Bf16, size))] {
            let (weight, row_scales) = (weight.clone(), row_scales.clone());
            t.check(Kernel::Requantise(Requantise { weight, row_scales, delta, y: blank(size, 1) }))?;
        }
    }
    // These are small, because a block scale that rounds the other way would count as a difference.
    let size @ [rows, cols] = [3, 768];
    let y = Activations { values: Some(Data::blank(Bf16, size)), ..blank(size, 256) };
    let norm = Some(Norm { weight: t.random(F32, [1, cols]), scale: None, shift: None, centred: false, eps: 1e-5 });
    let x = t.random(Bf16, size);
    t.check(Kernel::AddNorm(AddNorm { norm, ..AddNorm::convert(x, y) }))?;
    let x = t.scaled_sums([rows, 2 * 128]);
    t.check(Kernel::SwiGlu(SwiGlu { x, y: blank([rows, 128], 64) }))
}

/// Compares NVFP4 matmuls with a reference that sums the dequantised operands in f64.
pub fn matmul(t: &mut Parity) -> Result {
    if !t.has_nvfp4 {
        return Ok(());
    }
    for [rows, cols, depth] in [[1, 64, 64], [37, 192, 320], [128, 128, 128], [261, 256, 192]] {
        let ((x, of_x), (weight, of_weight)) = (operand(t, [rows, depth])?, operand(t, [cols, depth])?);
        let block_scales = Some([of_x, of_weight]);
        let matmul = Matmul { block_scales, ..Matmul::new(x, weight, Data::blank(Bf16, [rows, cols])) };
        t.check(Kernel::Matmul(matmul.clone()))?;
        // The values that it adds to are about as large as its own.
        let y = Data::random(&mut t.generator, Bf16, [rows, cols], 1e6);
        t.check(Kernel::Matmul(Matmul { y, accumulate: true, ..matmul }))?;
    }
    Ok(())
}

/// Random 4-bit values, and their block scales.
fn operand(t: &mut Parity, size @ [rows, cols]: [u32; 2]) -> Result<(Data, Data)> {
    let mut outputs = run_on_cpu(&Kernel::AddNorm(AddNorm::convert(uneven(t, size), blank(size, 1))), 1)?;
    let scales = Shape::dense(F8, rows.next_multiple_of(NVFP4_TILE[0]), cols / NVFP4_BLOCK_COLS);
    let block_scales = Data { shape: scales, values: outputs.remove(2) };
    Ok((Data { shape: Shape::dense(F4, rows, cols), values: outputs.remove(0) }, block_scales))
}
