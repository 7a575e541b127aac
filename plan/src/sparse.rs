//! How FastH3's sparse attention cuts the packed sequence into tiles.
//!
//! Text, pictures and sounds are cut into runs of rows, the *dense* tiles, which every tile attends to. A video is a
//! *region*, and is cut into boxes. The dense tiles are numbered first, wherever they lie in the sequence.

use crate::tensor::chunks;
use crate::{PATCH_PIXELS, Request, Role, SparseLayout, Variant};
use std::ops::Range;

/// The rows that a box has in time, and downwards. The size of a tile decides how many it has across.
const BOX_SIDE: u32 = 4;
/// The most rows in a tile that the attention kernels take. A larger tile runs as several *parts* of this size.
pub const TILE_ROWS: u32 = BOX_SIDE.pow(3);
/// Fills the places that a smaller tile leaves over, which come after its rows.
pub const NO_ROW: i32 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SparseTable {
    /// `[tiles, tile_rows]`.
    RowsOfTile,
    /// `[rows, 1]`.
    TileOfRow,
    /// `[regions, 2]`: each region's tiles, and how many of them are kept.
    Regions,
    /// `[parts, TILE_ROWS]`.
    RowsOfPart,
    /// `[parts, 1]`.
    TileOfPart,
}

#[derive(Clone, Debug)]
pub struct SparseTiling {
    /// The most rows that a tile has.
    pub tile_rows: u32,
    /// The rows of each dense segment. No tile crosses from one to another.
    pub segments: Vec<Range<u32>>,
    /// Any reference clips, and then the video that is generated.
    pub regions: Vec<Region>,
}

#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub first_row: u32,
    /// Its rows in time, down and across.
    pub grid: [u32; 3],
    /// The share of its tiles that a tile of any region attends to.
    pub kept_share: f64,
}

impl SparseTiling {
    /// The tiles of a request. A variant without sparse attention keeps them all.
    pub fn new(variant: &Variant, request: &Request) -> Self {
        let (conditions, sparsity) = (&request.conditions, variant.sparsity.unwrap_or(0.0));
        let grid_of =
            |latent_frames, [width, height]: [u32; 2]| [latent_frames, height / PATCH_PIXELS, width / PATCH_PIXELS];
        let grid = grid_of(request.latent_frames(), request.canvas());
        let SparseLayout::Omni { clip_share } = variant.sparse_layout else {
            let condition_rows = conditions.sound_rows() + conditions.footage_rows();
            return Self::of_one_video([request.tokens, condition_rows, request.audio_rows()], grid, sparsity);
        };
        let mut tiling = Self::empty(2 * TILE_ROWS);
        tiling.add_segment(request.tokens);
        for item in &conditions.items {
            tiling.add_segment(item.sound_rows());
            match item.footage {
                Some(clip) if item.role == Role::Reference && !clip.is_still() => {
                    let kept_share = if sparsity == 0.0 { 1.0 } else { clip_share };
                    tiling.add_region(grid_of(clip.latent_frames(), clip.size), kept_share);
                }
                _ => tiling.add_segment(item.footage_rows()),
            }
        }
        tiling.add_segment(request.audio_rows());
        tiling.add_region(grid, 1.0 - sparsity);
        tiling
    }

    /// The tiles of [`SparseLayout::FastH3`], for the rows of the text, of all the conditions and of the audio.
    pub fn of_one_video(segment_rows: [u32; 3], grid: [u32; 3], sparsity: f64) -> Self {
        let mut tiling = Self::empty(TILE_ROWS);
        for rows in segment_rows {
            tiling.add_segment(rows);
        }
        tiling.add_region(grid, 1.0 - sparsity);
        tiling
    }

    fn empty(tile_rows: u32) -> Self {
        Self { tile_rows, segments: Vec::new(), regions: Vec::new() }
    }

    fn add_segment(&mut self, rows: u32) {
        self.segments.push(self.rows()..self.rows() + rows);
    }

    fn add_region(&mut self, grid: [u32; 3], kept_share: f64) {
        self.regions.push(Region { first_row: self.rows(), grid, kept_share });
    }

    pub fn rows(&self) -> u32 {
        let of_regions = self.regions.iter().map(|region| region.grid.iter().product::<u32>());
        self.segments.iter().map(|rows| rows.len() as u32).chain(of_regions).sum()
    }

