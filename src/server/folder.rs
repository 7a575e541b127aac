//! A job's own folder: its record, its inputs, its state while it runs, and then its latents and its thumbnail.

use super::guard::random_hex;
use super::record::sync_folder;
use super::refusal::{Answer, Refusal};
use crate::error::Result;
use crate::request::settings::{Layer, Settings};
use crate::store::files::last_name;
use h3run_plan::Bytes;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

pub const ID_START: &str = "video_";
const INPUTS: &str = "inputs";
const INPUTS_MAX: u32 = 32;
const NAME_CHARACTERS_MAX: usize = 60;

/// The limits on inputs, and how much all the jobs' inputs take.
pub struct InputRoom {
    pub file_bytes_max: u64,
    pub total_bytes_max: u64,
    pub used_bytes: AtomicU64,
}

/// A job's folder on disk. Dropping this removes the folder, unless it holds a `job.json`.
pub struct JobFolder {
    pub id: String,
    pub path: PathBuf,
    inputs: AtomicU32,
    input_bytes: AtomicU64,
    room: Arc<InputRoom>,
}

impl JobFolder {
    pub fn create(parent: &Path, room: &Arc<InputRoom>) -> Answer<Self> {
        let path = parent.join(format!("{ID_START}{}", random_hex::<16>()?));
        fs::create_dir(&path).map_err(Refusal::of_disk)?;
        Ok(Self::open(path, room))
    }

    pub fn open(path: PathBuf, room: &Arc<InputRoom>) -> Self {
        let input_bytes = input_files(&path).filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        room.used_bytes.fetch_add(input_bytes, SeqCst);
        Self { id: last_name(&path), path, inputs: 0.into(), input_bytes: input_bytes.into(), room: room.clone() }
    }

    pub fn record(&self) -> PathBuf {
        self.path.join("job.json")
    }

    /// Where the engine writes the video. It moves out of this folder when the job is finished.
    pub fn new_video(&self) -> PathBuf {
        self.path.join("video.mp4")
    }

    pub fn latents(&self) -> PathBuf {
        self.path.join("latents.safetensors")
    }

    pub fn thumbnail(&self) -> PathBuf {
        self.path.join("thumbnail.jpg")
    }

    /// Makes a place for a new input, and returns its relative path. The client's `name` loses any unsafe characters.
    pub fn new_input(&self, name: &str) -> Answer<PathBuf> {
        let index = self.inputs.fetch_add(1, SeqCst);
        if index >= INPUTS_MAX {
            return Err(Refusal::too_large(format!("a request may have at most {INPUTS_MAX} files")));
        }
        let harmless = |own: char| if own.is_alphanumeric() || "._-".contains(own) { own } else { '_' };
        let name = Vec::from_iter(name.rsplit(['/', '\\']).next().unwrap_or_default().chars().map(harmless));
        let name = String::from_iter(&name[name.len().saturating_sub(NAME_CHARACTERS_MAX)..]);
        let name = Some(name.trim_start_matches(['.', '-'])).filter(|name| !name.is_empty()).unwrap_or("upload");
        let folder = Path::new(INPUTS).join(index.to_string());
        fs::create_dir_all(self.path.join(&folder)).map_err(Refusal::of_disk)?;
        Ok(folder.join(name))
    }

    /// Counts more bytes of its inputs against the limit on all jobs' inputs.
    pub fn take_room(&self, bytes: u64) -> Answer<()> {
        self.input_bytes.fetch_add(bytes, SeqCst);
        if self.room.used_bytes.fetch_add(bytes, SeqCst) + bytes > self.room.total_bytes_max {
            let limit = Bytes(self.room.total_bytes_max);
            return Err(Refusal::too_large(format!(
                "the inputs of all videos would take over {limit}; delete some videos, or raise --upload-total"
            )));
        }
        Ok(())
    }

    pub fn room(&self) -> &InputRoom {
        &self.room
    }

    /// Copies another job's file, so that this one does not depend on that job. Returns the copy's relative path.
    pub fn copy_in(&self, file: &Path) -> Answer<PathBuf> {
        let refusal = |cause: std::io::Error| match cause.kind() {
            std::io::ErrorKind::NotFound => Refusal::not_found("that video's files have been removed from the server"),
            _ => Refusal::of_disk(cause),
        };
        self.take_room(file.metadata().map_err(refusal)?.len())?;
        let copy = self.new_input(&last_name(file))?;
        fs::copy(file, self.path.join(&copy)).map_err(refusal)?;
        Ok(copy)
    }

    /// Copies the inputs that `settings` name from `other` into this folder, and points the settings at the copies.
    pub fn adopt(&self, mut settings: Settings, other: &Self) -> Answer<Settings> {
        for path in own_paths(&mut settings) {
            *path = self.copy_in(&other.path.join(&path))?;
        }
        Ok(settings)
    }

    /// The settings with full paths for their inputs.
    pub fn locate(&self, mut settings: Settings) -> Settings {
        for path in own_paths(&mut settings) {
            *path = self.path.join(&path);
        }
        settings
    }

    /// Strips the server's folders from the paths of this job's inputs in a message.
    pub fn with_plain_names(&self, mut message: String) -> String {
        for index in 0..INPUTS_MAX {
            message = message.replace(&format!("{}/{INPUTS}/{index}/", self.path.display()), "");
        }
        message
    }

    /// Makes the folder and its inputs outlast a power cut.
    pub fn sync(&self) -> Result {
        for file in input_files(&self.path) {
            File::open(&file).and_then(|file| file.sync_all()).map_err(crate::error::Error::failed)?;
            file.ancestors().skip(1).take(2).try_for_each(sync_folder)?;
        }
        self.path.ancestors().take(2).try_for_each(sync_folder)
    }
}

/// The paths that are relative to a job's folder. That leaves out LoRAs and the files of the server's defaults.
fn own_paths(settings: &mut Settings) -> impl Iterator<Item = &mut PathBuf> {
    settings
        .paths_mut()
        .into_iter()
        .filter(|(flag, path)| flag != "lora" && path.starts_with(INPUTS))
        .map(|(_, path)| path)
}

fn input_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let within = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    within(folder.join(INPUTS)).flat_map(within)
}

impl Drop for JobFolder {
    fn drop(&mut self) {
        self.room.used_bytes.fetch_sub(self.input_bytes.load(SeqCst), SeqCst);
        if !self.record().exists() {
            // If this fails, the next server removes the folder when it starts.
            _ = fs::remove_dir_all(&self.path);
        }
    }
}
