//! The cache's layout on disk, which other tools read and write too.
//!
//! ```text
//! .locks/models--owner--name/ETAG.lock     held with flock while the blob is written
//! models--owner--name/
//!     refs/REVISION                        holds the commit hash
//!     blobs/ETAG                           ETAG.incomplete until it has been checked
//!     snapshots/COMMIT/FILE                a relative link to the blob
//!     .no_exist/COMMIT/FILE                empty: the commit has no such file
//!     trees/COMMIT.json                    the commit's files, if Python has listed them
//! ```

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::names::{Commit, Etag, Id, RepoPath};
use super::wait;
use crate::error::{Error, Result};
use crate::events::{WeightsEvent, emit};

pub struct Snapshot {
    pub commit: Commit,
    pub folder: PathBuf,
    repo_folder: PathBuf,
    locks_folder: PathBuf,
}

impl Snapshot {
    fn new(cache: &Path, id: &Id, commit: Commit) -> Self {
        let repo_folder = cache.join(folder_name(id));
        let folder = repo_folder.join("snapshots").join(commit.as_str());
        Self { commit, folder, repo_folder, locks_folder: cache.join(".locks").join(folder_name(id)) }
    }

    /// The cached snapshot of a revision, if there is one. This writes nothing, so the cache may be read-only.
    pub fn find(cache: &Path, id: &Id) -> Option<Self> {
        let commit = Commit::parse(id.revision.as_str())
            .or_else(|| Commit::parse(fs::read_to_string(ref_path(cache, id)).ok()?.trim()))?;
        Some(Self::new(cache, id, commit)).filter(|snapshot| snapshot.folder.is_dir())
    }

    pub fn create(cache: &Path, id: &Id, commit: Commit) -> Result<Self> {
        let snapshot = Self::new(cache, id, commit);
        fs::create_dir_all(&snapshot.folder).map_err(disk_error(&snapshot.folder))?;
        Ok(snapshot)
    }

    /// Makes the id's revision stand for this snapshot in later runs.
    pub fn write_ref(&self, id: &Id) -> Result {
        if id.revision.as_str() == self.commit.as_str() {
            return Ok(());
        }
        let path = self.repo_folder.join("refs").join(id.revision.as_str());
        write_atomically(&path, self.commit.as_str()).map_err(disk_error(&path))
    }

