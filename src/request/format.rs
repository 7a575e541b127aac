//! The frame rate and the sample rate of what H3 makes.

use crate::media::mp4::Mp4Format;
use h3run_plan::{FRAMES_PER_SECOND, SAMPLE_RATE_HZ};

pub fn format_of([width, height]: [u32; 2]) -> Mp4Format {
    Mp4Format { width, height, frames_per_second: FRAMES_PER_SECOND, sample_rate_hz: SAMPLE_RATE_HZ }
}

/// The samples of one channel that last as long as `frames` frames, rounded up.
pub fn samples_in(frames: u32) -> u64 {
    (u64::from(frames) * u64::from(SAMPLE_RATE_HZ)).div_ceil(FRAMES_PER_SECOND.into())
}
