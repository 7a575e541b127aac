//! A source of files: a local folder, or a repository on the Hub.

use super::hub;
use super::local_files::{missing_file, read_text};
use crate::error::{Error, ErrorKind, Result};
use crate::weights::components::{COMFY_ID, OFFICIAL_ID};
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

/// The limit for a config or another text file. The largest real one, the tokenizer, is about 10 MiB.
const TEXT_BYTES_MAX: u64 = 64 << 20;

pub enum Store {
    Folder(PathBuf),
    Hub { repo: Box<hub::Repo>, is_official: bool },
}

impl Store {
    /// Opens the folder or Hub id that was given to `flag`. Errors name that flag.
    pub fn open(flag: &str, path: &Path) -> Result<Self> {
        let problem = match Self::hub_id(path) {
            Some(id) => return Self::on_hub(id, false).map_err(|error| neither_local_nor_on_hub(flag, id, error)),
            None if path.is_dir() => return Ok(Self::Folder(path.into())),
            None if path.exists() => {
                "it is a file, which --transformer, --text-encoder, --vae or --audio-vae would take"
            }
            None => "there is no such folder",
        };
        Err(Error::bad_input(problem)
            .at(format!("{flag} {}", path.display()))
            .remedy(format!("give a checkpoint's folder, ComfyUI's models folder, or a Hub id such as {OFFICIAL_ID}")))
    }

    pub(super) fn on_hub(id: &str, refresh: bool) -> Result<Self> {
        let open = if refresh { hub::Repo::begin_refresh } else { hub::Repo::open };
        let is_official = id.split('@').next() == Some(OFFICIAL_ID);
        Ok(Self::Hub { repo: Box::new(open(id, hub::Settings::from_env()?)?), is_official })
    }

    /// The Hub id and the path in that repository, if `path` has the form owner/name[@revision]/file.safetensors.
    /// A local folder of the same spelling wins, so that a mistyped file name in it is reported as such.
    pub fn split_hub_file(path: &Path) -> Option<(&str, &str)> {
        let is_remote = path.extension()? == "safetensors" && !path.parent()?.exists();
        if is_remote { hub::split_file_id(path.to_str()?) } else { None }
    }

    /// The path as a Hub id, if it has that form. A local path that exists takes precedence.
    pub fn hub_id(path: &Path) -> Option<&str> {
        if path.symlink_metadata().is_ok() {
            return None;
        }
        path.to_str().filter(|text| hub::is_id(text))
    }

    pub fn is_hub_id(path: &Path) -> bool {
        Self::hub_id(path).is_some()
    }

    /// The store of the folder that holds `path`, and the name of `path` within it.
    pub fn beside(path: &Path) -> Result<(Rc<Self>, String)> {
        let name = path.file_name().and_then(|name| name.to_str());
        let name = name.ok_or_else(|| Error::bad_file(path, "its name is not UTF-8 text").remedy("rename it"))?;
        Ok((Rc::new(Self::Folder(path.parent().unwrap_or(path).into())), name.into()))
    }

    pub fn repo(&self) -> Option<&hub::Repo> {
        if let Self::Hub { repo, .. } = self { Some(repo) } else { None }
    }

    pub fn is_hub(&self) -> bool {
        matches!(self, Self::Hub { .. })
    }

    pub fn is_official(&self) -> bool {
        matches!(self, Self::Hub { is_official: true, .. })
    }

    pub fn path(&self, file: &str) -> PathBuf {
        match self {
            Self::Folder(folder) => folder.join(file),
            Self::Hub { repo, .. } => repo.folder().join(file),
        }
    }

    /// Whether a small file exists. If the store is on the Hub, this also fetches the file.
    pub fn has(&self, file: &str) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(self.path(file).symlink_metadata().is_ok()),
            Self::Hub { repo, .. } => repo.fetch_if_exists(file),
        }
    }

    /// Whether a large file is on the Hub, without fetching it.
    pub fn offers(&self, file: &str) -> Result<bool> {
        self.repo().map_or(Ok(false), |repo| repo.offers(file))
    }

    pub fn fetch(&self, large_files: &[String], stop: &AtomicBool) -> Result {
        match self {
            Self::Folder(_) => Ok(()),
            Self::Hub { repo, .. } => repo.fetch(large_files, stop),
        }
    }

    pub fn text(&self, file: &str) -> Result<String> {
        let path = self.path(file);
        if !self.has(file)? || !path.exists() {
            return Err(missing_file(&path));
        }
        let text = read_text(&path, TEXT_BYTES_MAX)?;
        match text.trim_start() {
            page if page.starts_with('<') => {
                Err(Error::bad_file(&path, "it is a web page").remedy("download it again"))
            }
            pointer if pointer.starts_with("version https://git-lfs") => {
                Err(Error::bad_file(&path, "it is a Git LFS pointer, which `git lfs pull` replaces with the file"))
            }
            _ => Ok(text),
        }
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<T> {
        serde_json::from_str(&self.text(file)?).map_err(|error| self.damaged(file, error))
    }

    pub fn damaged(&self, file: &str, problem: impl std::fmt::Display) -> Error {
        Error::bad_file(&self.path(file), problem)
            .remedy("it is damaged or belongs to another model, so download it again")
    }
}

/// The error for a path that is neither local nor on the Hub. A relative path of two parts that does not exist has the
/// form of a Hub id, so the Hub's refusal may be only the result of a typing mistake. That is the likelier cause if the
/// first part is a local folder.
pub(super) fn neither_local_nor_on_hub(flag: &str, id: &str, hub_error: Error) -> Error {
    let is_surely_id = id.contains('@') || [OFFICIAL_ID, COMFY_ID].contains(&id);
    let (parent, _) = id.split_once('/').unwrap_or_default();
    if is_surely_id || hub_error.kind() == ErrorKind::Interrupted {
        hub_error.at(flag)
    } else if Path::new(parent).is_dir() {
        Error::bad_input(format!("there is no such folder or file in {parent}/"))
            .at(format!("{flag} {id}"))
            .remedy(format!("check the spelling; taken as a Hub id, it failed too: {hub_error}"))
    } else {
        hub_error.at(format!("{flag} {id}: there is no such folder or file, so it was taken as a Hub id"))
    }
}
