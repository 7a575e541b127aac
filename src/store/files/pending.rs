//! A file that appears under its name only when it is whole. If it is dropped before that, it leaves nothing.

use super::hidden::{abandoned_files, create_locked};
use super::name::{Naming, OutputName, numbered_video};
use super::paths::is_taken;
use crate::error::{Error, Result};
use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const PART_ENDING: &str = ".part";

pub struct PendingFile {
    file: NamedTempFile,
    name: Naming,
}

impl OutputName {
    /// Begins the file. This makes any missing folder, and removes the unfinished files of killed runs from it.
    pub fn begin(self) -> Result<PendingFile> {
        let folder = self.folder();
        for (path, _lock) in abandoned_files(folder, PART_ENDING) {
            _ = std::fs::remove_file(path);
        }
        match std::fs::create_dir_all(folder).and_then(|()| create_locked(folder, PART_ENDING)) {
            Ok(file) => Ok(PendingFile::new(file, self.naming)),
            Err(error) => Err(self.unwritable(error)),
        }
    }
}

impl PendingFile {
    fn new(file: NamedTempFile, name: Naming) -> Self {
        // The replacement of a private file is private while it is being written too.
        if let Naming::Replace(path) = &name {
            inherit_permissions(file.path(), path);
        }
        Self { file, name }
    }

    /// Begins a file that no flag names, in a folder that has already been written to.
    pub fn of_own(path: &Path) -> Result<Self> {
        let name = Naming::Replace(path.into());
        Ok(Self::new(create_locked(name.folder(), PART_ENDING).map_err(|error| name.failure(error))?, name))
    }

    pub fn folder(&self) -> &Path {
        self.name.folder()
    }

    /// Runs `write`, and names this file in its failure.
    pub fn attempt<R>(&self, write: impl FnOnce(&File) -> io::Result<R>) -> Result<R> {
        write(self.file.as_file()).map_err(|error| self.name.failure(error))
    }

    pub fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    pub fn commit(self) -> Result<PathBuf> {
        self.commit_after(|_| Ok(()))
    }

    /// Commits the file, and first tells `announce` its name. If another process takes that name, the next is
    /// announced.
    pub fn commit_after(self, mut announce: impl FnMut(&Path) -> Result) -> Result<PathBuf> {
        self.attempt(File::sync_all)?;
        let Self { mut file, name } = self;
        let (folder, first) = match &name {
            Naming::Replace(path) => {
                announce(path)?;
                inherit_permissions(file.path(), path);
                return file.persist(path).map(|_| path.clone()).map_err(|e| name.failure(e.error));
            }
            Naming::New(path) => {
                announce(path)?;
                return file.persist_noclobber(path).map(|_| path.clone()).map_err(|e| name.failure(e.error));
            }
            Naming::NextIn { folder, first } => (folder, *first),
        };
        for path in (first..).map(|number| numbered_video(folder, number)).filter(|path| !is_taken(path)) {
            announce(&path)?;
            match file.persist_noclobber(&path) {
                Ok(_) => return Ok(path),
                Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => file = taken.file,
                Err(other) => return Err(name.failure(other.error)),
            }
        }
        unreachable!("some number is free")
    }
}

impl Naming {
    pub fn failure(&self, error: io::Error) -> Error {
        if error.kind() == ErrorKind::AlreadyExists {
            let error = Error::bad_file(self.path(), "another file took this name during the run");
            return error.remedy("run the command again");
        }
        Error::failed("writing failed")
            .at(self.path().display())
            .caused_by(error)
            .remedy("free some space or choose another place")
    }
}

/// Gives `new` the permissions of the file that it replaces, if there is one, and its owner and group where this user
/// may. Failure is ignored, since some file systems have none of these.
pub fn inherit_permissions(new: &Path, replaced: &Path) {
    let Ok(old) = replaced.metadata() else { return };
    _ = chown(new, None, Some(old.gid()));
    _ = std::fs::set_permissions(new, Permissions::from_mode(old.mode() & 0o7777));
    _ = chown(new, Some(old.uid()), None);
}
