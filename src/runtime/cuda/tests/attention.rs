//! What is asked of the attention kernels beyond agreeing with their CPU references at small sizes.

use super::*;
use crate::runtime::cuda::parity::attention::*;
use crate::runtime::cuda::parity::sol::router;
use crate::runtime::testing::{decode, encode, run_on_cpu};
use crate::testing::checks::assert_close;

/// Ten rows. With `FAR_STRIDE`, the last lies more than 2^32 elements from the first, in an allocation of 9 GiB.
fn far() -> SparseTiling {
    SparseTiling::of_one_video([3, 0, 1], [1, 1, 6], 0.0)
}

const FAR_STRIDE: u32 = 1 << 29;

fn with_fp8() -> Option<Parity> {
    if gpu()?.architecture < ARCHITECTURE_8BIT_MIN {
        skip("fp8", "this GPU has no FP8");
        return None;
    }
    parity()
}

#[test]
fn cuda_attention_offsets_do_not_wrap_at_32_bits() {
    let Some(mut t) = parity() else { return };
    let (qkv, heads) = (t.random(Bf16, [far().rows(), 192]).strided(FAR_STRIDE), heads(1, 64));
    t.check(Attention { qkv: qkv.clone(), heads, sequences: 1, causal: false }.into()).unwrap();
    let y = Data::blank(F32, [far().tiles(), 192]);
    t.check(TileMeans { x: qkv.clone(), rows_of_tile: Some(rows_of_tile(&far())), y }.into()).unwrap();
    let pattern = random_pattern(&mut t, &far(), 1);
    t.check(SparseAttention { qkv, pattern, heads }.into()).unwrap();
    let Some(mut t) = with_fp8() else { return };
    for tiling in [None, Some(&far())] {
        check_8bit(&mut t, far().rows(), tiling, heads, FAR_STRIDE).unwrap();
    }
}

#[test]
fn cuda_attention_in_many_launches_gives_the_bytes_of_one() {
    let Some(mut t) = with_fp8() else { return };
    let (qkv, heads) = (t.random(Bf16, [ragged().rows(), 3 * 128]), heads(2, 64));
    let [queries, keys, values] = [(); 3].map(|()| t.random(Bf16, [ragged().rows(), 128]));
    let (pattern, means) = (random_pattern(&mut t, &ragged(), 2), t.random(F32, [1, 128]));
    let in_8_bits = |pattern: Option<Pattern<Data>>| {
        let table = pattern.as_ref().map(|pattern| pattern.rows_of_tile.clone());
        let quantise = quantiser([keys.clone(), values.clone()], [means.clone(), means.clone()], 64, table);
        let quantised = quantise_on_cpu(quantise).unwrap();
        QuantisedAttention { queries: queries.clone(), quantised, value_means: means.clone(), pattern }.into()
    };
    let kernels: [Kernel<Data>; _] = [
        Attention { qkv: t.random(Bf16, [2 * 130, 3 * 128]), heads, sequences: 2, causal: true }.into(),
        Attention { qkv: t.random(Bf16, [2 * 130, 3 * 128]), heads, sequences: 2, causal: false }.into(),
        SparseAttention { qkv, pattern: pattern.clone(), heads }.into(),
        in_8_bits(None),
        router(&mut t, 40, heads, ForcedTiles { prefix: 3, first_audio: 1 }, 1.0).into(),
        in_8_bits(Some(pattern)),
        SelectTiles {
            means: t.random(F32, [40, 3 * 128]),
            kept: Data::blank(DType::U8, [40, 2 * kept_bytes(40)]),
            ranks: Some(Data::blank(DType::I32, [2 * RANKED_TILES, 40])),
            heads,
            dense_tiles: 3,
            regions: Data::integers(2, [37, 9]),
        }
        .into(),
    ];
    for kernel in &kernels {
        let [whole, block_by_block] = [u64::MAX, 0].map(|flops| {
            t.launcher.launch_flops_max = flops;
            t.run_on_gpu(kernel).unwrap().remove(0).1
        });
        assert!(whole == block_by_block, "{:?}", kernel.map(|data, _| data.shape));
    }
}

/// Masking such a tile would not be enough, because a weight of zero does not cancel a NaN.
#[test]
fn cuda_sparse_attention_and_its_reference_never_read_a_tile_that_is_not_kept() {
    let Some(mut t) = parity() else { return };
    let (mut qkv, mut pattern) = (t.random(Bf16, [ragged().rows(), 192]), random_pattern(&mut t, &ragged(), 1));
    pattern.kept.values.chunks_mut(4).for_each(|bytes| bytes[0] = f32::from(0b1111_1110u8));
    qkv.values.chunks_mut(192).take(TILE_ROWS as usize).for_each(|row| row[64..].fill(f32::NAN));
    let kernel = SparseAttention { qkv, pattern, heads: heads(1, 64) }.into();
    let queries = |qkv: &[f32]| Vec::from_iter(qkv.chunks(64).step_by(3).flatten().copied());
    assert_close(
        "q",
        &queries(&t.run_on_gpu(&kernel).unwrap()[0].1),
        &queries(&run_on_cpu(&kernel, 2)[0]),
        1.0 / 256.0,
    );
}

#[test]
fn cuda_8bit_attention_does_not_hide_nan() {
    let Some(mut t) = with_fp8() else { return };
    for spoilt in 0..3 {
        let mut parts = [(); 3].map(|()| t.random(Bf16, [70, 64]));
        parts[spoilt].values[5] = f32::NAN;
        let ([queries, keys, values], means) = (parts, t.random(F32, [1, 64]));
        let quantise = quantiser([keys, values], [means.clone(), means.clone()], 64, None);
        let (mut quantised, outputs) = (quantise.quantised.clone(), t.run_on_gpu(&quantise.into()).unwrap());
        [quantised.keys.values, quantised.values.values, quantised.tile_info.values] =
            [0, 1, 2].map(|i| outputs[i].1.clone());
        let result =
            t.run_on_gpu(&QuantisedAttention { queries, quantised, value_means: means, pattern: None }.into()).unwrap();
        assert!(result[0].1[5].is_nan(), "part {spoilt}");
    }
}

/// Compares a few queries with the definition in f64, over as many keys as a 15 s take with a long reference clip has.
/// The values' mean is not subtracted before quantising, so a weight that underflows or a sum that stalls will show.
#[test]
fn cuda_8bit_attention_is_sound_at_220_000_rows() {
    const ROWS: u32 = 220_000;
    const SIZE: u32 = 128;
    let Some(mut t) = with_fp8() else { return };
    let [keys, mut values] = [(); 2].map(|()| t.random(Bf16, [ROWS, SIZE]));
    values.values.iter_mut().for_each(|value| *value += 2.0);
    values.values[..SIZE as usize].fill(0.0);

    // A case is a name, a key, a factor and an error limit. Its query is that key times the factor, so the key's score
    // is about 15 times the factor.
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
    let quantised = quantise_on_cpu(quantiser([keys, values], [zeros.clone(), zeros.clone()], SIZE, None)).unwrap();
    let actual = t
        .run_on_gpu(&QuantisedAttention { queries, quantised, value_means: zeros, pattern: None }.into())
        .unwrap()
        .remove(0)
        .1;
    for ((actual, expected), (what, _, _, limit)) in actual.chunks(SIZE as usize).zip(&expected).zip(cases) {
        assert_close(what, actual, expected, limit);
    }
}
