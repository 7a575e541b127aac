//! The checks that every kind of input file goes through.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use crate::error::{Error, Result};

/// The limit for a picture, or for a frame of a clip. It admits a phone's photos of 108 megapixels.
const PIXELS_MAX: u64 = 120_000_000;

/// Opens an ordinary file. A pipe is refused, because each input is read more than once.
pub fn open_file(path: &Path) -> Result<File> {
    if !path.metadata().map_err(|cause| Error::unreadable(path, cause))?.is_file() {
        return Err(Error::bad_file(path, "it is a folder, pipe or device").remedy("name an ordinary file"));
    }
    File::open(path).map_err(|cause| Error::unreadable(path, cause))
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

/// What a picture's decoder gives, before [`damaged`] names the file.
pub type Decoded<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Gives the file to a decoder, and names it in any error.
pub fn decode<T>(path: &Path, decoder: impl FnOnce(BufReader<File>) -> Decoded<T>) -> Result<T> {
    decoder(BufReader::new(open_file(path)?)).map_err(|cause| damaged(path, cause))
}

pub fn damaged(path: &Path, cause: impl Display) -> Error {
    let cause = cause.to_string();
    Error::bad_file(path, format!("it cannot be decoded ({})", cause.trim()))
        .remedy("copy it again, or export it as PNG, JPEG or WebP")
}

/// The first `byte_count` bytes, or all of a shorter file.
pub fn read_start(path: &Path, byte_count: u64) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    open_file(path)?.take(byte_count).read_to_end(&mut start).map_err(|cause| Error::unreadable(path, cause))?;
    Ok(start)
}
