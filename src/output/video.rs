//! The MP4, and any lossless copy of it, written as the frames and the sound arrive.

use super::chapters::chapters_of;
use super::stills::Stills;
use crate::error::Result;
use crate::events::{EventSink, JobEvent, emit};
use crate::media::mp4::{Mp4Format, Mp4Writer, Tags};
use crate::request::Timeline;
use crate::request::edit::ClipSplice;
use crate::request::settings::RunSettings;
use crate::store::files::PendingFile;
use crate::store::latents::About;
use std::borrow::Cow;
use std::io;
use std::path::Path;

pub struct Video {
    file: PendingFile,
    writer: Mp4Writer,
    tags: Tags,
    stills: Option<Stills>,
    /// The size of the frames that are pushed.
    pushed_size: [u32; 2],
    /// The format once they are cropped. The MP4's sides are rounded down to even numbers, as 4:2:0 needs.
    format: Mp4Format,
    /// How many more frames are kept.
    frames_left: usize,
    samples: u64,
    /// Where to send the `FirstFrame` event, until it is sent. Frames arrive on a thread that has no sink of its own.
    first_frame_sink: Option<EventSink>,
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
        let (pushed, has_metadata) = (timeline.format(), !run.preferences.no_metadata);
        let ([width, height], frames) = timeline.framed(run.framing)?;
        let format = Mp4Format { width, height, ..pushed };
        let tag = |text: &str| if has_metadata { text.into() } else { String::new() };
        let encoder = concat!("h3run ", env!("CARGO_PKG_VERSION")).into();
        let tags = Tags { prompt: tag(&about.prompt), settings_json: tag(&about.settings), encoder };
        let stills = frames_folder.map(|folder| Stills::begin(folder, format)).transpose()?;
        let even = Mp4Format { width: format.width / 2 * 2, height: format.height / 2 * 2, ..format };
        let mut writer =
            file.attempt(|_| Mp4Writer::new(tempfile::tempfile_in(file.folder())?, even, run.quality()))?;
        let mut chapters = chapters_of(about, timeline.frames(), has_metadata);
        chapters.retain(|chapter| chapter.first_frame < frames);
        writer.set_chapters(chapters);
        let (mut frames_left, mut samples) = (frames as usize, format.samples_in(frames));
        if let Some(splice) = timeline.clip_splice() {
            let times = ClipSplice::times_of(&splice.clip, frames);
            frames_left = times.frames();
            samples = times.samples_before(frames_left, format.sample_rate_hz);
            writer.set_times(times);
        }
        let (pushed_size, first_frame_sink) = ([pushed.width, pushed.height], Some(EventSink::of_this_thread()));
        Ok(Self { file, writer, tags, stills, pushed_size, format, frames_left, samples, first_frame_sink })
    }

    pub fn sample_rate_hz(&self) -> u32 {
        self.format.sample_rate_hz
    }

    /// The samples of one channel that last as long as all its frames.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// Calls `work` with the video's folder, for temporary files. An I/O error becomes one that names the video.
    pub fn attempt<R>(&self, work: impl FnOnce(&Path) -> io::Result<R>) -> Result<R> {
        self.file.attempt(|_| work(self.file.folder()))
    }

    pub fn push_frame(&mut self, rgb: &[u8]) -> Result {
        if self.frames_left == 0 {
            return Ok(());
        }
        self.frames_left -= 1;
        let size = [self.format.width, self.format.height];
        let rgb = &middle_of(rgb, self.pushed_size, size);
        if let Some(sink) = self.first_frame_sink.take() {
            let _attached = sink.attach();
            emit(JobEvent::FirstFrame { size, rgb });
        }
        if let Some(stills) = &mut self.stills {
            stills.push_frame(rgb)?;
        }
        self.file.attempt(|_| self.writer.push_frame(&middle_of(rgb, size, size.map(|side| side / 2 * 2))))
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

/// The part of a frame that has `kept_size` and lies in its middle.
fn middle_of(rgb: &[u8], size: [u32; 2], kept_size: [u32; 2]) -> Cow<'_, [u8]> {
    if size == kept_size {
        return rgb.into();
    }
    let [[width, height], [kept_width, kept_height]] = [size, kept_size].map(|size| size.map(|side| side as usize));
    let rows = rgb.chunks(3 * width).skip((height - kept_height) / 2).take(kept_height);
    Vec::from_iter(rows.map(|row| &row[3 * ((width - kept_width) / 2)..][..3 * kept_width])).concat().into()
}
