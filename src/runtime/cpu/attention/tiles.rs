//! Tiles of the sequence: their means, and which of them FastH3 keeps.

use crate::runtime::cpu::matmul::pack;
use crate::runtime::cpu::memory::{Matrix, SCRATCH_LANES, Workspace};
use crate::runtime::cpu::simd::{LANES, accumulate};
use h3run_plan::{Pattern, SelectTiles, SplitTiles, TILE_ROWS, TileMeans, kept_bytes};

/// The most rows in a tile that attention takes.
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
        Some(table) => {
            let places = table.row_of::<i32>(tile);
            average(means, &x, places[..places.partition_point(|&row| row >= 0)].iter().map(|&row| row as usize));
        }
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
    let SelectTiles { means, regions, kept, ranks: _, heads, dense_tiles } = kernel;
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
                    entries[query * tiles + tile] = [rank_of(score), tile as u32];
                }
            }
            for (query, entries) in entries.chunks_mut(tiles).take(kept.rows()).enumerate() {
                let bits = kept.row_mut::<u8>(query);
                bits.fill(0);
                if first + query < dense_tiles {
                    keep_highest(entries, tiles, bits);
                    continue;
                }
                keep_highest(&mut entries[..dense_tiles], dense_tiles, bits);
                let mut start = dense_tiles;
                for region in 0..regions.rows() {
                    let [length, count] = [0, 1].map(|col| regions.row_of::<i32>(region)[col] as usize);
                    keep_highest(&mut entries[start..start + length], count, bits);
                    start += length;
                }
            }
        });
    });
}

/// Sets a bit for each of the `count` tiles of the highest rank. Ties go to the earlier tile.
fn keep_highest(entries: &mut [[u32; 2]], count: usize, bits: &mut [u8]) {
    if count < entries.len() {
        entries.select_nth_unstable_by_key(count, |&[rank, tile]| (!rank, tile));
    }
    for &[_, tile] in &entries[..count] {
        bits[tile as usize / 8] |= 1 << (tile % 8);
    }
}

pub fn split(SplitTiles { kept, tile_of_part, y }: SplitTiles<Matrix>) {
    let (parts, tile_of) = (y.rows(), |part: usize| tile_of_part.row_of::<i32>(part)[0] as usize);
    let [tile_bytes, part_bytes] = [kept.rows(), parts].map(|count| kept_bytes(count as u32) as usize);
    y.for_each_row(|query, y: &mut [u8]| {
        y.fill(0);
        for (y, kept) in y.chunks_mut(part_bytes).zip(kept.row_of::<u8>(tile_of(query)).chunks(tile_bytes)) {
            for part in 0..parts {
                y[part / 8] |= (kept[tile_of(part) / 8] >> (tile_of(part) % 8) & 1) << (part % 8);
            }
        }
    });
}

/// An integer that sorts as the float does, NaN included.
fn rank_of(score: f32) -> u32 {
    if score.is_sign_negative() { !score.to_bits() } else { score.to_bits() | 1 << 31 }
}
