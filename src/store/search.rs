//! Finds a file again that tags or saved latents name without its folders.

use super::files::{FileId, or_here};
use super::fingerprint::{FileRecord, Stamps};
use std::collections::{HashSet, VecDeque};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// These limits keep a search that starts in the home folder to a second or two.
const DEPTH_MAX: usize = 8;
const ENTRIES_MAX: usize = 200_000;

/// The files and folders of this name in `folders` and below them, the nearest first. Hidden folders are left out.
pub fn paths_named(name: &OsStr, folders: &[&Path]) -> impl Iterator<Item = PathBuf> + use<> {
    let name = name.to_owned();
    let mut queue = VecDeque::from_iter(folders.iter().map(|&folder| (folder.to_owned(), 0)));
    let (mut seen, mut entries_left) = (HashSet::new(), ENTRIES_MAX);
    std::iter::from_fn(move || {
        while let Some((folder, depth)) = queue.pop_front() {
            // A link may lead to a folder that has been searched already.
            if !FileId::of(or_here(&folder)).is_some_and(|id| seen.insert(id)) {
                continue;
            }
            if depth < DEPTH_MAX {
                queue.extend(subfolders(&folder, &mut entries_left).into_iter().map(|path| (path, depth + 1)));
            }
            if folder.join(&name).exists() {
                return Some(folder.join(&name));
            }
        }
        None
    })
}

/// A folder's subfolders, sorted. Every link counts, since it may lead to a folder.
fn subfolders(folder: &Path, entries_left: &mut usize) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in or_here(folder).read_dir().into_iter().flatten().flatten().take(*entries_left) {
        *entries_left -= 1;
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !is_hidden && entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_symlink()) {
            paths.push(folder.join(entry.file_name()));
        }
    }
    paths.sort();
    paths
}

impl FileRecord {
    /// Whether `path` is the file that this describes, by its size and its hash.
    pub fn is_at(&self, path: &Path, stamps: &Stamps) -> bool {
        let has_size = path.metadata().is_ok_and(|found| found.is_file() && found.len() == self.bytes);
        has_size && stamps.record(path).is_ok_and(|found| self.matches(&found))
    }

    /// The nearest such file of its name, in `folders` or below them.
    pub fn find(&self, folders: &[&Path], stamps: &Stamps) -> Option<PathBuf> {
        paths_named(Path::new(&self.name).file_name()?, folders).find(|path| self.is_at(path, stamps))
    }
}
