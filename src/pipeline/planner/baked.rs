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

// `build.rs` has each of the following asserted of every baked plan, so a plan that breaks one does not compile.

/// The executor gives the back end its workspace before it has seen any plan.
const fn has_workspace_first(Baked { layout, device, .. }: &Baked) -> bool {
    let Borrowed([first, ..]) = layout.buffers else { return false };
    matches!(first.name, Borrowed(name) if matches!(name.as_bytes(), b"workspace"))
        && first.offset_bytes == 0
        && first.capacity_bytes >= Target::new(*device).workspace_bytes()
}

/// Every buffer is aligned for cuBLASLt, and ends within the envelope's budget.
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

/// No stage takes more than a few percent above the most that is alive in it at once.
const fn is_near_lower_bound(Baked { layout, weights, preset, .. }: &Baked) -> bool {
    let Borrowed(mut stages) = layout.stages else { return false };
    while let [StagePeak { id, peak_bytes, lower_bound_bytes }, rest @ ..] = stages {
        let percent_max = match (weights, id) {
            // These plans serve two programs, with int8 and with exact matmuls, from one set of places.
            (BakedFor::Comfy, _) => 104,
            // A convolution's input, its im2col matrix and its output need three places, though only two are alive at
            // once.
            (_, VideoEncode) => 103,
            // The light decoder's frames come in four sizes, and the small ones do not fill the large ones' gaps.
            (_, VideoDecode) if matches!(preset, Preset::Draft) => 104,
            _ => 102,
        };
        if *peak_bytes < *lower_bound_bytes || *peak_bytes > *lower_bound_bytes * percent_max / 100 {
            return false;
        }
        stages = rest;
    }
    true
}
