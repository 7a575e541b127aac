//! Attention over rows of `[q; k; v]`, by the method that the run asks for.

use crate::DType::{Bf16, F8, F32, I8, I32, U8};
use crate::trace::Tracer;
use crate::{
    Attention, ColumnMoments, Device, Elementwise, ForcedTiles, Heads, Input, Pattern, PooledKey, QuantiseTiles,
    QuantisedAttention, QuantisedTiles, RANKED_TILES, Request, RouteTiles, SelectTiles, Shape, Sol, SparseAttention,
    SparseTable, SparseTiling, SplitTiles, TILE_INFO_COLS, TILE_ROWS, Tensor, TileMeans, kept_bytes,
};
use std::ops::Range;

/// Keys and values are centred before they are quantised. Any centre gives the same attention, so the mean of this many
/// evenly spaced rows is enough. It is within about 3 % of a standard deviation of the true mean.
const SAMPLE_ROWS: u32 = 1024;
/// The CUDA blocks that rank tiles, each with its own scratch. They make three waves on a GB10, and fill an H100.
const RANKING_BLOCKS: u32 = 288;

#[derive(Clone, Copy)]
pub enum Method {
    Exact {
        causal: bool,
        /// Attention stays within runs of this many rows.
        sequence_rows: u32,
    },
    /// Dense attention in 8 bits.
    Quantised,
    Sparse(Sparse),
    Routed(Routed),
}

/// Sol-Attn.
#[derive(Clone, Copy)]
pub struct Routed {
    rows_of_tile: Tensor,
    exact: ForcedTiles,
    tau: f32,
    is_8bit: bool,
}

/// FastH3's attention.
#[derive(Clone, Copy)]
pub struct Sparse {
    rows_of_tile: Tensor,
    tile_of_row: Tensor,
    regions: Tensor,
    dense_tiles: u32,
    /// For tiles that are larger than the attention kernels take.
    parts: Option<TileParts>,
    is_8bit: bool,
}

#[derive(Clone, Copy)]
struct TileParts {
    rows_of_part: Tensor,
    tile_of_part: Tensor,
    dense_parts: u32,
}

/// FastH3's attention between whole tiles. The layer adds it to each row, times that row's gate.
#[derive(Clone, Copy)]
pub struct Coarse {
    /// A row for each tile, as wide as q.
    pub values: Tensor,
    /// The tile that each row is in, as one column.
    pub tile_of_row: Tensor,
}

/// The result of attention.
#[derive(Clone, Copy)]
pub struct Attended {
    /// The heads side by side.
    pub values: Tensor,
    pub coarse: Option<Coarse>,
}

impl Attended {
    pub fn rows(self, rows: &Range<u32>) -> Self {
        let coarse = self.coarse.map(|coarse| Coarse { tile_of_row: coarse.tile_of_row.rows(rows), ..coarse });
        Self { values: self.values.rows(rows), coarse }
    }
}

impl Method {
    /// The method for the DiT's blocks. Any tables that it needs are uploaded once, for all passes.
    pub fn for_dit(p: &mut Tracer, request: &Request) -> Self {
        let is_8bit = is_8bit(p);
        if p.variant.sparsity.is_none() {
            return if is_8bit {
                Self::Quantised
            } else {
                Self::Exact { causal: false, sequence_rows: request.rows() }
            };
        }
        let tiling = SparseTiling::new(p.variant, request);
        let mut upload = |name, table, rows, cols| p.upload(name, Input::Sparse(table), I32, rows, cols);
        Self::Sparse(Sparse {
            rows_of_tile: upload("rows_of_tile", SparseTable::RowsOfTile, tiling.tiles(), tiling.tile_rows),
            tile_of_row: upload("tile_of_row", SparseTable::TileOfRow, tiling.rows(), 1),
            regions: upload("regions", SparseTable::Regions, tiling.regions.len() as u32, 2),
            dense_tiles: tiling.dense_tiles(),
            parts: (tiling.tile_rows > TILE_ROWS).then(|| TileParts {
                rows_of_part: upload("rows_of_part", SparseTable::RowsOfPart, tiling.parts(), TILE_ROWS),
                tile_of_part: upload("tile_of_part", SparseTable::TileOfPart, tiling.parts(), 1),
                dense_parts: tiling.dense_parts(),
            }),
            is_8bit,
        })
    }

