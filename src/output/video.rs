//! The MP4, and any lossless copy of it, written as the frames and the sound arrive.

use super::stills::Stills;
use crate::error::Result;
use crate::media::Soundtrack;
use crate::media::mp4::{Mp4Format, Mp4Writer, Tags};
use crate::request::settings::RunSettings;
use crate::store::files::PendingFile;
use crate::store::latents::About;
use std::ops::Range;

pub struct Video {
    file: PendingFile,
    writer: Mp4Writer,
    tags: Tags,
    stills: Option<Stills>,
    format: Mp4Format,
}

impl Video {
    pub fn new(
        file: PendingFile,
        stills: Option<Stills>,
        format: Mp4Format,
        about: &About,
        run: &RunSettings,
    ) -> Result<Self> {
        let tag = |text: &str| if run.preferences.no_metadata { String::new() } else { text.into() };
        let encoder = concat!("h3run ", env!("CARGO_PKG_VERSION")).into();
        let tags = Tags { prompt: tag(&about.prompt), settings_json: tag(&about.settings), encoder };
        let writer = file.attempt(|_| Mp4Writer::new(tempfile::tempfile_in(file.folder())?, format, run.quality()))?;
        Ok(Self { file, writer, tags, stills, format })
    }

    pub fn push_frame(&mut self, rgb: &[u8]) -> Result {
        if let Some(stills) = &mut self.stills {
            stills.push_frame(rgb)?;
        }
        self.file.attempt(|_| self.writer.push_frame(rgb))
    }

    pub fn push_sound(&mut self, channels: [&[f32]; 2]) -> Result {
        if let Some(stills) = &mut self.stills {
            stills.push_sound(channels)?;
        }
        self.file.attempt(|_| self.writer.push_sound(channels))
    }

    /// Adds the part of a soundtrack that goes with these frames.
    pub fn push_soundtrack(&mut self, soundtrack: &Soundtrack, frames: Range<u32>) -> Result {
        let mut samples_to_skip = self.format.samples_in(frames.start) as usize;
        let samples = samples_to_skip as u64 + self.format.samples_in(frames.len() as u32);
        soundtrack.sound.for_each_block(self.format.sample_rate_hz, samples, |block| {
            let skipped = samples_to_skip.min(block[0].len());
            samples_to_skip -= skipped;
            self.push_sound(block.map(|channel| &channel[skipped..]))
        })
    }

    /// Returns the MP4, which is whole but has no name yet.
    pub fn finish(self) -> Result<PendingFile> {
        self.file.attempt(|file| self.writer.finish(file, &self.tags))?;
        if let Some(stills) = self.stills {
            stills.finish()?;
        }
        Ok(self.file)
    }
}
