//! Events from reading pictures, clips and sounds.

use std::path::Path;

pub enum MediaEvent<'a> {
    /// A keyframe has another shape than the canvas. `share` is the distortion, so 0.1 means stretched by 10 %.
    Stretched { path: &'a Path, size: [u32; 2], canvas: [u32; 2], share: f64 },
    /// A picture has pixels that are not opaque, and its alpha channel is dropped.
    Transparent { path: &'a Path },
}
