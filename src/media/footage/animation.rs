//! An animated PNG or WebP. They are decoded here, since ffmpeg applies no profile, and most versions play no WebP.

use std::path::Path;

use super::checks::{Decoded, damaged, decode};
use super::picture::Picture;
use super::samples::{Levels, Samples};
use super::still::{Format, Still};
use super::truncation::cut_short;
use super::{png, webp};
use crate::error::Result;

/// Browsers take a delay of up to the first for one that was left out, and show the frame for the second.
const UNSET_DELAY_SECONDS_MAX: f64 = 0.0101;
const DEFAULT_DELAY_SECONDS: f64 = 0.1;

/// How long each frame is shown. `None` for a picture that does not move.
pub fn delays_seconds(still: &Still) -> Result<Option<Vec<f64>>> {
    let delays = match still.format {
        Format::Png => decode(still.path, png::delays_seconds)?.ok_or_else(|| cut_short(still.path))?,
        Format::WebP => decode(still.path, webp::delays_seconds)?,
        Format::Jpeg | Format::Heif(_) => Vec::new(),
    };
    if delays.len() < 2 {
        return Ok(None);
    }
    let shown = |seconds| if seconds > UNSET_DELAY_SECONDS_MAX { seconds } else { DEFAULT_DELAY_SECONDS };
    Ok(Some(delays.into_iter().map(shown).collect()))
}

/// The frames from number `first` on. Each earlier one is decoded too, since a frame is drawn on those before it.
pub fn frames(path: &Path, first: usize) -> Result<impl Iterator<Item = Result<Picture>>> {
    let still = Still::open(path)?;
    let (header, colours) = (still.header, still.colours()?);
    let mut draw_next: Box<dyn FnMut() -> Decoded<Levels>> = match still.format {
        Format::Png => Box::new(decode(path, png::player)?),
        _ => Box::new(decode(path, webp::player)?),
    };
    for _ in 0..first {
        draw_next().map_err(|cause| damaged(path, cause))?;
    }
    Ok(std::iter::repeat_with(move || {
        let levels = draw_next().map_err(|cause| damaged(path, cause))?;
        Ok(Samples { header, levels, colours: colours.clone() }.into())
    }))
}
