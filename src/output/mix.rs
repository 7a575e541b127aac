//! Puts a video's sound together, once all of it has been decoded.
//!
//! At the bottom lies a soundtrack, or the sound of a clip that is edited or continued. Over that comes the generated
//! sound, where it is wanted, and then each shot's own soundtrack. Music is added to it all.

use super::limiter::Limiter;
use super::track::{Overlay, Track, blocks};
use super::video::Video;
use crate::error::{Error, Result};
use crate::media::footage::Sound;
use crate::request::{Music, Timeline, samples_in};
use h3run_plan::{FRAMES_PER_SECOND, OVERLAP_FRAMES, SAMPLE_RATE_HZ};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The fade between a clip's own sound and the generated one. The audio VAE does not keep phase, so a cut would click.
const FADE_SECONDS: f64 = 0.02;
/// The fade at each end of a shot's own soundtrack, which is short so as to spare its first word.
const SHOT_FADE_SECONDS: f64 = 0.005;

pub struct Mix<'a> {
    video: &'a mut Video,
    track: Track,
    stop: &'a AtomicBool,
}

impl<'a> Mix<'a> {
    pub fn new(video: &'a mut Video, stop: &'a AtomicBool) -> Result<Self> {
        let track = video.attempt(|folder| Track::new(folder, video.sample_rate_hz()))?;
        Ok(Self { video, track, stop })
    }

    /// Gives the video its sound. `generated` has what the decoder made, each sample at its place in the video.
    pub fn write(mut self, timeline: &Timeline, generated: &Track) -> Result {
        let (end, fade) = (self.video.samples(), self.samples_in(FADE_SECONDS));
        let whole = Overlay { samples: 0..end, fades: [0, 0] };
        if let Some(soundtrack) = &timeline.soundtrack {
            self.lay_sound(&soundtrack.sound, self.sample_of(timeline.soundtrack_first_frame), &whole)?;
        } else if let Some(splice) = timeline.clip_splice() {
            if let Some(sound) = &splice.sound {
                self.lay_sound(sound, 0, &whole)?;
            }
            for span in splice.spans.iter().filter(|_| splice.redoes_sound) {
                let [start, stop] = span.seconds.map(|seconds| self.samples_in(seconds).min(end));
                let fades = splice.joins_of(span).map(|is_join| if is_join { fade.min((stop - start) / 2) } else { 0 });
                self.lay_generated(generated, &Overlay { samples: start..stop, fades })?;
            }
        } else if let Some(clip) = timeline.earlier_clip() {
            // If the clip's sound ends early, the generated sound fills in, but only within the overlap.
            let seconds_of = |samples: u64| samples as f64 / f64::from(SAMPLE_RATE_HZ);
            let missing = seconds_of(clip.missing_samples()).min(seconds_of(samples_in(OVERLAP_FRAMES)) - FADE_SECONDS);
            let fade_end = self.sample_of(clip.picture.frames) - self.samples_in(missing);
            if let Some(sound) = &clip.sound {
                self.lay_sound(sound, 0, &Overlay { samples: 0..fade_end, fades: [0, 0] })?;
            }
            self.lay_generated(generated, &Overlay { samples: fade_end - fade..end, fades: [fade, 0] })?;
        } else {
            self.lay_generated(generated, &whole)?;
        }
        for (frames, soundtrack) in timeline.soundtracks_of_shots() {
            let samples = self.sample_of(frames.start)..self.sample_of(frames.end);
            let fades = [self.samples_in(SHOT_FADE_SECONDS); 2];
            self.lay_sound(&soundtrack.sound, 0, &Overlay { samples, fades })?;
        }
        match &timeline.music {
            Some(music) => self.pass_on_with(music, 0..end),
            None => self.pass_on(0..end),
        }
    }

    fn samples_in(&self, seconds: f64) -> u64 {
        (seconds * f64::from(self.track.rate_hz)).round() as u64
    }

    /// The sample at which a frame begins, at 24 a second.
    fn sample_of(&self, frame: u32) -> u64 {
        (u64::from(frame) * u64::from(self.track.rate_hz)).div_ceil(FRAMES_PER_SECOND.into())
    }

    fn cover(&mut self, overlay: &Overlay, start: u64, block: [&[f32]; 2]) -> Result {
        if self.stop.load(Relaxed) {
            return Err(Error::interrupted());
        }
        self.video.attempt(|_| self.track.cover(overlay, start, block))
    }

    /// Lays a file's sound, from its sample `first` on.
    fn lay_sound(&mut self, sound: &Sound, first: u64, overlay: &Overlay) -> Result {
        let Range { mut start, end } = overlay.samples;
        sound.stream(self.track.rate_hz, first..first + (end - start), |block| {
            self.cover(overlay, start, block)?;
            start += block[0].len() as u64;
            Ok(())
        })
    }

    fn lay_generated(&mut self, generated: &Track, overlay: &Overlay) -> Result {
        for samples in blocks(overlay.samples.clone()) {
            let [left, right] = self.video.attempt(|_| generated.read_at(self.track.rate_hz, samples.clone()))?;
            self.cover(overlay, samples.start, [&left, &right])?;
        }
        Ok(())
    }

    fn pass_on(self, samples: Range<u64>) -> Result {
        for block in blocks(samples) {
            let [left, right] = self.video.attempt(|_| self.track.read(block))?;
            self.video.push_sound([&left, &right])?;
        }
        Ok(())
    }

    /// Sends the mix to the video, with the music added and the limiter applied.
    fn pass_on_with(self, music: &Music, samples: Range<u64>) -> Result {
        let (mut limiter, mut start) = (Limiter::default(), samples.start);
        music.track.sound.stream(self.track.rate_hz, samples, |block| {
            let end = start + block[0].len() as u64;
            let mut channels = self.video.attempt(|_| self.track.read(start..end))?;
            for (channel, block) in channels.iter_mut().zip(block) {
                for (sample, of_music) in channel.iter_mut().zip(block) {
                    *sample += music.gain * of_music;
                }
            }
            start = end;
            let [left, right] = limiter.push([&channels[0], &channels[1]]);
            self.video.push_sound([&left, &right])
        })?;
        let [left, right] = limiter.finish();
        self.video.push_sound([&left, &right])
    }
}
