//! The checks that every kind of input file goes through.

use std::fs::File;
use std::path::Path;

use crate::error::{Error, Result};

/// The limit for a picture, or for a frame of a clip. It admits a phone's photos of 108 megapixels.
const PIXELS_MAX: u64 = 120_000_000;

/// Opens an ordinary file. A pipe is refused, because each input is read more than once.
pub fn open_file(path: &Path) -> Result<File> {
    let unreadable =
        |cause| Error::bad_file(path, "it cannot be read").caused_by(cause).remedy("check the path and permissions");
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::bad_file(path, "it is a folder, pipe or device").remedy("name an ordinary file"));
    }
    File::open(path).map_err(unreadable)
}

pub fn check_size(path: &Path, [width, height]: [u32; 2]) -> Result {
    let megapixels_max = PIXELS_MAX / 1_000_000;
    let (problem, remedy) = match u64::from(width) * u64::from(height) {
        1..=PIXELS_MAX => return Ok(()),
        0 => ("it states no width or height, so it is probably damaged".to_owned(), "export it again"),
        _ => (format!("it is {width}x{height}, past the limit of {megapixels_max} megapixels"), "scale it down"),
    };
    Err(Error::bad_file(path, problem).remedy(remedy))
}
