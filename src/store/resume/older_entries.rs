//! Brings the records that earlier releases kept of finished takes up to date, so that those takes are not made again.

use super::manifest::{Entry, Manifest};
use crate::error::Result;
use crate::media::mp4::Tags;
use crate::store::files::last_name;
use crate::store::fingerprint::{Fingerprint, WeightRecords};
use crate::store::latents::LatentFile;
use serde::{Deserialize, Serialize};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The flags of the weights that decode.
const DECODER_FLAGS: [&str; 3] = ["vae", "audio-vae", "decoder"];

/// The take's key in a manifest of version 1. It covered the last names of the files, and not the decoders.
pub fn version_1_key(manifest: &Manifest, format: impl Serialize) -> Result<String> {
    let destinations = &manifest.take.destinations;
    let names = destinations.names()?.map(|name| Some(last_name(&name?.real_path()?)));
    let shots = Vec::from_iter(manifest.take.states.iter().map(|state| &state.fingerprint));
    let frames = destinations.paths.frames.as_deref().map(last_name);
    Ok(Fingerprint::new().with((shots, names, destinations.paths.video.is_some(), frames, format)).finish())
}

/// Enters the take of a version 1 entry under today's key, unless its video's tags name other decoders than `weights`.
pub fn upgrade(manifest: &Manifest, old: &Entry, weights: &WeightRecords) -> Result {
    let path = manifest.folder.join(&old.file);
    if !path.is_file() || has_other_decoders(&path, weights) {
        return Ok(());
    }
    let entry = entry_as_found(manifest, &path)?;
    if entry.sha256 == old.sha256 { manifest.enter(entry) } else { Ok(()) }
}

/// Replaces the first release's marker, which holds only a path. The file there must show that it is this take's.
pub fn upgrade_marker(manifest: &Manifest) -> Result {
    let Ok(bytes) = std::fs::read(manifest.take.marker()) else { return Ok(()) };
    let path = PathBuf::from(OsStr::from_bytes(&bytes));
    let is_video = |tags: Tags| {
        let settings: serde_json::Value = serde_json::from_str(&tags.settings_json).unwrap_or_default();
        tags.prompt == manifest.take.prompt && settings["seed"] == manifest.take.seed
    };
    let is_latents =
        |file: LatentFile| manifest.take.states.iter().any(|state| state.fingerprint == file.about.fingerprint);
    if Tags::read(&path).is_ok_and(is_video) || LatentFile::open(&path).is_ok_and(is_latents) {
        _ = std::fs::remove_file(manifest.take.marker());
        manifest.enter(entry_as_found(manifest, &path)?)?;
    }
    Ok(())
}

/// An entry for the files that are there. Earlier releases numbered side files by the take's place in its command,
/// which is the number that it has until it begins.
fn entry_as_found(manifest: &Manifest, main_file: &Path) -> Result<Entry> {
    let mut side_files = manifest.take.destinations.files()?.split_off(1);
    side_files.retain(|file| file.path.exists());
    let entry = manifest.entry_of(main_file, &side_files)?;
    let has_numbered = side_files.iter().any(|file| file.is_numbered);
    Ok(if has_numbered { entry } else { Entry { number: None, ..entry } })
}

/// Whether a video's tags name other decoders. One without tags is taken at the manifest's word.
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
