//! The seeds that `--seed random` or `--seeds random:N` has drawn. They are noted beside the output until their
//! command has succeeded, so that the same command finds a stopped run's work again.

use super::record::shot_record;
use super::specs::TakeSpec;
use super::submission::Submission;
use crate::error::{Error, Result};
use crate::store::destinations::{Destinations, Numbers};
use crate::store::files::{PendingFile, create_locked, hidden_files};
use crate::store::fingerprint::Fingerprint;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

const ENDING: &str = ".seeds";
const FORMAT_VERSION: u32 = 1;
const NOTE_BYTES_MAX: u64 = 1 << 20;

#[derive(Deserialize, Serialize)]
struct Contents {
    version: u32,
    /// Each seed, under a hash of its line's request. A line's later seeds have `+1`, `+2` and so on after it.
    seeds: BTreeMap<String, u64>,
}

/// A file of seeds. It is locked, so a run that is started meanwhile draws seeds of its own.
struct Note {
    path: PathBuf,
    _lock: File,
    seeds: BTreeMap<String, u64>,
}

#[derive(Default)]
pub struct DrawnSeeds {
    /// The folders of the lines' outputs. The note goes into the first that takes it, since a bad line's is never made.
    folders: Vec<PathBuf>,
    seeds: BTreeMap<String, u64>,
    /// The notes of stopped runs, with only the seeds that this command has not taken over.
    earlier: Vec<Note>,
    own: Option<Note>,
}

impl DrawnSeeds {
    /// Gives each line that has a random seed the one that a stopped run drew for it, if there is one. Writes nothing.
    pub fn recall(submission: &mut Submission) -> Self {
        let (run_flags, is_fresh) = (submission.run_flags(), submission.settings.takes.fresh);
        let (mut lines, mut folders, mut repeats) = (BTreeMap::new(), Vec::new(), HashMap::new());
        for line in submission.specs.iter_mut().flatten() {
            folders.extend(folder_for_any_seed(line));
            let request = request_of(line).with(&run_flags);
            let repeat = repeats.entry(request.clone().finish()).and_modify(|count| *count += 1).or_insert(0);
            lines.insert(request.with(*repeat).finish(), line);
        }
        let mut this = Self { folders: folders.clone(), ..Self::default() };
        for (path, file) in BTreeSet::from_iter(&folders).into_iter().flat_map(|folder| hidden_files(folder, ENDING)) {
            this.take_over(path, file, &lines);
        }
        for (key, line) in lines.into_iter().filter(|(_, line)| line.is_seed_random) {
            for (index, seed) in line.seeds.iter_mut().enumerate() {
                let key = if index == 0 { key.clone() } else { format!("{key}+{index}") };
                match this.seeds.get(&key) {
                    Some(&earlier) if !is_fresh => *seed = earlier,
                    _ => _ = this.seeds.insert(key, *seed),
                }
            }
        }
        this
    }

    /// Takes this command's seeds out of a stopped run's note. A line that gives a drawn seed as a number takes it too,
    /// since it finishes that run.
    fn take_over(&mut self, path: PathBuf, file: File, lines: &BTreeMap<String, &mut TakeSpec>) {
        let contents = serde_json::from_reader(BufReader::new((&file).take(NOTE_BYTES_MAX)));
        let Ok(Contents { version: FORMAT_VERSION, seeds }) = contents else { return };
        let (own, others): (BTreeMap<_, _>, _) = seeds.into_iter().partition(|(key, seed)| {
            let is_for_line = |line: &&mut TakeSpec| line.is_seed_random || line.seeds.contains(seed);
            let of_line = key.split_once('+').map_or(key.as_str(), |(of_line, _)| of_line);
            lines.get(of_line).is_some_and(is_for_line) && !self.seeds.contains_key(key)
        });
        if !own.is_empty() && file.try_lock().is_ok() && path.exists() {
            self.seeds.extend(own);
            self.earlier.push(Note { path, _lock: file, seeds: others });
        }
    }

    /// Writes the note. Call it before the first pass, once the outputs' folders exist.
    pub fn save(&mut self) -> Result {
        if self.seeds.is_empty() {
            return Ok(());
        }
        let own = self.folders.iter().find_map(|folder| Note::create(folder, self.seeds.clone()).ok());
        let failure = || Error::failed("the seed cannot be saved beside the output").at("--seed random");
        self.own = Some(own.ok_or_else(|| failure().remedy("free some space or choose another place"))?);
        for Note { path, seeds, _lock } in self.earlier.drain(..) {
            if seeds.is_empty() {
                _ = std::fs::remove_file(path);
            } else {
                let rest = PendingFile::of_own(&path)?;
                rest.attempt(|file| write(file, &seeds))?;
                rest.commit()?;
            }
        }
        Ok(())
    }

    /// Removes the note once the command has succeeded, so that the same command then draws new seeds.
    pub fn forget(&self) {
        if let Some(note) = &self.own {
            _ = std::fs::remove_file(&note.path);
        }
    }
}

impl Note {
    fn create(folder: &Path, seeds: BTreeMap<String, u64>) -> io::Result<Self> {
        let file = create_locked(folder, ENDING)?;
        write(file.as_file(), &seeds)?;
        let (_lock, path) = file.keep()?;
        Ok(Self { path, _lock, seeds })
    }
}

fn write(mut file: &File, seeds: &BTreeMap<String, u64>) -> io::Result<()> {
    file.write_all(&serde_json::to_vec(&Contents { version: FORMAT_VERSION, seeds: seeds.clone() })?)?;
    file.sync_all()
}

/// The key of a line's seed. A film counts by its first shot, so that a change to a later one keeps the seed.
fn request_of(line: &TakeSpec) -> Fingerprint {
    let shot = &line.shots[0];
    Fingerprint::new().with((&shot.prompt, shot_record(&shot.settings).0, shot.settings.size, line.is_film))
}

/// The folder of a line's output, or the nearest above it that has no `{seed}` in its name.
fn folder_for_any_seed(line: &TakeSpec) -> Option<PathBuf> {
    let [one, other] = [0, 1].map(|seed| {
        let numbers = Numbers { line: line.line_number, take: line.first_take, takes: 1, seed };
        std::path::absolute(Destinations::new(&line.outputs, numbers, 1).folder().ok()?).ok()
    });
    let (one, other) = (one?, other?);
    one.ancestors().find(|folder| other.starts_with(folder)).map(Path::to_owned)
}
