//! Moves NVFP4's block scales between plain rows and their stored order, which is in swizzled tiles of 128 rows.

use h3run_plan::NVFP4_TILE;

/// Where the scale of a row's `block` lies among the stored scales of a matrix that has `blocks` in each row.
fn stored_index(row: usize, block: usize, blocks: usize) -> usize {
    row / 128 * 128 * blocks + block / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4
}

/// The scales of one row.
pub fn row_of(stored: &[f32], row: usize, blocks: usize) -> impl Iterator<Item = f32> {
    (0..blocks).map(move |block| stored[stored_index(row, block, blocks)])
}

/// Rearranges plain rows into whole tiles, which are padded with zeros.
pub fn to_tiles(rows: &[f32], blocks: usize) -> Vec<f32> {
    let mut stored = vec![0.0; rows.len().next_multiple_of(NVFP4_TILE[0] as usize * blocks)];
    for (index, &scale) in rows.iter().enumerate() {
        stored[stored_index(index / blocks, index % blocks, blocks)] = scale;
    }
    stored
}
