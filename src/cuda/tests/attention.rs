//! The attention kernels.

use super::*;

#[test]
fn cuda_attention() {
    let Some(mut t) = Twins::new() else { return };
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

#[test]
fn cuda_attention_with_scores_that_would_overflow_a_plain_softmax() {
    let Some(mut t) = Twins::new() else { return };
    let qkv = Data::random(&mut t.generator, Bf16, [150, 3 * 128], 16.0);
    t.check(Attention { qkv, heads: Heads { query: 1, key_value: 1, size: 128 }, sequences: 1, causal: false }.into());
}

/// The last rows lie more than 2^32 elements from the first, in an allocation of 9 GiB.
#[test]
fn cuda_attention_offsets_do_not_wrap_at_32_bits() {
    let Some(mut t) = Twins::new() else { return };
    let (qkv, heads) = (t.random(Bf16, [10, 192]).strided(1 << 29), Heads { query: 1, key_value: 1, size: 64 });
    t.check(Attention { qkv, heads, sequences: 1, causal: false }.into());
}
