//! What the fuzz targets share. A target may get any error from a parser, and must get no panic and no hang.
//!
//! To add one, export its parser from `h3run::for_fuzzing`, put a file in `fuzz_targets/`, and list it in `Cargo.toml`.
//! `words.dict` holds the words of the formats, which the fuzzer would take long to guess.

use std::io::Write;
use tempfile::NamedTempFile;

/// A temporary file with these bytes, for the parsers that read from a path.
pub fn file_with(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}
