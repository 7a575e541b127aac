//! A file that appears under its name only when it is whole. Dropped before that, it leaves nothing.

use crate::error::{Error, Result};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Endings that mean a file, so that taking them for a folder would change the request.
const OTHER_FORMATS: [&str; 9] = ["avi", "gif", "m4v", "mkv", "mov", "png", "wav", "webm", "webp"];

const PREFIX: &str = ".h3run-";
const PART_ENDING: &str = ".part";

enum Name {
    /// This path, whatever is there.
    Replace(PathBuf),
    /// The first unused number in this folder.
    NextIn(PathBuf),
}

pub struct PendingFile {
    file: NamedTempFile,
    name: Name,
}

impl PendingFile {
    /// For `--output`: an `.mp4` file or a folder.
    pub fn video(output: &Path) -> Result<Self> {
        let ending = output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_folder = output.is_dir() || output.as_os_str().as_encoded_bytes().ends_with(b"/");
        if !is_folder && ending == "mp4" {
            return Self::replacing("--output", output);
        }
        if !is_folder && (output.exists() || OTHER_FORMATS.contains(&ending.as_str())) {
            return Err(refusal(
                "--output",
                output,
                "h3run writes MP4; give a folder, or a file name that ends in .mp4",
            ));
        }
        Self::create("--output", output, output, Name::NextIn(output.into()))
    }

    pub fn replacing(flag: &str, path: &Path) -> Result<Self> {
        // A link is followed, so that its target is replaced and the link is kept.
        let target = if path.is_symlink() { path.canonicalize().unwrap_or(path.into()) } else { path.into() };
        let names_a_file = path.file_name().is_some() && !path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if !names_a_file || target.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(refusal(flag, path, "it is not an ordinary file; give the name of one"));
        }
        Self::create(flag, path, target.clone().parent().unwrap_or(Path::new("")), Name::Replace(target))
    }

    /// Makes the file now, so that a place which cannot be written is found before any long work.
    fn create(flag: &str, given: &Path, folder: &Path, name: Name) -> Result<Self> {
        let folder = or_here(folder);
        abandoned_files(folder, PART_ENDING).for_each(|(path, _lock)| _ = std::fs::remove_file(path));
        match std::fs::create_dir_all(folder).and_then(|()| create_locked(folder, PART_ENDING)) {
            Ok(file) => Ok(Self { file, name }),
            Err(error) => {
                Err(refusal(flag, given, &format!("cannot write there ({}); choose another place", error.kind())))
            }
        }
    }

    /// For a file that no flag names, in a folder that has been written to.
    pub fn of_own(path: &Path) -> Result<Self> {
        let name = Name::Replace(path.into());
        Ok(Self { file: create_locked(name.folder(), PART_ENDING).map_err(|error| name.failure(error))?, name })
    }

    pub fn folder(&self) -> &Path {
        self.name.folder()
    }

    /// The one spelling of its name, unless that is yet to be chosen.
    pub fn fixed_path(&self) -> Option<PathBuf> {
        let Name::Replace(path) = &self.name else { return None };
        Some(self.folder().canonicalize().ok()?.join(path.file_name()?))
    }

    /// Runs `write`, and names this file in its failure.
    pub fn attempt<R>(&self, write: impl FnOnce(&File) -> io::Result<R>) -> Result<R> {
        write(self.file.as_file()).map_err(|error| self.name.failure(error))
    }

    pub fn commit(self) -> Result<PathBuf> {
        self.attempt(File::sync_all)?;
        let Self { mut file, name } = self;
        let folder = match &name {
            Name::Replace(path) => return file.persist(path).map(|_| path.clone()).map_err(|e| name.failure(e.error)),
            Name::NextIn(folder) => folder,
        };
        let mut number = 1;
        loop {
            let path = folder.join(format!("h3run-{number:04}.mp4"));
            match file.persist_noclobber(&path) {
                Ok(_) => return Ok(path),
                Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => {
                    (file, number) = (taken.file, number + 1)
                }
                Err(other) => return Err(name.failure(other.error)),
            }
        }
    }
}

impl Name {
    fn folder(&self) -> &Path {
        match self {
            Self::Replace(path) => or_here(path.parent().unwrap_or(path)),
            Self::NextIn(folder) => or_here(folder),
        }
    }

    fn failure(&self, error: io::Error) -> Error {
        let (Self::Replace(path) | Self::NextIn(path)) = self;
        Error::failed(format!("{}: writing failed: {error}; free some space or choose another place", path.display()))
    }
}

fn refusal(flag: &str, path: &Path, problem: &str) -> Error {
    Error::bad_input(format!("{flag} {}: {problem}", path.display()))
}

fn or_here(folder: &Path) -> &Path {
    if folder.as_os_str().is_empty() { Path::new(".") } else { folder }
}

/// A hidden file that is removed when dropped. It is locked for as long as this process lives, which tells it from one
/// that a killed run has left.
pub fn create_locked(folder: &Path, ending: &str) -> io::Result<NamedTempFile> {
    loop {
        let file = tempfile::Builder::new()
            .prefix(PREFIX)
            .suffix(ending)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?;
        // Where locks are refused, no file is taken for abandoned either.
        _ = file.as_file().lock();
        // Another run may have removed it before it was locked.
        if file.as_file().metadata()?.nlink() > 0 {
            return Ok(file);
        }
    }
}

/// Those of [`create_locked`] whose process is gone, each locked.
pub fn abandoned_files(folder: &Path, ending: &str) -> impl Iterator<Item = (PathBuf, File)> {
    folder.read_dir().into_iter().flatten().flatten().filter_map(move |entry| {
        let is_ours = entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(ending));
        let file = File::open(Some(entry.path()).filter(|path| is_ours && path.is_file())?).ok()?;
        file.try_lock().ok().map(|()| (entry.path(), file))
    })
}
