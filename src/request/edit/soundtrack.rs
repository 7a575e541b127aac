//! A shot's part of a soundtrack.
//!
//! The audio encoder hears some way to both sides of each latent. So where the song runs on into another shot, it is
//! encoded with a margin, whose latents are then dropped.

use crate::error::Result;
use crate::media::Soundtrack;
use h3run_plan::{AUDIO_CHANNELS, AUDIO_HOP_SAMPLES, AUDIO_LATENTS_PER_SECOND, FRAMES_PER_SECOND};
use std::ops::Range;

/// A second, which is further than the encoder's convolutions reach.
const MARGIN_LATENTS: u32 = AUDIO_LATENTS_PER_SECOND;
const HOP_SAMPLES: u64 = AUDIO_HOP_SAMPLES as u64;

#[derive(Clone)]
pub struct SoundtrackPart {
    pub track: Soundtrack,
    /// Where the shot begins.
    pub start_sample: u64,
    /// The latents that are encoded before the shot's own, and after them.
    pub margins: [u32; 2],
    /// The shot's first latent that it gives. That is 0, unless it begins after the frames which the shot continues.
    pub first_latent: u32,
    latents: u32,
}

impl SoundtrackPart {
    /// How far past a film's end its soundtrack is read. Even the last shot looks ahead, so that adding another does
    /// not change it. The extra frame covers the rounding to latents.
    pub const LOOK_AHEAD_FRAMES: u32 = MARGIN_LATENTS * FRAMES_PER_SECOND / AUDIO_LATENTS_PER_SECOND + 1;

    /// Takes a shot's part of `track`, with a margin on each side where the track goes on.
    pub fn new(track: Soundtrack, start_sample: u64, latents: Range<u32>) -> Self {
        let (first_latent, latents) = (latents.start, latents.len() as u32);
        let before = (start_sample / HOP_SAMPLES).min(MARGIN_LATENTS.into()) as u32;
        let goes_on = track.sound.samples >= start_sample + u64::from(latents + 1) * HOP_SAMPLES;
        Self { track, start_sample, margins: [before, if goes_on { MARGIN_LATENTS } else { 0 }], first_latent, latents }
    }

    /// The latents that are encoded for one channel, with the margins.
    pub fn encoded_latents(&self) -> u32 {
        self.margins[0] + self.latents + self.margins[1]
    }

    pub fn read_samples(&self) -> Result<[Vec<f32>; 2]> {
        let start = self.start_sample - u64::from(self.margins[0]) * HOP_SAMPLES;
        self.track.sound.read(start..start + u64::from(self.encoded_latents()) * HOP_SAMPLES)
    }

    /// The shot's own rows, from the encoder's. Both hold the left channel and then the right. Those before its
    /// first latent are zeros.
    pub fn without_margins(&self, rows: &[f32]) -> Vec<f32> {
        let channel_values = rows.len() / AUDIO_CHANNELS as usize;
        let row_width = channel_values / self.encoded_latents() as usize;
        let own = self.margins[0] as usize * row_width..(self.margins[0] + self.latents) as usize * row_width;
        let before = vec![0.0; self.first_latent as usize * row_width];
        rows.chunks(channel_values).flat_map(|channel| before.iter().chain(&channel[own.clone()])).copied().collect()
    }
}
