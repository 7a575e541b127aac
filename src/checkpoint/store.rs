//! Where a checkpoint's files come from.

use crate::error::{Error, Result};
use crate::hub;
use serde::de::DeserializeOwned;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

/// The largest real one, the tokenizer, is about 10 MiB.
const TEXT_BYTES_MAX: u64 = 64 << 20;

pub enum Store {
    Folder(PathBuf),
    Hub(Box<hub::Repo>),
}

impl Store {
    /// A folder that exists wins over a Hub id of the same spelling.
    pub fn open(model_path: &Path) -> Result<Self> {
        match model_path.to_str().filter(|id| !model_path.exists() && hub::is_id(id)) {
            Some(id) => Ok(Self::Hub(Box::new(hub::Repo::open(id, hub::Settings::from_env()?)?))),
            None if model_path.is_dir() => Ok(Self::Folder(model_path.into())),
            None => Err(Error::BadInput(format!(
                "--model-path {}: there is no such folder; give the one that holds transformer/ and text_encoder/, or \
                 a Hub id such as {}",
                model_path.display(),
                super::OFFICIAL_ID
            ))),
        }
    }

    pub fn path(&self, file: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(file),
            Self::Hub(repo) => repo.folder().join(file),
        }
    }

    /// Whether a small file exists. One that is on the Hub is fetched.
    pub fn has(&self, file: &str) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(self.path(file).exists()),
            Self::Hub(repo) => repo.fetch_if_exists(file),
        }
    }

    pub fn fetch(&self, large_files: &[String], stop: &AtomicBool) -> Result {
        match self {
            Self::Folder(_) => Ok(()),
            Self::Hub(repo) => repo.fetch(large_files, stop),
        }
    }

    pub fn text(&self, file: &str) -> Result<String> {
        let path = self.path(file);
        if !self.has(file)? {
            let remedy = "--model-path must hold a whole H3 checkpoint in the diffusers layout";
            return Err(Error::bad_file(&path, format!("it is missing; {remedy}")));
        }
        read_text(&path, TEXT_BYTES_MAX)
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        serde_json::from_str(&self.text(file)?).map_err(|error| self.damaged(file, error))
    }

    pub fn damaged(&self, file: &str, problem: impl std::fmt::Display) -> Error {
        Error::bad_file(
            &self.path(file),
            format!("{problem}; it is damaged or belongs to another model, so download it again"),
        )
    }
}

/// UTF-8, less a byte order mark.
pub fn read_text(path: &Path, bytes_max: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(bytes_max + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::bad_file(path, format!("cannot read it: {error}")))? as u64 > bytes_max {
        return Err(Error::bad_file(path, format!("it is larger than the limit of {}", h3run_plan::Bytes(bytes_max))));
    }
    // UTF-16 of plain letters is valid UTF-8, but for its zero bytes.
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').into()),
        _ => Err(Error::bad_file(path, "it is not UTF-8 text; save it as UTF-8")),
    }
}
