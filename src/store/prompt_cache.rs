//! Prompt embeddings and AdaLN tables, kept between runs so that another seed need not read their weights again.
//!
//! An entry is some items of the spool, one after another, and then their CRC-32. Its name is a hash of all that they
//! depend on. One that is missing or damaged is computed again, and one that cannot be written is left out.

use crate::error::Result;
use crate::runtime::cache;
use crate::runtime::executor::Spool;
use crc32fast::Hasher;
use h3run_plan::Spooled;
use rustix::fs::{Advice, fadvise};
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::SystemTime;

const FOLDER: &str = "prompts";
const ENDING: &str = "v1";
const BLOCK_BYTES: u64 = 4 << 20;
const CHECKSUM_BYTES: u64 = 4;

pub struct PromptCache {
    folder: PathBuf,
    bytes_max: u64,
}

impl PromptCache {
    /// Returns `None` if the cache is turned off, or the user has no home folder.
    pub fn open(bytes_max: u64) -> Option<Self> {
        if bytes_max == 0 {
            return None;
        }
        let this = Self { folder: cache::path(FOLDER)?, bytes_max };
        this.make_room(0);
        Some(this)
    }

    /// Fills `items` from the entry of `key`. Returns whether there was a whole one.
    pub fn load(&self, key: &str, spool: &Spool, items: &[Spooled]) -> Result<bool> {
        let Ok(mut file) = File::open(self.path_of(key)) else { return Ok(false) };
        let (mut checksum, mut block) = (Hasher::new(), Vec::new());
        for (item, offset_bytes, length_bytes) in blocks(spool, items) {
            block.resize(length_bytes, 0);
            if file.read_exact(&mut block).is_err() {
                return Ok(false);
            }
            checksum.update(&block);
            spool.write(item, offset_bytes, &block)?;
        }
        let mut stored = [0; CHECKSUM_BYTES as usize];
        let is_whole = file.read_exact(&mut stored).is_ok() && stored == checksum.finalize().to_le_bytes();
        // The time of change says which entry was used last.
        _ = file.set_modified(SystemTime::now());
        // On a Spark the page cache takes memory that no forecast counts.
        _ = fadvise(&file, 0, None, Advice::DontNeed);
        spool.leave_page_cache()?;
        Ok(is_whole)
    }

    pub fn save(&self, key: &str, spool: &Spool, items: &[Spooled]) -> io::Result<()> {
        let entry_bytes = items.iter().map(|&item| spool.size_bytes(item)).sum::<u64>() + CHECKSUM_BYTES;
        if entry_bytes > self.bytes_max {
            return Ok(());
        }
        // Embeddings tell much about a prompt, so only their owner may read them.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        self.make_room(entry_bytes);
        let (mut file, mut checksum, mut block) =
            (tempfile::NamedTempFile::new_in(&self.folder)?, Hasher::new(), Vec::new());
        for (item, offset_bytes, length_bytes) in blocks(spool, items) {
            block.resize(length_bytes, 0);
            spool.read(item, offset_bytes, &mut block).map_err(|error| io::Error::other(error.to_string()))?;
            checksum.update(&block);
            file.write_all(&block)?;
        }
        file.write_all(&checksum.finalize().to_le_bytes())?;
        file.as_file().sync_data()?;
        _ = fadvise(file.as_file(), 0, None, Advice::DontNeed);
        file.persist(self.path_of(key))?;
        Ok(())
    }

    fn path_of(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.{ENDING}"))
    }

    /// Removes the entries that were used longest ago, until `added_bytes` more would fit. What a killed run has left
    /// half written counts as an entry.
    fn make_room(&self, added_bytes: u64) {
        let mut entries = Vec::new();
        for entry in self.folder.read_dir().into_iter().flatten().flatten() {
            if let Ok(found) = entry.metadata() {
                entries.push((found.modified().ok(), found.len(), entry.path()));
            }
        }
        entries.sort();
        let mut total_bytes = added_bytes;
        for (_, bytes, path) in entries.into_iter().rev() {
            total_bytes += bytes;
            if total_bytes > self.bytes_max {
                _ = std::fs::remove_file(path);
            }
        }
    }
}

/// Cuts the items into blocks. Each is an item, an offset in it and a length, in bytes.
fn blocks(spool: &Spool, items: &[Spooled]) -> impl Iterator<Item = (Spooled, u64, usize)> {
    items.iter().flat_map(|&item| {
        let size_bytes = spool.size_bytes(item);
        let offsets_bytes = (0..size_bytes).step_by(BLOCK_BYTES as usize);
        offsets_bytes.map(move |offset_bytes| (item, offset_bytes, BLOCK_BYTES.min(size_bytes - offset_bytes) as usize))
    })
}
