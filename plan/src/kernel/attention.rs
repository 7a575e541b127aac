//! Attention, and the steps that prepare its sparse and 8-bit forms.

use super::Access::{self, Read, Update, Write};
use crate::ForcedTiles;

/// The first architecture with FP8 tensor cores, which 8-bit attention needs.
pub const ARCHITECTURE_8BIT_MIN: u32 = 89;
/// In [`SelectTiles`] and [`RouteTiles`], a CUDA block scores the tiles of keys for this many tiles of queries at once.
pub const RANKED_TILES: u32 = 16;
/// The columns of [`QuantisedTiles::tile_info`].
pub const TILE_INFO_COLS: u32 = 3;

/// The numbers of query heads and of key-value heads, and the channels in each head.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: u32,
    pub key_value: u32,
    pub size: u32,
}

#[derive(Clone, Debug)]
pub enum AttentionKernel<T> {
    Exact(Attention<T>),
    TileMeans(TileMeans<T>),
    SelectTiles(SelectTiles<T>),
    SplitTiles(SplitTiles<T>),
    ColumnMoments(ColumnMoments<T>),
    RouteTiles(RouteTiles<T>),
    Sparse(SparseAttention<T>),
    QuantiseTiles(QuantiseTiles<T>),
    Quantised(QuantisedAttention<T>),
}

/// Softmax attention over rows of `[q; k; v]`, which hold a batch of `sequences` of equal length. The result
/// replaces q.
#[derive(Clone, Debug)]
pub struct Attention<T> {
    pub qkv: T,
    pub heads: Heads,
    pub sequences: u32,
    pub causal: bool,
}

/// The mean of each tile's rows, in f32. Without `rows_of_tile`, all the rows form one tile.
#[derive(Clone, Debug)]
pub struct TileMeans<T> {
    pub x: T,
    pub rows_of_tile: Option<T>,
    pub y: T,
}

/// Chooses which tiles attend to which, from each tile's mean of `[q; k; v]`, and writes [`Pattern::kept`].
///
/// The first `dense_tiles` attend to every tile. Each other tile attends to those, and in each region to the tiles
/// whose mean keys score highest against its mean query. Ties go to the earlier tile.
#[derive(Clone, Debug)]
pub struct SelectTiles<T> {
    pub means: T,
    /// A row for each region, in the order in which they follow the dense tiles: its tiles, and how many are kept.
    pub regions: T,
    pub kept: T,
    /// Contiguous scratch for the GPU: [`RANKED_TILES`] rows for each block, and a column for each tile.
    pub ranks: Option<T>,
    pub heads: Heads,
    pub dense_tiles: u32,
}

/// Turns a [`Pattern::kept`] between large tiles into one between their parts, which are the tiles that attention takes.
#[derive(Clone, Debug)]
pub struct SplitTiles<T> {
    pub kept: T,
    /// The large tile that each part belongs to, as one column.
    pub tile_of_part: T,
    pub y: T,
}

/// `y` gets two rows: the mean of each column of `x`, and its population variance. Both operands are f32.
#[derive(Clone, Debug)]
pub struct ColumnMoments<T> {
    pub x: T,
    pub y: T,
}

/// Sol-Attn's choice of which tiles attend exactly to which. It writes [`Pattern::kept`], and the two results of a
/// [`PooledKey`] that stands in for the other tiles.
///
/// A pair's score is that of the mean query against the centred mean key. The pair is kept if the score is above `tau`
/// times the scores' standard deviation, which is estimated from the variance of each channel of the mean keys.
#[derive(Clone, Debug)]
pub struct RouteTiles<T> {
    /// Each tile's mean of `[q; k; v]`.
    pub means: T,
    /// The [`ColumnMoments`] of the mean keys.
    pub key_moments: T,
    pub kept: T,
    pub pooled_scores: T,
    pub pooled_values: T,
    pub heads: Heads,
    /// The rows of the whole sequence, from which the last tile's length follows.
    pub rows: u32,
    pub exact: ForcedTiles,
    pub tau: f32,
}

/// All the tiles that a tile of queries does not keep, summed into what acts as one more key. All three are f32.
#[derive(Clone, Copy, Debug)]
pub struct PooledKey<T> {
    /// `[tiles, heads]`: the base-2 logarithm of its softmax weight. It is minus infinity if every tile is kept.
    pub scores: T,
    /// The pooled value: a row for each tile, as wide as q.
    pub values: T,
    /// The centre of the keys, in one row. The pooled scores are relative to it, so the exact scores must be too.
    pub key_means: T,
}

/// The block-sparse mask: which tiles of queries attend to which tiles of keys.
#[derive(Clone, Copy, Debug)]
pub struct Pattern<T> {
    /// A row for each tile, which lists the sequence's rows in that tile and is padded with -1.
    pub rows_of_tile: T,
    /// A row of bytes for each tile of queries. Each head has [`kept_bytes`] of them, with a bit for each tile of keys.
    pub kept: T,
    /// Only this many leading tiles can be made to attend to every tile. They take longest, so a GPU starts them first.
    pub dense_tiles: u32,
    /// What stands in for the tiles that are not kept. Without it, they count for nothing.
    pub pooled: Option<PooledKey<T>>,
}

