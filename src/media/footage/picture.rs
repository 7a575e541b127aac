//! Decodes PNG, JPEG and WebP to upright 8-bit RGB.

use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::checks::{check_size, open_file};
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub size: [u32; 2],
    /// Rows from the top, three bytes to a pixel.
    pub rgb: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum ReadUpTo {
    Header,
    Pixels,
}

impl Picture {
    /// The upright size, from the header alone.
    pub fn size_of(path: &Path) -> Result<[u32; 2]> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (decoder, orientation) = open_decoder(path, ReadUpTo::Header)?;
        let (width, height) = decoder.dimensions();
        let is_sideways = matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        Ok(if is_sideways { [height, width] } else { [width, height] })
    }

    /// Returns the picture, and whether any pixel was less than opaque. Alpha is dropped without compositing.
    pub fn read(path: &Path) -> Result<(Self, bool)> {
        // The size is checked first, so that a JPEG past the limit is refused before it is read into memory.
        Self::size_of(path)?;
        let (decoder, orientation) = open_decoder(path, ReadUpTo::Pixels)?;
        let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(path, cause))?;
        let color = image.color();
        if color.bytes_per_pixel() > color.channel_count() {
            // To match Pillow, a 16-bit sample is truncated to its high byte. The `image` crate would round it.
            let mut deep = image.into_rgba16();
            deep.iter_mut().for_each(|sample| *sample = (*sample >> 8) * 0x101);
            image = DynamicImage::from(deep).into_rgba8().into();
        }
        let mut pixels = image.as_bytes().chunks_exact(image.color().channel_count().into());
        let is_transparent = color.has_alpha() && pixels.any(|pixel| pixel.last() != Some(&u8::MAX));
        image = image.into_rgb8().into();
        image.apply_orientation(orientation);
        Ok((Self { size: [image.width(), image.height()], rgb: image.into_bytes() }, is_transparent))
    }
}

fn open_decoder(path: &Path, up_to: ReadUpTo) -> Result<(Box<dyn ImageDecoder>, Orientation)> {
    let mut file = BufReader::new(open_file(path)?);
    let start = file.fill_buf().map_err(|cause| damaged(path, cause))?;
    let decoder = match image::guess_format(start).ok() {
        Some(ImageFormat::Jpeg) => {
            let bytes = read_jpeg(file, up_to).map_err(|cause| damaged(path, cause))?;
            ImageReader::with_format(Cursor::new(bytes), ImageFormat::Jpeg).into_decoder().map(|it| Box::new(it) as _)
        }
        Some(format @ (ImageFormat::Png | ImageFormat::WebP)) => {
            ImageReader::with_format(file, format).into_decoder().map(|it| Box::new(it) as _)
        }
        other => return Err(unsupported(path, start, other)),
    };
    let mut decoder: Box<dyn ImageDecoder> = decoder.map_err(|cause| damaged(path, cause))?;
    check_size(path, decoder.dimensions().into())?;
    // Broken EXIF data is ignored, as picture viewers ignore it.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    // The `Exif` prefix belongs only in JPEG, but some programs write it into PNG and WebP too.
    let orientation = Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(&exif));
    Ok((decoder, orientation.unwrap_or(Orientation::NoTransforms)))
}

/// Reads a JPEG's segments up to the end of its header or of its image. Given the file itself, the decoder would load
/// all of it, including any clip that a phone appended, and would silently fill in a truncated picture.
fn read_jpeg(mut file: impl BufRead, up_to: ReadUpTo) -> io::Result<Vec<u8>> {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: u8 = 0xD9;
    let mut bytes = Vec::new();
    loop {
        file.read_until(0xFF, &mut bytes)?;
        let marker = *file.fill_buf()?.first().ok_or(io::ErrorKind::UnexpectedEof)?;
        match marker {
            END_OF_IMAGE => return Ok([bytes, vec![marker]].concat()),
            // Stuffed bytes, padding and restart markers are not followed by a length.
            0x00..=0xBF | 0xD0..=0xD8 | 0xFF => {}
            _ => {
                let mut head = [0; 3];
                file.read_exact(&mut head)?;
                bytes.extend(head);
                let payload_bytes = u16::from_be_bytes([head[1], head[2]]).saturating_sub(2);
                file.by_ref().take(payload_bytes.into()).read_to_end(&mut bytes)?;
                if marker == START_OF_SCAN && up_to == ReadUpTo::Header {
                    return Ok(bytes);
                }
            }
        }
    }
}

fn damaged(path: &Path, cause: impl Display) -> Error {
    let cause = cause.to_string();
    Error::bad_file(path, format!("it cannot be decoded ({})", cause.trim()))
        .remedy("export it again as PNG, JPEG or WebP")
}

fn unsupported(path: &Path, start: &[u8], format: Option<ImageFormat>) -> Error {
    let name = match (start.get(4..12).unwrap_or_default(), format) {
        (b"ftypheic" | b"ftypheix" | b"ftyphevc" | b"ftypmif1" | b"ftypmsf1", _) => "HEIC".to_owned(),
        (b"ftypavif" | b"ftypavis", _) => "AVIF".to_owned(),
        (brand, _) if brand.starts_with(b"JXL ") || start.starts_with(b"\xFF\x0A") => "JPEG XL".to_owned(),
        (_, Some(format)) => format!("{format:?}").to_uppercase(),
        (_, None) => {
            return Error::bad_file(path, "it is not a picture in a known format")
                .remedy("give a PNG, JPEG or WebP file");
        }
    };
    Error::bad_file(path, format!("{name} pictures are not supported")).remedy("convert it to PNG, JPEG or WebP")
}
