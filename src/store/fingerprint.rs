//! A hash of all that a take's latents depend on, and the short texts that stand for files in it.

use super::files::last_name;
use crate::error::{Error, Result};
use crate::runtime::reader::FileIdentity;
use crate::weights::Header;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The largest file that is hashed whole. A larger one would take too long at every start.
const HASHED_BYTES_MAX: u64 = 32 << 20;
const SAMPLE_BYTES: usize = 4096;

/// A hash of a list of values. What goes into it is a part of the state's format: a change leaves users' state unused.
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

/// A file as the MP4's tags give it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct FileRecord {
    pub name: String,
    pub bytes: u64,
    /// The file's hash, which is absent for a large file outside the Hub's cache.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

/// Weight files, under the flag that would give them.
pub type WeightRecords = BTreeMap<String, BTreeSet<FileRecord>>;

impl FileRecord {
    /// Whether they are the same as far as both records tell. Their names do not count.
    pub fn matches(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.sha256.iter().zip(&other.sha256).all(|(own, other)| own == other)
    }
}

struct Stamped {
    stamp: String,
    record: FileRecord,
    identity: FileIdentity,
}

/// A stamp is a short text that changes when a file's contents do. Each file's is worked out only once.
#[derive(Default)]
pub struct Stamps {
    known: RefCell<BTreeMap<PathBuf, Stamped>>,
    ignores_times: bool,
}

impl Stamps {
    /// Stamps that are equal for copies of a file, however large. They take longer to work out.
    pub fn of_contents() -> Self {
        Self { ignores_times: true, ..Self::default() }
    }

    pub fn of(&self, path: &Path) -> Result<String> {
        self.with(path, |known| known.stamp.clone())
    }

    pub fn record(&self, path: &Path) -> Result<FileRecord> {
        self.with(path, |known| known.record.clone())
    }

    /// Fails if the file has changed since it was stamped.
    pub fn check_unchanged(&self, path: &Path) -> Result {
        self.with(path, |known| known.identity.check())?
    }

    fn with<R>(&self, path: &Path, read: impl FnOnce(&Stamped) -> R) -> Result<R> {
        let mut known = self.known.borrow_mut();
        if !known.contains_key(path) {
            let stamped = stamp(path, self.ignores_times)
                .map_err(|error| Error::bad_file(path, "cannot read it").caused_by(error))?;
            known.insert(path.into(), stamped);
        }
        Ok(read(&known[path]))
    }
}

fn stamp(path: &Path, ignores_times: bool) -> io::Result<Stamped> {
    let (found, target) = (path.metadata()?, path.canonicalize()?);
    let (name, identity) = (last_name(&target), FileIdentity::of(&File::open(path)?, path)?);
    let sha256 = match found.len() {
        ..=HASHED_BYTES_MAX => Some(sha256_of(path)?),
        _ if ignores_times => Some(Header::read(path).and_then(|header| sample(&header)).or_else(|_| sha256_of(path))?),
        // The Hub's cache names a file after its hash, so one that is fetched again still counts as the same.
        _ => Some(name.clone()).filter(|name| name.len() == 64 && hex::decode(name).is_ok()),
    };
    let stamp =
        sha256.clone().unwrap_or_else(|| format!("{name} {} {}.{}", found.len(), found.mtime(), found.mtime_nsec()));
    Ok(Stamped { stamp, record: FileRecord { name: last_name(path), bytes: found.len(), sha256 }, identity })
}

/// A hash of each tensor's name, type and shape, and of its start, its middle and its end. Training changes all of a
/// tensor, so this tells weights apart in a second, though it can miss damage.
fn sample(header: &Header) -> Result<String> {
    let mut fingerprint = Fingerprint::new();
    for name in header.names() {
        let (info, offset_bytes) = header.find(&name).expect("the header has listed it");
        let bytes = info.data_offsets.1 - info.data_offsets.0;
        let count = bytes.min(SAMPLE_BYTES);
        fingerprint = fingerprint.with((&name, info.dtype, &info.shape));
        for start in [0, (bytes - count) / 2, bytes - count] {
            fingerprint.0.update(&header.bytes_at(offset_bytes + start as u64, count)?);
        }
    }
    Ok(fingerprint.finish())
}

/// The hash of a file. That of a folder of frames covers its files' names and hashes.
pub fn sha256_of_output(path: &Path) -> io::Result<String> {
    let of_file = |path: &Path| if path.is_file() { sha256_of(path) } else { Err(io::ErrorKind::NotFound.into()) };
    if !path.is_dir() {
        return of_file(path);
    }
    let mut hashes = BTreeMap::new();
    for entry in path.read_dir()? {
        let file = entry?.path();
        hashes.insert(last_name(&file), of_file(&file)?);
    }
    Ok(Fingerprint::new().with(hashes).finish())
}

fn sha256_of(path: &Path) -> io::Result<String> {
    let (mut file, mut hash) = (BufReader::with_capacity(1 << 20, File::open(path)?), Context::new(&SHA256));
    while !file.fill_buf()?.is_empty() {
        hash.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(hex::encode(hash.finish()))
}
