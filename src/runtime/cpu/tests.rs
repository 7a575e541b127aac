//! Checks the tiled matmul and each form of attention against their definitions. The other kernels are plain loops,
//! which the golden files check.

use crate::runtime::random::Generator;
use crate::runtime::testing::{Data, run_on_cpu};
use crate::testing::checks::assert_close;
use h3run_plan::DType::{Bf16, F8, F32, I8, I32, U8};
use h3run_plan::*;

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Softmax attention of one query to some keys and their values.
fn attend<'a>(query: &[f32], pairs: impl Iterator<Item = [&'a [f32]; 2]>) -> Vec<f32> {
    let (mut sums, mut total) = (vec![0.0; query.len()], 0.0);
    for [key, value] in pairs {
        let weight = (dot(query, key) / (query.len() as f64).sqrt()).exp();
        sums.iter_mut().zip(value).for_each(|(sum, &value)| *sum += weight * f64::from(value));
        total += weight;
    }
    sums.iter().map(|sum| (sum / total) as f32).collect()
}

fn assert_matches_on_any_threads(kernel: &Kernel<Data>, expected: &[f32]) {
    let actual = run_on_cpu(kernel, 1);
    assert_close("one thread", &actual[0], expected, 2e-6);
    assert_eq!(actual, run_on_cpu(kernel, 3));
}

#[test]
fn matmuls_match_their_definition_across_every_edge_of_a_tile() {
    let generator = &mut Generator::new(1);
    for (dtype, [rows, cols, depth]) in
        [(F32, [1, 1, 1]), (Bf16, [1, 13, 2100]), (F32, [17, 7, 33]), (Bf16, [273, 25, 515]), (Bf16, [5, 1601, 24])]
    {
        let (x, weight) =
            (Data::random(generator, F32, [rows, depth], 1.0), Data::random(generator, dtype, [cols, depth], 1.0));
        let cells = (0..rows as usize).flat_map(|row| (0..cols as usize).map(move |col| (row, col)));
        let expected = Vec::from_iter(cells.map(|(row, col)| dot(x.row(row), weight.row(col)) as f32));
        assert_matches_on_any_threads(
            &Kernel::Matmul(Matmul::new(x, weight, Data::blank(F32, [rows, cols]))),
            &expected,
        );
    }
}

#[test]
fn attention_matches_its_definition() {
    let generator = &mut Generator::new(2);
    for (length, sequences, [query, key_value, size], causal) in
        [(1, 1, [1, 1, 64], false), (131, 2, [2, 2, 64], false), (200, 1, [4, 2, 128], true), (97, 2, [3, 1, 64], true)]
    {
        let qkv = Data::random(generator, F32, [length * sequences, (query + 2 * key_value) * size], 2.0);
        let head = |row: u32, index: u32| &qkv.row(row as usize)[(index * size) as usize..][..size as usize];
        let mut expected = Vec::new();
        for row in 0..length * sequences {
            let first = row / length * length;
            let visible = first..if causal { row + 1 } else { first + length };
            for index in 0..query {
                let key_head = query + index / (query / key_value);
                let pairs = visible.clone().map(|key| [head(key, key_head), head(key, key_head + key_value)]);
                expected.extend(attend(head(row, index), pairs));
            }
            expected.extend(&qkv.row(row as usize)[(query * size) as usize..]);
        }
        let heads = Heads { query, key_value, size };
        assert_matches_on_any_threads(&Attention { qkv, heads, sequences, causal }.into(), &expected);
    }
}

fn tiling() -> SparseTiling {
    SparseTiling::of_one_video([70, 0, 5], [5, 6, 9], 0.0)
}

const HEADS: Heads = Heads { query: 2, key_value: 2, size: 64 };
const WIDTH: u32 = HEADS.query * HEADS.size;

fn head_of(x: &Data, row: usize, head: u32) -> &[f32] {
    &x.row(row)[(head * HEADS.size) as usize..][..HEADS.size as usize]
}

fn rows_of_tile() -> Data {
    let values = tiling().table(SparseTable::RowsOfTile).iter().map(|&row| row as f32).collect();
    Data { values, ..Data::blank(I32, [tiling().tiles(), TILE_ROWS]) }
}

/// The kernel's first output, which has the shape of `like`.
fn output(kernel: impl Into<Kernel<Data>>, like: Data) -> Data {
    Data { values: run_on_cpu(&kernel.into(), 2).remove(0), ..like }
}

fn tile_means(x: Data, rows_of_tile: Option<Data>) -> Data {
    let y = Data::blank(F32, [rows_of_tile.as_ref().map_or(1, |table| table.shape.rows), x.shape.cols]);
    output(TileMeans { x, rows_of_tile, y: y.clone() }, y)
}

fn select(means: Data, kept_tiles: u32) -> Pattern<Data> {
    let dense_tiles = tiling().dense_tiles();
    let kept = Data::blank(U8, [tiling().tiles(), HEADS.query * kept_bytes(tiling().tiles())]);
    let regions = Data::integers(2, [tiling().video_tiles(), kept_tiles]);
    let kernel = SelectTiles { means, regions, kept: kept.clone(), ranks: None, heads: HEADS, dense_tiles };
    Pattern { rows_of_tile: rows_of_tile(), kept: output(kernel, kept), dense_tiles, pooled: None }
}

