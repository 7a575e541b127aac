//! Tiles of up to 64 rows: their means, and which of them FastH3 keeps.

use crate::runtime::cpu::matmul::pack;
use crate::runtime::cpu::memory::{Matrix, SCRATCH_LANES, Workspace};
use crate::runtime::cpu::simd::{LANES, accumulate};
use h3run_plan::{Pattern, SelectTiles, TILE_ROWS, TileMeans, kept_bytes};

/// The most rows that a tile can hold.
pub const PLACES: usize = TILE_ROWS as usize;

pub type Rows = heapless::Vec<usize, PLACES>;

/// The sequence's rows in one tile. Without a table, the tiles are consecutive runs of the `rows` rows.
pub fn rows_of(rows_of_tile: Option<&Matrix>, tile: usize, rows: usize) -> Rows {
    match rows_of_tile {
        Some(table) => table.row_of::<i32>(tile).iter().map_while(|&row| row.try_into().ok()).collect(),
        None => (tile * PLACES..rows.min((tile + 1) * PLACES)).collect(),
    }
}

pub fn is_kept(pattern: &Pattern<Matrix>, head: usize, query_tile: usize, tile: usize) -> bool {
    let first_byte = head * kept_bytes(pattern.kept.rows() as u32) as usize;
    pattern.kept.row_of::<u8>(query_tile)[first_byte + tile / 8] >> (tile % 8) & 1 == 1
}

pub fn means(TileMeans { x, rows_of_tile, y }: TileMeans<Matrix>) {
    y.for_each_row(|tile, means: &mut [f32]| match &rows_of_tile {
        Some(table) => average(means, &x, rows_of(Some(table), tile, x.rows()).iter().copied()),
        None => average(means, &x, 0..x.rows()),
    });
}

fn average(means: &mut [f32], x: &Matrix, rows: impl ExactSizeIterator<Item = usize>) {
    let count = rows.len() as f32;
    means.fill(0.0);
    rows.for_each(|row| means.iter_mut().zip(x.row(row)).for_each(|(sum, term)| *sum += term));
    means.iter_mut().for_each(|sum| *sum /= count);
}

pub fn select(kernel: SelectTiles<Matrix>, workspace: &Workspace) {
    let SelectTiles { means, kept, ranks: _, heads, dense_tiles, kept_tiles } = kernel;
    let (tiles, size, dense_tiles) = (means.rows(), heads.size as usize, dense_tiles as usize);
    let head_bytes = kept_bytes(tiles as u32) as usize;
    let queries_at_once = ((SCRATCH_LANES - size) * LANES / 2 / tiles).min(LANES);
    kept.for_each_tile([queries_at_once, head_bytes], |[first, byte], mut kept| {
        let query_col = byte / head_bytes * size;
        let key_col = heads.query as usize * size + query_col;
        workspace.with_scratch(|scratch| {
            let (queries, scratch) = scratch.split_at_mut(size);
            // Each entry is a rank and the tile that has it.
            let entries: &mut [[u32; 2]] = bytemuck::cast_slice_mut(scratch);
            pack(queries, &means, first..first + kept.rows(), &(query_col..query_col + size));
            for tile in 0..tiles {
                let mut scores = [[0.0; LANES]];
                accumulate(&mut scores, &means.row(tile)[key_col..][..size], [0, 1], queries);
                for (query, &score) in scores[0][..kept.rows()].iter().enumerate() {
                    let rank = if tile < dense_tiles { u32::MAX } else { rank_of(score) };
                    entries[query * tiles + tile] = [rank, tile as u32];
                }
            }
            for (query, entries) in entries.chunks_mut(tiles).take(kept.rows()).enumerate() {
                let count = if first + query < dense_tiles { tiles } else { dense_tiles + kept_tiles as usize };
                entries.select_nth_unstable_by_key(count - 1, |&[rank, tile]| (!rank, tile));
                let bits = kept.row_mut::<u8>(query);
                bits.fill(0);
                entries[..count].iter().for_each(|&[_, tile]| bits[tile as usize / 8] |= 1 << (tile % 8));
            }
        });
    });
}

/// An integer that sorts as the float does, NaN included.
fn rank_of(score: f32) -> u32 {
    if score.is_sign_negative() { !score.to_bits() } else { score.to_bits() | 1 << 31 }
}
