//! Cases for the attention kernels.

use super::operands::{Data, run_on_cpu};
use super::{Parity, compare};
use crate::error::Result;
use h3run_plan::DType::{self, Bf16, F8, F16, F32, I8, U8};
use h3run_plan::*;

/// Tiles of 64, 6, 1, 17, 32, 16, 8, 4 and 2 rows.
pub fn ragged() -> SparseTiling {
    SparseTiling::of_one_video([70, 1, 17], [5, 6, 5], 0.0)
}

/// More tiles than one word has bits for.
fn many() -> SparseTiling {
    SparseTiling::of_one_video([3, 0, 2], [1, 1, 141], 0.0)
}

pub fn heads(count: u32, size: u32) -> Heads {
    Heads { query: count, key_value: count, size }
}

pub fn rows_of_tile(tiling: &SparseTiling) -> Data {
    let values = tiling.table(SparseTable::RowsOfTile).iter().map(|&row| row as f32).collect();
    Data { values, ..Data::blank(DType::I32, [tiling.tiles(), tiling.tile_rows]) }
}

/// A pattern in which each tile keeps itself and about half of the others.
pub fn random_pattern(t: &mut Parity, tiling: &SparseTiling, heads: u32) -> Pattern<Data> {
    let (tiles, head_bytes) = (tiling.tiles(), kept_bytes(tiling.tiles()));
    let mut kept = Data::blank(U8, [tiles, heads * head_bytes]);
    for (index, bytes) in (0..).zip(kept.values.chunks_mut(head_bytes as usize)) {
        bytes.fill(0.0);
        for tile in (0..tiles).filter(|&tile| tile == index / heads || t.generator.uniform() < 0.5) {
            bytes[tile as usize / 8] += f32::from(1u8 << (tile % 8));
        }
    }
    let kept = kept.strided(heads * head_bytes + 4);
    Pattern { rows_of_tile: rows_of_tile(tiling), kept, dense_tiles: tiling.dense_tiles(), pooled: None }
}

/// A kernel that quantises these keys and values into blank outputs.
pub fn quantiser([keys, values]: [Data; 2], means: [Data; 2], size: u32, table: Option<Data>) -> QuantiseTiles<Data> {
    let tiles = table.as_ref().map_or(keys.shape.rows.div_ceil(TILE_ROWS), |table| table.shape.rows);
    let blank = |dtype, cols| Data::blank(dtype, [keys.shape.cols / size * tiles, cols]);
    let [int8_keys, e4m3_values] = [I8, F8].map(|dtype| blank(dtype, TILE_ROWS * size));
    let quantised = QuantisedTiles { keys: int8_keys, values: e4m3_values, tile_info: blank(F32, TILE_INFO_COLS) };
    let [key_means, value_means] = means;
    QuantiseTiles { keys, values, key_means, value_means, rows_of_tile: table, quantised }
}

pub fn quantise_on_cpu(kernel: QuantiseTiles<Data>) -> Result<QuantisedTiles<Data>> {
    let mut quantised = kernel.quantised.clone();
    let outputs = [&mut quantised.keys, &mut quantised.values, &mut quantised.tile_info].into_iter();
    outputs.zip(run_on_cpu(&kernel.into(), 1)?).for_each(|(output, values)| output.values = values);
    Ok(quantised)
}

pub fn exact(t: &mut Parity) -> Result {
    for (dtype, length, sequences, [query, key_value, size], causal) in [
        (Bf16, 1, 1, [1, 1, 128], false),
        (Bf16, 128, 1, [1, 1, 128], false),
        (Bf16, 161, 2, [2, 2, 128], false),
        (Bf16, 290, 1, [4, 2, 128], true),
        (Bf16, 523, 1, [1, 1, 64], false),
        (Bf16, 33, 1, [3, 1, 64], true),
        (F16, 197, 3, [2, 2, 64], false),
        (F16, 130, 1, [1, 1, 64], true),
        (F16, 31, 1, [1, 1, 128], false),
        (Bf16, 139, 2, [3, 3, 72], false),
        (F32, 19, 2, [2, 2, 256], true),
        (F32, 7, 1, [4, 2, 40], false),
    ] {
        let qkv = t.random(dtype, [length * sequences, (query + 2 * key_value) * size]);
        t.check(Attention { qkv, heads: Heads { query, key_value, size }, sequences, causal }.into())?;
    }
    Ok(())
}

pub fn scores_that_would_overflow_a_plain_softmax(t: &mut Parity) -> Result {
    let qkv = Data::random(&mut t.generator, Bf16, [ragged().rows(), 3 * 128], 16.0);
    t.check(Attention { qkv: qkv.clone(), heads: heads(1, 128), sequences: 1, causal: false }.into())?;
    let pattern = random_pattern(t, &ragged(), 1);
    t.check(SparseAttention { qkv, pattern, heads: heads(1, 128) }.into())
}

