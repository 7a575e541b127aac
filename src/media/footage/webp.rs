//! Reads a WebP as 8-bit samples, whether it is still or animated.

use std::fs::File;
use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};

use image::ImageDecoder;
use image::codecs::webp::WebPDecoder;
use png::{BlendOp, DisposeOp};

use super::canvas::{Canvas, Placement};
use super::checks::Decoded;
use super::colour::Colours;
use super::samples::{Header, Levels, block_pixels, orientation_of};

/// The memory for each pixel. An animation needs the most: the result, the canvas, the frame, and the frame's alpha or
/// its transforms.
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
    Ok(list_frames(&mut file)?.iter().map(|frame| f64::from(frame.delay_ms) / 1e3).collect())
}

/// A function that draws the next frame, and returns the whole canvas.
///
/// The library decodes the frames but does not draw them, since it would clear all of the canvas where a small frame is
/// taken off before a large one.
pub fn player(mut file: BufReader<File>) -> Decoded<impl FnMut() -> Decoded<Levels>> {
    let mut canvas = Canvas::new(WebPDecoder::new(&mut file)?.dimensions().into());
    let mut frames = list_frames(&mut file)?.into_iter();
    Ok(move || {
        let frame = frames.next().ok_or("a frame is missing")?;
        canvas.check_holds(&frame.placement)?;
        let levels = Levels::read(WebPDecoder::new(Cursor::new(frame.as_still(&mut file)?))?)?;
        canvas.draw(&levels, &frame.placement)
    })
}

struct Frame {
    placement: Placement,
    delay_ms: u32,
    /// Where its own chunks lie in the file.
    offset_bytes: u64,
    bytes: u64,
}

impl Frame {
    /// A WebP file of this frame alone.
    fn as_still(&self, file: &mut BufReader<File>) -> Decoded<Vec<u8>> {
        const HAS_ALPHA: u8 = 0x10;
        let mut chunks = Vec::new();
        file.seek(SeekFrom::Start(self.offset_bytes))?;
        file.take(self.bytes).read_to_end(&mut chunks)?;
        let flags = [if chunks.starts_with(b"VP8 ") { 0 } else { HAS_ALPHA }, 0, 0, 0];
        let [width, height] = self.placement.size.map(|side| (side - 1).to_le_bytes());
        let head = [&b"WEBPVP8X\x0A\0\0\0"[..], &flags, &width[..3], &height[..3]].concat();
        Ok([&b"RIFF"[..], &((head.len() + chunks.len()) as u32).to_le_bytes(), &head, &chunks].concat())
    }
}

fn list_frames(file: &mut BufReader<File>) -> Decoded<Vec<Frame>> {
    const IS_DISPOSED: u8 = 1;
    const IS_NOT_BLENDED: u8 = 2;
    // A chunk has its kind and its size. A frame's then has five numbers of three bytes each, and its flags.
    let (mut frames, mut head, mut offset_bytes) = (Vec::new(), [0; 24], RIFF_HEADER_BYTES);
    file.seek(SeekFrom::Start(offset_bytes))?;
    while file.read_exact(&mut head).is_ok() {
        let data_bytes = u64::from(u32::from_le_bytes([head[4], head[5], head[6], head[7]]));
        let (chunk_bytes, head_bytes) = (8 + data_bytes.next_multiple_of(2), head.len() as u64);
        if head.starts_with(b"ANMF") {
            let [x, y, width, height, delay_ms] =
                [8, 11, 14, 17, 20].map(|at| u32::from_le_bytes([head[at], head[at + 1], head[at + 2], 0]));
            let placement = Placement {
                corner: [2 * x, 2 * y],
                size: [width + 1, height + 1],
                blend: if head[23] & IS_NOT_BLENDED == 0 { BlendOp::Over } else { BlendOp::Source },
                dispose: if head[23] & IS_DISPOSED == 0 { DisposeOp::None } else { DisposeOp::Background },
            };
            let bytes = chunk_bytes.saturating_sub(head_bytes);
            frames.push(Frame { placement, delay_ms, offset_bytes: offset_bytes + head_bytes, bytes });
        }
        file.seek_relative(chunk_bytes as i64 - head_bytes as i64)?;
        offset_bytes += chunk_bytes;
    }
    Ok(frames)
}
