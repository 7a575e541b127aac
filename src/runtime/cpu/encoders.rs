//! The steps that only the encoders need. These are the references for `kernels/encoders.cu`.

use super::memory::Matrix;
use super::rows::combine;
use super::transformer::apply_rope;
use h3run_plan::{Interpolate, Rope, Snake, Transpose};

pub fn rope(Rope { qkv, bias, rope }: Rope<Matrix>) {
    qkv.for_each_row(|row, qkv: &mut [f32]| {
        combine(qkv, &bias, 0, |x, bias| x + bias);
        let rotated_cols = qkv.len() / 3 * 2;
        qkv[..rotated_cols].chunks_mut(rope.cols()).for_each(|head| apply_rope(head, rope.row(row)));
    });
}

pub fn interpolate(Interpolate { table, indices, shares, y }: Interpolate<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        y.fill(0.0);
        for (&index, share) in indices.row_of::<u32>(row).iter().zip(shares.row(row)) {
            y.iter_mut().zip(table.row(index as usize)).for_each(|(y, value)| *y += share * value);
        }
    });
}

pub fn transpose(Transpose { x, y, run }: Transpose<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let new_run = y.len() / run as usize;
        for (first, y) in y.chunks_mut(new_run).enumerate() {
            let mut column = x.row(row)[first..].iter().step_by(run as usize);
            y.fill_with(|| column.next().copied().unwrap_or(0.0));
        }
    });
}

pub fn snake(Snake { x, alpha, y }: Snake<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        for ((y, x), alpha) in y.iter_mut().zip(x.row(row)).zip(alpha.row(0)) {
            *y = x + (alpha * x).sin().powi(2) / (alpha + 1e-9);
        }
    });
}
