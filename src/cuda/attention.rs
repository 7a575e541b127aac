//! Which attention kernel serves an op, and its grid.

use super::arguments::{Operand, m};
use super::launch::{Launcher, WARP_THREADS};
use crate::error::{Error, Result};
use h3run_plan::{Attention, AttentionKernel, DType};
use std::ffi::CStr;

pub const SOURCE: &str = sources!("attention.cu");

pub const KERNEL_NAMES: &[&CStr] = &[
    c"attention_bf16_64",
    c"attention_bf16_72",
    c"attention_bf16_128",
    c"attention_f16_64",
    c"attention_f16_128",
    c"attention_f32",
];

/// As in `kernels/attention.cu`.
const THREADS: u32 = 128;
const QUERIES: u32 = 128;

pub fn launch(launcher: &Launcher, kernel: &AttentionKernel<Operand>) -> Result {
    match kernel {
        AttentionKernel::Exact(k) => exact(launcher, k),
    }
}

fn exact(launcher: &Launcher, &Attention { qkv, heads, sequences, causal }: &Attention<Operand>) -> Result {
    let length = qkv.shape.rows / sequences;
    // Blocks of one head are neighbours, so its keys and values are shared through the L2 cache.
    let flash = |name| (name, [length.div_ceil(QUERIES), heads.query, sequences], THREADS);
    let (name, grid, threads) = match (qkv.shape.dtype, heads.size) {
        (DType::Bf16, 64) => flash(c"attention_bf16_64"),
        (DType::Bf16, 72) => flash(c"attention_bf16_72"),
        (DType::Bf16, 128) => flash(c"attention_bf16_128"),
        (DType::F16, 64) => flash(c"attention_f16_64"),
        (DType::F16, 128) => flash(c"attention_f16_128"),
        (DType::F32, ..=256) => (c"attention_f32", [qkv.shape.rows, heads.query, 1], WARP_THREADS),
        (dtype, size) => return Err(Error::Failed(format!("no attention kernel takes {dtype:?} heads of {size}"))),
    };
    launcher.on_grid(name, grid, threads, &[&m(qkv), &heads.key_value, &length, &u32::from(causal)])
}
