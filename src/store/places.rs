//! Remembers where a video's inputs and weights were, if that is outside the working folder.
//!
//! A video gets passed around, so its tags hold no folders. The paths stay on this machine, in h3run's cache, under the
//! folder that the video was written to. They are only hints, and whoever follows one checks what is there.

use super::files::real_path;
use super::fingerprint::Fingerprint;
use crate::runtime::cache;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

/// The folder in the cache that has a file for each path of this name.
fn list_for(video_folder: &Path, name: &OsStr) -> Option<PathBuf> {
    let key = Fingerprint::new().with((real_path(video_folder).as_os_str().as_bytes(), name.as_bytes())).finish();
    cache::path(&format!("places/{}", &key[..32]))
}

/// Notes a file that a video in `video_folder` is made from. Failure is ignored, since a flag can always name it.
pub fn note(video_folder: &Path, path: &Path) {
    let is_outside = path.components().any(|part| matches!(part, Component::RootDir | Component::ParentDir));
    if is_outside
        && path.exists()
        && let Some(list) = path.file_name().and_then(|name| list_for(video_folder, name))
        && let Ok(absolute) = std::path::absolute(path)
    {
        let bytes = absolute.as_os_str().as_bytes();
        _ = cache::write(&list.join(&Fingerprint::new().with(bytes).finish()[..32]), bytes);
    }
}

/// The files of this name that videos in `video_folder` were made from, and that still exist.
pub fn noted(video_folder: &Path, name: &OsStr) -> Vec<PathBuf> {
    let entries = list_for(video_folder, name).and_then(|list| list.read_dir().ok()).into_iter().flatten().flatten();
    let paths = entries.filter_map(|entry| std::fs::read(entry.path()).ok()).map(OsString::from_vec).map(PathBuf::from);
    let mut paths = Vec::from_iter(paths.filter(|path| path.exists()));
    paths.sort();
    paths
}