    /// The files that have been fetched into this snapshot.
    pub fn files(&self) -> Vec<RepoPath> {
        let (mut files, mut folders) = (Vec::new(), vec![self.folder.clone()]);
        while let Some(folder) = folders.pop() {
            for path in folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
                if path.is_file() {
                    let name = path.strip_prefix(&self.folder).ok().and_then(Path::to_str);
                    files.extend(name.and_then(|name| RepoPath::parse(name).ok()));
                } else if !path.is_symlink() {
                    folders.push(path);
                }
            }
        }
        files
    }

    pub fn has(&self, file: &RepoPath) -> bool {
        self.folder.join(file.as_str()).is_file()
    }

    pub fn is_known_absent(&self, file: &RepoPath) -> bool {
        self.absence_marker(file).is_file() || self.listing().is_some_and(|files| !files.contains_key(file.as_str()))
    }

    pub fn remember_absent(&self, file: &RepoPath) {
        // A read-only cache is still usable: the only cost is to ask again.
        let _ = write_atomically(&self.absence_marker(file), "");
    }

    fn absence_marker(&self, file: &RepoPath) -> PathBuf {
        self.repo_folder.join(".no_exist").join(self.commit.as_str()).join(file.as_str())
    }

    /// The commit's files. When Python downloads a whole repository, it leaves this listing and no markers for absent
    /// files.
    fn listing(&self) -> Option<serde_json::Map<String, serde_json::Value>> {
        let json = fs::read(self.repo_folder.join(format!("trees/{}.json", self.commit.as_str()))).ok()?;
        let tree: serde_json::Value = serde_json::from_slice(&json).ok()?;
        if tree["format_version"] == 1 { tree["files"].as_object().cloned() } else { None }
    }

    pub fn blob(&self, etag: &Etag) -> PathBuf {
        self.repo_folder.join("blobs").join(etag.as_str())
    }

    pub fn partial_blob(&self, etag: &Etag) -> PathBuf {
        self.blob(etag).with_added_extension("incomplete")
    }

    pub fn check_space(&self, needed_bytes: u64) -> Result {
        let blobs = self.repo_folder.join("blobs");
        fs::create_dir_all(&blobs).map_err(disk_error(&blobs))?;
        // Some network file systems give no figures, or zeros.
        let Some(disk) = rustix::fs::statvfs(&blobs).ok().filter(|disk| disk.f_blocks > 0) else { return Ok(()) };
        let free_bytes = disk.f_bavail.saturating_mul(disk.f_frsize);
        if needed_bytes <= free_bytes {
            return Ok(());
        }
        Err(Error::failed(format!(
            "the download needs {} but the disk of {} has {} free",
            decimal_bytes(needed_bytes),
            self.repo_folder.display(),
            decimal_bytes(free_bytes)
        ))
        .remedy(DISK_REMEDY))
    }

    /// Waits until no other process is writing this blob. Dropping the file releases the lock.
    pub fn lock(&self, etag: &Etag, stop: &AtomicBool) -> Result<File> {
        let path = self.locks_folder.join(etag.as_str()).with_added_extension("lock");
        let file = open_for_writing(&path).map_err(disk_error(&path))?;
        // If the file system has no locks, the download goes ahead anyway. Two writers put the same bytes at the same
        // offsets, so they do no harm to each other.
        let is_held = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_held() {
            emit(WeightsEvent::WaitingForLock { path: &path });
            while is_held() {
                wait::pause(wait::POLL_PERIOD, stop)?;
            }
        }
        Ok(file)
    }

    /// Makes a finished blob appear in the snapshot.
    pub fn link(&self, file: &RepoPath, etag: &Etag) -> Result {
        let path = self.folder.join(file.as_str());
        let target = format!("{}blobs/{}", "../".repeat(file.as_str().split('/').count() + 1), etag.as_str());
        create_parent(&path).map_err(disk_error(&path))?;
        if path.is_symlink() && !path.exists() {
            fs::remove_file(&path).map_err(disk_error(&path))?;
        }
        match symlink(target, &path) {
            // FAT and some network shares have no links, so there the snapshot holds the file itself.
            Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) => {
                fs::rename(self.blob(etag), &path)
            }
            Err(_) if self.has(file) => Ok(()),
            outcome => outcome,
        }
        .map_err(disk_error(&path))
    }
}

/// A size in powers of 1000, as the Hub and the download's progress bar show it.
fn decimal_bytes(bytes: u64) -> String {
    match bytes.checked_ilog(1000).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => {
            let prefix = ["k", "M", "G", "T", "P", "E"][power as usize - 1];
            format!("{:.2} {prefix}B", bytes as f64 / 1000_u64.pow(power) as f64)
        }
    }
}

fn folder_name(id: &Id) -> String {
    format!("models--{}--{}", id.owner, id.name)
}

pub fn ref_path(cache: &Path, id: &Id) -> PathBuf {
    cache.join(folder_name(id)).join("refs").join(id.revision.as_str())
}

const DISK_REMEDY: &str = "make room, or set HF_HOME (or HF_HUB_CACHE) to a folder on a larger disk";

pub fn disk_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => DISK_REMEDY,
            _ => "set HF_HOME (or HF_HUB_CACHE) to a folder that you can write to",
        };
        Error::failed(error).at(path.display()).remedy(remedy)
    }
}

/// Opens or creates a file without truncating it.
pub fn open_for_writing(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().ok_or(ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent)?;
    Ok(parent)
}

fn write_atomically(path: &Path, text: &str) -> io::Result<()> {
    // Temporary files are private by default, but a cache may be shared: let the umask decide.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(create_parent(path)?)?;
    file.write_all(text.as_bytes())?;
    // Without the sync, a power cut could replace a good ref with an empty file.
    if !text.is_empty() {
        file.as_file().sync_data()?;
    }
    file.persist(path)?;
    Ok(())
}
