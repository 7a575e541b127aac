//! Reads a JPEG as 8-bit samples.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use image::ImageDecoder;
use image::codecs::jpeg::JpegDecoder;
use moxcms::Transform8BitExecutor;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::checks::Decoded;
use super::colour::Colours;
use super::samples::{Header, Levels, block_pixels, orientation_of};

/// The decoder's memory for each pixel: up to four components, and for a progressive file two more for each of their
/// coefficients.
const BYTES_PER_PIXEL: u64 = 12;
/// Inks are converted this many pixels at a time.
const RUN_PIXELS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
enum ReadUpTo {
    Header,
    Pixels,
}

pub fn header(file: BufReader<File>) -> Decoded<Header> {
    let file_bytes = file.get_ref().metadata()?.len();
    let mut decoder = JpegDecoder::new(Cursor::new(read_segments(file, ReadUpTo::Header)?))?;
    let (size, exif) = (decoder.dimensions().into(), decoder.exif_metadata().ok().flatten().unwrap_or_default());
    // The file is held twice, once here and once by the decoder.
    let reading_bytes = BYTES_PER_PIXEL * block_pixels(size) + 2 * file_bytes;
    Ok(Header { size, orientation: orientation_of(&exif), reading_bytes })
}

pub fn colours(file: BufReader<File>) -> Decoded<Colours> {
    let mut decoder = JpegDecoder::new(Cursor::new(read_segments(file, ReadUpTo::Header)?))?;
    let is_grey = !decoder.color_type().has_color();
    Ok(decoder.icc_profile()?.map_or(Colours::Srgb, |profile| Colours::of_icc(&profile, is_grey)))
}

/// Inks become sRGB here. Any other `colours` are left for the caller to apply.
pub fn read(file: BufReader<File>, colours: &Colours) -> Decoded<Levels> {
    let bytes = read_segments(file, ReadUpTo::Pixels)?;
    if let Colours::Inks(transform) = colours
        && let Some(inks) = read_inks(&bytes)?
    {
        return inks_to_rgb(inks, transform.as_ref());
    }
    Levels::read(JpegDecoder::new(Cursor::new(bytes))?)
}

/// Cyan, magenta, yellow and black, with 0 for no ink. `None` if the picture is not in inks, whatever its profile says.
fn read_inks(bytes: &[u8]) -> Decoded<Option<Vec<u8>>> {
    let options = DecoderOptions::default().set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::CMYK);
    let options = options.set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    decoder.decode_headers()?;
    if !matches!(decoder.input_colorspace(), Some(ColorSpace::CMYK | ColorSpace::YCCK)) {
        return Ok(None);
    }
    let mut inks = decoder.decode()?;
    // Adobe's programs store 255 for no ink, and all others follow them.
    for ink in &mut inks {
        *ink = u8::MAX - *ink;
    }
    Ok(Some(inks))
}

fn inks_to_rgb(inks: Vec<u8>, transform: &Transform8BitExecutor) -> Decoded<Levels> {
    let mut rgb = vec![0; inks.len() / 4 * 3];
    for (inks, rgb) in inks.chunks(4 * RUN_PIXELS).zip(rgb.chunks_mut(3 * RUN_PIXELS)) {
        transform.transform(inks, rgb)?;
    }
    Ok(Levels { channels: 3, values: rgb })
}

/// Reads a JPEG's segments up to the end of its header or of its image. Given the file itself, the decoder would load
/// all of it, including any clip that a phone appended, and would silently fill in a truncated picture.
fn read_segments(mut file: impl BufRead, up_to: ReadUpTo) -> io::Result<Vec<u8>> {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: u8 = 0xD9;
    let mut bytes = Vec::new();
    loop {
        file.read_until(0xFF, &mut bytes)?;
        let marker = *file.fill_buf()?.first().ok_or(io::ErrorKind::UnexpectedEof)?;
        match marker {
            END_OF_IMAGE => {
                bytes.push(marker);
                return Ok(bytes);
            }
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
