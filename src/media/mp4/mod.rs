//! MP4 files with H.264 picture and AAC sound, written without any outside program.

mod aac;
mod colour;
mod h264;
mod mux;
#[cfg(test)]
mod tests;

use std::io::{self, Seek, Write};

use crate::error::{Error, Result};

const SIDE_MULTIPLE_PIXELS: u32 = 32;
const LONGEST_SIDE_PIXELS: u32 = 3840;
/// The encoder's limit of 2160, rounded down to a legal side.
const LONGEST_SHORT_SIDE_PIXELS: u32 = 2144;
const MOST_FRAMES_PER_SECOND: u32 = 60;
const SAMPLE_RATES_HZ: [u32; 3] = [32_000, 44_100, 48_000];

#[derive(Clone, Copy, Debug)]
pub struct Mp4Format {
    pub width: u32,
    pub height: u32,
    pub frames_per_second: u32,
    pub sample_rate_hz: u32,
}

impl Mp4Format {
    /// Refuses what the encoders cannot take. It is cheap, so call it before any long work.
    pub fn check(&self) -> Result {
        let Self { width, height, frames_per_second, sample_rate_hz } = *self;
        let problem = if [width, height].iter().any(|&side| side == 0 || !side.is_multiple_of(SIDE_MULTIPLE_PIXELS)) {
            format!(
                "--width {width} --height {height}: each side must be a positive multiple of {SIDE_MULTIPLE_PIXELS}; \
                 round to the nearest one"
            )
        } else if width.max(height) > LONGEST_SIDE_PIXELS || width.min(height) > LONGEST_SHORT_SIDE_PIXELS {
            format!(
                "--width {width} --height {height}: the H.264 encoder takes at most {LONGEST_SIDE_PIXELS} pixels on \
                 the longer side and {LONGEST_SHORT_SIDE_PIXELS} on the shorter; choose a smaller canvas"
            )
        } else if !(1..=MOST_FRAMES_PER_SECOND).contains(&frames_per_second) {
            format!("cannot encode {frames_per_second} frames a second; use 1 to {MOST_FRAMES_PER_SECOND}")
        } else if !SAMPLE_RATES_HZ.contains(&sample_rate_hz) {
            format!("cannot encode sound at {sample_rate_hz} Hz; use one of {SAMPLE_RATES_HZ:?}")
        } else {
            return Ok(());
        };
        Err(Error::bad_input(problem))
    }

    /// A generous bound on the host memory that a writer uses for a clip of `frames` frames.
    /// It leaves out the picture and sound that the caller passes in.
    pub fn writer_bytes(&self, frames: u32) -> u64 {
        const FIXED_BYTES: u64 = 32 << 20;
        const BYTES_PER_PIXEL: u64 = 32;
        const BYTES_PER_STEREO_SAMPLE: u64 = 32;
        let pixels = u64::from(self.width) * u64::from(self.height);
        FIXED_BYTES
            .saturating_add(pixels.saturating_mul(BYTES_PER_PIXEL))
            .saturating_add(self.samples_in(frames).saturating_mul(BYTES_PER_STEREO_SAMPLE))
    }

    /// The samples of one channel that last as long as `frames` frames, rounded up.
    fn samples_in(&self, frames: u32) -> u64 {
        (u64::from(frames) * u64::from(self.sample_rate_hz)).div_ceil(self.frames_per_second.max(1).into())
    }
}

/// What a clip says of its origin. Each text is stored whole, as UTF-8.
#[derive(Clone, Debug)]
pub struct Tags {
    /// Shown by ffprobe as `description`.
    pub prompt: String,
    /// Shown as `comment`.
    pub settings_json: String,
    /// Shown as `encoder`.
    pub encoder: String,
}

/// Writes one clip. The file is playable only once `finish` has succeeded; after a failed write, discard it.
pub struct Mp4Writer<W: Write + Seek> {
    format: Mp4Format,
    picture: colour::Yuv420,
    encoder: h264::Encoder,
    muxer: mux::Muxer<W>,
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

    /// One frame of packed 8-bit RGB. It is encoded and written at once, so memory does not grow with the clip.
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

    /// Stereo in [-1, 1], given after the last frame. It is padded with silence or cut to the length of the picture.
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
