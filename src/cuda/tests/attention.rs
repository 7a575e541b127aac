//! The attention kernels.

use super::*;

/// Tiles of 64, 6, 1, 17, 32, 16, 8, 4 and 2 rows.
const RAGGED: SparseTiling = SparseTiling { segment_rows: [70, 1, 17], grid: [5, 6, 5] };
/// More tiles than one word has bits for.
const MANY: SparseTiling = SparseTiling { segment_rows: [3, 0, 2], grid: [1, 1, 141] };
/// Ten rows, which with this stride reach more than 2^32 elements from the first, in an allocation of 9 GiB.
const FAR: SparseTiling = SparseTiling { segment_rows: [3, 0, 1], grid: [1, 1, 6] };
const FAR_STRIDE: u32 = 1 << 29;

fn heads(count: u32, size: u32) -> Heads {
    Heads { query: count, key_value: count, size }
}

fn with_fp8() -> Option<Twins> {
    if gpu()?.architecture < ARCHITECTURE_8BIT_MIN {
        skip("fp8", "this GPU has no FP8");
        return None;
    }
    Twins::new()
}

fn rows_of_tile(tiling: SparseTiling) -> Data {
    let values = tiling.table(SparseTable::RowsOfTile).iter().map(|&row| row as f32).collect();
    Data { values, ..Data::blank(DType::I32, [tiling.tiles(), TILE_ROWS]) }
}

/// Each tile keeps itself and about half of the others.
fn random_pattern(t: &mut Twins, tiling: SparseTiling, heads: u32) -> Pattern<Data> {
    let (tiles, head_bytes) = (tiling.tiles(), kept_bytes(tiling.tiles()));
    let mut kept = Data::blank(U8, [tiles, heads * head_bytes]);
    for (index, bytes) in (0..).zip(kept.values.chunks_mut(head_bytes as usize)) {
        bytes.fill(0.0);
        for tile in (0..tiles).filter(|&tile| tile == index / heads || t.generator.uniform() < 0.5) {
            bytes[tile as usize / 8] += f32::from(1u8 << (tile % 8));
        }
    }
    let kept = kept.strided(heads * head_bytes + 4);
    Pattern { rows_of_tile: rows_of_tile(tiling), kept, dense_tiles: tiling.dense_tiles() }
}

/// With blank codes.
fn quantiser([keys, values]: [Data; 2], means: [Data; 2], size: u32, table: Option<Data>) -> QuantiseTiles<Data> {
    let tiles = table.as_ref().map_or(keys.shape.rows.div_ceil(TILE_ROWS), |table| table.shape.rows);
    let blank = |dtype, cols| Data::blank(dtype, [keys.shape.cols / size * tiles, cols]);
    let [key_codes, value_codes] = [I8, F8].map(|dtype| blank(dtype, TILE_ROWS * size));
    let codes = TileCodes { keys: key_codes, values: value_codes, measures: blank(F32, TILE_MEASURES) };
    let [key_means, value_means] = means;
    QuantiseTiles { keys, values, key_means, value_means, rows_of_tile: table, codes }
}

fn codes_from_cpu(kernel: QuantiseTiles<Data>) -> TileCodes<Data> {
    let mut codes = kernel.codes.clone();
    [codes.keys.values, codes.values.values, codes.measures.values] = run_on_cpu(&kernel.into(), 1).try_into().unwrap();
    codes
}

pub fn exact(t: &mut Twins) {
    for (dtype, length, sequences, [query, key_value, size], causal) in [
        (Bf16, 1, 1, [1, 1, 128], false),
        (Bf16, 128, 1, [1, 1, 128], false),
        (Bf16, 161, 2, [2, 2, 128], false),
        (Bf16, 290, 1, [4, 2, 128], true),
        (Bf16, 33, 1, [3, 1, 64], true),
        (F16, 197, 3, [2, 2, 64], false),
        (F16, 130, 1, [1, 1, 64], true),
        (F16, 31, 1, [1, 1, 128], false),
        (Bf16, 139, 2, [3, 3, 72], false),
        (F32, 19, 2, [2, 2, 256], true),
        (F32, 7, 1, [4, 2, 40], false),
    ] {
        let qkv = t.random(dtype, [length * sequences, (query + 2 * key_value) * size]);
        t.check(Attention { qkv, heads: Heads { query, key_value, size }, sequences, causal }.into());
    }
}

pub fn scores_that_would_overflow_a_plain_softmax(t: &mut Twins) {
    let qkv = Data::random(&mut t.generator, Bf16, [RAGGED.rows(), 3 * 128], 16.0);
    t.check(Attention { qkv: qkv.clone(), heads: heads(1, 128), sequences: 1, causal: false }.into());
    let pattern = random_pattern(t, RAGGED, 1);
    t.check(SparseAttention { qkv, pattern, heads: heads(1, 128) }.into());
}

