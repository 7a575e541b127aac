//! Events from reading pictures, clips and sounds.

use std::path::Path;

#[derive(Clone, Copy)]
pub enum CutReason {
    VideoEnds,
    /// The video VAE takes `17n + 5` frames.
    WholeChunks,
}

pub enum MediaEvent<'a> {
    /// A keyframe or a source has another shape than the canvas. `share` is the distortion, so 0.1 means stretched by 10 %.
    Stretched { path: &'a Path, size: [u32; 2], canvas: [u32; 2], share: f64 },
    /// A source, or a clip that is continued, has another size than the canvas.
    Scaled { path: &'a Path, size: [u32; 2], canvas: [u32; 2] },
    /// Its shape differs too, so some of it is lost at two edges.
    Cropped { path: &'a Path, size: [u32; 2], canvas: [u32; 2] },
    /// Only this many of a clip's first frames are used.
    ClipCut { path: &'a Path, frames: u32, reason: CutReason },
    /// A sound goes on after the video ends, so only this much of it is used.
    SoundCut { path: &'a Path, seconds: f64 },
    /// A soundtrack ends after this long, before the video does.
    SoundPadded { path: &'a Path, seconds: f64 },
    /// A source or a mask falls short of the video by this many frames.
    LastFrameHeld { path: &'a Path, frames: u32 },
    /// An edit's MP4 cannot have the size of its source.
    SizeNotKept { path: &'a Path, size: [u32; 2], new_size: [u32; 2] },
    /// An edit's MP4 cannot have the sample rate of its source.
    RateNotKept { path: &'a Path, rate_hz: u32, new_rate_hz: u32 },
    /// A picture has pixels that are not opaque, and is laid over white.
    Transparent { path: &'a Path },
    /// A mask marks `marked` of a frame's `patches`, by being transparent there or else white.
    MaskRead { path: &'a Path, is_in_alpha: bool, marked: usize, patches: usize },
    /// A continued clip has no sound for its last `missing_seconds`, of which the last `generated_seconds` are made.
    SoundGenerated { path: &'a Path, missing_seconds: f64, generated_seconds: f64 },
}
