//! Helpers for local files: their names, listing weight files, and reading text.

use crate::error::{Error, Result};
use std::io::Read;
use std::path::{Path, PathBuf};

/// A file's name in lower case, for matching.
pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// The weight files in a folder and up to `depth` levels below it, sorted.
pub fn weight_files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    let files =
        paths.into_iter().filter(|path| !file_name(path).starts_with('.')).flat_map(|path| match path.extension() {
            _ if path.is_dir() => depth.checked_sub(1).map_or(Vec::new(), |depth| weight_files(&path, depth)),
            Some(ending) if ["safetensors", "sft", "gguf"].iter().any(|known| ending.eq_ignore_ascii_case(known)) => {
                vec![path]
            }
            _ => Vec::new(),
        });
    files.collect()
}

/// The error for a file that cannot be found.
pub fn missing_file(path: &Path) -> Error {
    match path.read_link() {
        Ok(target) => Error::bad_file(path, format!("it is a link to {}, which is missing", target.display()))
            .remedy("download it again"),
        Err(_) => Error::bad_file(path, "it is missing").remedy("check the name, or download it"),
    }
}

pub fn unreadable_file(path: &Path, cause: std::io::Error) -> Error {
    Error::bad_file(path, "cannot read it").caused_by(cause)
}

/// Reads a UTF-8 file, and drops any byte order mark.
pub fn read_text(path: &Path, bytes_max: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(bytes_max + 1).read_to_end(&mut bytes));
    if read.map_err(|error| unreadable_file(path, error))? as u64 > bytes_max {
        return Err(Error::bad_file(path, format!("it is larger than the limit of {}", h3run_plan::Bytes(bytes_max))));
    }
    // ASCII text saved as UTF-16 is also valid UTF-8, and only its zero bytes give it away.
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').into()),
        _ => Err(Error::bad_file(path, "it is not UTF-8 text").remedy("save it as UTF-8")),
    }
}
