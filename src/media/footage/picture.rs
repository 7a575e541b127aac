//! A picture or a frame, as upright 8-bit sRGB.

use std::path::Path;

use super::still::Still;
use crate::error::Result;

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
        Ok((samples.into_picture(), is_transparent))
    }
}
