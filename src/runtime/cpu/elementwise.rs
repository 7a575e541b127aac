//! The small steps outside the blocks' fused kernels. These are the references for `kernels/elementwise.cu`.

use super::math::{exp, silu};
use super::memory::Matrix;
use h3run_plan::{ActivationFn, DType, Elementwise, Gather, MixBlocks};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, SQRT_2};

pub fn elementwise(Elementwise { x, scale, bias, y, activation, factor, accumulate }: Elementwise<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let bytes = x.as_ref().filter(|x| x.dtype() == DType::U8).map(|x| x.row_of::<u8>(row));
        let floats = x.as_ref().filter(|x| x.dtype() != DType::U8).map(|x| x.row(row));
        let [scale, bias] = [&scale, &bias].map(|operand| operand.as_ref().map(|m| m.row(row.min(m.rows() - 1))));
        for (col, y) in y.iter_mut().enumerate() {
            let at = |operand: Option<&[f32]>, absent| operand.map_or(absent, |operand| operand[col]);
            let value = bytes.map_or(at(floats, 0.0), |bytes| bytes[col].into()) * at(scale, 1.0) + at(bias, 0.0);
            *y = factor * activate(activation, value) + if accumulate { *y } else { 0.0 };
        }
    });
}

#[inline]
fn activate(activation: ActivationFn, x: f32) -> f32 {
    match activation {
        ActivationFn::Identity => x,
        ActivationFn::Silu => silu(x),
        ActivationFn::Clamp => x.clamp(-1.0, 1.0),
        ActivationFn::Gelu => 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2)),
        // This uses (1 + tanh(z)) / 2 = sigmoid(2z).
        ActivationFn::GeluTanh => x / (1.0 + exp(-SQRT_2 * FRAC_2_SQRT_PI * (x + 0.044_715 * x * x * x))),
        ActivationFn::Deviation => exp(0.5 * x.clamp(-30.0, 20.0)),
        ActivationFn::RoundToF16 => half::f16::from_f32(x).to_f32(),
        ActivationFn::Reciprocal => 1.0 / if x.abs() < (-60f32).exp2() { (-60f32).exp2() } else { x },
        ActivationFn::SoftClamp => 3.0 * libm::tanhf(x / 3.0),
    }
}

pub fn gather(Gather { x, indices, y }: Gather<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        for (y, &index) in y.iter_mut().zip(indices.row_of::<u32>(row)) {
            *y = x.row(index as usize / x.cols())[index as usize % x.cols()];
        }
    });
}

pub fn mix_blocks(MixBlocks { x, weight, y }: MixBlocks<Matrix>) {
    let block_cols = x.cols() / weight.cols();
    y.for_each_row(|row, y: &mut [f32]| {
        y.fill(0.0);
        for (block, y) in y.chunks_mut(block_cols).enumerate() {
            for (weight, x) in weight.row(block).iter().zip(x.row(row).chunks(block_cols)) {
                y.iter_mut().zip(x).for_each(|(y, x)| *y += weight * x);
            }
        }
    });
}
