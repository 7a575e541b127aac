//! How FastH3's sparse attention cuts the packed sequence into tiles.

use crate::tensor::chunks;
use crate::{PATCH_PIXELS, Request};

/// Rows of the video along each side of a tile.
const BOX_SIDE: u32 = 4;
/// The most rows that a tile has.
pub const TILE_ROWS: u32 = BOX_SIDE.pow(3);
/// Fills the places that a smaller tile leaves over, which come after its rows.
pub const NO_ROW: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SparseTable {
    /// `[tiles, TILE_ROWS]`.
    RowsOfTile,
    /// `[rows, 1]`.
    TileOfRow,
}

/// Runs of rows within the text, the conditions and the audio, and then boxes of the video.
#[derive(Clone, Copy, Debug)]
pub struct SparseTiling {
    /// The rows of the text, of all the conditions, and of the audio.
    pub segment_rows: [u32; 3],
    /// The video's rows in time, down and across.
    pub grid: [u32; 3],
}

impl SparseTiling {
    pub fn new(request: &Request) -> Self {
        let condition_rows = request.conditions.sound_rows() + request.conditions.footage_rows();
        Self {
            segment_rows: [request.tokens, condition_rows, request.audio_rows()],
            grid: [request.latent_frames(), request.height / PATCH_PIXELS, request.width / PATCH_PIXELS],
        }
    }

    /// The tiles before the video. They attend to every tile, and every tile attends to them.
    pub fn dense_tiles(self) -> u32 {
        self.segment_rows.iter().map(|rows| rows.div_ceil(TILE_ROWS)).sum()
    }

    pub fn video_tiles(self) -> u32 {
        self.grid.iter().map(|side| side.div_ceil(BOX_SIDE)).product()
    }

    pub fn tiles(self) -> u32 {
        self.dense_tiles() + self.video_tiles()
    }

    pub fn rows(self) -> u32 {
        self.segment_rows.iter().sum::<u32>() + self.grid.iter().product::<u32>()
    }

    /// The tiles of video that each tile of video attends to. In f64, as the reference counts: 0.7 of 10 keeps 4.
    pub fn kept_tiles(self, sparsity: f64) -> u32 {
        (((1.0 - sparsity) * f64::from(self.video_tiles())).ceil() as u32).clamp(1, self.video_tiles())
    }

    pub fn table(self, table: SparseTable) -> Vec<i32> {
        let tile_of_row = self.tile_of_row();
        if table == SparseTable::TileOfRow {
            return tile_of_row;
        }
        let mut rows_of_tile = vec![NO_ROW; (self.tiles() * TILE_ROWS) as usize];
        let mut next_places = Vec::from_iter((0..rows_of_tile.len()).step_by(TILE_ROWS as usize));
        for (row, tile) in (0..).zip(tile_of_row) {
            rows_of_tile[next_places[tile as usize]] = row;
            next_places[tile as usize] += 1;
        }
        rows_of_tile
    }

    fn tile_of_row(self) -> Vec<i32> {
        let runs = self.segment_rows.into_iter().flat_map(|rows| chunks(rows, TILE_ROWS));
        let dense = (0..).zip(runs).flat_map(|(tile, run)| run.map(move |_| tile));
        let [frames, height, width] = self.grid;
        let video = (0..frames * height * width).map(|row| {
            let [t, y, x] = [row / (height * width), row / width % height, row % width].map(|at| at / BOX_SIDE);
            (self.dense_tiles() + (t * height.div_ceil(BOX_SIDE) + y) * width.div_ceil(BOX_SIDE) + x) as i32
        });
        dense.chain(video).collect()
    }
}
