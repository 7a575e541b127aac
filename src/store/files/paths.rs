//! Which file a path leads to, however it is spelt and whatever links lie on the way.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Linux's own limit, which also ends a loop of links.
const LINKS_MAX: u32 = 40;

/// A file's identity, which is equal for all its names, hard links included.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
    /// The id of the file at `path`, if there is one.
    pub fn of(path: &Path) -> Option<Self> {
        path.metadata().ok().map(|found| Self { device: found.dev(), inode: found.ino() })
    }
}

/// The absolute path with no link in it. Unlike `canonicalize`, this also works for a file that has yet to be written,
/// and follows a link to such a file.
pub fn real_path(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(or_here(path)).unwrap_or_else(|_| path.into());
    let mut parts_left = Vec::from_iter(absolute.iter().rev().map(OsString::from));
    let (mut real, mut links) = (PathBuf::new(), 0);
    while let Some(part) = parts_left.pop() {
        if part == ".." {
            real.pop();
        } else if part != "." {
            real.push(part);
        }
        if links < LINKS_MAX
            && let Ok(target) = real.read_link()
        {
            links += 1;
            real.pop();
            parts_left.extend(target.iter().rev().map(OsString::from));
        }
    }
    real
}

/// The way from `folder` to `path`.
pub fn relative_path(path: &Path, folder: &Path) -> PathBuf {
    let (path, folder) = (real_path(path), real_path(folder));
    let shared = path.iter().zip(&folder).take_while(|(own, other)| own == other).count();
    let ways_up = folder.iter().skip(shared).map(|_| "..".as_ref());
    ways_up.chain(path.iter().skip(shared)).collect()
}

/// The name of a file without its folders. A video gets passed around, so its tags name files in this way.
pub fn last_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    or_here(path.parent().unwrap_or(path))
}

pub fn or_here(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

/// Whether anything has this name, even a link that leads nowhere.
pub fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_are_followed_to_files_that_do_not_exist_yet_and_a_loop_ends() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for (target, link) in [("./new/deep", "to-folder"), ("to-folder/../a.mp4", "to-file"), ("loop", "loop")] {
            symlink(target, root.join(link)).unwrap();
        }
        assert_eq!(real_path(&root.join("to-file")), root.join("new/a.mp4"));
        assert_eq!(real_path(&root.join("loop")), root.join("loop"));
        assert_eq!(relative_path(&root.join("to-file"), &root.join("out/b")), Path::new("../../new/a.mp4"));
    }
}
