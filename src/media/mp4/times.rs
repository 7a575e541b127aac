//! When each frame is shown, for a clip that keeps the times of another.

use super::format::MOST_FRAMES_PER_SECOND;

/// The clock for frames that come at no regular rate. It is MPEG's.
const IRREGULAR_TICKS_PER_SECOND: u32 = 90_000;
/// Matroska rounds times to milliseconds, so frames that are this near to a regular rate have that rate.
const ROUNDING_SECONDS: f64 = 1.1e-3;

#[derive(Clone)]
pub struct FrameTimes {
    pub(super) ticks_per_second: u32,
    /// When each frame begins, and then when the last one ends.
    edges_ticks: Vec<u64>,
}

impl FrameTimes {
    /// `edges_seconds` are when each frame begins, from 0 on, and then when the last one ends.
    pub fn new(edges_seconds: &[f64]) -> Self {
        let frames = edges_seconds.len() - 1;
        let rate = frames as f64 / edges_seconds[frames];
        // A regular rate is a whole number, or NTSC's 1000/1001 of one.
        let [whole, ntsc] = [1000, 1001].map(|frame_ticks: u64| Self {
            ticks_per_second: (rate * frame_ticks as f64 / 1000.0).round().clamp(1.0, 1000.0) as u32 * 1000,
            edges_ticks: (0..=frames as u64).map(|frame| frame * frame_ticks).collect(),
        });
        let error_seconds = |times: &Self| {
            (0..=frames).map(|frame| (times.seconds_before(frame) - edges_seconds[frame]).abs()).fold(0.0, f64::max)
        };
        let regular = if error_seconds(&ntsc) < error_seconds(&whole) { ntsc } else { whole };
        if error_seconds(&regular) < ROUNDING_SECONDS {
            return regular;
        }
        let mut edges_ticks: Vec<u64> = Vec::new();
        for seconds in edges_seconds {
            // Each frame lasts a tick at least, even if the source gives two the same time.
            let earliest = edges_ticks.last().map_or(0, |before| before + 1);
            edges_ticks.push(earliest.max((seconds * f64::from(IRREGULAR_TICKS_PER_SECOND)).round() as u64));
        }
        Self { ticks_per_second: IRREGULAR_TICKS_PER_SECOND, edges_ticks }
    }

    pub fn frames(&self) -> usize {
        self.edges_ticks.len() - 1
    }

    pub fn seconds_before(&self, frame: usize) -> f64 {
        self.edges_ticks[frame] as f64 / f64::from(self.ticks_per_second)
    }

    /// How many samples of one channel last as long as the frames before this one, rounded up.
    pub fn samples_before(&self, frame: usize, rate_hz: u32) -> u64 {
        (self.edges_ticks[frame] * u64::from(rate_hz)).div_ceil(self.ticks_per_second.into())
    }

    /// The average rate, rounded up.
    pub(super) fn frames_per_second(&self) -> u32 {
        (self.frames() as u64 * u64::from(self.ticks_per_second)).div_ceil(self.edges_ticks[self.frames()]) as u32
    }

    /// The rate to tell the encoder of.
    pub fn nominal_frames_per_second(&self) -> u32 {
        self.frames_per_second().min(MOST_FRAMES_PER_SECOND)
    }

    pub(super) fn durations_ticks(&self) -> impl Iterator<Item = u32> {
        self.edges_ticks.windows(2).map(|edges| (edges[1] - edges[0]).try_into().unwrap_or(u32::MAX))
    }
}
