//! Brings one file into the cache: resumes it, checks it, and moves it into place.
//!
//! The file is kept out of the page cache throughout. On a Spark the GPU allocates from the same memory, and a large
//! allocation can fail when the page cache has filled it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::iter;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use ring::digest;
use rustix::fs::{Advice, fadvise};

use super::cache::{self, Snapshot, disk_error};
use super::client::{Client, RemoteFile};
use super::names::GIT_FILE_BYTES_MAX;
use super::progress::DownloadProgress;
use super::transport::Failure;
use super::wait::{self, Background};
use crate::error::{Error, Result};

/// How often a transfer is tried again. Only consecutive attempts that gain no bytes count, so a long download survives
/// any number of breaks.
const TRANSFER_RETRIES: u32 = 6;
const CHUNK_BYTES: usize = 128 << 10;
/// How much is written or hashed before its pages are dropped. An SSD syncs this in a few milliseconds.
const CACHED_BYTES_MAX: usize = 16 << 20;

pub fn remaining_bytes(snapshot: &Snapshot, remote: &RemoteFile) -> u64 {
    if is_finished(snapshot, remote) {
        return 0;
    }
    let held_bytes = length_bytes(&snapshot.partial_blob(&remote.etag)).unwrap_or(0);
    remote.size_bytes.checked_sub(held_bytes).unwrap_or(remote.size_bytes)
}

pub fn is_finished(snapshot: &Snapshot, remote: &RemoteFile) -> bool {
    length_bytes(&snapshot.blob(&remote.etag)).is_ok_and(|bytes| bytes == remote.size_bytes)
}

fn length_bytes(path: &Path) -> io::Result<u64> {
    Ok(fs::metadata(path)?.len())
}

pub fn run(
    client: &Client,
    snapshot: &Snapshot,
    remote: &RemoteFile,
    progress: &DownloadProgress,
    stop: &AtomicBool,
) -> Result {
    let _lock = snapshot.lock(&remote.etag, stop)?;
    if !snapshot.has(&remote.path) && !is_finished(snapshot, remote) {
        let partial = PartialFile::open(snapshot.partial_blob(&remote.etag), remote, stop)?;
        partial.complete(client, progress)?;
        // The damage may be in the bytes that an earlier run left, so it is worth starting once more from the
        // beginning.
        if !partial.is_intact()? {
            partial.discard()?;
            progress.extend(remote.size_bytes);
            partial.complete(client, progress)?;
            if !partial.is_intact()? {
                partial.discard()?;
                let problem = format!("{} arrived twice with the wrong length or SHA-256", remote.path);
                return Err(Error::failed(problem).remedy("check HF_ENDPOINT and any proxy"));
            }
        }
        // Without the sync, a power cut could leave unwritten bytes under the final name.
        partial.file.sync_all().map_err(disk_error(&partial.path))?;
        fs::rename(&partial.path, snapshot.blob(&remote.etag)).map_err(disk_error(&partial.path))?;
    }
    snapshot.link(&remote.path, &remote.etag)
}

struct PartialFile<'a> {
    path: PathBuf,
    file: File,
    remote: &'a RemoteFile,
    stop: &'a AtomicBool,
}

impl<'a> PartialFile<'a> {
    fn open(path: PathBuf, remote: &'a RemoteFile, stop: &'a AtomicBool) -> Result<Self> {
        let file = cache::open_for_writing(&path).map_err(disk_error(&path))?;
        Ok(Self { path, file, remote, stop })
    }

