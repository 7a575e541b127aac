//! Sol-H3-VAE as its authors describe it, on a whole clip and one row at a time. It shares no code with h3run.

use crate::tensors::Tensors;
use std::collections::BTreeMap;
use std::f32::consts::TAU;

const HEAD: usize = 64;
const EPSILON: f32 = 1e-5;
const WINDOW: [usize; 3] = [5, 16, 16];
const ODD_OFFSETS: [usize; 3] = [2, 8, 8];

type Row = Vec<f32>;

/// A row of the sequence: a cell at a time, height and width, or one of a group's global rows.
#[derive(Clone, Copy)]
enum Place {
    Cell([usize; 3]),
    Global { group: usize },
}

pub struct SolReference(BTreeMap<String, Vec<f32>>);

impl SolReference {
    pub fn new(tensors: &Tensors) -> Self {
        Self(tensors.iter().map(|(name, tensor)| (name.replace("decoder.", ""), tensor.values())).collect())
    }

    /// Turns latents of `[channel, time, height, width]`, no longer normalised, into levels of `[frame, y, x, colour]`.
    pub fn decode(&self, latents: &[f32], size @ [times, height, width]: [usize; 3]) -> Vec<f32> {
        let (cells, mut places, mut rows) = (times * height * width, Vec::new(), Vec::new());
        for cell in 0..cells {
            let channels = Vec::from_iter(latents[cell..].iter().step_by(cells).copied());
            places.push(Place::Cell([cell / (height * width), cell / width % height, cell % width]));
            rows.push(self.linear("x_embedder", &self.linear("post_quant_conv", &channels)));
        }
        let row_width = rows[0].len();
        for group in 0..times.div_ceil(5) {
            places.extend([Place::Global { group }; 5]);
            rows.extend(self.0["register_tokens"].chunks(row_width).map(Vec::from).chain([vec![0.0; row_width]]));
        }
        for block in 0..self.0.keys().filter(|name| name.ends_with("scale1")).count() {
            let offsets = if block % 2 == 1 { ODD_OFFSETS } else { [0; 3] };
            self.block(&format!("blocks.{block}"), &mut rows, &places, offsets, times);
        }
        self.pixels(&rows[..cells], size)
    }

    fn linear(&self, name: &str, x: &[f32]) -> Row {
        let (weight, bias) = (&self.0[&format!("{name}.weight")], &self.0[&format!("{name}.bias")]);
        weight.chunks(x.len()).zip(bias).map(|(weights, bias)| dot(weights, x) + bias).collect()
    }

    fn normed(&self, name: &str, x: &[f32]) -> Row {
        unit(x).iter().zip(&self.0[&format!("{name}.weight")]).map(|(x, weight)| x * weight).collect()
    }

    fn block(&self, at: &str, rows: &mut [Row], places: &[Place], offsets: [usize; 3], times: usize) {
        let mut projected = Vec::new();
        for (row, place) in rows.iter().zip(places) {
            let mut qkv = self.linear(&format!("{at}.attn.to_qkv"), &self.normed(&format!("{at}.norm1"), row));
            for (_, head) in qkv.chunks_mut(HEAD).enumerate().filter(|(index, _)| index % 3 < 2) {
                head.copy_from_slice(&unit(head));
                if let Place::Cell(cell) = place {
                    rotate(head, *cell, offsets);
                }
            }
            projected.push(qkv);
        }
        for ((row, query), place) in rows.iter_mut().zip(&projected).zip(places) {
            let seen = projected.iter().zip(places).filter(|(_, key)| sees(*place, **key, offsets, times));
            let attended = attend(query, &Vec::from_iter(seen.map(|(qkv, _)| qkv)));
            self.add(row, &self.linear(&format!("{at}.attn.to_out"), &attended), &format!("{at}.scale1"));
            let up = self.linear(&format!("{at}.ff.w1"), &self.normed(&format!("{at}.norm2"), row));
            let (gates, values) = up.split_at(up.len() / 2);
            let inner =
                Row::from_iter(gates.iter().zip(values).map(|(gate, value)| gate / (1.0 + (-gate).exp()) * value));
            self.add(row, &self.linear(&format!("{at}.ff.w2"), &inner), &format!("{at}.scale2"));
        }
    }