pub fn tile_means(t: &mut Parity) -> Result {
    let large = SparseTiling { tile_rows: 2 * TILE_ROWS, ..ragged() };
    for tiling in [Some(&ragged()), Some(&large), None] {
        let (table, tiles) = (tiling.map(rows_of_tile), tiling.map_or(1, SparseTiling::tiles));
        let x = t.random(Bf16, [ragged().rows(), 192]).strided(200);
        t.check(TileMeans { x, rows_of_tile: table, y: Data::blank(F32, [tiles, 192]) }.into())?;
    }
    Ok(())
}

/// Compares the selection of tiles. Both sides sum in the same order, so they must make the same choices.
pub fn selection(t: &mut Parity) -> Result {
    for (dense_tiles, regions, heads, blocks, has_ties) in [
        (1, &[[1, 1]][..], heads(1, 64), 1, false),
        (3, &[[29, 29]], heads(2, 128), 4, false),
        (18, &[[59, 6]], heads(3, 128), 4, false),
        (2, &[[259, 53]], heads(1, 64), 5, true),
        (35, &[[3, 1], [40, 4], [1, 1], [27, 3]], heads(2, 64), 3, true),
    ] {
        let tiles = dense_tiles + regions.iter().map(|[tiles, _]| tiles).sum::<u32>();
        let regions = Data::integers(2, regions.iter().flatten().copied());
        let mut means = t.random(F32, [tiles, 3 * heads.query * heads.size]);
        if has_ties {
            means.values.iter_mut().for_each(|mean| *mean = (*mean * 0.3).round());
        }
        let kept = Data::blank(U8, [tiles, heads.query * kept_bytes(tiles)]);
        let ranks = Some(Data::blank(DType::I32, [blocks * RANKED_TILES, tiles]));
        let kernel = SelectTiles { means, regions, kept, ranks, heads, dense_tiles }.into();
        let (shape, actual) = t.run_on_gpu(&kernel)?.remove(0);
        compare(shape, &actual, &run_on_cpu(&kernel, 2)?[0], shape.cols as usize, 0.0)?;
    }
    Ok(())
}

pub fn splitting(t: &mut Parity) -> Result {
    for (tiles, heads) in [(1, 1), (30, 2), (45, 3)] {
        // Two tiles of every three have two parts.
        let parts = (0..tiles).flat_map(|tile| std::iter::repeat_n(tile, if tile % 3 == 1 { 1 } else { 2 }));
        let (tile_of_part, size) = (Data::integers(1, parts), [tiles, heads * kept_bytes(tiles)]);
        let kept = Data { values: t.indices(size, 256).values, ..Data::blank(U8, size) };
        let y = Data::blank(U8, [tile_of_part.shape.rows, heads * kept_bytes(tile_of_part.shape.rows)]);
        t.check_within(SplitTiles { kept, tile_of_part, y }.into(), |_| 0.0)?;
    }
    Ok(())
}

pub fn sparse(t: &mut Parity) -> Result {
    for (tiling, heads) in [(&ragged(), heads(3, 128)), (&ragged(), heads(2, 64)), (&many(), heads(2, 64))] {
        let qkv = t.random(Bf16, [tiling.rows(), 3 * heads.query * heads.size]);
        let pattern = random_pattern(t, tiling, heads.query);
        t.check(SparseAttention { qkv, pattern, heads }.into())?;
    }
    Ok(())
}

/// Checks the quantised keys and values, and then attention to them. Without a tiling, the attention is dense.
pub fn check_8bit(t: &mut Parity, rows: u32, tiling: Option<&SparseTiling>, heads: Heads, stride: u32) -> Result {
    let width = heads.query * heads.size;
    let [queries, keys, values] = [(); 3].map(|()| t.random(Bf16, [rows, width]).strided(stride));
    let means = [(); 2].map(|()| Data::random(&mut t.generator, F32, [1, width], 0.2));
    let quantise = quantiser([keys, values], means.clone(), heads.size, tiling.map(rows_of_tile));
    t.check(quantise.clone().into())?;

    let ([_, value_means], pattern) = (means, tiling.map(|tiling| random_pattern(t, tiling, heads.query)));
    let kernel = QuantisedAttention { queries, quantised: quantise_on_cpu(quantise)?, value_means, pattern }.into();
    let ((shape, actual), expected) = (t.run_on_gpu(&kernel)?.remove(0), run_on_cpu(&kernel, 2)?.remove(0));
    compare(shape, &actual, &expected, actual.len(), 1.0 / 256.0)?;
    // A softmax weight that rounds to the neighbouring e4m3 value moves by up to an eighth, so single rows differ more.
    compare(shape, &actual, &expected, width as usize, 1.0 / 32.0)
}

pub fn in_8_bits(t: &mut Parity) -> Result {
    if !t.has_fp8 {
        return Ok(());
    }
    for (rows, heads) in [(1, heads(1, 128)), (128, heads(1, 128)), (203, heads(3, 128)), (385, heads(2, 64))] {
        check_8bit(t, rows, None, heads, heads.query * heads.size + 8)?;
    }
    for (tiling, heads) in [(&ragged(), heads(3, 128)), (&many(), heads(2, 64))] {
        check_8bit(t, tiling.rows(), Some(tiling), heads, heads.query * heads.size + 8)?;
    }
    Ok(())
}
