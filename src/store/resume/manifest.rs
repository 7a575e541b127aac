//! The record of which takes are finished, and of which file is which.
//!
//! A take is entered, with the hashes of its files, before its video gets its name. It counts as finished only if its
//! files have those hashes. So a kill at any moment neither repeats a take nor loses one, and no other request's video
//! can be taken for it.

use super::state::State;
use crate::error::{Error, Result};
use crate::store::destinations::{Destinations, FileKind, TakeFile};
use crate::store::files::{PendingFile, last_name, relative_path};
use crate::store::fingerprint::sha256_of_output;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

/// The version that is written. Version 2 adds `number` and `side_files`, and changes the keys: see older_entries.rs.
const FORMAT_VERSION: u32 = 2;

#[derive(Deserialize, Serialize)]
struct Contents {
    version: u32,
    takes: Vec<Entry>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Entry {
    /// The name of the take's main file, in the manifest's own folder.
    pub file: String,
    pub line: usize,
    pub seed: u64,
    pub prompt: String,
    pub sha256: String,
    /// A hash of all that decides what is in its files, and of none of their names. It is empty once `--fresh` has
    /// asked for the take again.
    pub key: String,
    /// The number in the names of its numbered files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub side_files: Vec<SideFile>,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct SideFile {
    pub kind: FileKind,
    pub scene: usize,
    /// The path, relative to the manifest's own folder.
    pub path: String,
    pub sha256: String,
}

/// What a manifest needs to know of a take.
pub struct TakeRecord {
    pub destinations: Destinations,
    pub line: usize,
    pub seed: u64,
    pub prompt: String,
    /// The state of each shot.
    pub states: Vec<State>,
}

impl TakeRecord {
    /// The manifest that a take has to itself outside a batch, until its command ends.
    pub fn marker(&self) -> &Path {
        &self.states.last().expect("only a take that samples has a record").marker
    }
}

/// One take's place in a manifest.
pub struct Manifest {
    pub take: TakeRecord,
    pub path: PathBuf,
    /// The folder of the take's outputs.
    pub folder: PathBuf,
    pub key: String,
}

impl Manifest {
    /// Gives the take's video its name. Its side files must have theirs.
    pub fn commit(&self, video: PendingFile) -> Result<PathBuf> {
        let entry = self.entry_of(video.temporary_path(), &self.take.destinations.files()?[1..])?;
        let _lock = self.lock();
        video.commit_after(|path| self.write_entry(Entry { file: last_name(path), ..entry.clone() }))
    }

    /// Enters a take that has no video. Its files must have their names.
    pub fn enter_latents(&self) -> Result {
        let files = self.take.destinations.files()?;
        self.enter(self.entry_of(&self.take.destinations.target_of(&files[0])?, &files[1..])?)
    }

    /// The take as it is on the disk now.
    pub fn entry_of(&self, main_file: &Path, side_files: &[TakeFile]) -> Result<Entry> {
        let sha256 = |path: &Path| {
            sha256_of_output(path).map_err(|error| Error::bad_file(path, "cannot read it").caused_by(error))
        };
        let side_files = side_files.iter().map(|file| Ok(self.side_file(file, sha256(&file.path)?)));
        let side_files = side_files.collect::<Result<_>>()?;
        Ok(self.entry(main_file, sha256(main_file)?, self.take.destinations.number, side_files))
    }

    pub fn entry(&self, main_file: &Path, sha256: String, number: u64, side_files: Vec<SideFile>) -> Entry {
        Entry {
            file: last_name(main_file),
            line: self.take.line,
            seed: self.take.seed,
            prompt: self.take.prompt.clone(),
            sha256,
            key: self.key.clone(),
            number: Some(number),
            side_files,
        }
    }

    pub fn side_file(&self, file: &TakeFile, sha256: String) -> SideFile {
        let path = relative_path(&file.path, &self.folder).to_string_lossy().into();
        SideFile { kind: file.kind, scene: file.scene, path, sha256 }
    }

    pub fn enter(&self, entry: Entry) -> Result {
        let _lock = self.lock();
        self.write_entry(entry)
    }

    /// Makes the takes that have these keys no longer count as done. Their files stay listed.
    pub fn forget(&self, is_forgotten: impl Fn(&str) -> bool) -> Result {
        let _lock = self.lock();
        let mut entries = self.read()?;
        if !entries.iter().any(|entry| is_forgotten(&entry.key)) {
            return Ok(());
        }
        for entry in entries.iter_mut().filter(|entry| is_forgotten(&entry.key)) {
            entry.key.clear();
        }
        self.write(entries)
    }

    fn write_entry(&self, new: Entry) -> Result {
        let mut entries = self.read()?;
        entries.retain(|entry| entry.file != new.file && self.folder.join(&entry.file).exists());
        entries.push(new);
        entries.sort_by(|a, b| a.file.cmp(&b.file));
        self.write(entries)
    }

    /// Keeps out other runs in the same folder until it is dropped. A file system without locks has to do without.
    fn lock(&self) -> Option<File> {
        File::open(&self.folder).ok().filter(|folder| folder.lock().is_ok())
    }

    /// The entries of every take in it.
    pub fn read(&self) -> Result<Vec<Entry>> {
        let refuse = |problem: &str| {
            Error::bad_file(&self.path, problem).remedy("mend it, or delete it to make all of its takes again")
        };
        let bytes = match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            bytes => bytes.map_err(|error| refuse("it cannot be read").caused_by(error))?,
        };
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(Contents { version: 1..=FORMAT_VERSION, takes }) => Ok(takes),
            Ok(_) => Err(Error::bad_file(&self.path, "a later h3run wrote it").remedy("upgrade this one")),
            Err(_) if self.path == self.take.marker() => Ok(Vec::new()),
            Err(error) => Err(refuse("it is not a manifest").caused_by(error)),
        }
    }

    fn write(&self, takes: Vec<Entry>) -> Result {
        let (file, contents) = (PendingFile::of_own(&self.path)?, Contents { version: FORMAT_VERSION, takes });
        file.attempt(|mut file| writeln!(file, "{}", serde_json::to_string_pretty(&contents)?))?;
        file.commit().map(drop)
    }
}