/// The size of a mask with a bit for each tile, rounded up to whole 32-bit words.
pub fn kept_bytes(tiles: u32) -> u32 {
    tiles.div_ceil(32) * 4
}

/// Softmax attention to the kept tiles alone, with as many heads of keys as of queries. The result replaces q.
#[derive(Clone, Debug)]
pub struct SparseAttention<T> {
    pub qkv: T,
    pub pattern: Pattern<T>,
    pub heads: Heads,
}

/// Keys and values, quantised to 8 bits after their means were subtracted. Each tensor has a row for each tile of each
/// head, ordered by head. A tile that is not full is padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct QuantisedTiles<T> {
    /// The keys, rotated and in int8, as `[key, channel]`. Each run of 16 keys is interleaved, as the MMAs need them.
    pub keys: T,
    /// The values, in e4m3 and transposed, as `[channel, key]`.
    pub values: T,
    /// In f32: the keys' scale, the values' scale, and the number of rows in the tile.
    pub tile_info: T,
}

/// Writes [`QuantisedTiles`]. Without `rows_of_tile`, each tile is a run of consecutive rows.
#[derive(Clone, Debug)]
pub struct QuantiseTiles<T> {
    pub keys: T,
    pub values: T,
    pub key_means: T,
    pub value_means: T,
    pub rows_of_tile: Option<T>,
    pub quantised: QuantisedTiles<T>,
}

/// 8-bit attention, which is dense unless it has a pattern. The result replaces the queries.
#[derive(Clone, Debug)]
pub struct QuantisedAttention<T> {
    pub queries: T,
    pub quantised: QuantisedTiles<T>,
    /// The means of the values, which are added back to the result. The keys' means are not needed, because they shift
    /// all of a query's scores by the same amount, which the softmax ignores. With a [`PooledKey`], the keys must have
    /// been centred on its means.
    pub value_means: T,
    pub pattern: Option<Pattern<T>>,
}

impl<T> QuantisedTiles<T> {
    fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U, access: Access) -> QuantisedTiles<U> {
        mapped!(convert, QuantisedTiles, self: keys: access, values: access, tile_info: access;;)
    }
}

impl<T> Pattern<T> {
    fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Pattern<U> {
        let pooled = (self.pooled.as_ref())
            .map(|key| mapped!(convert, PooledKey, key: scores: Read, values: Read, key_means: Read;;));
        mapped!(convert, Pattern, self: rows_of_tile: Read, kept: Read;; dense_tiles; pooled: pooled)
    }
}

impl<T> AttentionKernel<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> AttentionKernel<U> {
        use AttentionKernel as To;
        match self {
            Self::Exact(k) => To::Exact(mapped!(convert, Attention, k: qkv: Update;; heads, sequences, causal)),
            Self::TileMeans(k) => To::TileMeans(mapped!(convert, TileMeans, k: x: Read, y: Write; rows_of_tile?;)),
            Self::SelectTiles(k) => To::SelectTiles(mapped!(
                convert, SelectTiles, k: means: Read, regions: Read, kept: Write;; heads, dense_tiles;
                ranks: k.ranks.as_ref().map(|ranks| convert(ranks, Write))
            )),
            Self::SplitTiles(k) => {
                To::SplitTiles(mapped!(convert, SplitTiles, k: kept: Read, tile_of_part: Read, y: Write;;))
            }
            Self::ColumnMoments(k) => To::ColumnMoments(mapped!(convert, ColumnMoments, k: x: Read, y: Write;;)),
            Self::RouteTiles(k) => To::RouteTiles(mapped!(
                convert, RouteTiles, k: means: Read, key_moments: Read, kept: Write, pooled_scores: Write,
                pooled_values: Write;; heads, rows, exact, tau
            )),
            Self::Sparse(k) => {
                To::Sparse(mapped!(convert, SparseAttention, k: qkv: Update;; heads; pattern: k.pattern.map(convert)))
            }
            Self::QuantiseTiles(k) => To::QuantiseTiles(mapped!(
                convert, QuantiseTiles, k: keys: Read, values: Read, key_means: Read, value_means: Read; rows_of_tile?;;
                quantised: k.quantised.map(convert, Write)
            )),
            Self::Quantised(k) => To::Quantised(mapped!(
                convert, QuantisedAttention, k: queries: Update, value_means: Read;;;
                quantised: k.quantised.map(convert, Read),
                pattern: k.pattern.as_ref().map(|pattern| pattern.map(convert))
            )),
        }
    }
}

macro_rules! into_kernel {
    ($($variant:ident($kind:ident)),*) => {$(
        impl<T> From<$kind<T>> for super::Kernel<T> {
            fn from(kernel: $kind<T>) -> Self {
                Self::Attention(AttentionKernel::$variant(kernel))
            }
        }
    )*};
}

into_kernel!(
    Exact(Attention),
    TileMeans(TileMeans),
    SelectTiles(SelectTiles),
    SplitTiles(SplitTiles),
    ColumnMoments(ColumnMoments),
    RouteTiles(RouteTiles),
    Sparse(SparseAttention),
    QuantiseTiles(QuantiseTiles),
    Quantised(QuantisedAttention)
);
