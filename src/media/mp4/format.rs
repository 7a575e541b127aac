//! The description of an MP4 file that is to be written: its dimensions, its rates and its quality.

use crate::error::{Error, Result};
use std::ops::RangeInclusive;

const SIDE_MULTIPLE_PIXELS: u32 = 32;
const LONGEST_SIDE_PIXELS: u32 = 3840;
/// The encoder's limits for the shorter side.
const SHORT_SIDE_PIXELS: RangeInclusive<u32> = 16..=2160;
const LONGEST_SHORT_SIDE_PIXELS: u32 = *SHORT_SIDE_PIXELS.end() / SIDE_MULTIPLE_PIXELS * SIDE_MULTIPLE_PIXELS;
pub(super) const MOST_FRAMES_PER_SECOND: u32 = 60;
const SAMPLE_RATES_HZ: [u32; 3] = [32_000, 44_100, 48_000];

#[derive(Clone, Copy, Debug)]
pub struct Mp4Format {
    pub width: u32,
    pub height: u32,
    pub frames_per_second: u32,
    pub sample_rate_hz: u32,
}

impl Mp4Format {
    /// Refuses a canvas that H3 cannot make, and what the encoders cannot take. It is cheap, so call it before any long work.
    pub fn check(&self) -> Result {
        let Self { width, height, .. } = *self;
        let bad_canvas = |problem: String| Error::bad_input(problem).at(format!("--width {width} --height {height}"));
        Err(if [width, height].iter().any(|&side| side == 0 || !side.is_multiple_of(SIDE_MULTIPLE_PIXELS)) {
            let sides = [("width", width), ("height", height)].into_iter();
            let odd = sides.filter(|&(_, side)| side == 0 || !side.is_multiple_of(SIDE_MULTIPLE_PIXELS));
            let nearest = Vec::from_iter(odd.map(|(name, side)| {
                let below = u64::from((side - side % SIDE_MULTIPLE_PIXELS).max(SIDE_MULTIPLE_PIXELS));
                format!("--{name} {below} or {}", below + u64::from(SIDE_MULTIPLE_PIXELS))
            }));
            bad_canvas(format!("each side must be a positive multiple of {SIDE_MULTIPLE_PIXELS}"))
                .remedy(format!("the nearest are {}", nearest.join(", and ")))
        } else if width.max(height) > LONGEST_SIDE_PIXELS || width.min(height) > LONGEST_SHORT_SIDE_PIXELS {
            bad_canvas(format!(
                "the H.264 encoder takes at most {LONGEST_SIDE_PIXELS} pixels on the longer side and \
                 {LONGEST_SHORT_SIDE_PIXELS} on the shorter"
            ))
            .remedy("choose a smaller canvas")
        } else {
            return self.check_encodable();
        })
    }

    /// Whether the picture's encoder takes this size, once each side is rounded down to an even number.
    pub fn can_have_size([width, height]: [u32; 2]) -> bool {
        width.max(height) <= LONGEST_SIDE_PIXELS && SHORT_SIDE_PIXELS.contains(&width.min(height))
    }

    /// Refuses what the encoders cannot take.
    pub(super) fn check_encodable(&self) -> Result {
        let Self { width, height, frames_per_second, sample_rate_hz } = *self;
        Err(if !Self::can_have_size([width, height]) || !width.is_multiple_of(2) || !height.is_multiple_of(2) {
            Error::bad_input(format!("cannot encode frames of {width}x{height}"))
        } else if !(1..=MOST_FRAMES_PER_SECOND).contains(&frames_per_second) {
            Error::bad_input(format!("cannot encode {frames_per_second} frames a second"))
                .remedy(format!("use 1 to {MOST_FRAMES_PER_SECOND}"))
        } else if !SAMPLE_RATES_HZ.contains(&sample_rate_hz) {
            Error::bad_input(format!("cannot encode sound at {sample_rate_hz} Hz"))
                .remedy(format!("use one of {SAMPLE_RATES_HZ:?}"))
        } else {
            return Ok(());
        })
    }

    pub(super) fn pixels(&self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    /// How many samples of one channel last as long as `frames` frames, rounded up.
    pub fn samples_in(&self, frames: u32) -> u64 {
        (u64::from(frames) * u64::from(self.sample_rate_hz)).div_ceil(self.frames_per_second.max(1).into())
    }
}

/// How closely the MP4's pictures follow the frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Quality {
    /// A small file, for drafts and messages
    Low,
    /// For the web
    Medium,
    /// Hard to tell from the frames
    #[default]
    High,
    /// Every frame a key frame, for editing
    Best,
}
