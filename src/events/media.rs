//! Events from reading pictures, clips and sounds.

use std::path::Path;

pub enum MediaEvent<'a> {
    /// A keyframe is stretched to the canvas by `share` of its size.
    Stretched {
        path: &'a Path,
        size: [u32; 2],
        canvas: [u32; 2],
        share: f64,
    },
    Transparent {
        path: &'a Path,
    },
}