    /// The method for the DiT's blocks after the exact passes, if the request uses Sol-Attn.
    pub fn sol(p: &mut Tracer, request: &Request) -> Option<Self> {
        let Sol { tau, .. } = Sol::used_by(p.variant, p.target, request)?;
        let rows_of_tile =
            p.upload("rows_of_tile", Input::SolTiles, I32, request.rows().div_ceil(TILE_ROWS), TILE_ROWS);
        Some(Self::Routed(Routed { rows_of_tile, exact: ForcedTiles::of(request), tau, is_8bit: is_8bit(p) }))
    }

    /// For Sol-Attn: zeros, to which [`QkNormRope`](crate::QkNormRope) adds the mean of each tile of `qkv`.
    pub fn begin_tile_means(self, p: &mut Tracer, qkv: Tensor) -> Option<Tensor> {
        let Self::Routed(Routed { rows_of_tile, .. }) = self else { return None };
        let means = p.buffer("tile_means", F32, rows_of_tile.shape.rows, qkv.shape.cols);
        Some(p.elementwise(Elementwise::zero(means)))
    }

    /// Records the attention, whose result replaces q. FastH3's also returns its coarse term.
    pub fn attend(self, p: &mut Tracer, qkv: Tensor, heads: Heads, tile_means: Option<Tensor>) -> Option<Coarse> {
        match self {
            Self::Exact { causal, sequence_rows } => {
                p.run(Attention { qkv, heads, sequences: qkv.shape.rows / sequence_rows, causal }.into());
            }
            Self::Quantised => {
                let means = sampled_means(p, qkv);
                attend_in_8_bits(p, qkv, heads, means, None);
            }
            Self::Routed(routed) => routed.attend(p, qkv, heads, tile_means.expect("they were begun for Sol-Attn")),
            Self::Sparse(sparse) => return Some(sparse.attend(p, qkv, heads)),
        }
        None
    }
}

impl Sparse {
    fn attend(self, p: &mut Tracer, qkv: Tensor, heads: Heads) -> Coarse {
        let Self { rows_of_tile, tile_of_row, regions, dense_tiles, parts, is_8bit } = self;
        let (tiles, is_gpu) = (rows_of_tile.shape.rows, p.target.device == Device::Cuda);
        let means = p.buffer("tile_means", F32, tiles, qkv.shape.cols);
        p.run(TileMeans { x: qkv, rows_of_tile: Some(rows_of_tile), y: means }.into());

        let kept = p.buffer("kept_tiles", U8, tiles, heads.query * kept_bytes(tiles));
        let blocks = RANKING_BLOCKS.min(heads.query * tiles.div_ceil(RANKED_TILES));
        let ranks = is_gpu.then(|| p.buffer("tile_ranks", I32, blocks * RANKED_TILES, tiles));
        p.run(SelectTiles { means, regions, kept, ranks, heads, dense_tiles }.into());

        // The coarse term is plain attention, with the tiles' means for rows.
        let coarse = if is_gpu { p.copy("coarse", Bf16, means) } else { means };
        p.run(Attention { qkv: coarse, heads, sequences: 1, causal: false }.into());

        let pattern = match parts {
            Some(parts) => parts.pattern(p, kept, heads),
            None => Pattern { rows_of_tile, kept, dense_tiles, pooled: None },
        };
        if is_8bit {
            let means = sampled_means(p, qkv);
            attend_in_8_bits(p, qkv, heads, means, Some(pattern));
        } else {
            p.run(SparseAttention { qkv, pattern, heads }.into());
        }
        Coarse { values: coarse.split_cols::<3>()[0], tile_of_row }
    }
}

