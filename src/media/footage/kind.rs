//! Tells a picture from a clip or a sound by the file's contents.

use std::path::Path;

use image::ImageFormat;

use super::animation::delays_seconds;
use super::checks::read_start;
use super::picture::Picture;
use super::samples::Header;
use super::still::{SIGNATURE_BYTES_MAX, Still, is_heif, is_heif_sequence, is_jpeg_xl};
use super::streams::FileStreams;
use super::truncation::check_whole;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MediaKind {
    Picture,
    Clip,
    Sound,
}

/// What a file holds, as far as that decides who reads it.
pub enum Contents {
    /// A still picture in any format, including those that [`Picture`] cannot read.
    Still,
    Animation {
        header: Header,
        delays_seconds: Vec<f64>,
    },
    /// Anything else, which ffmpeg reads.
    Streams(FileStreams),
}

impl MediaKind {
    /// The kind of a file. A picture that [`Picture`] cannot read is refused here, with the same error.
    pub fn of(path: &Path) -> Result<Self> {
        match Contents::of(path)? {
            Contents::Still => Picture::size_of(path).map(|_| Self::Picture),
            Contents::Animation { .. } => Ok(Self::Clip),
            Contents::Streams(streams) if streams.stream("video").is_some() => Ok(Self::Clip),
            Contents::Streams(streams) if streams.stream("audio").is_some() => Ok(Self::Sound),
            Contents::Streams(_) => {
                Err(Error::bad_file(path, "it is not a picture, a clip or a sound").remedy("give one of those"))
            }
        }
    }
}

impl Contents {
    /// Looks into a file. A picture or an animation needs no ffmpeg for this, unless it is a GIF or a HEIF sequence.
    pub fn of(path: &Path) -> Result<Self> {
        let start = read_start(path, SIGNATURE_BYTES_MAX)?;
        match image::guess_format(&start).ok() {
            Some(ImageFormat::Png | ImageFormat::WebP) => {
                // A WebP that is cut within its second frame would pass for a still one.
                check_whole(path)?;
                let still = Still::open(path)?;
                let Some(delays_seconds) = delays_seconds(&still)? else { return Ok(Self::Still) };
                return Ok(Self::Animation { header: still.header, delays_seconds });
            }
            Some(ImageFormat::Gif) => {}
            _ if is_heif_sequence(&start) => {}
            format if format.is_some() || is_heif(&start) || is_jpeg_xl(&start) => return Ok(Self::Still),
            _ => {}
        }
        let streams = FileStreams::of(path)?;
        // ffmpeg takes a still picture for a video of one frame.
        let container = streams.container();
        let has_one_frame = streams.stream("video").is_some_and(|video| video["nb_frames"] == "1");
        let is_lone_frame = has_one_frame && (container == "gif" || is_heif(&start));
        let is_still = is_lone_frame || container == "image2" || container.ends_with("_pipe");
        Ok(if is_still { Self::Still } else { Self::Streams(streams) })
    }
}
