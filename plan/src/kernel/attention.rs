//! Attention, and the steps that prepare its faster forms.

use super::Access::{self, Read, Update, Write};

/// 8-bit attention needs FP8 tensor cores: sm_89 or later.
pub const ARCHITECTURE_8BIT_MIN: u32 = 89;
/// Tiles of queries for which a GPU's block ranks the others at once.
pub const RANKED_TILES: u32 = 16;
/// The columns of [`QuantisedTiles::measures`].
pub const TILE_INFO_COLS: u32 = 3;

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
    Sparse(SparseAttention<T>),
    QuantiseTiles(QuantiseTiles<T>),
    Quantised(QuantisedAttention<T>),
}

/// Softmax attention within each of `sequences` equal runs of rows of `[q; k; v]`. The result replaces q.
#[derive(Clone, Debug)]
pub struct Attention<T> {
    pub qkv: T,
    pub heads: Heads,
    pub sequences: u32,
    pub causal: bool,
}

/// The mean of each tile's rows, in f32. Without a table, all the rows are one tile.
#[derive(Clone, Debug)]
pub struct TileMeans<T> {
    pub x: T,
    pub rows_of_tile: Option<T>,
    pub y: T,
}

/// Writes [`Pattern::kept`] from the tiles' means of `[q; k; v]`. A dense tile keeps all. Any other keeps the dense
/// ones, and the `kept_tiles` others whose keys score highest with its query. Of equal scores the first win.
#[derive(Clone, Debug)]
pub struct SelectTiles<T> {
    pub means: T,
    pub kept: T,
    /// A GPU's scratch: [`RANKED_TILES`] dense rows for each block, and a column for each tile.
    pub ranks: Option<T>,
    pub heads: Heads,
    pub dense_tiles: u32,
    pub kept_tiles: u32,
}

/// Which rows attend to which.
#[derive(Clone, Copy, Debug)]
pub struct Pattern<T> {
    pub rows_of_tile: T,
    /// Bytes, with a row for each tile of queries. Each head has [`kept_bytes`] of it: a bit for each tile of keys.
    pub kept: T,
    /// The first tiles keep all, so a GPU starts them first.
    pub dense_tiles: u32,
}

/// Whole words.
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

/// Keys and values in 8 bits, less their means. Each has a row for every tile of one head, and then those of the next.
/// The places that a tile leaves over are zero.
#[derive(Clone, Copy, Debug)]
pub struct QuantisedTiles<T> {
    /// int8 and rotated, key after key.
    pub keys: T,
    /// e4m3, channel after channel.
    pub values: T,
    /// In f32: the scale of the keys, that of the values, and the number of rows.
    pub measures: T,
}

/// Without a table, tiles are runs of rows.
#[derive(Clone, Debug)]
pub struct QuantiseTiles<T> {
    pub keys: T,
    pub values: T,
    pub key_means: T,
    pub value_means: T,
    pub rows_of_tile: Option<T>,
    pub quantised: QuantisedTiles<T>,
}

/// Attention in 8 bits, to every tile or by a pattern. The result replaces the queries.
#[derive(Clone, Debug)]
pub struct QuantisedAttention<T> {
    pub queries: T,
    pub quantised: QuantisedTiles<T>,
    /// Added back to the result. The keys' means shift all of a query's scores alike, and so need not be.
    pub value_means: T,
    pub pattern: Option<Pattern<T>>,
}

impl<T> QuantisedTiles<T> {
    fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U, access: Access) -> QuantisedTiles<U> {
        mapped!(convert, QuantisedTiles, self: keys: access, values: access, measures: access;;)
    }
}

impl<T> Pattern<T> {
    fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> Pattern<U> {
        mapped!(convert, Pattern, self: rows_of_tile: Read, kept: Read;; dense_tiles)
    }
}

impl<T> AttentionKernel<T> {
    pub(super) fn map<U>(&self, convert: &mut impl FnMut(&T, Access) -> U) -> AttentionKernel<U> {
        use AttentionKernel as To;
        match self {
            Self::Exact(k) => To::Exact(mapped!(convert, Attention, k: qkv: Update;; heads, sequences, causal)),
            Self::TileMeans(k) => To::TileMeans(mapped!(convert, TileMeans, k: x: Read, y: Write; rows_of_tile?;)),
            Self::SelectTiles(k) => To::SelectTiles(mapped!(
                convert, SelectTiles, k: means: Read, kept: Write;; heads, dense_tiles, kept_tiles;
                ranks: k.ranks.as_ref().map(|ranks| convert(ranks, Write))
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
                quantised: k.quantised.map(convert, Read), pattern: k.pattern.as_ref().map(|pattern| pattern.map(convert))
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
    Sparse(SparseAttention),
    QuantiseTiles(QuantiseTiles),
    Quantised(QuantisedAttention)
);