impl TileParts {
    /// The pattern between the parts, in which each attends to what its tile keeps.
    fn pattern(self, p: &mut Tracer, kept: Tensor, heads: Heads) -> Pattern<Tensor> {
        let Self { rows_of_part, tile_of_part, dense_parts } = self;
        let parts = rows_of_part.shape.rows;
        let y = p.buffer("kept_parts", U8, parts, heads.query * kept_bytes(parts));
        p.run(SplitTiles { kept, tile_of_part, y }.into());
        Pattern { rows_of_tile: rows_of_part, kept: y, dense_tiles: dense_parts, pooled: None }
    }
}

impl Routed {
    fn attend(self, p: &mut Tracer, qkv: Tensor, heads: Heads, means: Tensor) {
        let Self { rows_of_tile, exact, tau, is_8bit } = self;
        let (rows, tiles, width) = (qkv.shape.rows, rows_of_tile.shape.rows, heads.query * heads.size);
        // The first row of these also centres the keys and the values for 8-bit attention.
        let moments = p.buffer("key_value_means", F32, 2, 2 * width);
        p.run(ColumnMoments { x: means.cols(&(width..3 * width)), y: moments }.into());

        let (kept, key_moments) =
            (p.buffer("kept_tiles", U8, tiles, heads.query * kept_bytes(tiles)), moments.col_block(0, width));
        let pooled_scores = p.buffer("pooled_scores", F32, tiles, heads.query);
        let pooled_values = p.buffer("pooled_values", F32, tiles, width);
        p.run(RouteTiles { means, key_moments, kept, pooled_scores, pooled_values, heads, rows, exact, tau }.into());

        let pooled = Some(PooledKey { scores: pooled_scores, values: pooled_values, key_means: key_moments.row(0) });
        let pattern = Pattern { rows_of_tile, kept, dense_tiles: exact.prefix, pooled };
        if is_8bit {
            attend_in_8_bits(p, qkv, heads, moments.row(0), Some(pattern));
        } else {
            p.run(SparseAttention { qkv, pattern, heads }.into());
        }
    }
}

fn is_8bit(p: &Tracer) -> bool {
    p.target.is_attention_8bit && p.target.device == Device::Cuda
}

/// One row, with a centre for each column of the keys and of the values.
fn sampled_means(p: &mut Tracer, qkv: Tensor) -> Tensor {
    let (all, step) = (qkv.cols(&(qkv.shape.cols / 3..qkv.shape.cols)), qkv.shape.rows.div_ceil(SAMPLE_ROWS));
    let shape = Shape { rows: all.shape.rows / step, stride: all.shape.stride * step, ..all.shape };
    let means = p.buffer("key_value_means", F32, 1, all.shape.cols);
    p.run(TileMeans { x: Tensor { shape, ..all }, rows_of_tile: None, y: means }.into());
    means
}

fn attend_in_8_bits(p: &mut Tracer, qkv: Tensor, heads: Heads, means: Tensor, pattern: Option<Pattern<Tensor>>) {
    assert_eq!(heads.query, heads.key_value);
    let (rows_of_tile, rows) = (pattern.map(|pattern| pattern.rows_of_tile), qkv.shape.rows);
    let tiles = rows_of_tile.map_or(rows.div_ceil(TILE_ROWS), |table| table.shape.rows);
    let ([queries, keys, values], [key_means, value_means]) = (qkv.split_cols(), means.split_cols());
    let quantised = QuantisedTiles {
        keys: p.buffer("quantised_keys", I8, heads.query * tiles, TILE_ROWS * heads.size),
        values: p.buffer("quantised_values", F8, heads.query * tiles, TILE_ROWS * heads.size),
        tile_info: p.buffer("tile_info", F32, heads.query * tiles, TILE_INFO_COLS),
    };
    p.run(QuantiseTiles { keys, values, key_means, value_means, rows_of_tile, quantised }.into());
    p.run(QuantisedAttention { queries, quantised, value_means, pattern }.into());
}
