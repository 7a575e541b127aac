//! The plans that `build.rs` made.

use h3run_plan::Stage::*;
use h3run_plan::{ALIGNMENT_BYTES, BakedFor, Buffer, Device, Layout, Preset, StagePeak, Target};
use static_assertions::const_assert;
use std::borrow::Cow::Borrowed;

pub struct Baked {
    pub name: &'static str,
    pub weights: BakedFor,
    pub preset: Preset,
    pub device: Device,
    pub layout: Layout,
}

include!(concat!(env!("OUT_DIR"), "/baked.rs"));

// `build.rs` asserts each of these checks of every baked plan, so a plan that fails one does not compile.

/// Whether the workspace comes first, where the executor puts it before it has seen any plan.
const fn has_workspace_first(Baked { layout, device, .. }: &Baked) -> bool {
    let Borrowed([first, ..]) = layout.buffers else { return false };
    matches!(first.name, Borrowed(name) if matches!(name.as_bytes(), b"workspace"))
        && first.offset_bytes == 0
        && first.capacity_bytes >= Target::new(*device).workspace_bytes()
}

/// Whether every buffer is aligned for cuBLASLt, and ends within the envelope's budget.
const fn is_within(Baked { layout, .. }: &Baked, budget_bytes: u64) -> bool {
    let Borrowed(mut buffers) = layout.buffers else { return false };
    while let [buffer, rest @ ..] = buffers {
        if !buffer.offset_bytes.is_multiple_of(ALIGNMENT_BYTES) || buffer.end_bytes() > budget_bytes {
            return false;
        }
        buffers = rest;
    }
    true
}

/// Whether the arena, and each stage that may keep layers resident, is within a few percent of its lower bound. Other
/// stages may waste room, since nothing could use it.
const fn is_near_lower_bound(Baked { layout, weights, preset, .. }: &Baked) -> bool {
    let percent_max = match (weights, preset) {
        // These plans serve two programs, with int8 and with exact matmuls, from one set of places.
        (BakedFor::Comfy, Preset::Exact) => 105,
        // NVFP4 and the light decoder have many buffers of odd sizes, which do not fill each other's gaps.
        (_, Preset::Draft) => 104,
        _ => 102,
    };
    let Borrowed(mut stages) = layout.stages else { return false };
    let (mut arena_bytes, mut arena_bound_bytes) = (0, 0);
    while let [StagePeak { id, peak_bytes, lower_bound_bytes }, rest @ ..] = stages {
        let is_wasteful = *peak_bytes > *lower_bound_bytes * percent_max / 100;
        if *peak_bytes < *lower_bound_bytes || is_wasteful && matches!(id, Denoise | VideoDecode) {
            return false;
        }
        (arena_bytes, arena_bound_bytes) = (max(arena_bytes, *peak_bytes), max(arena_bound_bytes, *lower_bound_bytes));
        stages = rest;
    }
    arena_bytes <= arena_bound_bytes * percent_max / 100
}

/// `Ord::max` cannot be called in a constant.
const fn max(a: u64, b: u64) -> u64 {
    if a > b { a } else { b }
}
