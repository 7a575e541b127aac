//! The MP4, and any lossless copy of it, written as the frames and the sound arrive.

use super::chapters::chapters_of;
use super::stills::Stills;
use crate::error::Result;
use crate::media::mp4::{Mp4Format, Mp4Writer, Tags};
use crate::request::Timeline;
use crate::request::settings::RunSettings;
use crate::store::files::PendingFile;
use crate::store::latents::About;
use std::io;
use std::path::Path;

pub struct Video {
    file: PendingFile,
    writer: Mp4Writer,
    tags: Tags,
    stills: Option<Stills>,
    /// The format of the frames that are pushed. The MP4's sides are rounded down to even numbers, as 4:2:0 needs.
    format: Mp4Format,
    samples: u64,
}

impl Video {
    /// Begins the video of a timeline. `frames_folder` is that of `--save-frames`.
    pub fn new(
        file: PendingFile,
        frames_folder: Option<&Path>,
        timeline: &Timeline,
        about: &About,
        run: &RunSettings,
    ) -> Result<Self> {
        let (format, has_metadata) = (timeline.format(), !run.preferences.no_metadata);
        let tag = |text: &str| if has_metadata { text.into() } else { String::new() };
        let encoder = concat!("h3run ", env!("CARGO_PKG_VERSION")).into();
        let tags = Tags { prompt: tag(&about.prompt), settings_json: tag(&about.settings), encoder };
        let stills = frames_folder.map(|folder| Stills::begin(folder, format)).transpose()?;
        let even = Mp4Format { width: format.width / 2 * 2, height: format.height / 2 * 2, ..format };
        let mut writer =
            file.attempt(|_| Mp4Writer::new(tempfile::tempfile_in(file.folder())?, even, run.quality()))?;
        writer.set_chapters(chapters_of(about, timeline.frames(), has_metadata));
        let mut samples = format.samples_in(timeline.frames());
        if let Some(splice) = timeline.clip_splice() {
            writer.set_times(splice.times.clone());
            samples = splice.times.samples_before(splice.times.frames(), format.sample_rate_hz);
        }
        Ok(Self { file, writer, tags, stills, format, samples })
    }

    pub fn sample_rate_hz(&self) -> u32 {
        self.format.sample_rate_hz
    }

    /// The samples of one channel that last as long as all its frames.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Runs some work on temporary files in the video's folder, which it is given, and names the video in its failure.
    pub fn attempt<R>(&self, work: impl FnOnce(&Path) -> io::Result<R>) -> Result<R> {
        self.file.attempt(|_| work(self.file.folder()))
    }

    pub fn push_frame(&mut self, rgb: &[u8]) -> Result {
        if let Some(stills) = &mut self.stills {
            stills.push_frame(rgb)?;
        }
        let [width, height] = [self.format.width, self.format.height].map(|side| side as usize);
        if width % 2 == 0 && height % 2 == 0 {
            return self.file.attempt(|_| self.writer.push_frame(rgb));
        }
        let rows = Vec::from_iter(rgb.chunks(3 * width).take(height / 2 * 2).map(|row| &row[..3 * (width / 2 * 2)]));
        self.file.attempt(|_| self.writer.push_frame(&rows.concat()))
    }

    pub fn push_sound(&mut self, channels: [&[f32]; 2]) -> Result {
        if let Some(stills) = &mut self.stills {
            stills.push_sound(channels)?;
        }
        self.file.attempt(|_| self.writer.push_sound(channels))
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
