//! Quantising, dequantising and quantised matmuls. These are the references for `kernels/quantise.cu` and for cuBLASLt.
//!
//! A run on the CPU only dequantises its weights, and then stays in f32. The rest is here to check the GPU.

use super::math::silu;
use super::memory::{Matrix, Workspace};
use super::rows::{combine, load_floats};
use crate::runtime::quantise::{
    decode, from_e2m1, from_e4m3, nvfp4_row_scale, quantise, rotate, tiled_offset, to_nvfp4,
};
use h3run_plan::{Activations, DType, Dequantise, Int8Matmul, Matmul, MatmulOutput, NVFP4_BLOCK_COLS, Requantise};

const BLOCK_COLS: usize = NVFP4_BLOCK_COLS as usize;

pub fn dequantise(Dequantise { quantised, block_scales, row_scales, col_scales, y, rotation }: Dequantise<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        load_row(y, &quantised, row);
        let row_scale = row_scales.as_ref().map_or(1.0, |scales| scales.row(0)[row]);
        for (block, y) in y.chunks_mut(BLOCK_COLS).enumerate() {
            let scale = row_scale * block_scales.as_ref().map_or(1.0, |scales| tiled_scale(scales, row, block));
            y.iter_mut().for_each(|y| *y *= scale);
        }
        rotate(y, rotation);
        combine(y, &col_scales, 0, |y, scale| y * scale);
    });
}

/// One row of a matrix of any type, without its scales.
fn load_row(y: &mut [f32], matrix: &Matrix, row: usize) {
    match matrix.dtype() {
        DType::F4 => y.as_chunks_mut().0.iter_mut().zip(matrix.row_of::<u8>(row)).for_each(|(pair, byte)| {
            *pair = [byte >> 4, byte & 0xf].map(from_e2m1);
        }),
        dtype @ (DType::I8 | DType::F8) => {
            y.iter_mut().zip(matrix.row_of(row)).for_each(|(y, &byte)| *y = decode(dtype, byte));
        }
        _ => load_floats(y, matrix, row, &(0..matrix.cols())),
    }
}

/// Where one of NVFP4's block scales lies. They have the shape of a plain matrix, but are stored in swizzled tiles of
/// 128 rows by 4 blocks.
fn tiled_place(scales: &Matrix, row: usize, block: usize) -> [usize; 2] {
    let within_tiles = tiled_offset(row, block);
    [row / 128 * 128 + within_tiles / scales.cols(), within_tiles % scales.cols()]
}

fn tiled_scale(scales: &Matrix, row: usize, block: usize) -> f32 {
    let [stored_row, col] = tiled_place(scales, row, block);
    from_e4m3(scales.row_of(stored_row)[col])
}

/// One value of an operand, with its block scale but without its row's.
fn value_at(operand: &Matrix, block_scales: Option<&Matrix>, row: usize, col: usize) -> f64 {
    let bytes = operand.row_of::<u8>(row);
    f64::from(match block_scales {
        Some(scales) => {
            from_e2m1(bytes[col / 2] >> (4 - col % 2 * 4) & 0xf) * tiled_scale(scales, row, col / BLOCK_COLS)
        }
        None => decode(operand.dtype(), bytes[col]),
    })
}

/// Sums in f64.
pub fn matmul(Matmul { x, weight, block_scales, y, accumulate, .. }: Matmul<Matrix>) {
    let [of_x, of_weight] = [0, 1].map(|index| block_scales.as_ref().map(|both| &both[index]));
    let sum = |row: usize, col: usize| -> f64 {
        (0..x.cols()).map(|depth| value_at(&x, of_x, row, depth) * value_at(&weight, of_weight, col, depth)).sum()
    };
    y.for_each_row(|row, y: &mut [f32]| {
        for (col, y) in y.iter_mut().enumerate() {
            *y = sum(row, col) as f32 + if accumulate { *y } else { 0.0 };
        }
    });
}

/// The reference for `kernels/matmul_int8.cu`.
pub fn int8_matmul(kernel: Int8Matmul<Matrix>) {
    let Int8Matmul { x, x_scales, weight, weight_scales, bias, lora_inner, lora_up, y, has_swiglu, .. } = kernel;
    let output = |row: usize, col: usize| {
        let pairs = x.row_of::<i8>(row).iter().zip(weight.row_of::<i8>(col));
        let sum: i32 = pairs.map(|(&x, &weight)| i32::from(x) * i32::from(weight)).sum();
        let lora = lora_inner.as_ref().zip(lora_up.as_ref()).map_or(0.0, |(inner, up)| {
            inner.row(row).iter().zip(up.row(col)).map(|(inner, up)| inner * up).sum::<f32>()
        });
        sum as f32 * x_scales.row(row)[0] * weight_scales.row(0)[col]
            + bias.as_ref().map_or(0.0, |bias| bias.row(0)[col])
            + lora
    };
    let cols = y.cols();
    y.for_each_row(|row, y: &mut [f32]| {
        for (col, y) in y.iter_mut().enumerate() {
            *y = output(row, col) * if has_swiglu { silu(output(row, cols + col)) } else { 1.0 };
        }
    });
}

