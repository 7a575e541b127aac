//! A file that appears under its name only when it is whole. Dropped before that, it leaves nothing.

use crate::error::{Error, Result};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Endings that mean a file, so that taking them for a folder would change the request.
const OTHER_FORMATS: [&str; 9] = ["avi", "gif", "m4v", "mkv", "mov", "png", "wav", "webm", "webp"];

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
        let folder = Path::new(".").join(folder);
        let mut builder = tempfile::Builder::new();
        builder.prefix(".h3run-").suffix(".part").permissions(Permissions::from_mode(0o666));
        match std::fs::create_dir_all(&folder).and_then(|()| builder.tempfile_in(&folder)) {
            Ok(file) => Ok(Self { file, name }),
            Err(error) => {
                Err(refusal(flag, given, &format!("cannot write there ({}); choose another place", error.kind())))
            }
        }
    }

    /// Whether both would be put under the same name.
    pub fn collides_with(&self, other: &Self) -> bool {
        let place = |pending: &Self| match &pending.name {
            Name::Replace(path) => Some(pending.file.path().parent()?.canonicalize().ok()?.join(path.file_name()?)),
            Name::NextIn(_) => None,
        };
        place(self).is_some_and(|path| Some(path) == place(other))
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
    fn failure(&self, error: io::Error) -> Error {
        let (Self::Replace(path) | Self::NextIn(path)) = self;
        Error::Failed(format!("{}: writing failed: {error}; free some space or choose another place", path.display()))
    }
}

fn refusal(flag: &str, path: &Path, problem: &str) -> Error {
    Error::BadInput(format!("{flag} {}: {problem}", path.display()))
}
