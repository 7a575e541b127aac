//! The steps between a transformer layer's products: the twins of `kernels/transformer.cu`.

use super::memory::Matrix;
use super::simd::{LANES, silu};
use h3run_plan::{Norm, QkNormRope, Residual, SwiGlu};

pub fn norm(Norm { x, weight, scale, shift, classes, y, centred, eps }: Norm<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let (x, class) = (x.row(row), class_of(&classes, row));
        let mean = if centred { mean_of(x, |x| x) } else { 0.0 };
        let inverse = (mean_of(x, |x| (x - mean) * (x - mean)) + eps).sqrt().recip();
        y.iter_mut().zip(x).zip(weight.row(0)).for_each(|((y, x), weight)| *y = (x - mean) * inverse * weight);
        combine(y, &scale, class, |y, scale| y * (1.0 + scale));
        combine(y, &shift, class, |y, shift| y + shift);
    });
}

pub fn qk_norm_rope(QkNormRope { qkv, bias, weights, rope, heads, eps }: QkNormRope<Matrix>) {
    qkv.for_each_row(|row, qkv: &mut [f32]| {
        combine(qkv, &bias, 0, |x, bias| x + bias);
        for (index, head) in (0..heads.query + heads.key_value).zip(qkv.chunks_mut(heads.size as usize)) {
            let inverse = (mean_of(head, |x| x * x) + eps).sqrt().recip();
            head.iter_mut().for_each(|x| *x *= inverse);
            combine(head, &weights, usize::from(index >= heads.query), |x, weight| x * weight);
            if let Some(rope) = &rope {
                rotate(head, rope.row(row % rope.rows()));
            }
        }
    });
}

/// `angles` is a row of `[cos; sin]`.
pub fn rotate(head: &mut [f32], angles: &[f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cos.len());
    for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

pub fn swiglu(SwiGlu { x, bias, y }: SwiGlu<Matrix>) {
    y.for_each_row(|row, y: &mut [f32]| {
        let (values, gates) = x.row(row).split_at(y.len());
        let inputs = values.iter().zip(gates);
        match bias.as_ref().map(|bias| bias.row(0).split_at(y.len())) {
            None => y.iter_mut().zip(inputs).for_each(|(y, (value, gate))| *y = value * silu(*gate)),
            Some((of_values, of_gates)) => {
                for ((y, (value, gate)), bias) in y.iter_mut().zip(inputs).zip(of_values.iter().zip(of_gates)) {
                    *y = (value + bias.0) * silu(gate + bias.1);
                }
            }
        }
    });
}

pub fn residual(Residual { x, branch, bias, gate, classes }: Residual<Matrix>) {
    x.for_each_row(|row, x: &mut [f32]| {
        let bias = bias.as_ref().map(|bias| bias.row(0));
        let gate = gate.as_ref().map(|gate| gate.row(class_of(&classes, row)));
        for (col, (x, branch)) in x.iter_mut().zip(branch.row(row)).enumerate() {
            *x += gate.map_or(1.0, |gate| gate[col]) * (branch + bias.map_or(0.0, |bias| bias[col]));
        }
    });
}

fn class_of(classes: &Option<Matrix>, row: usize) -> usize {
    classes.as_ref().map_or(0, |classes| classes.row_of::<u32>(row)[0] as usize)
}

/// Applies a row of an optional operand.
pub fn combine(values: &mut [f32], operand: &Option<Matrix>, row: usize, apply: impl Fn(f32, f32) -> f32) {
    if let Some(operand) = operand {
        values.iter_mut().zip(operand.row(row)).for_each(|(value, &other)| *value = apply(*value, other));
    }
}

/// Sixteen running sums vectorise, and lose less than one would.
pub fn mean_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut sums = [0.0; LANES];
    for chunk in values.chunks(LANES) {
        sums.iter_mut().zip(chunk).for_each(|(sum, &value)| *sum += term(value));
    }
    sums.iter().sum::<f32>() / values.len() as f32
}
