//! Reads a PNG as 8-bit samples, whether it is still or animated.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use moxcms::{Chromaticity, ColorPrimaries};
use png::{Decoder, Info, Limits, Reader, ScaledFloat, Transformations};

use super::canvas::{Canvas, Placement};
use super::checks::{Decoded, decode};
use super::colour::Colours;
use super::samples::{Header, Levels, is_transparent, orientation_of};
use crate::error::Result;

const SIGNATURE_BYTES: u64 = 8;
const CHECKSUM_BYTES: i64 = 4;
/// The limit for one row of pixels together with the chunks that the decoder keeps.
const DECODER_BYTES_MAX: usize = 512 << 20;
/// The decoder's limit when it reads a colour profile, which is compressed and so could be of any size.
const PROFILE_BYTES_MAX: usize = 16 << 20;
/// The memory for each pixel of a still: four bytes of RGBA, and three of the RGB that is made from them.
const STILL_BYTES_PER_PIXEL: u64 = 7;
/// The memory for each pixel of an animation: the canvas, the frame, the copy that is shown, and the RGB that is made
/// from that.
const ANIMATED_BYTES_PER_PIXEL: u64 = 3 * 4 + 3;
/// The memory for each column: the decoder holds up to eight rows, of up to eight bytes to a pixel.
const BYTES_PER_COLUMN: u64 = 64;
/// Programs write a gamma in this range to mean sRGB, or video's ordinary levels.
const USUAL_GAMMAS: std::ops::Range<f32> = 1.9..2.5;

type PngReader = Reader<BufReader<File>>;

pub fn header(mut file: BufReader<File>) -> Decoded<Header> {
    // The decoder would reach EXIF data that follows the pixels only by decoding them.
    let mut exif = Vec::new();
    _ = for_each_chunk(&mut file, b"eXIf", |data| {
        if exif.is_empty() {
            exif = data;
        }
    });
    let reader = open(file)?;
    let (width, height) = reader.info().size();
    let pixel_bytes =
        if reader.info().animation_control.is_some() { ANIMATED_BYTES_PER_PIXEL } else { STILL_BYTES_PER_PIXEL };
    let column_bytes = pixel_bytes * u64::from(height) + BYTES_PER_COLUMN;
    let reading_bytes = column_bytes.saturating_mul(width.into()).saturating_add(3 * exif.len() as u64);
    Ok(Header { size: [width, height], orientation: orientation_of(&exif), reading_bytes })
}

/// The picture's colours. Its chunks take precedence in the order that PNG's third edition gives them.
pub fn colours(file: BufReader<File>) -> Decoded<Colours> {
    let mut decoder = Decoder::new_with_limits(file, Limits { bytes: PROFILE_BYTES_MAX });
    decoder.set_ignore_text_chunk(true);
    let Ok(reader) = decoder.read_info() else { return Ok(Colours::Srgb) };
    let info = reader.info();
    if let Some(points) = info.coding_independent_code_points {
        return Ok(Colours::of_code_points(points.color_primaries.into(), points.transfer_function.into()));
    }
    if let Some(profile) = &info.icc_profile {
        let is_grey = matches!(info.color_type, png::ColorType::Grayscale | png::ColorType::GrayscaleAlpha);
        return Ok(Colours::of_icc(profile, is_grey));
    }
    if info.srgb.is_some() || (info.gama_chunk.is_none() && info.chrm_chunk.is_none()) {
        return Ok(Colours::Srgb);
    }
    let gamma = info.gama_chunk.map(|gamma| gamma.into_value().recip());
    let point = |(x, y): (ScaledFloat, ScaledFloat)| Chromaticity { x: x.into_value(), y: y.into_value() };
    let chromaticities = info.chrm_chunk.filter(|chunk| chunk.white.1.into_scaled() > 0).map(|chunk| {
        let primaries = ColorPrimaries { red: point(chunk.red), green: point(chunk.green), blue: point(chunk.blue) };
        (point(chunk.white).to_xyyb(), primaries)
    });
    Ok(Colours::of_parts(gamma.filter(|gamma| gamma.is_finite() && !USUAL_GAMMAS.contains(gamma)), chromaticities))
}

/// Names what reading does to the picture, if anything. Many opaque pictures are saved with an alpha channel, so the
/// rows themselves are looked at.
pub fn conversion(file: BufReader<File>) -> Decoded<Option<&'static str>> {
    let mut reader = open(file)?;
    if has_hidden_picture(reader.info()) {
        return Ok(Some("first frame"));
    }
    let channels = reader.output_color_type().0.samples();
    while channels.is_multiple_of(2)
        && let Some(row) = reader.next_row()?
    {
        if is_transparent(row.data(), channels) {
            return Ok(Some("over white"));
        }
    }
    Ok(None)
}

