//! What Sol-Attn adds to sparse attention: the means of its tiles, and the pooled key that stands for the tiles left out.

use super::sample::{Expected, Sample, choose, download, limit_for};
use crate::error::Result;
use crate::runtime::backend::{Backend, View};
use crate::runtime::random::Generator;
use h3run_plan::{DType, PooledKey, QkNormRope, Shape, TILE_ROWS};
use std::f32::consts::LOG2_E;

const SEEDED_TILES: usize = 4;

/// The whole sequence's `[q; k; v]`, of which a kernel finishes one chunk.
pub fn whole_qkv(k: &QkNormRope<View>) -> View {
    let View { offset_bytes, shape } = k.qkv.values;
    let earlier_bytes = shape.dtype.bytes_of(u64::from(k.first_position) * u64::from(shape.stride));
    View { offset_bytes: offset_bytes - earlier_bytes, shape: Shape { rows: k.sequence_rows, ..shape } }
}

/// What some rows of `means` must hold, once every chunk of `qkv` has been added to them.
pub fn expect_means(backend: &mut dyn Backend, qkv: View, means: View, generator: &mut Generator) -> Result<Expected> {
    let (sample, cols) =
        (Sample::of(means, choose(means.shape.rows, SEEDED_TILES, generator)), qkv.shape.cols as usize);
    let mut values = Vec::new();
    for tile in &sample.rows {
        let rows = download(backend, qkv, tile * TILE_ROWS..qkv.shape.rows.min((tile + 1) * TILE_ROWS))?;
        let count = (rows.len() / cols) as f32;
        values.extend((0..cols).map(|col| rows[col..].iter().step_by(cols).sum::<f32>() / count));
    }
    // The GPU sums the rows before it rounds them to bf16.
    Ok(Expected { sample, values, run_cols: cols, limit: limit_for(DType::Bf16) })
}

/// The pooled keys of the sampled queries. The scores and the values are for each query and then each head.
pub struct PooledKeys {
    scores_log2: Vec<f32>,
    values: Vec<f32>,
    key_means: Vec<f32>,
}

impl PooledKeys {
    pub fn download(backend: &mut dyn Backend, pooled: PooledKey<View>, query_tiles: &[u32]) -> Result<Self> {
        Ok(Self {
            scores_log2: Sample::of(pooled.scores, query_tiles.into()).download(backend)?,
            values: Sample::of(pooled.values, query_tiles.into()).download(backend)?,
            key_means: download(backend, pooled.key_means, 0..1)?,
        })
    }

    /// The score, in natural units against keys that are not centred, and the value of the key for one query's head.
    pub fn key_for(&self, index: usize, query: &[f32]) -> (f32, &[f32]) {
        let size = query.len();
        let centre = &self.key_means[index * size % self.key_means.len()..];
        let of_centre = query.iter().zip(centre).map(|(q, mean)| q * mean).sum::<f32>() / (size as f32).sqrt();
        (self.scores_log2[index] / LOG2_E + of_centre, &self.values[index * size..][..size])
    }
}
