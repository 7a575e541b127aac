//! Writes results as they arrive: the MP4, and the dump if one was asked for.

mod dump;
mod pending;

pub use pending::PendingFile;

use crate::error::Result;
use crate::executor::Sink;
use crate::media::{Format, Mp4Writer};
use dump::Dump;
use h3run_plan::{FRAMES_PER_SECOND, Model, Output, Request, SAMPLE_RATE_HZ};
use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;

pub fn format_of(width: u32, height: u32) -> Format {
    Format { width, height, frames_per_second: FRAMES_PER_SECOND, sample_rate_hz: SAMPLE_RATE_HZ }
}

/// A bound on the host memory that an [`Outputs`] uses.
pub fn host_bytes(model: &Model, request: &Request) -> u64 {
    let frame_bytes = 3 * u64::from(request.width * request.height);
    let sound_bytes = 4 * u64::from(request.audio_rows() * h3run_plan::AUDIO_HOP_SAMPLES);
    let latent_bytes = 4 * u64::from(request.video_rows()) * u64::from(model.transformer.patch_width());
    format_of(request.width, request.height).writer_bytes(request.frames) + frame_bytes + 2 * sound_bytes + latent_bytes
}

pub struct Outputs {
    video: PendingFile,
    writer: Mp4Writer<BufWriter<File>>,
    /// The start of a frame whose end has not arrived.
    frame: Vec<u8>,
    frame_bytes: usize,
    sound: Vec<f32>,
    dump: Option<Dump>,
}

impl Outputs {
    pub fn new(
        video: PendingFile,
        dump: Option<PendingFile>,
        model: &Model,
        request: &Request,
        token_ids: &[u32],
    ) -> Result<Self> {
        let format = format_of(request.width, request.height);
        let writer = video.attempt(|file| Mp4Writer::new(BufWriter::new(file.try_clone()?), format))?;
        let dump = dump.map(|file| Dump::new(file, model, request, token_ids)).transpose()?;
        let frame_bytes = 3 * (request.width * request.height) as usize;
        Ok(Self { video, writer, frame: Vec::with_capacity(frame_bytes), frame_bytes, sound: Vec::new(), dump })
    }

    /// Puts the files in place, and returns the video's path.
    pub fn finish(self) -> Result<PathBuf> {
        let (left, right) = self.sound.split_at(self.sound.len() / 2);
        self.video.attempt(|_| self.writer.finish(left, right))?;
        let path = self.video.commit()?;
        self.dump.map(Dump::finish).transpose()?;
        Ok(path)
    }

    fn accept_frames(&mut self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            let (head, rest) = bytes.split_at(bytes.len().min(self.frame_bytes - self.frame.len()));
            self.frame.extend_from_slice(head);
            if self.frame.len() == self.frame_bytes {
                self.video.attempt(|_| self.writer.push_frame(&self.frame))?;
                self.frame.clear();
            }
            bytes = rest;
        }
        Ok(())
    }
}

impl Sink for Outputs {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        match output {
            Output::Frames => self.accept_frames(bytes)?,
            Output::Audio => self.sound.extend(bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes)),
            _ => {}
        }
        self.dump.as_mut().map_or(Ok(()), |dump| dump.accept(output, bytes))
    }
}
