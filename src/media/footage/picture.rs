//! A picture or a frame, as upright 8-bit sRGB.

use std::path::Path;

use image::{DynamicImage, RgbImage};

use super::colour::WHITE;
use super::samples::{Levels, Samples, rgba_of};
use super::still::Still;
use crate::error::Result;

/// Colours are converted this many pixels at a time.
const RUN_PIXELS: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Picture {
    pub size: [u32; 2],
    /// Rows from the top, three bytes to a pixel.
    pub rgb: Vec<u8>,
}

impl Picture {
    /// The upright size, from the header alone.
    pub fn size_of(path: &Path) -> Result<[u32; 2]> {
        Ok(Still::open(path)?.header.upright_size())
    }

    /// The most memory that [`Self::read`] and then scaling to `size` take at once, from the header alone.
    pub fn loading_bytes(path: &Path, size: [u32; 2]) -> Result<u64> {
        let header = Still::open(path)?.header;
        Ok(header.reading_bytes.max(Self::resizing_bytes(header.size, size)))
    }

    /// For fingerprints: names all that [`Self::read`] does to the file's levels, apart from turning them upright.
    pub fn conversions(path: &Path) -> Result<Vec<String>> {
        Still::open(path)?.conversions()
    }

    /// Returns the picture, and whether any pixel was less than opaque. An animation gives its first frame.
    pub fn read(path: &Path) -> Result<(Self, bool)> {
        let samples = Still::open(path)?.read()?;
        let is_transparent = samples.levels.is_transparent();
        Ok((samples.into(), is_transparent))
    }
}

impl From<Samples> for Picture {
    /// The picture as a viewer shows it: upright, in sRGB, and over white.
    fn from(samples: Samples) -> Self {
        let Samples { header, levels: Levels { channels, values }, colours } = samples;
        let mut rgb = Vec::with_capacity(values.len() / channels);
        for run in values.chunks(channels * RUN_PIXELS) {
            colours.paint(&Vec::from_iter(run.chunks_exact(channels).map(rgba_of)), WHITE, &mut rgb);
        }
        // Turning the picture takes a second copy, in place of this one.
        drop(values);
        let rgb = RgbImage::from_raw(header.size[0], header.size[1], rgb.into_flattened());
        let mut image = DynamicImage::from(rgb.expect("there are three levels for each pixel"));
        image.apply_orientation(header.orientation);
        Self { size: header.upright_size(), rgb: image.into_bytes() }
    }
}