/// Fills `y` from one row of a matmul's output, starting at column `first`.
pub fn load_matmul_output(matmul: &MatmulOutput<Matrix>, row: usize, first: usize, y: &mut [f32]) {
    y.copy_from_slice(&matmul.values.row(row)[first..first + y.len()]);
    let MatmulOutput { row_scales, col_scales, lora, bias, .. } = matmul;
    finish_matmul_output([row_scales, col_scales, lora, bias], row, first, y);
}

/// Applies the scales, the LoRA branch and the bias to values that are in `y` already.
pub fn finish_matmul_output(
    [row_scales, col_scales, lora, bias]: [&Option<Matrix>; 4],
    row: usize,
    first: usize,
    y: &mut [f32],
) {
    if let Some((of_rows, of_cols)) = row_scales.as_ref().zip(col_scales.as_ref()) {
        y.iter_mut().zip(&of_cols.row(0)[first..]).for_each(|(y, scale)| *y *= of_rows.row(row)[0] * scale);
    }
    for terms in lora.iter().map(|lora| lora.row(row)).chain(bias.iter().map(|bias| bias.row(0))) {
        y.iter_mut().zip(&terms[first..]).for_each(|(y, term)| *y += term);
    }
}

/// Writes every row as floats, quantised, or both, as `y` asks. `produce` computes one row, once for each form.
pub fn store_activations(y: Activations<Matrix>, workspace: &Workspace, produce: impl Fn(usize, &mut [f32]) + Sync) {
    if let Some(values) = y.values {
        values.for_each_row(&produce);
    }
    let Some((mut quantised, mut scales)) = y.quantised.zip(y.scales) else { return };
    let mut block_scales = y.block_scales;
    // The last tile's spare rows stay zero.
    if let Some(scales) = &mut block_scales {
        scales.reborrow().for_each_row(|_, bytes: &mut [u8]| bytes.fill(0));
    }
    workspace.with_scratch(|scratch| {
        let (values, dtype) = (&mut scratch.as_flattened_mut()[..quantised.cols()], quantised.dtype());
        for row in 0..quantised.rows() {
            produce(row, values);
            scales.row_mut(row)[0] = match &mut block_scales {
                Some(block_scales) => {
                    rotate(values, y.rotation);
                    store_nvfp4(values, quantised.row_mut(row), block_scales, row)
                }
                None => quantise(values, y.rotation, dtype, quantised.row_mut(row)),
            };
        }
    });
}

/// Returns the row's scale.
fn store_nvfp4(values: &[f32], quantised: &mut [u8], block_scales: &mut Matrix, row: usize) -> f32 {
    let row_scale = nvfp4_row_scale(values);
    for (block, (values, bytes)) in values.as_chunks().0.iter().zip(quantised.as_chunks_mut().0).enumerate() {
        let [stored_row, col] = tiled_place(block_scales, row, block);
        (block_scales.row_mut(stored_row)[col], *bytes) = to_nvfp4(values, row_scale);
    }
    row_scale
}

pub fn requantise(Requantise { weight, row_scales, delta, y }: Requantise<Matrix>, workspace: &Workspace) {
    store_activations(y, workspace, |row, y| {
        load_row(y, &weight, row);
        let scale = row_scales.as_ref().map_or(1.0, |scales| scales.row(0)[row]);
        y.iter_mut().for_each(|y| *y *= scale);
        combine(y, &delta, row, |y, term| y + term);
    });
}

#[cfg(test)]
mod tests {
    use crate::runtime::testing::{Data, decode, run_on_cpu};
    use crate::testing::checks::assert_close;
    use h3run_plan::{DType, Dequantise, Kernel, Shape};
    use safetensors::Dtype;

    /// A wrong rotation, order of nibbles or tiling of scales still looks plausible, so the expected values come from
    /// another implementation.
    #[test]
    fn formats_decode_as_in_comfy_kitchen() {
        let golden =
            safetensors::SafeTensors::deserialize(include_bytes!("../../../tests/golden/formats.safetensors")).unwrap();
        for (case, rotation) in [("convrot256", 256), ("convrot64", 64), ("fp8", 1), ("nvfp4", 1)] {
            let matrix = |name: &str| {
                let tensor = golden.tensor(&format!("{case}.{name}")).ok()?;
                let dtype = match tensor.dtype() {
                    Dtype::F32 => DType::F32,
                    Dtype::BF16 => DType::Bf16,
                    Dtype::I8 => DType::I8,
                    Dtype::F8_E4M3 => DType::F8,
                    // NVFP4 is stored as bytes, with two values in each.
                    Dtype::U8 => DType::F4,
                    other => panic!("{case}.{name} is {other:?}"),
                };
                let rows = if name == "row_scales" { 1 } else { tensor.shape()[0] };
                let values = decode(dtype, tensor.data());
                Some(Data { shape: Shape::dense(dtype, rows as u32, (values.len() / rows) as u32), values })
            };
            let (quantised, expected) = (matrix("codes").unwrap(), matrix("values").unwrap());
            let (block_scales, row_scales) = (matrix("block_scales"), matrix("row_scales"));
            let y = Data::blank(DType::F32, [expected.shape.rows, expected.shape.cols]);
            let kernel =
                Kernel::Dequantise(Dequantise { quantised, block_scales, row_scales, col_scales: None, y, rotation });
            assert_close(case, &run_on_cpu(&kernel, 2)[0], &expected.values, 1e-6);
        }
    }
}