    /// The tiles of the dense segments. They attend to every tile, and every tile attends to them.
    pub fn dense_tiles(&self) -> u32 {
        self.dense_runs(self.tile_rows)
    }

    pub fn dense_parts(&self) -> u32 {
        self.dense_runs(TILE_ROWS)
    }

    fn dense_runs(&self, run_rows: u32) -> u32 {
        self.segments.iter().map(|rows| (rows.len() as u32).div_ceil(run_rows)).sum()
    }

    /// The tiles of all the regions.
    pub fn video_tiles(&self) -> u32 {
        self.regions.iter().map(|region| self.counts_of(region)[0]).sum()
    }

    /// How many of those a tile of a region attends to.
    pub fn kept_tiles(&self) -> u32 {
        self.regions.iter().map(|region| self.counts_of(region)[1]).sum()
    }

    pub fn tiles(&self) -> u32 {
        self.dense_tiles() + self.video_tiles()
    }

    /// The parts of all the tiles. None is empty, so a tile that is at most half full has one.
    pub fn parts(&self) -> u32 {
        let boxes = self.regions.iter().flat_map(|region| self.boxes_of(region));
        let rows = boxes.map(|sides| sides.iter().map(|side| side.len() as u32).product::<u32>());
        self.dense_parts() + rows.map(|rows| rows.div_ceil(TILE_ROWS)).sum::<u32>()
    }

    /// A region's tiles, and how many are kept. That is worked out in f64, as in the reference: 1 - 0.7 of 10 keeps 4.
    fn counts_of(&self, region: &Region) -> [u32; 2] {
        let tiles = region.grid.iter().zip(self.box_size()).map(|(rows, side)| rows.div_ceil(side)).product();
        [tiles, ((region.kept_share * f64::from(tiles)).ceil() as u32).clamp(1, tiles)]
    }

    fn box_size(&self) -> [u32; 3] {
        [BOX_SIDE, BOX_SIDE, self.tile_rows / BOX_SIDE.pow(2)]
    }

    /// Each box of a region, as its ranges in time, down and across.
    fn boxes_of(&self, region: &Region) -> Vec<[Range<u32>; 3]> {
        let ([frames, height, width], size, mut boxes) = (region.grid, self.box_size(), Vec::new());
        for time in chunks(frames, size[0]) {
            for down in chunks(height, size[1]) {
                boxes.extend(chunks(width, size[2]).map(|across| [time.clone(), down.clone(), across]));
            }
        }
        boxes
    }

    /// The sequence's rows in each tile.
    fn rows_by_tile(&self) -> Vec<Vec<i32>> {
        let mut tiles = Vec::new();
        for segment in &self.segments {
            let runs = chunks(segment.len() as u32, self.tile_rows);
            tiles.extend(runs.map(|run| run.map(|row| (segment.start + row) as i32).collect()));
        }
        for region @ &Region { first_row, grid: [_, height, width], .. } in &self.regions {
            for [time, down, across] in self.boxes_of(region) {
                let lines = time.flat_map(|t| down.clone().map(move |y| first_row + (t * height + y) * width));
                tiles.push(lines.flat_map(|line| across.clone().map(move |x| (line + x) as i32)).collect());
            }
        }
        tiles
    }

    pub fn table(&self, table: SparseTable) -> Vec<i32> {
        let tiles = self.rows_by_tile();
        let parts =
            || (0..).zip(&tiles).flat_map(|(tile, rows)| rows.chunks(TILE_ROWS as usize).map(move |part| (tile, part)));
        let padded = |rows: &[i32], places: u32| [rows, &vec![NO_ROW; places as usize - rows.len()]].concat();
        match table {
            SparseTable::RowsOfTile => tiles.iter().flat_map(|rows| padded(rows, self.tile_rows)).collect(),
            SparseTable::RowsOfPart => parts().flat_map(|(_, rows)| padded(rows, TILE_ROWS)).collect(),
            SparseTable::TileOfPart => parts().map(|(tile, _)| tile).collect(),
            SparseTable::Regions => {
                self.regions.iter().flat_map(|region| self.counts_of(region)).map(|count| count as i32).collect()
            }
            SparseTable::TileOfRow => {
                let mut tile_of_row = vec![0; self.rows() as usize];
                for (tile, rows) in (0..).zip(&tiles) {
                    for &row in rows {
                        tile_of_row[row as usize] = tile;
                    }
                }
                tile_of_row
            }
        }
    }
}
