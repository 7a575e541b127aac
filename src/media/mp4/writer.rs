//! Passes a clip's frames and sound through the encoders and into the container.

use std::io::{self, Seek, Write};

use super::format::{Mp4Format, Tags};
use super::{aac, colour, h264, mux};

/// Writes one clip. The file is playable only once `finish` has succeeded; after a failed write, discard it.
pub struct Mp4Writer<W: Write + Seek> {
    format: Mp4Format,
    picture: colour::Yuv420,
    encoder: h264::Encoder,
    pub(super) muxer: mux::Muxer<W>,
    tags: Option<Tags>,
}

impl<W: Write + Seek> Mp4Writer<W> {
    /// `file` must be empty.
    pub fn new(file: W, format: Mp4Format) -> io::Result<Self> {
        format.check().map_err(invalid_input)?;
        Ok(Self {
            format,
            picture: colour::Yuv420::new(format.width as usize, format.height as usize),
            encoder: h264::Encoder::new(format.frames_per_second),
            muxer: mux::Muxer::new(file, format)?,
            tags: None,
        })
    }

    pub fn with_tags(self, tags: Tags) -> Self {
        Self { tags: Some(tags), ..self }
    }

    /// Adds one frame of packed 8-bit RGB. It is encoded and written at once, so memory does not grow with the clip.
    pub fn push_frame(&mut self, rgb: &[u8]) -> io::Result<()> {
        let Mp4Format { width, height, .. } = self.format;
        let frame_bytes = 3 * width as usize * height as usize;
        if rgb.len() != frame_bytes {
            return Err(invalid_input(format!("a {width}x{height} frame is {frame_bytes} bytes, not {}", rgb.len())));
        }
        self.picture.fill_from_rgb(rgb);
        let frame = self.encoder.encode(&self.picture)?;
        self.muxer.write_frame(frame)
    }

    /// Adds the sound and completes the file. Samples range from -1 to 1. The sound is cut, or padded with silence, to
    /// the length of the picture.
    pub fn finish(self, left: &[f32], right: &[f32]) -> io::Result<W> {
        let Self { format, picture, encoder, muxer, tags } = self;
        drop((picture, encoder));
        if muxer.frames() == 0 {
            return Err(invalid_input("a clip needs at least one frame"));
        }
        let samples = format.samples_in(muxer.frames()) as usize;
        muxer.finish(&aac::encode([left, right], samples, format.sample_rate_hz)?, tags.as_ref())
    }
}

fn invalid_input(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem.to_string())
}
