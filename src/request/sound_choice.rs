//! The sound that `h3run decode` puts in the MP4: the soundtrack that the latents were sampled to, unless flags say
//! otherwise.

use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::store::fingerprint::{FileRecord, Stamps};
use crate::store::latents::{LatentFile, SavedSoundtrack};
use h3run_plan::FILM_FRAMES_MAX;
use serde::Deserialize;
use std::path::{Path, PathBuf};

/// What the flags ask for.
pub enum SoundChoice {
    AsSampled,
    File(PathBuf),
    /// The latents' own sound, whatever they were sampled to.
    Decoded,
}

impl SoundChoice {
    /// The soundtrack's file, and how many frames into it the latents begin.
    pub fn soundtrack_for(self, latents: &LatentFile) -> Result<Option<(PathBuf, u32)>> {
        let stamps = Stamps::default();
        let saved = latents.about.soundtrack.clone().or_else(|| in_older_settings(latents));
        if saved.as_ref().is_some_and(|saved| saved.first_frame > FILM_FRAMES_MAX) {
            let error = Error::bad_file(&latents.path, "they begin more than a day into their soundtrack");
            return Err(error.remedy("sample them again with --save-latents"));
        }
        match self {
            Self::Decoded => Ok(None),
            Self::File(path) => {
                let same = saved.filter(|saved| saved.file.is_at(&path, &stamps));
                Ok(Some((path, same.map_or(0, |saved| saved.first_frame))))
            }
            Self::AsSampled => {
                if let Some(saved) = &saved
                    && let Some(path) = find(saved, &latents.path, &stamps)
                {
                    emit(JobEvent::SoundtrackRemembered { path: &path });
                    return Ok(Some((path, saved.first_frame)));
                }
                if let Some(saved) = &latents.about.soundtrack {
                    return Err(missing(saved, &latents.path));
                }
                if let Some(name) = latents.about.parsed_settings().get("soundtrack").and_then(|name| name.as_str()) {
                    emit(JobEvent::SoundtrackUnknown { name });
                }
                Ok(None)
            }
        }
    }
}

/// How many frames into a sound these latents begin, if they were sampled to it.
pub fn place_in_soundtrack(latents: &LatentFile, path: &Path) -> Option<u32> {
    let saved = latents.about.soundtrack.as_ref().filter(|saved| saved.first_frame <= FILM_FRAMES_MAX)?;
    saved.file.is_at(path, &Stamps::default()).then_some(saved.first_frame)
}

/// Looks for a soundtrack where it was, and then near the latents or the working folder.
fn find(saved: &SavedSoundtrack, latents: &Path, stamps: &Stamps) -> Option<PathBuf> {
    let unmoved = saved.path.clone().filter(|path| saved.file.is_at(path, stamps));
    unmoved.or_else(|| saved.file.find(&[latents.parent()?, Path::new("")], stamps))
}

fn missing(saved: &SavedSoundtrack, latents: &Path) -> Error {
    let path = saved.path.as_deref().unwrap_or(Path::new(&saved.file.name));
    Error::bad_file(latents, format!("they were sampled to the soundtrack {path:?}, which has moved or changed"))
        .remedy("give it as --soundtrack, or give --no-soundtrack for the model's own version of it")
}

/// Earlier releases named the soundtrack only among the MP4's settings. Those do not say where in it a part of a video
/// begins, so they serve only for latents that hold the whole.
fn in_older_settings(latents: &LatentFile) -> Option<SavedSoundtrack> {
    #[derive(Deserialize)]
    struct Settings {
        soundtrack: String,
        files: Vec<FileRecord>,
        num_frames: u32,
    }
    let Settings { soundtrack, files, num_frames } = serde_json::from_str(&latents.about.settings).ok()?;
    let file = files.into_iter().find(|file| file.name == soundtrack)?;
    (num_frames == latents.shape.frames).then_some(SavedSoundtrack { file, path: None, first_frame: 0 })
}
