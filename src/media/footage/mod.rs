//! Reads the user's pictures, clips and sounds. Sizes are `[width, height]`.

mod clip;
mod ffmpeg;
mod picture;
mod resize;
mod sound;
#[cfg(test)]
mod tests;
mod timing;

use std::fs::File;
use std::path::Path;

pub use clip::Clip;
pub use picture::Picture;
pub use resize::Filter;
pub use sound::read_sound;

use crate::error::{Error, Result};

/// The most that a picture, or a frame of a clip, may have. Photos of 108 megapixels pass.
pub const PIXELS_MAX: u64 = 120_000_000;
const FRAMES_PER_SECOND: f64 = h3run_plan::FRAMES_PER_SECOND as f64;

/// Refuses pipes too: each input is read more than once.
fn open_file(path: &Path) -> Result<File> {
    let unreadable = |cause| Error::bad_file(path, format!("cannot be read: {cause}. Check the path and permissions"));
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::bad_file(path, "is a folder, pipe or device. Name an ordinary file"));
    }
    File::open(path).map_err(unreadable)
}

fn check_size(path: &Path, [width, height]: [u32; 2]) -> Result {
    let megapixels_max = PIXELS_MAX / 1_000_000;
    let problem = match u64::from(width) * u64::from(height) {
        1..=PIXELS_MAX => return Ok(()),
        0 => "states no width or height, so it is probably damaged. Export it again".to_owned(),
        _ => format!("is {width}x{height}, past the limit of {megapixels_max} megapixels. Scale it down"),
    };
    Err(Error::bad_file(path, problem))
}
