//! Writes results as they arrive: the state after each pass, the MP4, and any latents or dump that were asked for.

mod clashes;
mod destinations;
mod dump;
mod frames;
mod frames_folder;
mod hidden;
mod latent_file;
mod latent_shape;
mod latents;
mod movie;
mod name;
mod numbering;
mod paths;
mod pending;
mod preamble;
mod read_files;
mod reel;
mod reservation;
mod seal;
mod splice;
mod stills;
mod video;

pub use clashes::FileUses;
pub use destinations::{Destinations, FileKind, Numbers, TakeFile};
pub use frames::FrameBuffer;
pub use frames_folder::{PendingFrames, replaceable_frames};
pub use hidden::{abandoned_files, create_locked, hidden_files};
pub use latent_file::{About, LatentFile, SavedSoundtrack, remembers_model};
pub use latent_shape::LatentShape;
pub use latents::Latents;
pub use movie::Movie;
pub use name::{OutputName, number_of_video};
pub use numbering::reserve_number;
pub use paths::{FileId, is_taken, or_here, real_path, relative_path};
pub use pending::{PendingFile, inherit_permissions};
pub use read_files::ReadFiles;
pub use reel::Reel;
pub use reservation::Reservation;

use super::preview::Previewer;
use crate::error::Result;
use crate::media::mp4::Mp4Format;
use crate::runtime::executor::Sink;
use h3run_plan::{FRAMES_PER_SECOND, Modality, Model, Output, Request, SAMPLE_RATE_HZ, SamplerMethod, SamplerState};
use std::path::{Path, PathBuf};

pub fn format_of([width, height]: [u32; 2]) -> Mp4Format {
    Mp4Format { width, height, frames_per_second: FRAMES_PER_SECOND, sample_rate_hz: SAMPLE_RATE_HZ }
}

/// A bound on the host memory that a program's outputs use. Latents are held as rows, and once more while they are saved.
pub fn host_bytes(model: &Model, request: &Request) -> u64 {
    let frame_bytes = 3 * u64::from(request.width * request.height);
    let sound_bytes = 4 * u64::from(request.audio_rows() * h3run_plan::AUDIO_HOP_SAMPLES);
    let latent_bytes = 4 * u64::from(request.video_rows()) * u64::from(model.transformer.patch_width());
    format_of(request.canvas()).writer_bytes()
        + frame_bytes
        + super::preview::host_bytes(model, request)
        + 2 * (sound_bytes + latent_bytes)
        + if request.schedule.skips_passes() { 2 * latent_bytes } else { 0 }
        + if request.schedule.method() == SamplerMethod::ResMultistep { latent_bytes } else { 0 }
}

/// A video gets passed around, so its tags name files without the user's folders.
pub fn last_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

/// Where the results of a shot's own program go.
pub struct ShotOutputs<'a> {
    /// The latest pass's, until the next pass's begin to arrive.
    pub latents: Latents,
    /// They are saved here after every pass.
    pub state: PathBuf,
    /// And here after the last.
    pub final_latents: Option<PendingFile>,
    /// Only a take's last shot adds to it.
    pub movie: Option<&'a mut Movie>,
    pub previewer: Option<Previewer>,
}

impl ShotOutputs<'_> {
    /// The audio's latents are the last thing that a pass sends.
    fn accept_state(&mut self, state: SamplerState, pass: u32, bytes: &[u8]) -> Result {
        if !self.latents.append(state, bytes) || state != SamplerState::Latents(Modality::Audio) {
            return Ok(());
        }
        self.latents.about.passes_done = pass + 1;
        self.latents.write(PendingFile::of_own(&self.state)?)?;
        self.save_if_sampled()
    }

    /// Writes `--save-latents` before decoding begins, so that a failure there cannot lose them.
    pub fn save_if_sampled(&mut self) -> Result {
        let About { passes_done, passes, .. } = self.latents.about;
        self.final_latents.take_if(|_| passes_done == passes).map_or(Ok(()), |file| self.latents.write(file))
    }
}

impl Sink for ShotOutputs<'_> {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        self.previewer.iter_mut().try_for_each(|previewer| previewer.accept(output, bytes))?;
        match output {
            Output::State { state, pass } => self.accept_state(state, pass, bytes),
            _ => self.movie.as_mut().map_or(Ok(()), |movie| movie.accept(output, bytes)),
        }
    }
}
