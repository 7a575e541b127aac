//! The clips and sounds that an edit starts from. They may be long, so they are read in parts and never held whole.

use super::fit::Fit;
use super::footage::{Clip, Picture, Sound};
use crate::error::{Error, Result};
use crate::events::{MediaEvent, emit};
use h3run_plan::{FRAMES_PER_SECOND, SAMPLE_RATE_HZ};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Containers round a track's length to milliseconds, so a sound that is short by no more than this is whole.
const ROUNDING_SAMPLES_MAX: u64 = 2 * SAMPLE_RATE_HZ as u64 / 1000;

/// The clip of `--source` or `--continue`. It reads as silence where it has no sound.
pub struct SourceClip {
    pub path: PathBuf,
    pub picture: Clip,
    pub sound: Option<Sound>,
}

impl SourceClip {
    pub fn probe(path: &Path, frames_max: u32) -> Result<Self> {
        let picture = Clip::probe(path, frames_max)?;
        let sound = picture.sound(picture.frames)?;
        if let Some(sound) = sound.as_ref().filter(|sound| sound.is_cut && !picture.is_cut) {
            emit(MediaEvent::SoundCut { path, seconds: seconds_of(sound.samples) });
        }
        Ok(Self { path: path.into(), picture, sound })
    }

    /// For fingerprints: names what is done to the file's own levels, and any track that is not its first.
    pub fn conversions(&self) -> Vec<String> {
        let of_sound = self.sound.as_ref().and_then(|sound| sound.conversion.clone());
        self.picture.conversions().into_iter().chain(of_sound).collect()
    }

    /// How long before its picture its sound ends, at 32 kHz. With no sound, that is all of its length.
    pub fn missing_samples(&self) -> u64 {
        let samples = (u64::from(self.picture.frames) * u64::from(SAMPLE_RATE_HZ)).div_ceil(FRAMES_PER_SECOND.into());
        let missing = samples.saturating_sub(self.sound.as_ref().map_or(0, |sound| sound.recorded_samples));
        if missing > ROUNDING_SAMPLES_MAX { missing } else { 0 }
    }

    /// Calls `visit` with each of `frames`, fitted to the canvas. The last frame stands in for any that lie past the
    /// end.
    pub fn for_each_frame(
        &self,
        frames: Range<u32>,
        canvas: [u32; 2],
        fit: Fit,
        stop: &AtomicBool,
        mut visit: impl FnMut(&Picture) -> Result,
    ) -> Result {
        let (end, mut last) = (frames.end.min(self.picture.frames), None);
        self.picture.for_each_frame(frames.start..end, |frame| {
            if stop.load(Relaxed) { Err(Error::interrupted()) } else { visit(last.insert(fit.apply(&frame, canvas))) }
        })?;
        if let Some(last) = &last {
            for _ in end..frames.end {
                visit(last)?;
            }
        }
        Ok(())
    }

    pub fn read_sound(&self, samples: Range<u64>) -> Result<[Vec<f32>; 2]> {
        match &self.sound {
            Some(sound) => sound.read(samples),
            None => Ok([(); 2].map(|()| vec![0.0; (samples.end - samples.start) as usize])),
        }
    }
}

/// The sound of `--soundtrack` or `--music`, as far as the video goes.
#[derive(Clone)]
pub struct Soundtrack {
    pub path: PathBuf,
    pub sound: Sound,
}

impl Soundtrack {
    pub fn probe(path: &Path, frames: u32) -> Result<Self> {
        let sound = Sound::probe(path, frames)?;
        let seconds = seconds_of(sound.samples);
        if sound.is_cut {
            emit(MediaEvent::SoundCut { path, seconds });
        } else if seconds < f64::from(frames - 1) / f64::from(FRAMES_PER_SECOND) {
            emit(MediaEvent::SoundPadded { path, seconds });
        }
        Ok(Self { path: path.into(), sound })
    }
}

/// The rate at which an MP4 carries a sound: its own if an MP4 can have that, or else the next higher, up to 48 kHz.
pub fn mp4_rate_hz(sound: &Sound) -> u32 {
    [SAMPLE_RATE_HZ, 44_100].into_iter().find(|&rate_hz| rate_hz >= sound.rate_hz).unwrap_or(48_000)
}

pub(super) fn seconds_of(samples: u64) -> f64 {
    samples as f64 / f64::from(SAMPLE_RATE_HZ)
}
