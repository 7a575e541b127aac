//! Video latents are `[channel, frame, y, x]` in files, and rows of two-by-two patches in the arena.

use h3run_plan::{LATENT_PIXELS, Request, Tiling};

#[derive(Clone, Copy, Debug)]
pub struct LatentLayout {
    /// Channels, frames, height and width.
    pub shape: [usize; 4],
}

impl LatentLayout {
    pub fn new(channels: u32, request: &Request) -> Self {
        Self::of_size(channels, request.latent_frames(), [request.width, request.height])
    }

    pub fn of_size(channels: u32, latent_frames: u32, [width, height]: [u32; 2]) -> Self {
        let shape = [channels, latent_frames, height / LATENT_PIXELS, width / LATENT_PIXELS];
        Self { shape: shape.map(|size| size as usize) }
    }

    pub fn elements(self) -> usize {
        self.shape.iter().product()
    }

    /// A row holds `[channel, y, x]` of one patch.
    fn index_in_rows(self, [channel, frame, y, x]: [usize; 4]) -> usize {
        let [channels, _, height, width] = self.shape;
        let row = (frame * (height / 2) + y / 2) * (width / 2) + x / 2;
        (row * channels + channel) * 4 + y % 2 * 2 + x % 2
    }

    /// For each element, in the order that files have, its index in the arena's rows of patches.
    pub fn row_indices(self) -> impl Iterator<Item = usize> {
        let [_, frames, height, width] = self.shape;
        (0..self.elements()).map(move |index| {
            let (plane, y, x) = (index / (height * width), index / width % height, index % width);
            self.index_in_rows([plane / frames, plane % frames, y, x])
        })
    }

    pub fn to_rows(self, latents: &[f32]) -> Vec<f32> {
        let mut rows = vec![0.0; self.elements()];
        self.row_indices().zip(latents).for_each(|(index, &value)| rows[index] = value);
        rows
    }

    /// For each channel of each latent of one frame, its index in that frame's rows.
    pub fn frame_indices(self) -> Vec<u32> {
        let [channels, _, height, width] = self.shape;
        let index =
            |at: usize| self.index_in_rows([at % channels, 0, at / channels / width, at / channels % width]) as u32;
        (0..height * width * channels).map(index).collect()
    }

    /// For each row of each decoder tile, where its channels are in the rows of one chunk of latents.
    pub fn tile_indices(self, tiling: &Tiling) -> Vec<u32> {
        let (channels, height, width) = (self.shape[0], tiling.down.tile_latents(), tiling.across.tile_latents());
        let mut indices = Vec::with_capacity(tiling.rows_per_chunk() as usize * channels);
        for top in &tiling.down.starts {
            for left in &tiling.across.starts {
                for patch in 0..tiling.patches_per_tile() {
                    let (y, x) = (top / LATENT_PIXELS + patch / width % height, left / LATENT_PIXELS + patch % width);
                    let [frame, y, x] = [patch / (width * height), y, x].map(|position| position as usize);
                    indices.extend((0..channels).map(|channel| self.index_in_rows([channel, frame, y, x]) as u32));
                }
                // These rows are overwritten with the register and class tokens.
                indices.resize(indices.len() + tiling.suffix_rows as usize * channels, 0);
            }
        }
        indices
    }
}
