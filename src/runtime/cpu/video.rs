//! Blends the video decoder's overlapping tiles into frames. This is the reference for `kernels/video.cu`.

use super::memory::Matrix;
use h3run_plan::{DType, Stitch, StitchGeometry};

struct Tiles<'a> {
    tiles: Matrix<'a>,
    bias: Matrix<'a>,
    axes: Option<Matrix<'a>>,
    carry: Option<Matrix<'a>>,
    geometry: StitchGeometry,
}

pub fn stitch(Stitch { tiles, bias, axes, carry, y, geometry }: Stitch<Matrix>) {
    let tiles = Tiles { tiles, bias, axes, carry, geometry };
    if y.dtype() == DType::U8 {
        let StitchGeometry { pixel_mean, pixel_std, .. } = geometry;
        tiles.fill(y, |raw| {
            let level = |channel: usize| (raw[channel] * pixel_std[channel] + pixel_mean[channel]).clamp(0.0, 1.0);
            [0, 1, 2].map(|channel| (level(channel) * 255.0).round_ties_even() as u8)
        });
    } else {
        tiles.fill(y, |raw| raw);
    }
}

fn fade(from: [f32; 3], to: [f32; 3], position: u32, extent: u32) -> [f32; 3] {
    let weight = position as f32 / extent as f32;
    [0, 1, 2].map(|channel| from[channel] * (1.0 - weight) + to[channel] * weight)
}

impl Tiles<'_> {
    fn fill<T: bytemuck::Pod>(&self, y: Matrix, finish: impl Fn([f32; 3]) -> [T; 3] + Sync) {
        y.for_each_row(|row, y: &mut [T]| {
            y.as_chunks_mut().0.iter_mut().enumerate().for_each(|(x, pixel)| *pixel = finish(self.blend(row, x)));
        });
    }

    fn blend(&self, row: usize, x: usize) -> [f32; 3] {
        let height = self.geometry.height as usize;
        let locate = |first_row: usize, pixel: usize| match &self.axes {
            Some(axes) => std::array::from_fn(|field| axes.row_of::<u32>(first_row + pixel)[field]),
            None => [0, pixel as u32, 0, pixel as u32],
        };
        let [tile_y, pixel_y, overlap_y, previous_y] = locate(0, row % height);
        let [tile_x, pixel_x, overlap_x, previous_x] = locate(height, x);
        let frame = (row / height) as u32;

        let mut pixel = self.sample(frame, [tile_y, tile_x], [pixel_y, pixel_x]);
        if pixel_y < overlap_y {
            pixel = fade(self.sample(frame, [tile_y - 1, tile_x], [previous_y, pixel_x]), pixel, pixel_y, overlap_y);
        }
        // As in H3's original decoder, the tile to the left is taken as decoded, not as blended with the one above it.
        if pixel_x < overlap_x {
            pixel = fade(self.sample(frame, [tile_y, tile_x - 1], [pixel_y, previous_x]), pixel, pixel_x, overlap_x);
        }
        match self.carry.as_ref().filter(|carry| row < carry.rows()) {
            Some(carry) => fade(carry.row(row).as_chunks().0[x], pixel, frame, (carry.rows() / height) as u32),
            None => pixel,
        }
    }

    fn sample(&self, frame: u32, [tile_y, tile_x]: [u32; 2], [y, x]: [u32; 2]) -> [f32; 3] {
        let g = &self.geometry;
        let (frame, side) = (g.first_frame + frame, g.patch_pixels);
        let patch = (frame / g.patch_frames * g.patches_down + y / side) * g.patches_across + x / side;
        let values = self.tiles.row(((tile_y * g.tiles_across + tile_x) * g.rows_per_tile + patch) as usize);
        [0, 1, 2].map(|channel| {
            let col =
                (((channel * g.patch_frames + frame % g.patch_frames) * side + y % side) * side + x % side) as usize;
            values[col] + self.bias.row(0)[col]
        })
    }
}
