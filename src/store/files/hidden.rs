//! The hidden files that a run keeps beside its outputs. Each is locked for as long as its process lives, which tells
//! it from one that a killed run has left.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::{Builder, NamedTempFile, TempDir};

const PREFIX: &str = ".h3run-";

/// Makes names that [`hidden_files`] finds.
pub fn builder(ending: &str) -> Builder<'static, '_> {
    let mut builder = Builder::new();
    builder.prefix(PREFIX).suffix(ending);
    builder
}

/// Creates and locks a hidden file, which is removed when it is dropped.
pub fn create_locked(folder: &Path, ending: &str) -> io::Result<NamedTempFile> {
    loop {
        let file = builder(ending).permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        if lock_new(file.as_file())? {
            return Ok(file);
        }
    }
}

/// Creates and locks a hidden folder. The lock lasts as long as the returned file.
pub fn create_locked_folder(parent: &Path, ending: &str) -> io::Result<(TempDir, File)> {
    loop {
        let folder = builder(ending).permissions(Permissions::from_mode(0o777)).tempdir_in(parent)?;
        match File::open(folder.path()) {
            Ok(lock) if lock_new(&lock)? => return Ok((folder, lock)),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
}

/// Locks a new file. Returns false if another run took it for abandoned, and removed it first.
fn lock_new(file: &File) -> io::Result<bool> {
    // On a file system without locks, other runs cannot lock it either, and so leave it alone.
    _ = file.lock();
    Ok(file.metadata()?.nlink() > 0)
}

/// The hidden files of every run, live or not. Links and pipes are left out, since h3run makes none.
pub fn hidden_files(folder: &Path, ending: &str) -> impl Iterator<Item = (PathBuf, File)> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(move |entry| {
        let is_ours = entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(ending));
        if !is_ours || !entry.file_type().is_ok_and(|kind| kind.is_file() || kind.is_dir()) {
            return None;
        }
        Some((entry.path(), File::open(entry.path()).ok()?))
    })
}

/// The hidden files whose process is gone. Each is returned locked.
pub fn abandoned_files(folder: &Path, ending: &str) -> impl Iterator<Item = (PathBuf, File)> {
    hidden_files(folder, ending).filter(|(_, file)| file.try_lock().is_ok())
}
