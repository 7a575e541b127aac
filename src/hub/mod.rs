//! Fetches files from the Hugging Face Hub into the cache that Python's `huggingface_hub` uses.

mod cache;
mod client;
mod download;
mod names;
mod progress;
mod settings;
#[cfg(test)]
mod tests;
mod wait;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicBool;

use indicatif::DecimalBytes;

use crate::error::{Error, Result};
use cache::Snapshot;
use client::{Client, RemoteFile};
use names::{Id, RepoPath};
use progress::Progress;
pub use settings::Settings;

static NEVER_STOP: AtomicBool = AtomicBool::new(false);

/// Whether text has the form owner/name, optionally followed by @revision.
pub fn is_id(text: &str) -> bool {
    Id::parse(text).is_ok()
}

/// One commit of a model repository.
pub struct Repo {
    client: Client,
    snapshot: Snapshot,
}

impl Repo {
    /// Fixes one commit. A revision that the cache already knows is used with no network at all.
    pub fn open(id: &str, settings: Settings) -> Result<Self> {
        let id = Id::parse(id)?;
        let client = Client::new(&id, &settings)?;
        let snapshot = match Snapshot::find(&settings.cache, &id) {
            Some(snapshot) => snapshot,
            None => Snapshot::create(&settings.cache, &id, client.commit(&NEVER_STOP)?)?,
        };
        Ok(Self { client, snapshot })
    }

    /// The snapshot folder, in which fetched files appear under their repository paths.
    pub fn folder(&self) -> &Path {
        &self.snapshot.folder
    }

    /// Makes a small file present, silently. `Ok(false)` if the repository has no such file.
    pub fn fetch_if_exists(&self, file: &str) -> Result<bool> {
        let file = RepoPath::parse(file)?;
        if self.snapshot.has(&file) {
            return Ok(true);
        }
        let Some(remote) = self.describe(&file, &NEVER_STOP)? else { return Ok(false) };
        download::run(&self.client, &self.snapshot, &remote, &mut Progress::silent(), &NEVER_STOP)?;
        Ok(true)
    }

    /// Makes all of these present, after checking the disk space and saying what it will fetch.
    /// Returns `Error::Interrupted` soon after `stop` is set, keeping the partial file.
    pub fn fetch(&self, files: &[String], stop: &AtomicBool) -> Result {
        let files = files.iter().map(|file| RepoPath::parse(file)).collect::<Result<BTreeSet<_>>>()?;
        let mut missing = Vec::new();
        for file in files.iter().filter(|file| !self.snapshot.has(file)) {
            missing.push(self.describe(file, stop)?.ok_or_else(|| {
                let page = self.client.model_page();
                Error::BadInput(format!("{page} has no file {file}; check that --model-path names a complete model"))
            })?);
        }

        // Files with equal contents share one blob.
        let remainders: BTreeMap<_, _> =
            missing.iter().map(|remote| (&remote.etag, download::remaining_bytes(&self.snapshot, remote))).collect();
        let needed_bytes = remainders.into_values().fold(0, u64::saturating_add);
        let mut progress = Progress::silent();
        if needed_bytes > 0 {
            self.snapshot.check_space(needed_bytes)?;
            crate::cli::say(format_args!(
                "Fetching {} to {}\nUse of the model is subject to its licence: see {}",
                DecimalBytes(needed_bytes),
                self.folder().display(),
                self.client.model_page()
            ));
            progress = Progress::new(needed_bytes);
        }
        missing.iter().try_for_each(|remote| download::run(&self.client, &self.snapshot, remote, &mut progress, stop))
    }

    fn describe(&self, file: &RepoPath, stop: &AtomicBool) -> Result<Option<RemoteFile>> {
        if self.snapshot.is_known_absent(file) {
            return Ok(None);
        }
        let remote = self.client.describe(&self.snapshot.commit, file, stop)?;
        if remote.is_none() {
            self.snapshot.remember_absent(file);
        }
        Ok(remote)
    }
}
