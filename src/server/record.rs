//! What the queue keeps of a job on disk.

use crate::error::{Error, Result};
use crate::request::settings::{Flag, Layer, Settings, keys_of, parse};
use crate::store::files::PendingFile;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

pub const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Deserialize, Serialize)]
pub struct JobRecord {
    pub version: u32,
    /// Its place in the queue. Later jobs have higher numbers.
    pub number: u64,
    /// When it was accepted, in seconds since 1970.
    pub created_at: u64,
    pub completed_at: Option<u64>,
    /// Its settings as flags, with the server's defaults as they were then. Inputs are relative to the job's folder.
    pub flags: Vec<String>,
    pub remixed_from: Option<String>,
    #[serde(flatten)]
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    /// How many times it has started since it last finished a pass.
    pub fruitless_starts: u32,
}

/// What a job will make, according to its plan.
#[derive(Clone, Deserialize, Serialize)]
pub struct Outcome {
    pub size: [u32; 2],
    /// The length, at 24 frames a second.
    pub frames: u32,
    /// How many of those are the frames of a video of the server's, which it continues.
    pub earlier_frames: Option<u32>,
    /// The prompt of its last shot, if its flags give none, as when an edit takes those of its source's shots.
    pub last_prompt: Option<String>,
    /// Whether decoding its latents gives the whole video. It does not with a clip, a soundtrack or music.
    pub has_whole_latents: bool,
    /// The time by the plan, before it is corrected by the pace of earlier jobs.
    pub planned_seconds: f64,
    pub warnings: Vec<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Failure {
    pub code: String,
    pub message: String,
}

impl JobRecord {
    pub fn read(path: &Path) -> Result<Self> {
        let damaged = |cause| {
            Error::bad_file(path, "it is not a job's record").caused_by(cause).remedy("move its folder elsewhere")
        };
        let bytes = std::fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
        let fields: serde_json::Value = serde_json::from_slice(&bytes).map_err(damaged)?;
        if fields["version"].as_u64().is_some_and(|version| version > FORMAT_VERSION.into()) {
            return Err(Error::bad_file(path, "a later h3run made it").remedy("upgrade this one"));
        }
        serde_json::from_value(fields).map_err(damaged)
    }

    /// Writes the record atomically, and syncs it so that it outlasts a power cut.
    pub fn write(&self, path: &Path) -> Result {
        let file = PendingFile::of_own(path)?;
        file.attempt(|mut file| file.write_all(&serde_json::to_vec_pretty(self)?))?;
        let folder = file.folder().to_owned();
        file.commit()?;
        sync_folder(&folder)
    }

    pub fn settings(&self) -> Result<Settings> {
        settings_of(&self.flags)
    }

    /// The value of a flag that is given once.
    pub fn value_of(&self, name: &str) -> Option<&str> {
        self.flags.iter().find_map(|flag| flag.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
    }

    /// The prompt that clients see, and that an extension goes on with.
    pub fn prompt(&self) -> Option<&str> {
        self.value_of("prompt").or(self.outcome.last_prompt.as_deref())
    }

    pub fn is_unfinished(&self) -> bool {
        self.completed_at.is_none()
    }
}

pub fn settings_of(flags: &[String]) -> Result<Settings> {
    parse::from_words(flags, &keys_of::<Settings>())
}

pub fn flags_of(settings: &Settings) -> Vec<String> {
    let word = |Flag { name, value }| value.map_or(format!("--{name}"), |value| format!("--{name}={value}"));
    settings.flags().into_iter().map(word).collect()
}

/// Makes the names in a folder outlast a power cut.
pub fn sync_folder(folder: &Path) -> Result {
    let synced = File::open(folder).and_then(|folder| folder.sync_all());
    synced.map_err(|cause| Error::failed("writing failed").at(folder.display()).caused_by(cause))
}

pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}