/// The result of sparse attention, computed naively from nothing but each row's tile.
fn sparse_definition(qkv: &Data, kept_tiles: u32) -> Vec<f32> {
    let (tile_of_row, dense) = (tiling().table(SparseTable::TileOfRow), tiling().dense_tiles() as i32);
    let rows_in =
        |tiles: &[i32]| Vec::from_iter((0..tile_of_row.len()).filter(|&row| tiles.contains(&tile_of_row[row])));
    let mean = |tile: i32, head: u32| {
        let rows = rows_in(&[tile]);
        let mean = |col| rows.iter().map(|&row| head_of(qkv, row, head)[col]).sum::<f32>() / rows.len() as f32;
        Vec::from_iter((0..HEADS.size as usize).map(mean))
    };
    let mut expected = Vec::new();
    for (row, &own) in tile_of_row.iter().enumerate() {
        for head in 0..HEADS.query {
            let (mut tiles, query) = (Vec::from_iter(0..tiling().tiles() as i32), mean(own, head));
            if own >= dense {
                let scores = Vec::from_iter(tiles.iter().map(|&tile| dot(&query, &mean(tile, HEADS.query + head))));
                tiles[dense as usize..].sort_by(|&a, &b| scores[b as usize].total_cmp(&scores[a as usize]));
                tiles.truncate(dense as usize + kept_tiles as usize);
            }
            let pair = |key| [1, 2].map(|part| head_of(qkv, key, part * HEADS.query + head));
            expected.extend(attend(head_of(qkv, row, head), rows_in(&tiles).into_iter().map(pair)));
        }
    }
    expected
}

fn third(x: &Data, part: usize) -> Data {
    let values = x.values.chunks(WIDTH as usize).skip(part).step_by(3).flatten().copied().collect();
    Data { values, ..Data::blank(F32, [x.shape.rows, WIDTH]) }
}

#[test]
fn sparse_attention_matches_its_definition() {
    let qkv = Data::random(&mut Generator::new(3), F32, [tiling().rows(), 3 * WIDTH], 2.0);
    for kept_tiles in [1, 5, tiling().video_tiles()] {
        let pattern = select(tile_means(qkv.clone(), Some(rows_of_tile())), kept_tiles);
        let actual = output(SparseAttention { qkv: qkv.clone(), pattern, heads: HEADS }, qkv.clone());
        assert_close("q", &third(&actual, 0).values, &sparse_definition(&qkv, kept_tiles), 2e-6);
    }
}

#[test]
fn of_tiles_that_score_alike_the_first_are_kept() {
    let blank = Data::blank(F32, [tiling().tiles(), 3 * WIDTH]);
    let kept = select(Data { values: vec![1.0; blank.values.len()], ..blank }, 2).kept;
    assert_eq!(kept.row(2), [255.0, 127.0, 0.0, 0.0].repeat(2));
    assert_eq!(kept.row(3), [31.0, 0.0, 0.0, 0.0].repeat(2));
}

/// The keys are far from zero and have one large channel, either of which would spoil plain int8.
#[test]
fn attention_in_8_bits_is_near_its_definition() {
    let mut qkv = Data::random(&mut Generator::new(4), F32, [tiling().rows(), 3 * WIDTH], 2.0);
    for row in qkv.values.chunks_mut(3 * WIDTH as usize) {
        (row[0], row[WIDTH as usize]) = (row[0] / 16.0, row[WIDTH as usize] * 16.0);
        row[WIDTH as usize..][..WIDTH as usize].iter_mut().for_each(|key| *key += 50.0);
    }
    let ([queries, keys, values], means) = ([0, 1, 2].map(|part| third(&qkv, part)), tile_means(qkv.clone(), None));
    let (key_means, value_means) = (third(&means, 1), third(&means, 2));
    let sparse = select(tile_means(qkv.clone(), Some(rows_of_tile())), 4);
    for (pattern, tiles, kept_tiles) in
        [(None, tiling().rows().div_ceil(TILE_ROWS), tiling().video_tiles()), (Some(sparse), tiling().tiles(), 4)]
    {
        let blank = |dtype, cols| Data::blank(dtype, [HEADS.query * tiles, cols]);
        let cols = TILE_ROWS * HEADS.size;
        let mut quantised =
            QuantisedTiles { keys: blank(I8, cols), values: blank(F8, cols), tile_info: blank(F32, TILE_INFO_COLS) };
        let quantise = QuantiseTiles {
            keys: keys.clone(),
            values: values.clone(),
            key_means: key_means.clone(),
            value_means: value_means.clone(),
            rows_of_tile: pattern.is_some().then(rows_of_tile),
            quantised: quantised.clone(),
        };
        [quantised.keys.values, quantised.values.values, quantised.tile_info.values] =
            run_on_cpu(&quantise.into(), 1).try_into().unwrap();
        let kernel =
            QuantisedAttention { queries: queries.clone(), quantised, value_means: value_means.clone(), pattern };
        // Rounding to e4m3 puts an error of 2.6 % into the values, and as much again into the softmax weights.
        assert_close("q", &run_on_cpu(&kernel.into(), 2)[0], &sparse_definition(&qkv, kept_tiles), 0.04);
    }
}
