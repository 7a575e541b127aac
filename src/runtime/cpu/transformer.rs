//! The steps between a transformer layer's matmuls. These are the references for `kernels/transformer.cu`.

use super::math::{mean_of, silu};
use super::memory::{Matrix, Workspace};
use super::quantise::{finish_matmul_output, load_matmul_output, store_activations};
use super::rows::combine;
use h3run_plan::{AddNorm, Gated, MatmulOutput, Norm, QkNormRope, Residual, SwiGlu, TILE_ROWS};

/// A matmul's output is read this many columns at a time, into a buffer on the stack.
const RUN: usize = 512;

pub fn add_norm(AddNorm { mut x, branch, norm, classes, y }: AddNorm<Matrix>, workspace: &Workspace) {
    if let Some(branch) = branch {
        add_branch(x.reborrow(), &branch, &classes);
    }
    store_activations(y, workspace, |row, y| {
        let (x, class) = (x.row(row), class_of(&classes, row));
        let Some(Norm { weight, scale, shift, centred, eps }) = &norm else { return y.copy_from_slice(x) };
        let mean = if *centred { mean_of(x, |x| x) } else { 0.0 };
        let inverse = (mean_of(x, |x| (x - mean) * (x - mean)) + eps).sqrt().recip();
        y.iter_mut().zip(x).zip(weight.row(0)).for_each(|((y, x), weight)| *y = (x - mean) * inverse * weight);
        combine(y, scale, class, |y, scale| y * (1.0 + scale));
        combine(y, shift, class, |y, shift| y + shift);
    });
}

pub fn qk_norm_rope(kernel: QkNormRope<Matrix>) {
    let QkNormRope { qkv, weights, rope, tile_means, first_position, sequence_rows, heads, eps } = kernel;
    let MatmulOutput { values: mut qkv, row_scales, col_scales, lora, bias } = qkv;
    qkv.reborrow().for_each_row(|row, qkv: &mut [f32]| {
        finish_matmul_output([&row_scales, &col_scales, &lora, &bias], row, 0, qkv);
        for (index, head) in (0..heads.query + heads.key_value).zip(qkv.chunks_mut(heads.size as usize)) {
            let inverse = (mean_of(head, |x| x * x) + eps).sqrt().recip();
            head.iter_mut().for_each(|x| *x *= inverse);
            combine(head, &weights, usize::from(index >= heads.query), |x, weight| x * weight);
            if let Some(rope) = &rope {
                apply_rope(head, rope.row((first_position as usize + row) % rope.rows()));
            }
        }
    });
    let Some(tile_means) = tile_means else { return };
    tile_means.for_each_row(|tile, means: &mut [f32]| {
        let first = (first_position / TILE_ROWS + tile as u32) * TILE_ROWS;
        let share = (TILE_ROWS.min(sequence_rows - first) as f32).recip();
        for position in first.max(first_position)..(first + TILE_ROWS).min(first_position + qkv.rows() as u32) {
            means
                .iter_mut()
                .zip(qkv.row((position - first_position) as usize))
                .for_each(|(mean, x)| *mean += x * share);
        }
    });
}

/// Rotates one head by `angles`, a row of `[cos; sin]`.
pub fn apply_rope(head: &mut [f32], angles: &[f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let (firsts, seconds) = head.split_at_mut(cos.len());
    for ((a, b), (cos, sin)) in firsts.iter_mut().zip(seconds).zip(cos.iter().zip(sin)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

pub fn swiglu(SwiGlu { x, y }: SwiGlu<Matrix>, workspace: &Workspace) {
    store_activations(y, workspace, |row, y| {
        let mut gates = [0.0; RUN];
        load_matmul_output(&x, row, 0, y);
        for (first, y) in (y.len()..).step_by(RUN).zip(y.chunks_mut(RUN)) {
            load_matmul_output(&x, row, first, &mut gates[..y.len()]);
            y.iter_mut().zip(&gates).for_each(|(y, &gate)| *y *= silu(gate));
        }
    });
}

pub fn residual(Residual { x, branch, classes }: Residual<Matrix>) {
    add_branch(x, &branch, &classes);
}

fn add_branch(x: Matrix, Gated { matmul, gate }: &Gated<Matrix>, classes: &Option<Matrix>) {
    x.for_each_row(|row, x: &mut [f32]| {
        let (gate, mut terms) = (gate.as_ref().map(|gate| gate.row(class_of(classes, row))), [0.0; RUN]);
        for (first, x) in (0..).step_by(RUN).zip(x.chunks_mut(RUN)) {
            load_matmul_output(matmul, row, first, &mut terms[..x.len()]);
            for (col, (x, term)) in (first..).zip(x.iter_mut().zip(&terms)) {
                *x += gate.map_or(1.0, |gate| gate[col]) * term;
            }
        }
    });
}

fn class_of(classes: &Option<Matrix>, row: usize) -> usize {
    classes.as_ref().map_or(0, |classes| classes.row_of::<u32>(row)[0] as usize)
}
