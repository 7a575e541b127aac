//! `--like VIDEO.mp4`: the flags that made a video, from its tags.
//!
//! The tags may come from anyone. They can give only flags that describe a video, and only the last name of a file.

mod finder;
mod first_release;
mod shape;

use super::flags::Flags;
use super::keys::{LOSSY_KEYS, SHOT_KEYS, WEIGHT_KEYS};
use super::terminal::say;
use crate::error::{Error, Result};
use crate::media::mp4::Tags;
use crate::pipeline::{FileRecord, WeightRecords};
use finder::Finder;
use serde::Deserialize;
use shape::Shape;
use std::path::Path;

const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Settings {
    version: u32,
    #[serde(default)]
    device: String,
    #[serde(default)]
    run_flags: Vec<String>,
    #[serde(default)]
    weights: WeightRecords,
    #[serde(flatten)]
    first_shot: ShotSettings,
    /// Only a film has these.
    #[serde(default)]
    shots: Vec<ShotSettings>,
    /// A sound that `h3run decode` was given, and that the picture was not made to fit.
    decoded_with_soundtrack: Option<FileRecord>,
}

#[derive(Default, Deserialize)]
struct ShotSettings {
    /// The first release wrote none.
    flags: Option<Vec<String>>,
    #[serde(default)]
    files: Vec<FileRecord>,
    /// One for each flag that names a file. It is there only if two of the files have the same name.
    #[serde(default)]
    files_in_order: Vec<FileRecord>,
    /// How its inputs met the canvas. The releases that wrote none stretched them.
    fit: Option<String>,
    /// The names of its inputs, which are all that the first release wrote of them.
    #[serde(default)]
    inputs: Vec<String>,
}

impl ShotSettings {
    /// `words` and the `--fit` that the shot was made with. Another input or another shape gets today's default.
    fn with_fit(&self, words: &[String], typed: &Flags) -> Vec<String> {
        const FITTED: [&str; 4] = ["image", "last-image", "source", "continue"];
        let has = |flag: &str| words.iter().any(|word| word.starts_with(&format!("--{flag}=")));
        let is_fitted = FITTED.into_iter().any(has);
        // The first release's inputs cannot be found, so they are always typed, and count as the same.
        let is_first_release = self.flags.is_none() && !self.inputs.is_empty();
        let has_same_inputs = is_first_release || (is_fitted && !FITTED.into_iter().any(|flag| typed.has(flag)));
        let has_same_shape = !["aspect", "width", "height"].into_iter().any(|flag| typed.has(flag));
        let mut words = words.to_vec();
        if has_same_inputs && has_same_shape && !has("fit") {
            words.push(format!("--fit={}", self.fit.as_deref().unwrap_or("stretch")));
        }
        words
    }
}

/// What the tags give, apart from all that the typed flags hide. Every file in it has been found.
#[derive(Default)]
pub struct Like {
    pub flags: Flags,
    /// For a film, each shot's flags.
    pub shots: Vec<Flags>,
    pub weights: WeightRecords,
    /// The kind of device that made it.
    pub device: String,
}

impl Like {
    /// `config` only helps to find the weights.
    pub fn read(video: &Path, typed: &Flags, config: &Flags) -> Result<Self> {
        let Tags { prompt, settings_json, .. } = Tags::read(video)?;
        let unreadable = |problem: &str| {
            Error::bad_file(video, problem).remedy("give an MP4 that h3run made, without --no-metadata")
        };
        let settings: Settings =
            serde_json::from_str(&settings_json).map_err(|_| unreadable("its tags hold no settings"))?;
        if settings.version != FORMAT_VERSION {
            return Err(Error::bad_file(video, "a later h3run made it").remedy("upgrade this one"));
        }
        let (run_flags, first_flags) = match &settings.first_shot.flags {
            Some(flags) => (settings.run_flags.clone(), flags.clone()),
            None => {
                first_release::flags(&settings_json, typed).ok_or_else(|| unreadable("its tags hold no request"))?
            }
        };
        if let Some(sound) = &settings.decoded_with_soundtrack {
            say(format_args!(
                "warning: {} got the sound of {} only when it was decoded, so this video will not have it; \
                 add --save-latents, and then use `h3run decode --soundtrack`",
                video.display(),
                sound.name.escape_debug()
            ));
        }
        let finder = Finder::new(video, typed, config, &settings.weights);
        let run_keys = [WEIGHT_KEYS, LOSSY_KEYS, &["quality"]].concat();
        let mut flags = finder.weights(&typed.leaves_of(&Flags::from_words(&run_flags, &run_keys)?))?;
        let shot_keys = Vec::from_iter(SHOT_KEYS.iter().copied().filter(|key| *key != "prompt-file").chain(["cut"]));
        let shot = |words: &[String], own: &ShotSettings| {
            finder.inputs(&Flags::from_words(&own.with_fit(words, typed), &shot_keys)?, own)
        };
        let shots = settings.shots.iter().filter(|_| !typed.has("batch") && !typed.has("film"));
        let shots = shots.map(|own| shot(own.flags.as_deref().unwrap_or_default(), own)).collect::<Result<_>>()?;
        if settings.shots.is_empty() {
            let described = Vec::from_iter(Some(format!("--prompt={prompt}")).filter(|_| !prompt.is_empty()));
            flags =
                flags.and(shot(&first_flags, &settings.first_shot)?.over(&shot(&described, &ShotSettings::default())?));
        }
        let shape: Shape = serde_json::from_str(&settings_json).unwrap_or_default();
        if let Some(aspect) = shape.aspect_for(typed, &Flags::from_words(&first_flags, &shot_keys)?) {
            flags.push("aspect", aspect.to_string());
        }
        let weights = settings.weights.into_iter().filter(|(flag, _)| !typed.has(flag)).collect();
        Ok(Self { flags, shots, weights, device: settings.device })
    }
}