pub fn tile_means(t: &mut Twins) {
    for (table, tiles) in [(Some(rows_of_tile(RAGGED)), RAGGED.tiles()), (None, 1)] {
        let x = t.random(Bf16, [RAGGED.rows(), 192]).strided(200);
        t.check(TileMeans { x, rows_of_tile: table, y: Data::blank(F32, [tiles, 192]) }.into());
    }
}

/// Both sides sum in the same order, so they must make the same choices.
pub fn selection(t: &mut Twins) {
    for (tiles, dense_tiles, kept_tiles, heads, blocks, has_ties) in [
        (2, 1, 1, heads(1, 64), 1, false),
        (32, 3, 29, heads(2, 128), 4, false),
        (77, 18, 6, heads(3, 128), 4, false),
        (261, 2, 53, heads(1, 64), 5, true),
    ] {
        let mut means = t.random(F32, [tiles, 3 * heads.query * heads.size]);
        if has_ties {
            means.values.iter_mut().for_each(|mean| *mean = (*mean * 0.3).round());
        }
        let kept = Data::blank(U8, [tiles, heads.query * kept_bytes(tiles)]);
        let ranks = Some(Data::blank(DType::I32, [blocks * RANKED_TILES, tiles]));
        let kernel = SelectTiles { means, kept, ranks, heads, dense_tiles, kept_tiles }.into();
        assert_eq!(t.run_on_gpu(&kernel)[0].1, run_on_cpu(&kernel, 2)[0], "{tiles} tiles");
    }
}

pub fn sparse(t: &mut Twins) {
    for (tiling, heads) in [(RAGGED, heads(3, 128)), (RAGGED, heads(2, 64)), (MANY, heads(2, 64))] {
        let qkv = t.random(Bf16, [tiling.rows(), 3 * heads.query * heads.size]);
        let pattern = random_pattern(t, tiling, heads.query);
        t.check(SparseAttention { qkv, pattern, heads }.into());
    }
}

/// Checks the codes, and then attention to them. Without a tiling it is dense.
fn check_8bit(t: &mut Twins, rows: u32, tiling: Option<SparseTiling>, heads: Heads, stride: u32) {
    let width = heads.query * heads.size;
    let [queries, keys, values] = [(); 3].map(|()| t.random(Bf16, [rows, width]).strided(stride));
    let means = [(); 2].map(|()| Data::random(&mut t.generator, F32, [1, width], 0.2));
    let quantise = quantiser([keys, values], means.clone(), heads.size, tiling.map(rows_of_tile));
    t.check(quantise.clone().into());

    let ([_, value_means], pattern) = (means, tiling.map(|tiling| random_pattern(t, tiling, heads.query)));
    let kernel = CodedAttention { queries, codes: codes_from_cpu(quantise), value_means, pattern }.into();
    let (actual, expected) = (t.run_on_gpu(&kernel).remove(0).1, run_on_cpu(&kernel, 2).remove(0));
    assert_close("all rows", &actual, &expected, 1.0 / 256.0);
    // A weight that falls on the other side of a tie moves by up to an eighth.
    for (actual, expected) in actual.chunks(width as usize).zip(expected.chunks(width as usize)) {
        assert_close("one row", actual, expected, 1.0 / 32.0);
    }
}

/// Needs FP8.
pub fn in_8_bits(t: &mut Twins) {
    for (rows, heads) in [(1, heads(1, 128)), (128, heads(1, 128)), (203, heads(3, 128)), (129, heads(2, 64))] {
        check_8bit(t, rows, None, heads, heads.query * heads.size + 8);
    }
    for (tiling, heads) in [(RAGGED, heads(3, 128)), (MANY, heads(2, 64))] {
        check_8bit(t, tiling.rows(), Some(tiling), heads, heads.query * heads.size + 8);
    }
}

#[test]
fn cuda_attention() {
    Twins::new().iter_mut().for_each(exact);
}

#[test]
fn cuda_attention_with_scores_that_would_overflow_a_plain_softmax() {
    Twins::new().iter_mut().for_each(scores_that_would_overflow_a_plain_softmax);
}

#[test]
fn cuda_sparse_attention() {
    let Some(mut t) = Twins::new() else { return };
    tile_means(&mut t);
    selection(&mut t);
    sparse(&mut t);
}

#[test]
fn cuda_8bit_attention() {
    with_fp8().iter_mut().for_each(in_8_bits);
}

#[test]
fn cuda_attention_offsets_do_not_wrap_at_32_bits() {
    let Some(mut t) = Twins::new() else { return };
    let (qkv, heads) = (t.random(Bf16, [FAR.rows(), 192]).strided(FAR_STRIDE), heads(1, 64));
    t.check(Attention { qkv: qkv.clone(), heads, sequences: 1, causal: false }.into());
    let y = Data::blank(F32, [FAR.tiles(), 192]);
    t.check(TileMeans { x: qkv.clone(), rows_of_tile: Some(rows_of_tile(FAR)), y }.into());
    let pattern = random_pattern(&mut t, FAR, 1);
    t.check(SparseAttention { qkv, pattern, heads }.into());
    let Some(mut t) = with_fp8() else { return };
    for tiling in [None, Some(FAR)] {
        check_8bit(&mut t, FAR.rows(), tiling, heads, FAR_STRIDE);
    }
}

