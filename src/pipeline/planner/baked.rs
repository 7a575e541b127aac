//! The plans that `build.rs` made.

use h3run_plan::Stage::*;
use h3run_plan::{ALIGNMENT_BYTES, BakedFor, Buffer, Device, Layout, StagePeak};
use static_assertions::const_assert;
use std::borrow::Cow::Borrowed;

pub struct Baked {
    pub name: &'static str,
    pub weights: BakedFor,
    pub device: Device,
    pub layout: Layout,
}

include!(concat!(env!("OUT_DIR"), "/baked.rs"));

/// Whether every buffer is aligned and inside the budget. The rest is checked when a request is bound.
const fn is_within(layout: &Layout, budget_bytes: u64) -> bool {
    let Borrowed(mut buffers) = layout.buffers else { return false };
    while let [buffer, rest @ ..] = buffers {
        if !buffer.offset_bytes.is_multiple_of(ALIGNMENT_BYTES) || buffer.end_bytes() > budget_bytes {
            return false;
        }
        buffers = rest;
    }
    true
}
