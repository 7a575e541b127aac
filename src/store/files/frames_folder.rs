//! The folder of `--save-frames`. It gets its name only when it is whole, and replaces nothing but h3run's own frames.

use super::hidden::{abandoned_files, create_locked_folder};
use super::name::OutputName;
use super::paths::last_name;
use super::pending::inherit_permissions;
use super::seal;
use crate::error::Result;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

const ENDING: &str = ".frames";

/// A folder of frames that is being written. If it is dropped before [`Self::commit`], it leaves nothing.
pub struct PendingFrames {
    hidden: TempDir,
    _lock: File,
    name: OutputName,
}

impl PendingFrames {
    /// Makes the hidden folder, and removes the unfinished frames that killed runs have left beside it.
    pub fn begin(name: OutputName) -> Result<Self> {
        replaceable_frames(&name)?;
        for (path, _lock) in abandoned_files(name.folder(), ENDING) {
            _ = fs::remove_dir_all(path);
        }
        let created = fs::create_dir_all(name.folder()).and_then(|()| create_locked_folder(name.folder(), ENDING));
        let (hidden, _lock) = created.map_err(|error| name.unwritable(error))?;
        inherit_permissions(hidden.path(), name.naming.path());
        Ok(Self { hidden, _lock, name })
    }

    /// Gives `write` the path that a file of the folder has for now, and names the folder in its failure.
    pub fn attempt<R>(&self, file: impl AsRef<Path>, write: impl FnOnce(&Path) -> io::Result<R>) -> Result<R> {
        write(&self.hidden.path().join(file)).map_err(|error| self.name.naming.failure(error))
    }

    pub fn commit(mut self) -> Result {
        for old in replaceable_frames(&self.name)? {
            self.attempt(last_name(&old), |new| {
                inherit_permissions(new, &old);
                fs::remove_file(&old)
            })?;
        }
        // A rename replaces only an empty folder, so a file that has come since the check is safe too.
        self.attempt("", |hidden| fs::rename(hidden, self.name.naming.path()))?;
        self.hidden.disable_cleanup(true);
        Ok(())
    }
}

/// The files in a folder of frames. It is an error if h3run cannot show that it made them all.
pub fn replaceable_frames(name: &OutputName) -> Result<Vec<PathBuf>> {
    let refuse = |problem: String| name.refusal(problem).remedy("name a new or an empty folder");
    let listed = name.naming.path().read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let paths: Vec<PathBuf> = match listed {
        Ok(paths) => paths,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(refuse(format!("it cannot be read ({})", error.kind()))),
    };
    match paths.iter().find(|path| !seal::is_intact(path).unwrap_or(false)) {
        Some(other) => Err(refuse(format!(
            "something else is there: {} has been edited, or is not from this h3run",
            last_name(other)
        ))),
        None => Ok(paths),
    }
}
