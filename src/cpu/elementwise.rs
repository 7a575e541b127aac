//! The small steps at the ends of each network: the twins of `kernels/elementwise.cu`.

use super::memory::Matrix;
use super::simd::silu;
use h3run_plan::{Activation, Elementwise, Gather};

pub fn elementwise(Elementwise { x, scale, bias, y, activation, factor, accumulate }: Elementwise<Matrix>) {
    let [scale, bias] = [&scale, &bias].map(|operand| operand.as_ref().map(|operand| operand.row(0)));
    y.for_each_row(|row, y: &mut [f32]| {
        let x = x.as_ref().map(|x| x.row(row));
        for (col, y) in y.iter_mut().enumerate() {
            let at = |operand: Option<&[f32]>, absent| operand.map_or(absent, |operand| operand[col]);
            let value = at(x, 0.0) * at(scale, 1.0) + at(bias, 0.0);
            let activated = match activation {
                Activation::Identity => value,
                Activation::Silu => silu(value),
                Activation::Clamp => value.clamp(-1.0, 1.0),
            };
            *y = factor * activated + if accumulate { *y } else { 0.0 };
        }
    });
}

pub fn gather(Gather { x, indices, y }: Gather<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        for (y, &index) in y.iter_mut().zip(indices.row_of::<u32>(row)) {
            *y = x.row(index as usize / x.cols())[index as usize % x.cols()];
        }
    });
}
