//! Passes a clip's frames and sound through the encoders and into the container.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use super::aac;
use super::chapters::Chapter;
use super::format::{Mp4Format, Quality};
use super::groups::GroupEncoders;
use super::mux::Movie;
use super::scratch::Scratch;
use super::tags::Tags;
use super::times::FrameTimes;

const WRITE_BUFFER_BYTES: usize = 1 << 20;

impl Mp4Format {
    /// A bound on the host memory that a writer uses on any machine, for a clip of up to an hour. Each further hour
    /// adds 10 MB of index. It leaves out the picture and sound that the caller passes in.
    pub fn writer_bytes(&self) -> u64 {
        const INDEX_BYTES: u64 = 12 << 20;
        // The sound is encoded once the picture's encoders are gone, and takes less than they do.
        GroupEncoders::bytes_for(self.pixels()).saturating_add(INDEX_BYTES)
    }
}

/// Writes one clip. Frames and sound may come in any order and in blocks of any size, and the bytes are the same, as
/// they are on any number of cores.
///
/// The index comes first in the file, so everything waits in a scratch file until `finish`, and only the index grows in
/// memory. After a failed write, discard the writer.
pub struct Mp4Writer {
    picture_encoders: GroupEncoders,
    sound_encoder: aac::Encoder,
    scratch: Arc<Scratch>,
    movie: Movie,
}

impl Mp4Writer {
    /// Begins a clip. `scratch` must be empty, and open for reading and writing. It grows to the size of the clip, plus
    /// 8 bytes for each stereo sample.
    pub fn new(scratch: File, format: Mp4Format, quality: Quality) -> io::Result<Self> {
        Self::on_cores(scratch, format, quality, std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub(super) fn on_cores(scratch: File, format: Mp4Format, quality: Quality, cores: usize) -> io::Result<Self> {
        format.check_encodable().map_err(invalid_input)?;
        let scratch = Arc::new(Scratch::new(scratch));
        Ok(Self {
            picture_encoders: GroupEncoders::new(format, quality, cores, scratch.clone()),
            sound_encoder: aac::Encoder::default(),
            scratch,
            movie: Movie::new(format),
        })
    }

    /// Gives the frames times of their own, in place of the format's rate. Exactly that many must then be pushed.
    pub(crate) fn set_times(&mut self, times: FrameTimes) {
        self.movie.times = Some(times);
    }

    /// Sets the chapters. The first begins at frame 0, and the others in order within the clip.
    pub(crate) fn set_chapters(&mut self, chapters: Vec<Chapter>) {
        self.movie.chapters = chapters;
    }

    /// Adds one frame of packed 8-bit RGB. Another thread encodes it, so a failure may show only in a later call.
    pub fn push_frame(&mut self, rgb: &[u8]) -> io::Result<()> {
        let Mp4Format { width, height, .. } = self.movie.format;
        let frame_bytes = 3 * width as usize * height as usize;
        if rgb.len() != frame_bytes {
            return Err(invalid_input(format!("a {width}x{height} frame is {frame_bytes} bytes, not {}", rgb.len())));
        }
        self.picture_encoders.push(rgb, &mut self.movie)
    }

    /// Adds as many samples to the left channel as to the right, at the format's rate. They range from -1 to 1.
    pub fn push_sound(&mut self, channels: [&[f32]; 2]) -> io::Result<()> {
        match channels.map(<[f32]>::len) {
            [left, right] if left == right => self.sound_encoder.push(channels, &self.scratch),
            [left, right] => Err(invalid_input(format!("one channel has {left} samples, and the other {right}"))),
        }
    }

    /// Writes the clip to `file`, which must be empty. The sound is cut, or padded with silence, to the length of the
    /// picture.
    pub fn finish(self, file: &File, tags: &Tags) -> io::Result<()> {
        let (movie, scratch) = self.into_movie()?;
        let mut file = BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        file.write_all(&movie.header(tags)?)?;
        for sample in movie.samples_in_file_order() {
            file.write_all(&scratch.read(sample)?)?;
        }
        file.flush()
    }

    /// Waits for the last frames and encodes the sound, which completes the index.
    pub(super) fn into_movie(self) -> io::Result<(Movie, Arc<Scratch>)> {
        let Self { picture_encoders, sound_encoder, scratch, mut movie } = self;
        picture_encoders.finish(&mut movie)?;
        if movie.frames.is_empty() {
            return Err(invalid_input("a clip needs at least one frame"));
        }
        if let Some(times) = movie.times.as_ref().filter(|times| times.frames() != movie.frames.len()) {
            return Err(invalid_input(format!("{} frames came of {}", movie.frames.len(), times.frames())));
        }
        movie.packets = sound_encoder.finish(movie.samples() as usize, movie.format.sample_rate_hz, &scratch)?;
        Ok((movie, scratch))
    }
}

fn invalid_input(problem: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem.to_string())
}
