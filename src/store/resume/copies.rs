//! Copies the files of finished takes to their new names. One file's new name may be another's old one.

use crate::error::Result;
use crate::store::files::{OutputName, PendingFile, PendingFrames, inherit_permissions};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

/// A copy to be made of a file, or of a folder of frames. Both paths have their links resolved.
pub struct FileCopy {
    pub from: PathBuf,
    pub to: OutputName,
    pub target: PathBuf,
}

/// A copy that is whole, and has yet to get its name.
enum PendingCopy {
    File(PendingFile),
    Frames(PendingFrames),
}

/// Makes the copies in such an order that no file is replaced before it has been copied itself.
pub fn copy_all(mut copies: Vec<FileCopy>) -> Result {
    let mut sources: HashSet<PathBuf> = copies.iter().map(|copy| copy.from.clone()).collect();
    let mut pending = Vec::new();
    while !copies.is_empty() {
        // If every target is still needed, the names go round in a circle, and one copy has to wait for its name.
        let next = copies.iter().rposition(|copy| !sources.contains(&copy.target)).unwrap_or(0);
        let FileCopy { from, to, target } = copies.remove(next);
        pending.push((target, PendingCopy::begin(&from, to)?));
        sources.remove(&from);
        for (_, copy) in pending.extract_if(.., |(target, _)| !sources.contains(target)) {
            copy.commit()?;
        }
    }
    Ok(())
}

impl PendingCopy {
    fn begin(from: &Path, to: OutputName) -> Result<Self> {
        if from.is_dir() {
            let frames = PendingFrames::begin(to)?;
            frames.attempt("", |folder| {
                for entry in from.read_dir()? {
                    let name = entry?.file_name();
                    fs::copy(from.join(&name), folder.join(&name))?;
                }
                Ok(())
            })?;
            return Ok(Self::Frames(frames));
        }
        let copy = to.begin()?;
        inherit_permissions(copy.temporary_path(), from);
        copy.attempt(|mut file| io::copy(&mut File::open(from)?, &mut file))?;
        Ok(Self::File(copy))
    }

    fn commit(self) -> Result {
        match self {
            Self::File(file) => file.commit().map(drop),
            Self::Frames(frames) => frames.commit(),
        }
    }
}
