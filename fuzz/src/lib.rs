//! What the fuzz targets share. A target may get any error from a parser, and must get no panic and no hang.
//!
//! To add one, export its parser from `h3run::for_fuzzing`, put a file in `fuzz_targets/`, and list it in `Cargo.toml`.
//! `words.dict` holds the words of the formats, which the fuzzer would take long to guess.

use h3run::for_fuzzing::Header;
use std::io::Write;
use tempfile::NamedTempFile;

/// A temporary file with these bytes, for the parsers that read from a path.
pub fn file_with(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Reads `bytes` as a weight file. A header that is accepted must describe only bytes that the file has, and each tensor
/// that decodes to floats must have the shape that it gives. In GGUF, every tensor must decode.
pub fn check_weight_file(bytes: &[u8]) {
    let file = file_with(bytes);
    let Ok(header) = Header::read(file.path()) else { return };
    for name in header.names() {
        let (info, offset_bytes) = header.find(&name).unwrap();
        let data = header.large_bytes(&name).unwrap();
        assert_eq!(data, bytes[offset_bytes as usize..][..data.len()]);
        match header.floats(&name) {
            Ok(floats) => assert_eq!(floats.len(), info.shape.iter().product::<usize>()),
            Err(error) => assert!(!header.is_gguf(), "{error}"),
        }
    }
}
