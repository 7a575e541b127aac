//! What it costs in accuracy to merge a LoRA into weights before they are rounded, or to quantise its `down`, against a
//! branch in floats beside the same matmul. `plan/src/model/prepare.rs` rests on these results.

use crate::runtime::quantise::{decode, from_e2m1, from_e4m3, nvfp4_row_scale, quantise, rotate, to_nvfp4};
use crate::runtime::random::Generator;
use h3run_plan::DType::{self, F4, F8, I8};

const ROWS: usize = 96;
const OUTPUTS: usize = 192;
const INPUTS: usize = 256;
const RANK: usize = 16;
const ROTATION: u32 = 256;

/// Roughly normal, with a standard deviation of `deviation`.
fn random(generator: &mut Generator, count: usize, deviation: f32) -> Vec<f32> {
    Vec::from_iter((0..count).map(|_| 2.0 * deviation * ((0..3).map(|_| generator.uniform()).sum::<f32>() - 1.5)))
}

/// `x weightᵀ`, where both have `depth` columns.
fn matmul(x: &[f32], weight: &[f32], depth: usize) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    x.chunks(depth).flat_map(|row| weight.chunks(depth).map(move |other| dot(row, other))).collect()
}

fn add(a: &[f32], b: &[f32], factor: f32) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + factor * b).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The values that a matrix stands for once each row has been rotated and quantised.
fn rounded(matrix: &[f32], dtype: DType) -> Vec<f32> {
    let mut values = matrix.to_vec();
    for row in values.chunks_mut(INPUTS) {
        if dtype == F4 {
            rotate(row, ROTATION);
            let row_scale = nvfp4_row_scale(row);
            for block in row.as_chunks_mut().0 {
                let (scale, bytes) = to_nvfp4(block, row_scale);
                let nibble = |col: usize| bytes[col / 2] >> (4 - col % 2 * 4) & 0xf;
                *block = std::array::from_fn(|col| from_e2m1(nibble(col)) * from_e4m3(scale) * row_scale);
            }
        } else {
            let mut bytes = [0; INPUTS];
            let scale = quantise(row, ROTATION, dtype, &mut bytes);
            row.iter_mut().zip(bytes).for_each(|(value, byte)| *value = decode(dtype, byte) * scale);
        }
        rotate(row, ROTATION);
    }
    values
}

struct Layer {
    x: Vec<f32>,
    /// The weights as the file has them.
    weight: Vec<f32>,
    down: Vec<f32>,
    up: Vec<f32>,
    delta: Vec<f32>,
}

impl Layer {
    /// A layer whose LoRA changes the weights by `share` of their size.
    fn new(stored: Option<DType>, share: f32) -> Self {
        let generator = &mut Generator::new(22);
        let (x, weight) = (random(generator, ROWS * INPUTS, 1.0), random(generator, OUTPUTS * INPUTS, 1.0));
        let (down, up) = (random(generator, RANK * INPUTS, 1.0), random(generator, OUTPUTS * RANK, share / 4.0));
        let transposed = Vec::from_iter((0..INPUTS * RANK).map(|index| down[index % RANK * INPUTS + index / RANK]));
        let weight = stored.map_or(weight.clone(), |dtype| rounded(&weight, dtype));
        Self { delta: matmul(&up, &transposed, RANK), x, weight, down, up }
    }

    fn without_lora(&self, dtype: DType) -> Vec<f32> {
        matmul(&rounded(&self.x, dtype), &rounded(&self.weight, dtype), INPUTS)
    }

    fn merged(&self, dtype: DType) -> Vec<f32> {
        matmul(&rounded(&self.x, dtype), &rounded(&add(&self.weight, &self.delta, 1.0), dtype), INPUTS)
    }

    fn with_quantised_down(&self, dtype: DType) -> Vec<f32> {
        let inner = matmul(&rounded(&self.x, dtype), &rounded(&self.down, dtype), INPUTS);
        add(&self.without_lora(dtype), &matmul(&inner, &self.up, RANK), 1.0)
    }

    /// The error of `result` over that of a branch in floats, and how much of the LoRA's own term `result` has.
    fn judge(&self, result: &[f32], dtype: DType) -> [f64; 2] {
        let (term, without_lora) = (matmul(&self.x, &self.delta, INPUTS), self.without_lora(dtype));
        let exact = add(&matmul(&self.x, &self.weight, INPUTS), &term, 1.0);
        let [error, branch_error] = [result, &add(&without_lora, &term, 1.0)].map(|y| add(y, &exact, -1.0));
        let kept = dot(&add(result, &without_lora, -1.0), &term) / dot(&term, &term);
        [(dot(&error, &error) / dot(&branch_error, &branch_error)).sqrt(), kept]
    }
}

/// Allows for two draws of the same rounding noise, which differ by about half a percent at this size.
#[track_caller]
fn assert_as_good_as_a_float_branch([error_ratio, kept]: [f64; 2]) {
    assert!(error_ratio <= 1.01 && (0.9..=1.1).contains(&kept), "{error_ratio} times the error, {kept} of the LoRA");
}

#[test]
fn merging_into_weights_that_are_rounded_anyway_adds_no_error() {
    for (stored, dtype) in [(Some(I8), F4), (Some(I8), F8), (None, F8), (Some(F8), I8), (Some(F4), I8)] {
        for share in [0.003, 0.01, 0.1] {
            let layer = Layer::new(stored, share);
            assert_as_good_as_a_float_branch(layer.judge(&layer.merged(dtype), dtype));
        }
    }
}

#[test]
fn a_quantised_down_factor_adds_no_error() {
    for dtype in [I8, F8, F4] {
        for share in [0.003, 0.01, 0.08] {
            let layer = Layer::new(Some(dtype), share);
            assert_as_good_as_a_float_branch(layer.judge(&layer.with_quantised_down(dtype), dtype));
        }
    }
}

#[test]
fn merging_into_weights_that_are_stored_in_the_matmuls_format_would_lose_a_small_lora() {
    for dtype in [I8, F8, F4] {
        let layer = Layer::new(Some(dtype), 0.002);
        let [_, kept] = layer.judge(&layer.merged(dtype), dtype);
        assert!(kept < 0.6, "{dtype:?} keeps {kept}");
    }
}
