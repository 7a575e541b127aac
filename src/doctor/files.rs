//! Whether a model's files are what was published.

use super::hashes::RecordedHash;
use super::staging::staging;
use super::{Findings, Outcome};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{EventSink, WeightsEvent, emit};
use crate::runtime::reader::{Files, Io};
use crate::weights::hub;
use crate::weights::{Header, Store};
use rayon::prelude::*;
use serde::Serialize;
use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::path::{Path, PathBuf};

/// The most threads that hash. One core hashes about 2 GB/s, so these keep up with any disk.
const THREADS_MAX: usize = 8;
const BUFFER_BYTES: usize = 8 << 20;

pub struct Listing {
    pub folder: PathBuf,
    pub files: Vec<PathBuf>,
    /// The model's id, if the folder is the cache's copy of a model on the Hub.
    pub hub_id: Option<String>,
}

#[derive(Serialize)]
pub struct FileFindings {
    folder: String,
    /// The files whose hashes match.
    verified: Vec<String>,
    unhashed: Vec<String>,
    damaged: Vec<Damage>,
}

#[derive(Serialize)]
struct Damage {
    file: String,
    /// The whole message, including the remedy.
    problem: String,
}

/// Lists every file in a model's folder, or in the cached snapshot of a Hub id.
pub fn list(model_path: &Path) -> Result<Listing> {
    let hub_id = Store::hub_id(model_path);
    let folder = match hub_id {
        Some(id) => {
            let settings = hub::Settings { offline: true, ..hub::Settings::from_env()? };
            let cache = settings.cache.display();
            let absent =
                Error::bad_input(format!("there is no such folder, and no such model in the cache at {cache}"))
                    .at(format!("--model-path {id}"))
                    .remedy(format!("the doctor downloads nothing, so run `h3run pull --model-path {id}` first"));
            hub::Repo::open(id, settings).map_err(|_| absent)?.folder().into()
        }
        None => {
            Store::open("--model-path", model_path)?;
            model_path.to_owned()
        }
    };
    let mut files = Vec::new();
    walk(&folder, &mut BTreeSet::new(), &mut files)?;
    if !files.iter().any(|path| is_weights(path)) {
        return Err(Error::bad_file(&folder, "it has no .safetensors file, and no .gguf file")
            .remedy("give --model-path a model's folder"));
    }
    files.sort();
    Ok(Listing { folder, files, hub_id: hub_id.map(String::from) })
}

fn is_weights(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "safetensors" || extension == "gguf")
}

/// Lists the files below a folder. Each linked folder is visited only once. Hidden entries are skipped, since they
/// belong to git or to the downloader.
fn walk(folder: &Path, seen: &mut BTreeSet<PathBuf>, files: &mut Vec<PathBuf>) -> Result {
    let unreadable = |error: io::Error| Error::bad_file(folder, "cannot list it").caused_by(error);
    if !seen.insert(folder.canonicalize().map_err(unreadable)?) {
        return Ok(());
    }
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        match entry.path() {
            _ if entry.file_name().as_encoded_bytes().starts_with(b".") => {}
            path if path.is_dir() => walk(&path, seen, files)?,
            path => files.push(path),
        }
    }
    Ok(())
}

pub fn check(Listing { folder, files, .. }: &Listing) -> Result<Outcome<FileFindings>> {
    let hashes = Vec::from_iter(files.iter().map(|path| RecordedHash::recorded_for(path)));
    let hashed = files.iter().zip(&hashes).filter(|(_, hash)| hash.is_some());
    let total_bytes = hashed.filter_map(|(path, _)| Some(path.metadata().ok()?.len())).sum();

    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    let pool = pool.map_err(Error::no_thread)?;
    let jobs = files.par_iter().zip(&hashes).with_max_len(1);
    emit(WeightsEvent::HashingBegan { total_bytes });
    let events = EventSink::of_this_thread();
    let verdicts = jobs.map(|(path, hash)| {
        let _attached = events.attach();
        examine(path, hash.as_ref())
    });
    let verdicts: Vec<_> = pool.install(|| verdicts.collect());
    emit(WeightsEvent::HashingEnded);

    let (mut verified, mut unhashed, mut damaged) = (Vec::new(), Vec::new(), Vec::new());
    for ((path, hash), verdict) in files.iter().zip(&hashes).zip(verdicts) {
        let file = path.strip_prefix(folder).unwrap_or(path).display().to_string();
        match verdict {
            Ok(()) if hash.is_some() => verified.push(file),
            Ok(()) => unhashed.push(file),
            Err(error) if error.kind() == ErrorKind::BadInput => {
                damaged.push(Damage { file, problem: error.to_string() })
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Outcome::Found(FileFindings { folder: folder.display().to_string(), verified, unhashed, damaged }))
}

/// How to replace a damaged file. It must be deleted first: a downloader skips a file that it believes it has, and the
/// Hub's cache would link the same blob again.
fn remedy_for_damage(path: &Path) -> String {
    match path.canonicalize() {
        Ok(real) => format!("download it again, after deleting {}", real.display()),
        Err(_) => "download it again".into(),
    }
}

fn examine(path: &Path, hash: Option<&RecordedHash>) -> Result {
    let unreadable =
        |error: io::Error| Error::bad_file(path, "cannot read it").caused_by(error).remedy("check the disk");
    // `Header` also reports a dangling link, so it is given those too, whatever kind of file they stood for.
    if is_weights(path) || !path.exists() {
        Header::read_or(path, &remedy_for_damage(path))?;
    }
    let found = path.metadata().map_err(unreadable)?;
    let Some(hash) = hash else { return Ok(()) };
    if !found.is_file() {
        return Ok(());
    }
    let (files, mut buffer) = (Files::open(&[path.into()], Io::Direct)?, staging(BUFFER_BYTES)?);
    let advance = |bytes| emit(WeightsEvent::HashingAdvanced { bytes });
    let matches = hash.matches(&files, found.len(), &mut buffer, advance).map_err(unreadable)?;
    emit(WeightsEvent::FileHashed { bytes: found.len() });
    let problem = "its hash is not the one that was recorded, so it is damaged or was changed";
    if matches { Ok(()) } else { Err(Error::bad_file(path, problem).remedy(remedy_for_damage(path))) }
}

impl Findings for FileFindings {
    fn problem(&self) -> Option<Error> {
        self.damaged.first().map(|first| Error::bad_input(first.problem.clone()))
    }

    fn is_partial(&self) -> bool {
        self.unhashed.iter().any(|file| is_weights(Path::new(file)))
    }
}

impl fmt::Display for FileFindings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { folder, verified, unhashed, damaged } = self;
        let counts = [verified.len(), unhashed.len(), damaged.len()];
        writeln!(f, "{folder}: {} verified, {} with no recorded hash, {} damaged", counts[0], counts[1], counts[2])?;
        for file in unhashed {
            let caveat = if is_weights(Path::new(file)) { " (its header and length are sound)" } else { "" };
            writeln!(f, "no recorded hash: {file}{caveat}")?;
        }
        for damage in damaged {
            writeln!(f, "damaged: {}", damage.problem)?;
        }
        Ok(())
    }
}
