//! Exact attention for a few queries in every head. The keys and values pass through the host a block at a time, since
//! at full size they are over a gigabyte.
//!
//! 8-bit attention is compared with this too. The limit is then loose, but it also covers the kernel that quantises.

use super::sample::{Expected, Sample, choose, download, limit_for};
use super::sol::PooledKeys;
use crate::error::Result;
use crate::runtime::backend::{Backend, View};
use crate::runtime::random::Generator;
use h3run_plan::{AttentionKernel, Heads, Kernel, Pattern, Shape, TILE_ROWS, kept_bytes};
use rayon::prelude::*;

const SEEDED_ROWS: usize = 8;
const BLOCK_ROWS: u32 = 256;
/// The error limit for 8-bit attention. Quantising the queries, keys, weights and values moves a head's result by about
/// 5 %.
const LIMIT_8BIT: f64 = 0.25;

/// The operands of any kind of attention in which every query head has its own keys, and no mask hides later rows.
pub struct Attended {
    /// The queries, which the result replaces.
    queries: View,
    keys_and_values: [View; 2],
    head_cols: usize,
    sequence_rows: u32,
    pattern: Option<Pattern<View>>,
    limit: f64,
}

/// The softmax of one query in one head, over the keys so far.
struct Softmax {
    peak: f32,
    total: f64,
    sums: Vec<f32>,
}

/// The part of a sparse pattern that the sampled queries need.
struct Sparsity {
    tile_of_row: Vec<u32>,
    /// For each query and then each head, the bytes that have a bit for each tile of keys.
    kept: Vec<f32>,
    head_bytes: usize,
    pooled: Option<PooledKeys>,
}

impl Attended {
    /// The operands of a kernel, if it is such an attention. `quantised` is the keys and values from which any 8-bit
    /// ones were made.
    pub fn of(kernel: &Kernel<View>, quantised: Option<[View; 2]>) -> Option<Self> {
        let of_qkv = |qkv: View, heads: Heads, sequences: u32, pattern| {
            let shape = Shape { cols: heads.query * heads.size, ..qkv.shape };
            let third = |index: u64| View {
                offset_bytes: qkv.offset_bytes + index * shape.dtype.bytes_of(u64::from(shape.cols)),
                shape,
            };
            (heads.query == heads.key_value).then(|| Self {
                queries: third(0),
                keys_and_values: [third(1), third(2)],
                head_cols: heads.size as usize,
                sequence_rows: shape.rows / sequences,
                pattern,
                limit: limit_for(shape.dtype),
            })
        };
        match kernel {
            Kernel::Attention(AttentionKernel::Exact(k)) if !k.causal => of_qkv(k.qkv, k.heads, k.sequences, None),
            Kernel::Attention(AttentionKernel::Sparse(k)) => of_qkv(k.qkv, k.heads, 1, Some(k.pattern)),
            Kernel::Attention(AttentionKernel::Quantised(k)) => Some(Self {
                queries: k.queries,
                keys_and_values: quantised?,
                head_cols: (k.quantised.keys.shape.cols / TILE_ROWS) as usize,
                sequence_rows: k.queries.shape.rows,
                pattern: k.pattern,
                limit: LIMIT_8BIT,
            }),
            _ => None,
        }
    }

