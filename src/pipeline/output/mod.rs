//! Writes results as they arrive: the state after each pass, the MP4, and any latents or dump that were asked for.

mod dump;
mod latents;
mod pending;
mod video;

pub use latents::{About, Latents};
pub use pending::{PendingFile, abandoned_files, create_locked};

use crate::error::Result;
use crate::media::mp4::Mp4Format;
use crate::runtime::executor::Sink;
use dump::{Dump, Section};
use h3run_plan::{FRAMES_PER_SECOND, Model, Output, Request, SAMPLE_RATE_HZ};
use std::path::PathBuf;
use video::Video;

pub fn format_of(width: u32, height: u32) -> Mp4Format {
    Mp4Format { width, height, frames_per_second: FRAMES_PER_SECOND, sample_rate_hz: SAMPLE_RATE_HZ }
}

/// A bound on the host memory that an [`Outputs`] uses. Latents are held as rows, and once more while they are saved.
pub fn host_bytes(model: &Model, request: &Request) -> u64 {
    let frame_bytes = 3 * u64::from(request.width * request.height);
    let sound_bytes = 4 * u64::from(request.audio_rows() * h3run_plan::AUDIO_HOP_SAMPLES);
    let latent_bytes = 4 * u64::from(request.video_rows()) * u64::from(model.transformer.patch_width());
    format_of(request.width, request.height).writer_bytes(request.frames)
        + frame_bytes
        + 2 * (sound_bytes + latent_bytes)
}

/// The files that one take makes.
#[derive(Clone, Default)]
pub struct Destinations {
    /// A folder or a file.
    pub video: Option<PathBuf>,
    pub dump: Option<PathBuf>,
    pub latents: Option<PathBuf>,
}

impl Destinations {
    /// Begins each file, which also shows that it can be written.
    pub fn open(&self) -> Result<[Option<PendingFile>; 3]> {
        let replacing =
            |flag, path: &Option<PathBuf>| path.as_deref().map(|path| PendingFile::replacing(flag, path)).transpose();
        let video = self.video.as_deref().map(PendingFile::video).transpose()?;
        Ok([video, replacing("--dump", &self.dump)?, replacing("--save-latents", &self.latents)?])
    }
}

pub struct Outputs {
    video: Option<Video>,
    dump: Option<Dump>,
    final_latents: Option<PendingFile>,
    state: Option<PathBuf>,
    /// Those of the latest pass, or of as much of the next as has arrived.
    latents: Latents,
}

impl Outputs {
    /// `latents` are those that the run starts from, or have no rows. They are saved to `state` after every pass.
    pub fn new(
        destinations: &Destinations,
        state: Option<PathBuf>,
        latents: Latents,
        model: &Model,
        request: &Request,
        token_ids: &[u32],
    ) -> Result<Self> {
        let [video, dump, final_latents] = destinations.open()?;
        let video = video.map(|file| Video::new(file, request, &latents.about)).transpose()?;
        let dump = dump.map(|file| Dump::new(file, model, request, &latents, token_ids)).transpose()?;
        let mut outputs = Self { video, dump, final_latents, state, latents };
        outputs.save_if_sampled()?;
        Ok(outputs)
    }

    /// Puts the files in place, and returns the video's path.
    pub fn finish(self) -> Result<Option<PathBuf>> {
        let path = self.video.map(Video::finish).transpose()?;
        self.dump.map(|dump| dump.finish(&self.latents)).transpose()?;
        Ok(path)
    }

    /// A pass sends the video's latents and then the audio's.
    fn accept_latents(&mut self, stream: usize, pass: u32, bytes: &[u8]) -> Result {
        let (size_bytes, rows) = (self.latents.sizes_bytes()[stream], &mut self.latents.rows[stream]);
        if rows.len() == size_bytes {
            rows.clear();
        }
        rows.reserve_exact(size_bytes - rows.len());
        rows.extend_from_slice(bytes);
        if stream == 0 || rows.len() < size_bytes {
            return Ok(());
        }
        self.latents.about.passes_done = pass + 1;
        if let Some(path) = &self.state {
            self.latents.write(PendingFile::of_own(path)?)?;
        }
        self.save_if_sampled()
    }

    /// Before decoding begins, so that nothing which goes wrong there can lose them.
    fn save_if_sampled(&mut self) -> Result {
        let About { passes_done, passes, .. } = self.latents.about;
        self.final_latents.take_if(|_| passes_done == passes).map_or(Ok(()), |file| self.latents.write(file))
    }
}

impl Sink for Outputs {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        let section = match output {
            Output::Latents { pass } => return self.accept_latents(0, pass, bytes),
            Output::AudioLatents { pass } => return self.accept_latents(1, pass, bytes),
            Output::TileProbes => return Ok(()),
            Output::PromptEmbeds => Section::PromptEmbeds,
            Output::Frames => {
                self.video.iter_mut().try_for_each(|video| video.accept_frames(bytes))?;
                Section::Video
            }
            Output::Audio => {
                self.video.iter_mut().for_each(|video| video.accept_sound(bytes));
                Section::Audio
            }
        };
        self.dump.as_mut().map_or(Ok(()), |dump| dump.append(section, bytes))
    }
}