    fn held_bytes(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(disk_error(&self.path))?.len())
    }

    fn discard(&self) -> Result {
        self.file.set_len(0).map_err(disk_error(&self.path))
    }

    /// Drops the file's pages from the page cache: those of its `first_bytes`, or all of them for `None`.
    fn drop_pages(&self, first_bytes: Option<NonZeroU64>) -> Result {
        // The kernel drops only pages that are already on the disk.
        self.file.sync_data().map_err(disk_error(&self.path))?;
        // Some file systems refuse the advice, which does no harm to the download.
        _ = fadvise(&self.file, 0, first_bytes, Advice::DontNeed);
        Ok(())
    }

    fn complete(&self, client: &Client, progress: &DownloadProgress) -> Result {
        while self.held_bytes()? < self.remote.size_bytes {
            let held_bytes = self.held_bytes()?;
            // A transfer that broke off may have left pages behind.
            self.drop_pages(None)?;
            client.retry(TRANSFER_RETRIES, self.stop, || match self.transfer(client, held_bytes, progress) {
                Ok(()) | Err(Failure::Transient(_)) if self.held_bytes()? > held_bytes => Ok(()),
                Ok(()) => Err(Failure::Transient(format!("{} ended early", self.remote.path))),
                failure => failure,
            })?;
        }
        Ok(())
    }

    /// Requests the rest of the file, and writes the response at the offset where it really starts. That is zero if the
    /// server ignores ranges.
    fn transfer(&self, client: &Client, mut held_bytes: u64, progress: &DownloadProgress) -> Result<(), Failure> {
        let (mut offset, body) = client.get(self.remote, held_bytes, self.stop)?;
        // Reading stops one byte past the expected size. That is enough to fail the length check, and keeps an endless
        // body from filling the disk.
        let chunks =
            Background::start(chunks(body.into_reader().take((self.remote.size_bytes - offset).saturating_add(1))))?;
        let mut cached_bytes = 0;
        while let Some(chunk) = chunks.next(self.stop)? {
            let chunk =
                chunk.map_err(|error| Failure::Transient(format!("{} broke off ({error})", self.remote.path)))?;
            self.file.write_all_at(&chunk, offset).map_err(disk_error(&self.path))?;
            offset += chunk.len() as u64;
            progress.advance(offset.saturating_sub(held_bytes));
            held_bytes = held_bytes.max(offset);
            cached_bytes += chunk.len();
            if cached_bytes >= CACHED_BYTES_MAX {
                self.drop_pages(None)?;
                cached_bytes = 0;
            }
        }
        Ok(())
    }

    /// Hashes the file rather than the stream, to cover what earlier runs wrote.
    fn is_intact(&self) -> Result<bool> {
        if self.held_bytes()? != self.remote.size_bytes {
            return Ok(false);
        }
        let Some(expected_hex) = self.remote.etag.sha256_hex() else { return Ok(true) };
        let mut hashes = vec![digest::Context::new(&digest::SHA256)];
        if self.remote.size_bytes <= GIT_FILE_BYTES_MAX {
            // The ETag may be git's id for the file, which is the hash of this prefix and the contents.
            let mut object_id = digest::Context::new(&digest::SHA256);
            object_id.update(format!("blob {}\0", self.remote.size_bytes).as_bytes());
            hashes.push(object_id);
        }
        for (count, chunk) in (1..).zip(chunks(File::open(&self.path).map_err(disk_error(&self.path))?)) {
            wait::check(self.stop)?;
            let chunk = chunk.map_err(disk_error(&self.path))?;
            hashes.iter_mut().for_each(|hash| hash.update(&chunk));
            if (count * CHUNK_BYTES).is_multiple_of(CACHED_BYTES_MAX) {
                // Only the hashed pages are dropped, because those that the kernel has read ahead are still needed.
                self.drop_pages(NonZeroU64::new((count * CHUNK_BYTES) as u64))?;
            }
        }
        Ok(hashes.into_iter().any(|hash| hex::encode(hash.finish()) == expected_hex))
    }
}

impl Drop for PartialFile<'_> {
    fn drop(&mut self) {
        // A failure is ignored: a finished file has been synced already, and an unfinished one has a better error to
        // report.
        _ = self.drop_pages(None);
    }
}

fn chunks(mut reader: impl Read) -> impl Iterator<Item = io::Result<Vec<u8>>> {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut has_failed = false;
    iter::from_fn(move || {
        if has_failed {
            return None;
        }
        let read = reader.read(&mut buffer);
        has_failed = read.is_err();
        match read {
            Ok(0) => None,
            Ok(bytes) => Some(Ok(buffer[..bytes].to_vec())),
            Err(error) => Some(Err(error)),
        }
    })
}
