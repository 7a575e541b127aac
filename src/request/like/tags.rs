//! The JSON in a video's tags.

use crate::media::Fit;
use crate::request::settings::values::MusicChoice;
use crate::request::settings::{Layer, Settings};
use crate::store::files::last_name;
use crate::store::fingerprint::{FileRecord, WeightRecords};
use crate::store::latents::SourceShot;
use clap::ValueEnum;
use h3run_plan::Preset;
use serde::Deserialize;
use std::path::{Path, PathBuf};

#[derive(Deserialize)]
pub struct VideoTags {
    pub version: u32,
    #[serde(default)]
    pub device: String,
    #[serde(default)]
    pub run_flags: Vec<String>,
    #[serde(default)]
    pub weights: WeightRecords,
    #[serde(flatten)]
    pub first_shot: ShotTags,
    /// The tags of each shot, if the video is a film.
    #[serde(default)]
    pub shots: Vec<ShotTags>,
    /// The length of the whole video.
    #[serde(default)]
    pub num_frames: u32,
    /// The frame of the video at which the file begins, if it holds only a part, as the latents of a scene do.
    pub first_frame: Option<u32>,
    /// For a continued video, the shots of its old part.
    #[serde(default)]
    pub earlier_shots: Vec<SourceShot>,
    /// For an edit of a film or of a continued video, the shots of that.
    #[serde(default)]
    pub source_shots: Vec<SourceShot>,
    /// Whether it was given no prompt, and took theirs.
    #[serde(default)]
    pub has_prompts_of_source: bool,
    /// A sound that `h3run decode` was given, and that the picture was not made to fit.
    pub decoded_with_soundtrack: Option<FileRecord>,
    pub music: Option<MusicTags>,
}

#[derive(Deserialize)]
pub struct MusicTags {
    pub file: FileRecord,
    pub gain: f32,
}

impl MusicTags {
    /// The setting, with the file's name in place of its path.
    pub fn choice(&self) -> MusicChoice {
        MusicChoice { path: last_name(Path::new(&self.file.name)).into(), gain: self.gain.clamp(0.0, 10.0) }
    }
}

#[derive(Deserialize)]
pub struct ShotTags {
    /// The shot's flags. The first release wrote none.
    pub flags: Option<Vec<String>>,
    #[serde(default)]
    pub files: Vec<FileRecord>,
    /// A record for each flag that names a file. The list is written only if two files have the same name.
    #[serde(default)]
    pub files_in_order: Vec<FileRecord>,
    /// In a film, the first frame that the shot adds.
    pub first_new_frame: Option<u32>,
    /// Whether its soundtrack is for this shot alone, and not for the whole film.
    #[serde(default)]
    pub has_own_soundtrack: bool,
    /// How its inputs met the canvas. The releases that wrote none stretched them.
    fit: Option<String>,
    /// The names of its inputs, which are all that the first release wrote of them.
    #[serde(default)]
    pub inputs: Vec<String>,
    /// How many passes ran at half size.
    #[serde(default)]
    draft_passes: u32,
}

impl ShotTags {
    /// Adds the flags that the shot needs to come out the same, although they were not given for it. `preset` is the
    /// video's own, unless a typed one overrides it.
    pub fn with_implied(&self, mut tagged: Settings, preset: Preset, typed: &Settings) -> Settings {
        // An earlier release's presets had no draft passes, and nor has a preset that finds no upscaler.
        if preset.has_draft_passes() && self.draft_passes == 0 {
            tagged.shot.schedule.draft_passes = Some(0);
        }
        tagged.shot.inputs.fit = tagged.shot.inputs.fit.or(self.fit(&tagged, typed));
        tagged
    }

    /// The `--fit` that the shot was made with, unless `typed` gives it another input or another shape.
    fn fit(&self, tagged: &Settings, typed: &Settings) -> Option<Fit> {
        // The first release's inputs cannot be found, so they are always typed, and count as the same.
        let is_first_release = self.flags.is_none() && !self.inputs.is_empty();
        let has_same_inputs = is_first_release || (has_fitted_input(tagged) && !has_fitted_input(typed));
        if !has_same_inputs || typed.shot.size.has_shape() {
            return None;
        }
        Fit::from_str(self.fit.as_deref().unwrap_or("stretch"), false).ok()
    }
}

/// Takes the soundtrack of a whole film from the shot whose tags name it.
pub fn take_soundtrack_of_film(shots: &mut [Settings], tags: &[ShotTags]) -> Option<PathBuf> {
    shots.iter_mut().zip(tags).find(|(_, tags)| !tags.has_own_soundtrack)?.0.shot.edit.soundtrack.take()
}

fn has_fitted_input(Settings { shot, .. }: &Settings) -> bool {
    !shot.inputs.keyframes().is_empty() || shot.edit.source.is_given() || shot.edit.r#continue.is_given()
}
