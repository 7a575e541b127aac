//! Brings the records that earlier releases kept of finished takes up to date, so that those takes are not made again.

use super::fingerprint::{Fingerprint, WeightRecords};
use super::manifest::{Entry, Manifest};
use crate::error::Result;
use crate::media::mp4::Tags;
use crate::pipeline::output::{LatentFile, last_name};
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The flags of the weights that decode.
const DECODER_FLAGS: [&str; 3] = ["vae", "audio-vae", "decoder"];

impl Manifest<'_> {
    /// The take's key in a manifest of version 1. It covered the last names of the files, and not the decoders.
    pub fn version_1_key(&self, format: impl Serialize) -> Result<String> {
        let destinations = &self.take.destinations;
        let names = destinations.names()?.map(|name| Some(last_name(&name?.real_path()?)));
        let shots = Vec::from_iter(self.take.states().map(|state| &state.fingerprint));
        let frames = destinations.frames.as_deref().map(last_name);
        Ok(Fingerprint::new().with((shots, names, destinations.video.is_some(), frames, format)).finish())
    }

    /// Enters the take of such an entry under today's key, unless its video's tags name other decoders than `weights`.
    pub fn upgrade(&self, old: &Entry, weights: &WeightRecords) -> Result {
        let path = self.folder.join(&old.file);
        if !path.is_file() || has_other_decoders(&path, weights) {
            return Ok(());
        }
        let entry = self.entry_as_found(&path)?;
        if entry.sha256 == old.sha256 { self.enter(entry) } else { Ok(()) }
    }

    /// The first release's marker holds only a path. The file there must show by its own metadata that it is this take's.
    pub fn upgrade_marker(&self) -> Result {
        let Ok(bytes) = std::fs::read(self.take.marker()) else { return Ok(()) };
        let path = PathBuf::from(OsStr::from_bytes(&bytes));
        let is_video = |tags: Tags| {
            let settings: serde_json::Value = serde_json::from_str(&tags.settings_json).unwrap_or_default();
            tags.prompt == self.take.prompt() && settings["seed"] == self.take.seed
        };
        let is_latents = |file: LatentFile| self.take.states().any(|state| state.fingerprint == file.about.fingerprint);
        if Tags::read(&path).is_ok_and(is_video) || LatentFile::open(&path).is_ok_and(is_latents) {
            _ = std::fs::remove_file(self.take.marker());
            self.enter(self.entry_as_found(&path)?)?;
        }
        Ok(())
    }

    /// Those releases numbered side files by the take's place in its command, which is the number that it has for now.
    fn entry_as_found(&self, main_file: &Path) -> Result<Entry> {
        let mut side_files = self.take.files()?.split_off(1);
        side_files.retain(|file| file.path.exists());
        let entry = self.entry_of(main_file, &side_files)?;
        let has_numbered = side_files.iter().any(|file| file.is_numbered);
        Ok(if has_numbered { entry } else { Entry { number: None, ..entry } })
    }
}

/// A video without tags cannot tell, and is taken at the manifest's word.
fn has_other_decoders(video: &Path, weights: &WeightRecords) -> bool {
    #[derive(Deserialize)]
    struct Settings {
        weights: WeightRecords,
    }
    let settings = Tags::read(video).ok().and_then(|tags| serde_json::from_str(&tags.settings_json).ok());
    settings.is_some_and(|Settings { weights: tagged }| {
        DECODER_FLAGS.into_iter().any(|flag| tagged.get(flag) != weights.get(flag))
    })
}
