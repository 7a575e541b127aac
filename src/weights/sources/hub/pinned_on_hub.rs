//! A large file of a Hub repository that is known by its hash, whatever the server says of it.

use super::download;
use super::names::{Etag, RepoPath};
use super::progress::DownloadProgress;
use super::repo::Repo;
use super::settings::Settings;
use super::wait::never_stop;
use crate::error::{Error, Result};
use std::path::PathBuf;

pub struct PinnedOnHub<'a> {
    pub id: &'a str,
    pub file: &'a str,
    pub sha256: &'a str,
}

impl PinnedOnHub<'_> {
    /// Its path, if it is in the cache. This needs no network.
    pub fn cached(&self, settings: &Settings) -> Option<PathBuf> {
        let repo = Repo::open(self.id, Settings { offline: true, ..settings.clone() }).ok()?;
        let path = repo.folder().join(self.file);
        // A blob is named after the hash that it was checked against. A cache without links keeps no such record.
        let has_hash = path.read_link().map_or(true, |blob| blob.ends_with(self.sha256));
        (path.is_file() && has_hash).then_some(path)
    }

    /// Returns its path in the cache, where it is put only if its hash is right. The caller adds the remedy to an error.
    pub fn fetch(&self, settings: &Settings) -> Result<PathBuf> {
        if let Some(path) = self.cached(settings) {
            return Ok(path);
        }
        let (repo, file) = (Repo::open(self.id, settings.clone())?, RepoPath::parse(self.file)?);
        let (path, page) = (repo.folder().join(self.file), repo.client.model_page());
        if repo.snapshot.has(&file) {
            return Err(Error::bad_file(&path, format!("it does not have the SHA-256 {}", self.sha256)));
        }
        let Some(mut remote) = repo.describe(&file, &never_stop())? else {
            return Err(Error::bad_input(format!("{page} has no file {file}")));
        };
        if remote.etag.sha256_hex().is_some_and(|listed| listed != self.sha256) {
            return Err(Error::failed(format!("{file} at {page} does not have the SHA-256 {}", self.sha256)));
        }
        // A mirror may give no hash at all, so the download is checked against the known one.
        remote.etag = Etag::parse(self.sha256).expect("a hash is a valid tag");
        let needed_bytes = download::remaining_bytes(&repo.snapshot, &remote);
        repo.snapshot.check_space(needed_bytes)?;
        let progress = DownloadProgress::begin(needed_bytes, repo.folder(), &page);
        download::run(&repo.client, &repo.snapshot, &remote, &progress, &never_stop())?;
        Ok(path)
    }
}
