//! The upscaler's tables, which depend on both of its canvases.

use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::latents::LatentLayout;
use h3run_plan::{Input, LATENT_PIXELS, UpscalerTable};

pub fn upscaler_tables(channels: u32, from: [u32; 2], to: [u32; 2]) -> Inputs {
    let [cells_from_rows, large] = [from, to].map(|canvas| LatentLayout::of_size(channels, 1, canvas).frame_indices());
    let mut rows_from_cells = vec![0; large.len()];
    for (in_cells, &in_rows) in (0u32..).zip(&large) {
        rows_from_cells[in_rows as usize] = in_cells;
    }

    let ([from_width, from_height], [width, height]) = (from.map(latents_in), to.map(latents_in));
    let (mut sources, mut shares) = (Vec::new(), Vec::new());
    for cell in 0..width * height {
        for (y, share_down) in neighbours(cell / width, from_height, height) {
            for (x, share_across) in neighbours(cell % width, from_width, width) {
                sources.push(y * from_width + x);
                shares.push(share_down * share_across);
            }
        }
    }
    let tables = [
        (UpscalerTable::CellsFromRows, bytes_of(cells_from_rows)),
        (UpscalerTable::ResizeSources, bytes_of(sources)),
        (UpscalerTable::ResizeShares, bytes_of(shares)),
        (UpscalerTable::RowsFromCells, bytes_of(rows_from_cells)),
    ];
    tables.into_iter().map(|(table, bytes)| (Input::Upscaler(table), bytes)).collect()
}

fn latents_in(pixels: u32) -> u32 {
    pixels / LATENT_PIXELS
}

/// The two of `from` cells between which cell `index` of `to` lies, each with its weight. Centres are at half pixels.
fn neighbours(index: u32, from: u32, to: u32) -> [(u32, f32); 2] {
    let position = ((index as f32 + 0.5) * (from as f32 / to as f32) - 0.5).max(0.0);
    [(position as u32, 1.0 - position.fract()), ((position as u32 + 1).min(from - 1), position.fract())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubling_weighs_the_nearer_cell_by_three_quarters_and_holds_the_edges() {
        let expected = [[(0, 1.0), (1, 0.0)], [(0, 0.75), (1, 0.25)], [(0, 0.25), (1, 0.75)], [(1, 0.75), (1, 0.25)]];
        assert_eq!([0, 1, 2, 3].map(|index| neighbours(index, 2, 4)), expected);
    }
}
