//! One commit of a repository, and fetching its files.

use super::cache::Snapshot;
use super::client::{Client, Lookup, RemoteFile};
use super::download;
use super::names::{Commit, Id, RepoPath};
use super::progress::DownloadProgress;
use super::settings::Settings;
use super::wait::never_stop;
use crate::error::{Error, Result};
use crate::events::{WeightsEvent, emit};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

/// One commit of a model repository.
pub struct Repo {
    id: Id,
    pub(super) client: Client,
    pub(super) snapshot: Snapshot,
    /// The commit's files, once the server has been asked. Some servers do not list them.
    listing: OnceLock<Option<Vec<String>>>,
    /// During a refresh, the old commit, which other runs keep using until the refresh is finished.
    replaced_commit: Option<Commit>,
}

impl Repo {
    /// Opens a repository and pins it to one commit. A revision that the cache already knows needs no network at all.
    pub fn open(id: &str, settings: Settings) -> Result<Self> {
        let id = Id::parse(id)?;
        let Some(snapshot) = Snapshot::find(&settings.cache, &id) else {
            let repo = Self::at_newest_commit(id, &settings)?;
            repo.snapshot.write_ref(&repo.id)?;
            return Ok(repo);
        };
        let client = Client::new(&id, &settings)?;
        Ok(Self { id, client, snapshot, listing: OnceLock::new(), replaced_commit: None })
    }

    /// Opens the commit to which the revision points on the Hub now. The cache keeps the old commit as that revision
    /// until [`Self::finish_refresh`], so that a refresh which fails changes nothing for other runs.
    pub fn begin_refresh(id: &str, settings: Settings) -> Result<Self> {
        if settings.offline {
            return Err(
                Error::bad_input("--refresh needs the Hub, and offline mode is on").remedy("unset HF_HUB_OFFLINE")
            );
        }
        let Some(old) = Snapshot::find(&settings.cache, &Id::parse(id)?) else { return Self::open(id, settings) };
        let repo = Self::at_newest_commit(Id::parse(id)?, &settings)?;
        // Unchanged files are linked into the new snapshot at once, because a run chooses its layout and its files by
        // what is cached.
        for file in old.files().iter().filter(|file| !repo.snapshot.has(file)) {
            let remote = repo.describe(file, &never_stop())?;
            if let Some(remote) = remote.filter(|remote| download::is_finished(&repo.snapshot, remote)) {
                repo.snapshot.link(file, &remote.etag)?;
            }
        }
        Ok(Self { replaced_commit: Some(old.commit), ..repo })
    }

    pub fn finish_refresh(&self) -> Result {
        let Some(old_commit) = self.replaced_commit.as_ref().map(Commit::as_str) else { return Ok(()) };
        self.snapshot.write_ref(&self.id)?;
        emit(WeightsEvent::Refreshed { id: &self.id(), old_commit, new_commit: self.snapshot.commit.as_str() });
        Ok(())
    }

    fn at_newest_commit(id: Id, settings: &Settings) -> Result<Self> {
        let client = Client::new(&id, settings)?;
        let revision = client.revision(id.revision.as_str(), &never_stop())?;
        let snapshot = Snapshot::create(&settings.cache, &id, revision.commit)?;
        Ok(Self { id, client, snapshot, listing: revision.files.into(), replaced_commit: None })
    }

    /// The id as owner/name, followed by @revision unless the revision is main.
    pub fn id(&self) -> String {
        self.id.to_string()
    }

    /// Whether `id` is a way of writing this repository and revision.
    pub fn is_named(&self, id: &str) -> bool {
        Id::parse(id).is_ok_and(|id| id == self.id)
    }

    /// Whether the repository has a file. Nothing is fetched.
    pub fn offers(&self, file: &str) -> Result<bool> {
        let file = RepoPath::parse(file)?;
        Ok(self.snapshot.has(&file) || self.describe(&file, &never_stop())?.is_some())
    }

    /// The snapshot folder, in which fetched files appear under their repository paths.
    pub fn folder(&self) -> &Path {
        &self.snapshot.folder
    }

    /// Fetches a small file silently, unless it is cached. Returns `false` if the repository has no such file.
    pub fn fetch_if_exists(&self, file: &str) -> Result<bool> {
        let file = RepoPath::parse(file)?;
        if self.snapshot.has(&file) {
            return Ok(true);
        }
        let Some(remote) = self.describe(&file, &never_stop())? else { return Ok(false) };
        download::run(&self.client, &self.snapshot, &remote, &DownloadProgress::silent(), &never_stop())?;
        Ok(true)
    }

    /// Fetches those of `files` that are not cached, after checking the disk space and reporting their size. Returns
    /// `Error::interrupted()` soon after `stop` is set, and keeps the partial file.
    pub fn fetch(&self, files: &[String], stop: &AtomicBool) -> Result {
        let files = files.iter().map(|file| RepoPath::parse(file)).collect::<Result<BTreeSet<_>>>()?;
        let mut missing = Vec::new();
        for file in files.iter().filter(|file| !self.snapshot.has(file)) {
            missing.push(self.describe(file, stop)?.ok_or_else(|| {
                let page = self.client.model_page();
                Error::bad_input(format!("{page} has no file {file}"))
                    .remedy("check that --model-path names a complete model")
            })?);
        }

        // Files with equal contents share one blob.
        let remainders: BTreeMap<_, _> =
            missing.iter().map(|remote| (&remote.etag, download::remaining_bytes(&self.snapshot, remote))).collect();
        let needed_bytes = remainders.into_values().fold(0, u64::saturating_add);
        let mut progress = DownloadProgress::silent();
        if needed_bytes > 0 {
            self.snapshot.check_space(needed_bytes)?;
            progress = DownloadProgress::begin(needed_bytes, self.folder(), &self.client.model_page());
        }
        for remote in &missing {
            download::run(&self.client, &self.snapshot, remote, &progress, stop)?;
        }
        Ok(())
    }

    pub(super) fn describe(&self, file: &RepoPath, stop: &AtomicBool) -> Result<Option<RemoteFile>> {
        if self.snapshot.is_known_absent(file) {
            return Ok(None);
        }
        let is_surely_absent = match self.client.look_up(&self.snapshot.commit, file, stop)? {
            Lookup::Found(remote) => return Ok(Some(remote)),
            Lookup::Absent => true,
            // The cache's marker for an absent file is permanent and other tools trust it, so a bare 404 must be
            // confirmed by the commit's listing.
            Lookup::NotFound => {
                self.listing(stop)?.is_some_and(|files| !files.iter().any(|name| name == file.as_str()))
            }
        };
        if is_surely_absent {
            self.snapshot.remember_absent(file);
        }
        Ok(None)
    }

    fn listing(&self, stop: &AtomicBool) -> Result<Option<&[String]>> {
        if let Some(listing) = self.listing.get() {
            return Ok(listing.as_deref());
        }
        // The revision is first asked for by name, because a mirror may not know commit hashes.
        let mut revision = self.client.revision(self.id.revision.as_str(), stop)?;
        if revision.commit != self.snapshot.commit {
            revision = self.client.revision(self.snapshot.commit.as_str(), stop)?;
        }
        Ok(self.listing.get_or_init(|| revision.files).as_deref())
    }
}
