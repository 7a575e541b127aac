//! Helpers for the unit tests.

#[allow(unsafe_code)]
pub mod allocations;
#[path = "../../tests/common/checks.rs"]
pub mod checks;
pub mod operands;

use crate::checkpoint::tiny;
use crate::cuda::Gpu;
use crate::inputs::Generator;
use tempfile::TempDir;

/// The tiny checkpoint, which lasts as long as the folder does.
pub fn tiny_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(folder.path(), &tiny::model()).unwrap();
    folder
}

pub fn gpu() -> Option<Gpu> {
    Gpu::find().inspect_err(|reason| checks::skip("cuda", reason)).ok()
}

/// A whole number from `range`.
pub fn pick(generator: &mut Generator, range: std::ops::RangeInclusive<u32>) -> u32 {
    range.start() + (generator.uniform() * (range.end() - range.start() + 1) as f32) as u32
}
