//! A picture as its decoder gives it, before its colours, its alpha and its orientation are applied.

use image::ImageDecoder;
use image::metadata::Orientation;

use super::checks::Decoded;
use super::colour::Colours;

/// JPEG and WebP are decoded in whole blocks of up to this many pixels each way.
const BLOCK_PIXELS: u64 = 32;

/// What a picture's file says before its pixels.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The size as stored, before the picture is turned upright.
    pub size: [u32; 2],
    pub orientation: Orientation,
    /// The most memory that decoding it and making a `Picture` of it take at once.
    pub reading_bytes: u64,
}

/// 8-bit pixels in rows from the top.
pub struct Levels {
    /// Grey or RGB, either with or without alpha.
    pub channels: usize,
    pub values: Vec<u8>,
}

pub struct Samples {
    pub header: Header,
    pub levels: Levels,
    pub colours: Colours,
}

impl Header {
    pub fn upright_size(&self) -> [u32; 2] {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let [width, height] = self.size;
        let is_sideways = matches!(self.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        if is_sideways { [height, width] } else { [width, height] }
    }
}

impl Levels {
    pub fn read(decoder: impl ImageDecoder) -> Decoded<Self> {
        let channels = decoder.color_type().channel_count().into();
        let mut values = vec![0; decoder.total_bytes() as usize];
        decoder.read_image(&mut values)?;
        Ok(Self { channels, values })
    }

    pub fn pixels(&self) -> impl Iterator<Item = [u8; 4]> {
        self.values.chunks_exact(self.channels).map(rgba_of)
    }

    pub fn is_transparent(&self) -> bool {
        is_transparent(&self.values, self.channels)
    }
}

pub fn rgba_of(pixel: &[u8]) -> [u8; 4] {
    match *pixel {
        [grey] => [grey, grey, grey, u8::MAX],
        [grey, alpha] => [grey, grey, grey, alpha],
        [red, green, blue] => [red, green, blue, u8::MAX],
        [red, green, blue, alpha] => [red, green, blue, alpha],
        _ => unreachable!("a pixel has from one to four channels"),
    }
}

/// Whether any pixel is less than opaque.
pub fn is_transparent(values: &[u8], channels: usize) -> bool {
    channels.is_multiple_of(2) && values.chunks_exact(channels).any(|pixel| pixel[channels - 1] != u8::MAX)
}

/// The orientation in EXIF data. Broken data is ignored, as viewers ignore it.
pub fn orientation_of(exif: &[u8]) -> Orientation {
    // The `Exif` prefix belongs only in JPEG, but some programs write it into PNG and WebP too.
    Orientation::from_exif_chunk(exif.strip_prefix(b"Exif\0\0").unwrap_or(exif)).unwrap_or(Orientation::NoTransforms)
}

/// The pixels of a picture that is padded to whole blocks.
pub fn block_pixels([width, height]: [u32; 2]) -> u64 {
    (u64::from(width) + BLOCK_PIXELS) * (u64::from(height) + BLOCK_PIXELS)
}
