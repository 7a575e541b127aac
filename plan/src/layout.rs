//! A plan: an offset and a capacity for each named buffer. This is all that is baked.

use crate::Stage;
use std::borrow::Cow;

/// The alignment of every buffer and every weight matrix. cuBLASLt asks this much of its workspace.
pub const ALIGNMENT_BYTES: u64 = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub name: Cow<'static, str>,
    pub offset_bytes: u64,
    pub capacity_bytes: u64,
}

impl Buffer {
    pub const fn end_bytes(&self) -> u64 {
        self.offset_bytes + self.capacity_bytes
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StagePeak {
    pub id: Stage,
    /// The end of the highest buffer that is alive in the stage. Resident layers start here.
    pub peak_bytes: u64,
    /// The most that is alive at once, which no placement can beat.
    pub lower_bound_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub buffers: Cow<'static, [Buffer]>,
    pub stages: Cow<'static, [StagePeak]>,
}

impl Layout {
    /// The stage that sets the size of the arena.
    pub fn largest_stage(&self) -> &StagePeak {
        self.stages.iter().max_by_key(|stage| stage.peak_bytes).expect("every program has stages")
    }

    pub fn stage(&self, id: Stage) -> Option<&StagePeak> {
        self.stages.iter().find(|stage| stage.id == id)
    }

    pub fn arena_bytes(&self) -> u64 {
        self.largest_stage().peak_bytes
    }

    /// A Rust expression for this layout, for `build.rs`.
    pub fn to_rust(&self) -> String {
        let buffers = self.buffers.iter().map(|Buffer { name, offset_bytes, capacity_bytes }| {
            let place = format!("offset_bytes: {offset_bytes}, capacity_bytes: {capacity_bytes}");
            format!("Buffer {{ name: Borrowed({name:?}), {place} }},\n")
        });
        format!(
            "Layout {{ buffers: Borrowed(&[\n{}]), stages: Borrowed(&{:?}) }}",
            String::from_iter(buffers),
            self.stages
        )
    }
}