    pub fn expect(
        &self,
        backend: &mut dyn Backend,
        generator: &mut Generator,
        pool: &rayon::ThreadPool,
    ) -> Result<Expected> {
        let (Shape { rows, cols, .. }, size) = (self.queries.shape, self.head_cols);
        let sample = Sample::of(self.queries, choose(rows, SEEDED_ROWS, generator));
        let (queries, heads) = (sample.download(backend)?, cols as usize / size);
        let sparsity = match self.pattern {
            Some(pattern) => Some(Sparsity::download(backend, pattern, rows, &sample.rows)?),
            None => None,
        };
        let empty = |_| Softmax { peak: f32::NEG_INFINITY, total: 0.0, sums: vec![0.0; size] };
        let mut softmaxes = Vec::from_iter(queries.chunks(size).map(empty));

        for start in (0..rows).step_by(BLOCK_ROWS as usize) {
            let block = start..rows.min(start + BLOCK_ROWS);
            let [keys, values] = self.keys_and_values.map(|view| download(backend, view, block.clone()));
            let (keys, values) = (keys?, values?);
            let attend = |(index, (softmax, query)): (usize, (&mut Softmax, &[f32]))| {
                let sequence = sample.rows[index / heads] / self.sequence_rows;
                let is_kept = |row: &u32| sparsity.as_ref().is_none_or(|sparsity| sparsity.keeps(index, *row));
                for row in block.clone().filter(|row| row / self.sequence_rows == sequence).filter(is_kept) {
                    let first = (row - start) as usize * cols as usize + index % heads * size;
                    softmax.absorb(query, &keys[first..][..size], &values[first..][..size]);
                }
            };
            pool.install(|| softmaxes.par_iter_mut().zip(queries.par_chunks(size)).enumerate().for_each(attend));
        }
        if let Some(pooled) = sparsity.and_then(|sparsity| sparsity.pooled) {
            for (index, (softmax, query)) in softmaxes.iter_mut().zip(queries.chunks(size)).enumerate() {
                let (score, value) = pooled.key_for(index, query);
                softmax.add(score, value);
            }
        }
        let values = softmaxes.iter().flat_map(|softmax| softmax.sums.iter().map(|sum| sum / softmax.total as f32));
        Ok(Expected { sample, values: values.collect(), run_cols: size, limit: self.limit })
    }
}

impl Softmax {
    fn absorb(&mut self, query: &[f32], key: &[f32], value: &[f32]) {
        // Eight running sums let the compiler use vector instructions. A head's size is a multiple of eight.
        let mut lanes = [0f32; 8];
        for (query, key) in query.as_chunks::<8>().0.iter().zip(key.as_chunks::<8>().0) {
            lanes = std::array::from_fn(|lane| lanes[lane] + query[lane] * key[lane]);
        }
        self.add(lanes.iter().sum::<f32>() / (query.len() as f32).sqrt(), value);
    }

    fn add(&mut self, score: f32, value: &[f32]) {
        if score > self.peak {
            let shrink = (self.peak - score).exp();
            self.sums.iter_mut().for_each(|sum| *sum *= shrink);
            (self.peak, self.total) = (score, self.total * f64::from(shrink));
        }
        let weight = (score - self.peak).exp();
        self.total += f64::from(weight);
        self.sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
    }
}

impl Sparsity {
    fn download(backend: &mut dyn Backend, pattern: Pattern<View>, rows: u32, query_rows: &[u32]) -> Result<Self> {
        let (tiles, mut tile_of_row) = (pattern.rows_of_tile.shape.rows, vec![0; rows as usize]);
        for (place, row) in (0..).zip(download(backend, pattern.rows_of_tile, 0..tiles)?) {
            // The places that a small tile leaves over hold a negative number.
            if (0.0..rows as f32).contains(&row) {
                tile_of_row[row as usize] = place / TILE_ROWS;
            }
        }
        let query_tiles = Vec::from_iter(query_rows.iter().map(|&row| tile_of_row[row as usize]));
        let pooled = match pattern.pooled {
            Some(pooled) => Some(PooledKeys::download(backend, pooled, &query_tiles)?),
            None => None,
        };
        let kept = Sample::of(pattern.kept, query_tiles).download(backend)?;
        Ok(Self { tile_of_row, kept, head_bytes: kept_bytes(tiles) as usize, pooled })
    }

    /// Whether a query attends to a key. `index` counts through the heads of each sampled query in turn.
    fn keeps(&self, index: usize, key_row: u32) -> bool {
        let tile = self.tile_of_row[key_row as usize] as usize;
        self.kept[index * self.head_bytes + tile / 8] as u8 >> (tile % 8) & 1 == 1
    }
}
