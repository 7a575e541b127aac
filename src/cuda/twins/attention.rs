//! The attention kernels.

use super::Twins;
use crate::error::Result;
use h3run_plan::DType::{Bf16, F16, F32};
use h3run_plan::*;

pub fn exact(t: &mut Twins) -> Result {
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
        t.check(Attention { qkv, heads: Heads { query, key_value, size }, sequences, causal }.into())?;
    }
    Ok(())
}
