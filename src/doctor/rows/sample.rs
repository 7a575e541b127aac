//! Which rows are looked at, how they are fetched from the arena, and how they are compared.

use super::block_scales;
use crate::error::Result;
use crate::runtime::backend::{Backend, View};
use crate::runtime::cuda::parity::operands::decode;
use crate::runtime::cuda::parity::relative_error;
use crate::runtime::random::Generator;
use h3run_plan::{DType, NVFP4_TILE};
use std::collections::BTreeSet;
use std::ops::Range;

/// The sizes of the tiles in which the kernels and cuBLASLt take rows, and the limit of a grid's second dimension.
const TILE_ROWS: [u32; 4] = [64, 128, 256, 1 << 16];
/// An op may be split into several launches, so each of this many equal stretches has rows at both of its ends.
const STRETCHES: u32 = 8;

/// The rows to compare out of `count`, in order: the first and the last, those on both sides of the first and the last
/// boundary between tiles and of the boundaries between stretches, and `seeded` others.
pub fn choose(count: u32, seeded: usize, generator: &mut Generator) -> Vec<u32> {
    let of_tiles = TILE_ROWS.into_iter().flat_map(|size| [size, (count - 1) / size * size]);
    let of_stretches = (1..STRETCHES).map(|index| (count / STRETCHES * index).next_multiple_of(128));
    let boundaries = of_tiles.chain(of_stretches).chain([0, count]);
    let mut rows = BTreeSet::from_iter(boundaries.flat_map(|row| [row.saturating_sub(1), row]));
    rows.extend((0..seeded).map(|_| (generator.uniform() * count as f32) as u32));
    rows.into_iter().filter(|&row| row < count).collect()
}

/// The values of neighbouring rows, from one copy. The gaps between the rows come too, and are dropped.
pub fn download(backend: &mut dyn Backend, View { offset_bytes, shape }: View, rows: Range<u32>) -> Result<Vec<f32>> {
    let [row_bytes, stride_bytes] = [shape.cols, shape.stride].map(|count| shape.dtype.bytes_of(count.into()) as usize);
    let mut bytes = vec![0; (rows.len() - 1) * stride_bytes + row_bytes];
    backend.download(offset_bytes + u64::from(rows.start) * stride_bytes as u64, &mut bytes)?;
    let mut values = Vec::with_capacity(rows.len() * shape.cols as usize);
    (0..rows.len()).for_each(|row| values.extend(decode(shape.dtype, &bytes[row * stride_bytes..][..row_bytes])));
    Ok(values)
}

/// Some rows of an operand, and all or some of their columns.
#[derive(Clone)]
pub struct Sample {
    pub view: View,
    pub rows: Vec<u32>,
    pub cols: Option<Vec<u32>>,
    /// Whether the operand is NVFP4's block scales, which are downloaded as plain rows.
    pub is_tiled: bool,
}

impl Sample {
    /// These rows, with all their columns.
    pub fn of(view: View, rows: Vec<u32>) -> Self {
        Self { view, rows, cols: None, is_tiled: false }
    }

    pub fn size(&self) -> [u32; 2] {
        [self.rows.len() as u32, self.cols.as_ref().map_or(self.view.shape.cols, |cols| cols.len() as u32)]
    }

    pub fn download(&self, backend: &mut dyn Backend) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for &row in &self.rows {
            let whole = self.download_row(backend, row)?;
            match &self.cols {
                Some(cols) => values.extend(cols.iter().map(|&col| whole[col as usize])),
                None => values.extend(whole),
            }
        }
        Ok(values)
    }

    fn download_row(&self, backend: &mut dyn Backend, row: u32) -> Result<Vec<f32>> {
        if !self.is_tiled {
            return download(backend, self.view, row..row + 1);
        }
        let first = row - row % NVFP4_TILE[0];
        let tile = download(backend, self.view, first..first + NVFP4_TILE[0])?;
        Ok(block_scales::row_of(&tile, (row - first) as usize, self.view.shape.cols as usize).collect())
    }
}

/// What the CPU has computed for a sample of one result.
pub struct Expected {
    pub sample: Sample,
    pub values: Vec<f32>,
    /// The columns that are compared together: a whole row, or one head of it.
    pub run_cols: usize,
    /// The limit for the relative error in each such run.
    pub limit: f64,
}

/// The limit for a result of this type. It allows for several roundings, and a wrong index gives an error near 1.
pub fn limit_for(dtype: DType) -> f64 {
    match dtype {
        DType::I32 | DType::U8 => 0.0,
        DType::F32 => 1e-4,
        DType::F16 => 1.0 / 512.0,
        DType::Bf16 => 1.0 / 128.0,
        // The GPU rounds to bf16 before it quantises, which moves some values to the neighbouring level.
        DType::I8 => 1.0 / 32.0,
        DType::F8 => 1.0 / 16.0,
        DType::F4 => 1.0 / 4.0,
    }
}

impl Expected {
    /// Compares with the kernel's result. Returns the largest error as a share of the limit, and the first row that is
    /// wrong.
    pub fn compare(&self, backend: &mut dyn Backend) -> Result<(f64, Option<String>)> {
        let (actual, limit) = (self.sample.download(backend)?, self.limit);
        let (mut share_of_limit, mut problem) = (0f64, None);
        for (index, (actual, expected)) in
            actual.chunks(self.run_cols).zip(self.values.chunks(self.run_cols)).enumerate()
        {
            // Sol-Attn gives some tiles a score of minus infinity, which cannot be subtracted from itself.
            let error = if actual == expected { 0.0 } else { relative_error(actual, expected) };
            share_of_limit = share_of_limit.max(error / limit);
            if problem.is_none() && !(0.0..=limit).contains(&error) {
                let row = self.sample.rows[index * self.run_cols / self.sample.size()[1] as usize];
                let rows = self.sample.view.shape.rows;
                problem = Some(if error.is_nan() {
                    format!("row {row} of {rows} has a NaN")
                } else {
                    format!(
                        "in row {row} of {rows}, the GPU differs from the CPU by {error:.1e}, and the \
                         limit is {limit:.1e}"
                    )
                });
            }
        }
        Ok((share_of_limit, problem))
    }
}
