//! A note of how a run is going, which only a kill or a power cut leaves behind. The next run reads it out.

use crate::events::{JobEvent, LastSeen, emit};
use crate::memory::system::HostMemory;
use crate::store::files::{abandoned_files, create_locked};
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};
use tempfile::NamedTempFile;

const ENDING: &str = ".running";
const INTERVAL: Duration = Duration::from_secs(2);
/// Every entry is padded to this, so that one write replaces the last.
const ENTRY_BYTES: usize = 1024;

#[derive(Default, Deserialize, Serialize)]
struct Entry {
    version: u32,
    stage: String,
    progress: String,
    plan: String,
    available_at_start_bytes: u64,
    available_bytes: u64,
}

pub struct Journal {
    /// The journal's file. A run goes on without one if it cannot be made.
    file: Option<NamedTempFile>,
    entry: Entry,
    written: Instant,
}

impl Journal {
    /// Reports each run in `folder` that ended without a word.
    pub fn report_killed(folder: &Path) {
        for (path, file) in abandoned_files(folder, ENDING) {
            let entry: Option<Entry> = serde_json::from_reader(file.take(16 * ENTRY_BYTES as u64)).ok();
            let last_seen = entry.as_ref().map(|entry| LastSeen {
                stage: &entry.stage,
                progress: &entry.progress,
                plan: &entry.plan,
                available_at_start_bytes: entry.available_at_start_bytes,
                available_bytes: entry.available_bytes,
            });
            emit(JobEvent::EarlierRunKilled { last_seen });
            _ = std::fs::remove_file(path);
        }
    }

    pub fn begin(folder: &Path, plan: String) -> Self {
        let entry = Entry { version: 1, plan, available_at_start_bytes: available_bytes(), ..Entry::default() };
        let mut journal = Self { file: create_locked(folder, ENDING).ok(), entry, written: Instant::now() };
        journal.note("start-up", || "allocating".into());
        journal
    }

    /// Writes the entry every few seconds. It is synced, since a machine that freezes loses its page cache.
    pub fn note(&mut self, stage: &str, progress: impl FnOnce() -> String) {
        if stage == self.entry.stage && self.written.elapsed() < INTERVAL {
            return;
        }
        (self.entry.stage, self.entry.progress) = (stage.into(), progress());
        (self.entry.available_bytes, self.written) = (available_bytes(), Instant::now());
        if let (Some(file), Ok(text)) = (&self.file, serde_json::to_string(&self.entry)) {
            let file = file.as_file();
            _ = file.write_all_at(format!("{text:ENTRY_BYTES$}").as_bytes(), 0).and_then(|()| file.sync_data());
        }
    }
}

fn available_bytes() -> u64 {
    HostMemory::read().map_or(0, |memory| memory.available_bytes)
}
