//! Finds a picture's format by its contents, and hands the file to that format's reader.

use std::path::Path;

use image::ImageFormat;

use super::checks::{check_size, damaged, decode, read_start};
use super::colour::Colours;
use super::heif::Heif;
use super::samples::{Header, Samples};
use super::{jpeg, png, webp};
use crate::error::{Error, Result};

/// Enough for any picture's signature, and for the brands of an `ftyp` box.
pub const SIGNATURE_BYTES_MAX: u64 = 64;

pub enum Format {
    Png,
    Jpeg,
    WebP,
    /// HEIC or AVIF.
    Heif(Box<Heif>),
}

/// A picture whose header has been read, and whose size is within the limit.
pub struct Still<'a> {
    pub path: &'a Path,
    pub format: Format,
    pub header: Header,
}

impl<'a> Still<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let start = read_start(path, SIGNATURE_BYTES_MAX)?;
        let (format, header) = match image::guess_format(&start).ok() {
            Some(ImageFormat::Png) => (Format::Png, decode(path, png::header)?),
            Some(ImageFormat::Jpeg) => (Format::Jpeg, decode(path, jpeg::header)?),
            Some(ImageFormat::WebP) => (Format::WebP, decode(path, webp::header)?),
            _ if is_heif(&start) => {
                let heif = Heif::open(path)?;
                let header = heif.header;
                (Format::Heif(heif.into()), header)
            }
            format => return Err(unsupported(path, &start, format)),
        };
        check_size(path, header.size)?;
        Ok(Self { path, format, header })
    }

    pub fn colours(&self) -> Result<Colours> {
        match &self.format {
            Format::Png => decode(self.path, png::colours),
            Format::Jpeg => decode(self.path, jpeg::colours),
            Format::WebP => decode(self.path, webp::colours),
            Format::Heif(heif) => Ok(heif.colours()),
        }
    }

    /// Names all that reading does to the levels. This also shows, before any long work, that the installed ffmpeg can
    /// decode a picture that needs it.
    pub fn conversions(&self) -> Result<Vec<String>> {
        let of_format = match &self.format {
            Format::Png => decode(self.path, png::conversion)?,
            Format::Jpeg => None,
            Format::WebP => decode(self.path, webp::conversion)?,
            Format::Heif(heif) => heif.check_decoder().map(|()| None)?,
        };
        Ok(self.colours()?.conversion().into_iter().chain(of_format.map(String::from)).collect())
    }

    pub fn read(&self) -> Result<Samples> {
        let (header, colours) = (self.header, self.colours()?);
        let levels = match &self.format {
            Format::Png => decode(self.path, png::read)?,
            Format::Jpeg => decode(self.path, |file| jpeg::read(file, &colours))?,
            Format::WebP => decode(self.path, webp::read)?,
            // Its colours are converted as its tiles arrive, while they still have more than 8 bits.
            Format::Heif(heif) => return Ok(Samples { header, levels: heif.read(&colours)?, colours: Colours::Srgb }),
        };
        if levels.values.len() != header.size[0] as usize * header.size[1] as usize * levels.channels {
            return Err(damaged(self.path, "its pixels do not have the size that its header states"));
        }
        Ok(Samples { header, levels, colours })
    }
}

/// Whether a file is HEIC or AVIF. They share MP4's container, and are told from it by the brands that it begins with.
pub fn is_heif(start: &[u8]) -> bool {
    has_brand(start, &[b"mif1", b"mif2", b"heic", b"heix", b"avif"]) || is_heif_sequence(start)
}

/// Whether a file is an animated HEIF, which has a video track and usually a still picture too.
pub fn is_heif_sequence(start: &[u8]) -> bool {
    has_brand(start, &[b"msf1", b"avis"])
}

fn has_brand(start: &[u8], brands: &[&[u8; 4]]) -> bool {
    let [size, kind, words @ ..] = start.as_chunks::<4>().0 else { return false };
    let count = (u32::from_be_bytes(*size) as usize / 4).saturating_sub(2);
    kind == b"ftyp" && words.iter().take(count).any(|word| brands.contains(&word))
}

pub fn is_jpeg_xl(start: &[u8]) -> bool {
    start.starts_with(b"\xFF\x0A") || start.get(4..8) == Some(b"JXL ")
}

fn unsupported(path: &Path, start: &[u8], format: Option<ImageFormat>) -> Error {
    let name = match format {
        _ if is_jpeg_xl(start) => "JPEG XL".to_owned(),
        Some(format) => format!("{format:?}").to_uppercase(),
        None => {
            return Error::bad_file(path, "it is not a picture in a known format")
                .remedy("give a PNG, JPEG, WebP, HEIC or AVIF file");
        }
    };
    Error::bad_file(path, format!("{name} pictures are not supported")).remedy("convert it to PNG, JPEG or WebP")
}
