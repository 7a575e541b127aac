//! Reads a WebP as 8-bit samples, whether it is still or animated.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use image::codecs::webp::WebPDecoder;
use image::{AnimationDecoder, ImageDecoder};

use super::checks::Decoded;
use super::colour::Colours;
use super::samples::{Header, Levels, block_pixels, orientation_of};

/// An animated file is the worst: the result, the canvas, the frame, and the frame's alpha or its transforms.
const BYTES_PER_PIXEL: u64 = 16;
const RIFF_HEADER_BYTES: u64 = 12;

pub fn header(file: BufReader<File>) -> Decoded<Header> {
    let file_bytes = file.get_ref().metadata()?.len();
    let mut decoder = WebPDecoder::new(file)?;
    let (size, exif) = (decoder.dimensions().into(), decoder.exif_metadata().ok().flatten().unwrap_or_default());
    let reading_bytes = BYTES_PER_PIXEL.saturating_mul(block_pixels(size)).saturating_add(2 * file_bytes);
    Ok(Header { size, orientation: orientation_of(&exif), reading_bytes })
}

pub fn colours(file: BufReader<File>) -> Decoded<Colours> {
    let profile = WebPDecoder::new(file)?.icc_profile().ok().flatten();
    Ok(profile.map_or(Colours::Srgb, |profile| Colours::of_icc(&profile, false)))
}

/// Encoders leave the alpha out of an opaque picture, so the header is enough.
pub fn conversion(file: BufReader<File>) -> Decoded<Option<&'static str>> {
    Ok(WebPDecoder::new(file)?.color_type().has_alpha().then_some("over white"))
}

pub fn read(file: BufReader<File>) -> Decoded<Levels> {
    Levels::read(WebPDecoder::new(file)?)
}

/// How long each frame is shown. A still picture has none.
pub fn delays_seconds(mut file: BufReader<File>) -> Decoded<Vec<f64>> {
    let (mut delays, mut head) = (Vec::new(), [0; 24]);
    file.seek(SeekFrom::Start(RIFF_HEADER_BYTES))?;
    // A chunk has its kind and its size. A frame's then has its place and its size in 12 bytes, and its delay in three.
    while file.read_exact(&mut head).is_ok() {
        if head.starts_with(b"ANMF") {
            delays.push(f64::from(u32::from_le_bytes([head[20], head[21], head[22], 0])) / 1e3);
        }
        let data_bytes = i64::from(u32::from_le_bytes([head[4], head[5], head[6], head[7]]));
        file.seek_relative(8 + data_bytes + data_bytes % 2 - head.len() as i64)?;
    }
    Ok(delays)
}

/// Each is the whole canvas.
pub fn frames(file: BufReader<File>) -> Decoded<impl Iterator<Item = Decoded<Levels>>> {
    let frames = WebPDecoder::new(file)?.into_frames();
    Ok(frames.map(|frame| Ok(Levels { channels: 4, values: frame?.into_buffer().into_raw() })))
}
