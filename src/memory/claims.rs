//! How runs on one machine tell each other what memory they are about to take.
//!
//! Between planning and allocating, a run's memory still shows as available, so two runs that start together would both
//! plan to take all of it. Each therefore leaves a claim: a small file that it keeps locked for as long as it lives.
//! Where claims cannot be written or read, a run goes on without them.

use serde::{Deserialize, Serialize};
use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

/// The folder of claims. Every user can write there, and a reboot empties it.
const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "h3run-claim-";
const FORMAT_VERSION: u32 = 1;
const RECORD_BYTES_MAX: u64 = 4096;
/// The longest wait for the folder's lock, which is held for microseconds unless its holder has been suspended.
const LOCK_WAIT_MAX: Duration = Duration::from_secs(2);

#[derive(Deserialize, Serialize)]
struct Record {
    version: u32,
    pool: String,
    claimed_bytes: u64,
    /// What the claimant expected to be available once it had allocated.
    left_bytes: u64,
}

/// The claims on one pool of memory. No other run can add one while this value lives.
pub struct Claims {
    folder: PathBuf,
    pool: String,
    records: Vec<Record>,
    _lock: Option<File>,
}

/// One run's claim. Dropping it withdraws the claim, and so does the end of the process.
pub struct Claim {
    _file: Option<NamedTempFile>,
}

impl Claims {
    /// Locks and reads the claims on `pool`, which is the host's memory or one GPU's. `withdrawn` is dropped under the
    /// lock, so that no other run can take its memory before the caller has made a new claim.
    pub fn lock(pool: &str, withdrawn: Option<Claim>) -> Self {
        Self::lock_in(Path::new(FOLDER), pool, withdrawn)
    }

    fn lock_in(folder: &Path, pool: &str, withdrawn: Option<Claim>) -> Self {
        let (lock, began) = (File::open(folder).ok(), Instant::now());
        let is_held = |lock: &File| matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        while lock.as_ref().is_some_and(is_held) && began.elapsed() < LOCK_WAIT_MAX {
            std::thread::sleep(Duration::from_millis(1));
        }
        drop(withdrawn);
        let entries = folder.read_dir().into_iter().flatten().flatten();
        let claims = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        let records = claims.filter_map(|entry| read_if_alive(&entry.path()));
        let records = records.filter(|record| record.version == FORMAT_VERSION && record.pool == pool).collect();
        Self { folder: folder.into(), pool: pool.into(), records, _lock: lock }
    }

    /// What will be left of `available_bytes` once every claimant has allocated.
    ///
    /// A claim that has been allocated is already missing from `available_bytes`, and must not count twice. So the
    /// figure falls only as far as the claimants expected it to.
    pub fn unclaimed_bytes(&self, available_bytes: u64) -> u64 {
        let expected_bytes = self.records.iter().map(|record| record.left_bytes).fold(available_bytes, u64::min);
        let claims = self.records.iter().map(|record| record.claimed_bytes);
        expected_bytes.max(claims.fold(available_bytes, u64::saturating_sub))
    }

    pub fn add(self, claimed_bytes: u64, available_bytes: u64) -> Claim {
        let left_bytes = self.unclaimed_bytes(available_bytes).saturating_sub(claimed_bytes);
        let record = Record { version: FORMAT_VERSION, pool: self.pool.clone(), claimed_bytes, left_bytes };
        let write = || -> io::Result<NamedTempFile> {
            let mut file = tempfile::Builder::new().prefix(PREFIX).tempfile_in(&self.folder)?;
            file.as_file().try_lock()?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            Ok(file)
        };
        Claim { _file: write().ok() }
    }
}

/// Reads a claim, or removes it if its process is gone.
fn read_if_alive(path: &Path) -> Option<Record> {
    // Anyone can put a link or a pipe in the folder, and opening a pipe would wait for ever.
    let flags = rustix::fs::OFlags::NOFOLLOW | rustix::fs::OFlags::NONBLOCK;
    let file = File::options().read(true).custom_flags(flags.bits() as i32).open(path).ok()?;
    if file.try_lock_shared().is_ok() {
        _ = std::fs::remove_file(path);
        return None;
    }
    serde_json::from_reader(file.take(RECORD_BYTES_MAX)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_counts_once_whether_or_not_it_has_been_allocated() {
        let folder = tempfile::tempdir().unwrap();
        let lock = |pool| Claims::lock_in(folder.path(), pool, None);
        let first = lock("host").add(40, 117);
        assert_eq!([117, 100, 77, 50].map(|now| lock("host").unclaimed_bytes(now)), [77, 77, 77, 50]);
        assert_eq!(lock("a GPU").unclaimed_bytes(24), 24);

        let second = lock("host").add(30, 117);
        assert_eq!([117, 77, 87, 47].map(|now| lock("host").unclaimed_bytes(now)), [47; 4]);
        drop(first);
        assert_eq!(lock("host").unclaimed_bytes(117), 87);
        assert_eq!(Claims::lock_in(folder.path(), "host", Some(second)).unclaimed_bytes(117), 117);
    }

    #[test]
    fn the_claim_of_a_killed_run_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let Claim { _file: file } = Claims::lock_in(folder.path(), "host", None).add(40, 117);
        let (file, path) = file.unwrap().keep().unwrap();
        file.unlock().unwrap();
        assert_eq!(Claims::lock_in(folder.path(), "host", None).unclaimed_bytes(117), 117);
        assert!(!path.exists());
    }
}