    fn add(&self, row: &mut [f32], branch: &[f32], scale: &str) {
        row.iter_mut().zip(branch).zip(&self.0[scale]).for_each(|((x, term), scale)| *x += term * scale);
    }

    fn pixels(&self, cells: &[Row], [times, height, width]: [usize; 3]) -> Vec<f32> {
        let patches = Vec::from_iter(cells.iter().map(|row| {
            let mean = row.iter().sum::<f32>() / row.len() as f32;
            let mut normed = self.normed("norm_out", &Row::from_iter(row.iter().map(|x| x - mean)));
            normed.iter_mut().zip(&self.0["norm_out.bias"]).for_each(|(x, bias)| *x += bias);
            self.linear("proj_out", &normed)
        }));
        let mut levels = Vec::new();
        for frame in (0..4 * times).filter(|frame| frame % 20 >= 3) {
            for (y, x) in (0..16 * height).flat_map(|y| (0..16 * width).map(move |x| (y, x))) {
                let patch = &patches[(frame / 4 * height + y / 16) * width + x / 16];
                for (colour, (mean, deviation)) in [(0.485, 0.229), (0.456, 0.224), (0.406, 0.225)].iter().enumerate() {
                    let value: f32 = patch[((colour * 4 + frame % 4) * 16 + y % 16) * 16 + x % 16] * deviation + mean;
                    levels.push((value.clamp(0.0, 1.0) * 255.0).round());
                }
            }
        }
        levels
    }
}

fn sees(query: Place, key: Place, offsets: [usize; 3], times: usize) -> bool {
    let window = |axis: usize, index: usize| (index + offsets[axis]) / WINDOW[axis];
    match (query, key) {
        (Place::Cell(own), Place::Cell(other)) => {
            (0..3).all(|axis| window(axis, own[axis]) == window(axis, other[axis]))
        }
        (Place::Cell([own, ..]), Place::Global { group }) => {
            (5 * group..times.min(5 * group + 5)).any(|time| window(0, time) == window(0, own))
        }
        (Place::Global { group }, Place::Cell([time, ..])) => time / 5 == group,
        (Place::Global { group }, Place::Global { group: other }) => group == other,
    }
}

/// Each row has q, k and v for one head after another.
fn attend(query: &[f32], seen: &[&Row]) -> Row {
    let mut result = Row::new();
    for col in (0..query.len()).step_by(3 * HEAD) {
        let weights =
            Row::from_iter(seen.iter().map(|row| (dot(&query[col..][..HEAD], &row[col + HEAD..]) / 8.0).exp()));
        let (total, mut sums) = (weights.iter().sum::<f32>(), [0.0; HEAD]);
        for (row, weight) in seen.iter().zip(weights) {
            sums.iter_mut().zip(&row[col + 2 * HEAD..]).for_each(|(sum, value)| *sum += weight / total * value);
        }
        result.extend(sums);
    }
    result
}

fn rotate(head: &mut [f32], cell: [usize; 3], offsets: [usize; 3]) {
    for pair in 0..24 {
        let axis = pair / 8;
        let coordinate = 2.0 * (((cell[axis] + offsets[axis]) % WINDOW[axis]) as f32 + 0.5) / WINDOW[axis] as f32 - 1.0;
        let (sin, cos) = (TAU * coordinate * 100f32.powf(-((pair % 8) as f32) / 8.0)).sin_cos();
        let (a, b) = (head[pair], head[pair + 24]);
        (head[pair], head[pair + 24]) = (a * cos - b * sin, b * cos + a * sin);
    }
}

fn unit(x: &[f32]) -> Row {
    let size = (dot(x, x) / x.len() as f32 + EPSILON).sqrt();
    x.iter().map(|x| x / size).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
