//! Sol-Attn: block-sparse attention that needs no training. Tiles are consecutive runs of 64 rows.
//!
//! A tile of queries attends exactly to the tiles of keys whose mean scores stand out. Each other tile is not dropped,
//! but counts as if all its keys were its mean key.

use crate::{NO_ROW, Phase, Request, Sol, TILE_ROWS, Target, Variant};

/// The tiles that are exact whatever their scores, apart from each tile's two neighbours and itself.
#[derive(Clone, Copy, Debug)]
pub struct ForcedTiles {
    /// Every query attends exactly to this many leading tiles, which hold the text, the conditions and the audio.
    pub prefix: u32,
    /// The prefix's tiles from this one on hold the generated audio, and attend exactly to everything.
    pub first_audio: u32,
}

impl Sol {
    /// ComfyUI's defaults.
    pub const USUAL: Self = Self { tau: 1.3, min_rows: 12_288 };

    /// The settings, if any pass of this request uses Sol-Attn.
    pub fn used_by(variant: &Variant, target: Target, request: &Request) -> Option<Self> {
        let has_pass = request.schedule.shortcuts().exact_passes < request.schedule.own_passes().end;
        // A draft uses it if the full size does, however short its own sequence is.
        let rows_saved = if let Phase::Draft { rows_saved } = request.schedule.phase() { rows_saved } else { 0 };
        target.sol.filter(|sol| variant.sparsity.is_none() && request.rows() + rows_saved >= sol.min_rows && has_pass)
    }

    /// The share of all pairs of tiles that is expected to be kept. The real share depends on the data. This takes the
    /// scores to be normally distributed, which gives the shares that ComfyUI reports.
    pub fn expected_share(self, request: &Request) -> f64 {
        let (tau, ForcedTiles { prefix, first_audio }) = (f64::from(self.tau), ForcedTiles::of(request));
        // A logistic fit to the normal distribution's upper tail, good to 2e-4.
        let above = 1.0 / (1.0 + (1.5976 * tau + 0.070_566 * tau.powi(3)).exp());
        let left_after = |tiles: u32| (1.0 - f64::from(tiles) / f64::from(request.rows().div_ceil(TILE_ROWS))).max(0.0);
        1.0 - (1.0 - above) * left_after(prefix + 3) * left_after(prefix - first_audio)
    }

    /// The table of [`Pattern::rows_of_tile`](crate::Pattern::rows_of_tile) for a sequence of `rows` rows.
    pub fn rows_of_tile(rows: u32) -> Vec<i32> {
        (0..rows.next_multiple_of(TILE_ROWS)).map(|row| if row < rows { row as i32 } else { NO_ROW }).collect()
    }
}

impl ForcedTiles {
    pub fn of(request: &Request) -> Self {
        let audio = request.audio_range();
        Self { prefix: audio.end.div_ceil(TILE_ROWS), first_audio: audio.start / TILE_ROWS }
    }
}