/// A mask would not do: a weight of zero does not cancel a NaN.
#[test]
fn cuda_sparse_attention_and_its_twin_never_read_a_tile_that_is_not_kept() {
    let Some(mut t) = Twins::new() else { return };
    let (mut qkv, mut pattern) = (t.random(Bf16, [RAGGED.rows(), 192]), random_pattern(&mut t, RAGGED, 1));
    pattern.kept.values.chunks_mut(4).for_each(|bytes| bytes[0] = f32::from(0b1111_1110u8));
    qkv.values.chunks_mut(192).take(TILE_ROWS as usize).for_each(|row| row[64..].fill(f32::NAN));
    let kernel = SparseAttention { qkv, pattern, heads: heads(1, 64) }.into();
    let queries = |qkv: &[f32]| Vec::from_iter(qkv.chunks(64).step_by(3).flatten().copied());
    assert_close("q", &queries(&t.run_on_gpu(&kernel)[0].1), &queries(&run_on_cpu(&kernel, 2)[0]), 1.0 / 256.0);
}

#[test]
fn cuda_8bit_attention_does_not_hide_nan() {
    let Some(mut t) = with_fp8() else { return };
    for spoilt in 0..3 {
        let mut parts = [(); 3].map(|()| t.random(Bf16, [70, 64]));
        parts[spoilt].values[5] = f32::NAN;
        let ([queries, keys, values], means) = (parts, t.random(F32, [1, 64]));
        let quantise = quantiser([keys, values], [means.clone(), means.clone()], 64, None);
        let (mut codes, outputs) = (quantise.codes.clone(), t.run_on_gpu(&quantise.into()));
        [codes.keys.values, codes.values.values, codes.measures.values] = [0, 1, 2].map(|i| outputs[i].1.clone());
        let result = t.run_on_gpu(&CodedAttention { queries, codes, value_means: means, pattern: None }.into());
        assert!(result[0].1[5].is_nan(), "part {spoilt}");
    }
}

/// A few queries against the keys of 15 s with a long reference clip, and against the definition in f64. The values'
/// mean is left in their codes, so that a weight which underflows, or a sum which stalls, shows.
#[test]
fn cuda_8bit_attention_is_sound_at_220_000_rows() {
    const ROWS: u32 = 220_000;
    const SIZE: u32 = 128;
    let Some(mut t) = with_fp8() else { return };
    let [keys, mut values] = [(); 2].map(|()| t.random(Bf16, [ROWS, SIZE]));
    values.values.iter_mut().for_each(|value| *value += 2.0);
    values.values[..SIZE as usize].fill(0.0);

    // Each is a multiple of one key, whose score is then about 15 times that, and has a limit for its error.
    let cases = [
        ("flat", 0, 0.0, 0.005),
        ("spread", 1, 0.4, 0.005),
        ("a first key with most of the weight", 0, 0.9, 0.03),
        ("a last key with most of the weight", ROWS as usize - 1, 0.9, 0.03),
        ("one key alone", 100_000, 4.0, 0.04),
    ];
    let aimed =
        Vec::from_iter(cases.iter().flat_map(|&(_, key, factor, _)| keys.row(key).iter().map(move |k| k * factor)));
    let queries = Data { values: decode(Bf16, &encode(Bf16, &aimed)), ..Data::blank(Bf16, [cases.len() as u32, SIZE]) };
    let expected = Vec::from_iter(queries.values.chunks(SIZE as usize).map(|query| {
        let (mut sums, mut total) = (vec![0.0; SIZE as usize], 0.0);
        for row in 0..ROWS as usize {
            let score: f64 = query.iter().zip(keys.row(row)).map(|(&q, &k)| f64::from(q * k)).sum();
            let weight = (score / f64::from(SIZE).sqrt()).exp();
            sums.iter_mut().zip(values.row(row)).for_each(|(sum, &value)| *sum += weight * f64::from(value));
            total += weight;
        }
        Vec::from_iter(sums.iter().map(|sum| (sum / total) as f32))
    }));

    let zeros = Data::random(&mut t.generator, F32, [1, SIZE], 0.0);
    let codes = codes_from_cpu(quantiser([keys, values], [zeros.clone(), zeros.clone()], SIZE, None));
    let actual = t.run_on_gpu(&CodedAttention { queries, codes, value_means: zeros, pattern: None }.into()).remove(0).1;
    for ((actual, expected), (what, _, _, limit)) in actual.chunks(SIZE as usize).zip(&expected).zip(cases) {
        assert_close(what, actual, expected, limit);
    }
}
