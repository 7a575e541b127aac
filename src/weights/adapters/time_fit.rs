//! Lets a LoRA that was trained on the full time embedding act on a pruned DiT, which has only a narrow table.
//!
//! The embedding `u(t)` is a smooth curve, and the table's rows `c(t)` were made to span it. So `u(t) = P c(t) + p0`
//! holds closely, for a `P` and a `p0` that least squares finds. The LoRA then reads that in place of `u(t)`.

use super::lora::is_adaln;
use crate::error::Result;
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::tensor_names::TIME_EMBEDDER_TENSORS;
use h3run_plan::{TimeCurve, Variant};
use std::collections::BTreeSet;

/// The fit uses at least this many of the table's rows, and at least four for each of its columns.
const SAMPLES_MIN: usize = 64;
/// A column of the table is left out if the earlier ones explain all but this share of it.
const NOVELTY_MIN: f64 = 1e-6;

pub struct TimeFit {
    /// `P`, with a row for each channel of the embedding.
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
    /// The norm of what the fit leaves, over that of the embedding.
    pub error: f32,
}

/// The widths of the embedding that a pruned DiT's LoRAs read, other than its table's, each with the LoRA's index.
pub fn wanted_widths(variant: &Variant) -> BTreeSet<(u32, u32)> {
    let TimeCurve::Table { rank, .. } = variant.time_curve else { return BTreeSet::new() };
    let adapters = variant.adapters.iter().filter(|(module, _)| is_adaln(module)).flat_map(|(_, all)| all);
    let lokrs = variant.lokrs.iter().filter(|(module, _)| is_adaln(module)).flat_map(|(_, all)| all);
    let of_lokrs = lokrs.map(|lokr| (lokr.w1.cols * lokr.w2.cols, lokr.lora));
    adapters.map(|adapter| (adapter.inputs, adapter.lora)).chain(of_lokrs).filter(|&(width, _)| width != rank).collect()
}

impl TimeFit {
    /// Fits the embedding that `embedder` holds to a table with rows of `rank` numbers, from timestep 0 to 1.
    pub fn new(embedder: &Catalog, table: &[f32], rank: usize) -> Result<Self> {
        let last_row = table.len() / rank - 1;
        let steps = SAMPLES_MIN.max(4 * rank).min(last_row);
        let rows = Vec::from_iter((0..=steps).map(|step| step * last_row / steps));
        let curves = embed(embedder, &Vec::from_iter(rows.iter().map(|&row| row as f32 / last_row as f32)))?;

        let of_table = (0..rank).map(|col| rows.iter().map(|row| f64::from(table[row * rank + col])).collect());
        let basis = orthonormal_basis(&Vec::from_iter([vec![1.0; rows.len()]].into_iter().chain(of_table)));
        let (mut weight, mut bias, mut squares, mut squares_left) = (Vec::new(), Vec::new(), 0.0, 0.0);
        for curve in curves {
            let curve = Vec::from_iter(curve.into_iter().map(f64::from));
            let mut left = Combination { values: curve.clone(), factors: vec![0.0; 1 + rank] };
            left.remove(&basis);
            bias.push(-left.factors[0] as f32);
            weight.extend(left.factors[1..].iter().map(|factor| -factor as f32));
            (squares, squares_left) = (squares + dot(&curve, &curve), squares_left + dot(&left.values, &left.values));
        }
        Ok(Self { weight, bias, error: (squares_left / squares).sqrt() as f32 })
    }
}

/// A value for each timestep, and how much of each of the fit's columns has been added to make it.
struct Combination {
    values: Vec<f64>,
    factors: Vec<f64>,
}

impl Combination {
    /// Takes away its projection on each vector of an orthonormal basis.
    fn remove(&mut self, basis: &[Self]) {
        for unit in basis {
            let length = dot(&self.values, &unit.values);
            let own = self.values.iter_mut().chain(&mut self.factors);
            for (own, other) in own.zip(unit.values.iter().chain(&unit.factors)) {
                *own -= length * other;
            }
        }
    }
}

/// Gram-Schmidt, which unlike the normal equations copes with columns of very different sizes.
fn orthonormal_basis(columns: &[Vec<f64>]) -> Vec<Combination> {
    let mut basis = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let factors = (0..columns.len()).map(|other| f64::from(other == index)).collect();
        let mut next = Combination { values: column.clone(), factors };
        next.remove(&basis);
        let length = dot(&next.values, &next.values).sqrt();
        if length > NOVELTY_MIN * dot(column, column).sqrt() {
            next.values.iter_mut().chain(&mut next.factors).for_each(|value| *value /= length);
            basis.push(next);
        }
    }
    basis
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// `silu(time_embedder(t))`: for each channel, its value at each timestep. `libm` gives every rank the same bits.
fn embed(embedder: &Catalog, timesteps: &[f32]) -> Result<Vec<Vec<f32>>> {
    let frequencies = embedder.find(TIME_EMBEDDER_TENSORS[0])?.matrix_size()[1].min(1 << 16) / 2;
    let mut features = Vec::new();
    for wave in [libm::cosf, libm::sinf] {
        for index in 0..frequencies {
            let frequency = libm::powf(1e4, -(index as f32) / frequencies as f32);
            features.push(timesteps.iter().map(|timestep| wave(timestep * frequency)).collect());
        }
    }
    let inner = layer_with_silu(embedder, &TIME_EMBEDDER_TENSORS[..2], &features)?;
    layer_with_silu(embedder, &TIME_EMBEDDER_TENSORS[2..], &inner)
}

/// One layer, whose weights are read a row at a time. `names` are those of its weight and its bias.
fn layer_with_silu(embedder: &Catalog, names: &[&str], inputs: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let (weight, biases) = (embedder.find(names[0])?, embedder.find(names[1])?.floats()?);
    let unfit =
        || weight.header.mismatch(format!("`{}` is not a matrix of floats that fits its neighbours", weight.name));
    if weight.info.shape != [biases.len(), inputs.len()] || inputs.is_empty() || !weight.has_plain_values() {
        return Err(unfit());
    }
    let mut outputs = Vec::new();
    for (row, bias) in biases.into_iter().enumerate() {
        let mut sums = vec![bias; inputs[0].len()];
        for (factor, input) in
            weight.values(row * inputs.len()..(row + 1) * inputs.len()).ok_or_else(unfit)?.iter().zip(inputs)
        {
            sums.iter_mut().zip(input).for_each(|(sum, x)| *sum += factor * x);
        }
        outputs.push(sums.into_iter().map(|x| x / (1.0 + libm::expf(-x))).collect());
    }
    Ok(outputs)
}