pub fn read(file: BufReader<File>) -> Decoded<Levels> {
    let mut reader = open(file)?;
    if has_hidden_picture(reader.info()) {
        return player_of(reader)?();
    }
    read_frame(&mut reader)
}

/// How long each frame is shown. A still picture has none. A file that ends early gives `None`.
pub fn delays_seconds(mut file: BufReader<File>) -> Decoded<Option<Vec<f64>>> {
    let mut delays = Vec::new();
    let walked = for_each_chunk(&mut file, b"fcTL", |data| {
        if let Some(&[a, b, c, d]) = data.get(20..24) {
            let (numerator, denominator) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            delays.push(f64::from(numerator) / if denominator == 0 { 100.0 } else { f64::from(denominator) });
        }
    });
    if open(file)?.info().animation_control.is_none() {
        return Ok(Some(Vec::new()));
    }
    Ok(walked.is_ok().then_some(delays))
}

/// A function that draws the next frame, and returns the whole canvas.
pub fn player(file: BufReader<File>) -> Decoded<impl FnMut() -> Decoded<Levels>> {
    player_of(open(file)?)
}

fn player_of(mut reader: PngReader) -> Decoded<impl FnMut() -> Decoded<Levels>> {
    if has_hidden_picture(reader.info()) {
        read_frame(&mut reader)?;
    }
    let mut canvas = Canvas::new(reader.info().size().into());
    Ok(move || {
        let levels = read_frame(&mut reader)?;
        let frame = reader.info().frame_control.ok_or("a frame has no place")?;
        let (corner, size) = ([frame.x_offset, frame.y_offset], [frame.width, frame.height]);
        canvas.draw(&levels, &Placement { corner, size, blend: frame.blend_op, dispose: frame.dispose_op })
    })
}

/// Decodes the next frame. A frame that is smaller than the picture fills only the start of the result.
fn read_frame(reader: &mut PngReader) -> Decoded<Levels> {
    let mut values = vec![0; reader.output_buffer_size().ok_or("it is too large")?];
    reader.next_frame(&mut values)?;
    Ok(Levels { channels: reader.output_color_type().0.samples(), values })
}

/// Whether an animation begins with a picture that is shown only by programs which cannot play it.
fn has_hidden_picture(info: &Info) -> bool {
    info.animation_control.is_some() && info.frame_control.is_none()
}

/// Reads up to the first pixel. To match Pillow, a 16-bit sample is cut to its high byte and not rounded.
fn open(mut file: BufReader<File>) -> Decoded<PngReader> {
    file.rewind()?;
    let mut decoder = Decoder::new_with_limits(file, Limits { bytes: DECODER_BYTES_MAX });
    decoder.set_transformations(Transformations::EXPAND | Transformations::STRIP_16);
    // Text and profiles may be far larger than the picture.
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    Ok(decoder.read_info()?)
}

/// The text that a PNG holds under a keyword, if it has any. ComfyUI puts that of an animation in `comf` chunks.
pub fn png_text(path: &Path, keyword: &str) -> Result<Option<String>> {
    decode(path, |mut file| {
        let (start, mut found) = ([keyword.as_bytes(), b"\0"].concat(), None);
        for kind in [b"tEXt", b"comf"] {
            for_each_chunk(&mut file, kind, |data| {
                if let Some(latin1) = data.strip_prefix(&start[..]) {
                    found = Some(latin1.iter().map(|&byte| char::from(byte)).collect());
                }
            })?;
        }
        Ok(found)
    })
}

/// Gives the data of each chunk of one kind, and fails if the file ends before its last chunk.
fn for_each_chunk(file: &mut BufReader<File>, wanted: &[u8; 4], mut visit: impl FnMut(Vec<u8>)) -> io::Result<()> {
    file.seek(SeekFrom::Start(SIGNATURE_BYTES))?;
    let (mut length, mut kind) = ([0; 4], [0; 4]);
    while &kind != b"IEND" {
        file.read_exact(&mut length)?;
        file.read_exact(&mut kind)?;
        let mut left_bytes = i64::from(u32::from_be_bytes(length));
        if &kind == wanted {
            let mut data = Vec::new();
            left_bytes -= file.take((left_bytes as u64).min(DECODER_BYTES_MAX as u64)).read_to_end(&mut data)? as i64;
            visit(data);
        }
        file.seek_relative(left_bytes + CHECKSUM_BYTES)?;
    }
    Ok(())
}
