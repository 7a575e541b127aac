//! How the video decoder cuts a canvas. Its positions are normalised to the tile it was trained on, so the tile size
//! and the overlaps are part of the model and not a setting.

use crate::{CHUNK_LATENTS, LATENT_PIXELS, Request, TAIL_LATENTS, Target, VideoDims};

const TILE_PIXELS: u32 = 256;
const OVERLAP_PIXELS_MIN: u32 = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Axis {
    pub starts: Vec<u32>,
    pub tile_pixels: u32,
}

impl Axis {
    pub fn new(pixels: u32) -> Self {
        if pixels <= TILE_PIXELS {
            return Self { starts: vec![0], tile_pixels: pixels };
        }
        let advance_max = TILE_PIXELS - OVERLAP_PIXELS_MIN;
        let seams = (pixels - TILE_PIXELS).div_ceil(advance_max);
        // At the smallest overlap the tiles would reach past the canvas. That excess is shared among the overlaps in
        // whole latents, and the first overlaps take any remainder.
        let spare_latents = (TILE_PIXELS + seams * advance_max - pixels) / LATENT_PIXELS;
        let excess_before = |tile: u32| tile * (spare_latents / seams) + tile.min(spare_latents % seams);
        let starts = (0..=seams).map(|tile| tile * advance_max - excess_before(tile) * LATENT_PIXELS).collect();
        Self { starts, tile_pixels: TILE_PIXELS }
    }

    pub fn tiles(&self) -> u32 {
        self.starts.len() as u32
    }

    pub fn tile_latents(&self) -> u32 {
        self.tile_pixels / LATENT_PIXELS
    }

    /// Returns the pixel's tile, its offset in that tile, that tile's overlap with the previous one, and the pixel's
    /// offset in the previous one.
    pub fn locate(&self, pixel: u32) -> [u32; 4] {
        let tile = self.starts.partition_point(|&start| start <= pixel) - 1;
        let (start, previous) = (self.starts[tile], self.starts[tile.saturating_sub(1)]);
        let overlap = if tile == 0 { 0 } else { previous + self.tile_pixels - start };
        [tile as u32, pixel - start, overlap, pixel - previous]
    }
}

#[derive(Clone, Debug)]
pub struct Tiling {
    pub down: Axis,
    pub across: Axis,
    /// The register tokens and the class token, which follow a tile's patches.
    pub suffix_rows: u32,
}

impl Tiling {
    /// The latent frames that are decoded at once: a chunk, and the start of the next.
    pub const LATENT_FRAMES: u32 = CHUNK_LATENTS + TAIL_LATENTS;

    pub fn new(dims: &VideoDims, request: &Request) -> Self {
        let suffix_rows = dims.decoder_num_register_tokens + 1;
        Self { down: Axis::new(request.height), across: Axis::new(request.width), suffix_rows }
    }

    pub fn tiles(&self) -> u32 {
        self.down.tiles() * self.across.tiles()
    }

    pub fn patches_per_tile(&self) -> u32 {
        Self::LATENT_FRAMES * self.down.tile_latents() * self.across.tile_latents()
    }

    pub fn rows_per_tile(&self) -> u32 {
        self.patches_per_tile() + self.suffix_rows
    }

    pub fn rows_per_chunk(&self) -> u32 {
        self.tiles() * self.rows_per_tile()
    }

    /// Chunks of frames that share one reading of the decoder's weights. Each rank has as many tiles as it would alone.
    pub(crate) fn chunks_per_batch(&self, target: Target) -> u32 {
        (target.batch_tiles / self.tiles()).max(1) * target.ranks.count
    }

    /// The rows of the whole tiles that go through a layer together.
    pub(crate) fn rows_at_once(&self, target: Target) -> u32 {
        (target.chunk_rows / self.rows_per_tile()).max(1) * self.rows_per_tile()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_start_where_the_reference_starts_them() {
        assert_eq!(Axis::new(96), Axis { starts: vec![0], tile_pixels: 96 });
        assert_eq!(Axis::new(288).starts, [0, 32]);
        assert_eq!(Axis::new(480).starts, [0, 112, 224]);
        assert_eq!(Axis::new(832).starts, [0, 192, 384, 576]);
        assert_eq!(Axis::new(1344).starts, [0, 176, 352, 528, 704, 896, 1088]);
    }

    #[test]
    fn tiles_cover_every_length_and_overlap_enough() {
        for pixels in (32..=crate::EDGE_PIXELS_MAX).step_by(32) {
            let Axis { starts, tile_pixels } = Axis::new(pixels);
            assert_eq!(starts.last().unwrap() + tile_pixels, pixels);
            assert!(starts.windows(2).all(|pair| (1..=192).contains(&(pair[1] - pair[0]))), "{pixels}");
        }
    }
}
