//! A hash of all that a take's latents depend on.

use crate::error::{Error, Result};
use ring::digest::{Context, SHA256, digest};
use serde::Serialize;
use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A larger file would take too long to hash at every start.
const HASHED_BYTES_MAX: u64 = 32 << 20;

/// What goes into it is a part of the state's format: a change leaves users' state unused.
#[derive(Clone)]
pub struct Fingerprint(Context);

impl Fingerprint {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn with(mut self, value: impl Serialize) -> Self {
        self.0.update(serde_json::to_string(&[value]).expect("plain data is JSON").as_bytes());
        self
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

/// A stamp is a short text that changes when a file's contents do. Each file's is worked out only once.
#[derive(Default)]
pub struct Stamps(BTreeMap<PathBuf, String>);

impl Stamps {
    pub fn of(&mut self, path: &Path) -> Result<String> {
        if !self.0.contains_key(path) {
            let stamp = stamp(path).map_err(|error| Error::bad_file(path, "cannot read it").caused_by(error))?;
            self.0.insert(path.into(), stamp);
        }
        Ok(self.0[path].clone())
    }
}

/// The Hub's cache names a file after its hash, so one that is fetched again still counts as the same.
fn stamp(path: &Path) -> io::Result<String> {
    let (found, target) = (path.metadata()?, path.canonicalize()?);
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    Ok(if found.len() <= HASHED_BYTES_MAX {
        hex::encode(digest(&SHA256, &std::fs::read(path)?))
    } else if name.len() == 64 && hex::decode(&*name).is_ok() {
        name.into()
    } else {
        format!("{name} {} {}.{}", found.len(), found.mtime(), found.mtime_nsec())
    })
}
