//! Turns a video's tags into settings.

use super::finder::Finder;
use super::first_release;
use super::shape::Shape;
use super::tags::{ShotTags, VideoTags};
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::media::mp4::Tags;
use crate::request::lines::LineFile;
use crate::request::record::shot_record;
use crate::request::settings::{Layer, LossySettings, Settings, WeightSettings, keys_of, parse};
use crate::store::fingerprint::WeightRecords;
use std::path::Path;

const FORMAT_VERSION: u32 = 1;

/// What the tags give, apart from all that the typed settings override. Every file in it has been found.
#[derive(Default)]
pub struct Like {
    pub settings: Settings,
    /// The settings of each shot, if the video is a film.
    pub shots: Vec<Settings>,
    pub weights: WeightRecords,
    /// The kind of device that made it.
    pub device: String,
}

impl Like {
    /// Reads a video's tags, and finds the files that they name. The `saved` defaults only help to find the weights.
    pub fn read(video: &Path, typed: &Settings, saved: &Settings) -> Result<Self> {
        let Tags { prompt, settings_json, .. } = Tags::read(video)?;
        let unreadable = |problem: &str| {
            Error::bad_file(video, problem).remedy("give an MP4 that h3run made, without --no-metadata")
        };
        let tags: VideoTags =
            serde_json::from_str(&settings_json).map_err(|_| unreadable("its tags hold no settings"))?;
        if tags.version != FORMAT_VERSION {
            return Err(Error::bad_file(video, "a later h3run made it").remedy("upgrade this one"));
        }
        let (run_flags, first_flags) = match &tags.first_shot.flags {
            Some(flags) => (tags.run_flags.clone(), flags.clone()),
            None => first_release::flags(&settings_json).ok_or_else(|| unreadable("its tags hold no request"))?,
        };
        let names = &tags.first_shot.inputs;
        if tags.first_shot.flags.is_none() && !names.is_empty() && shot_record(&typed.shot).1.is_empty() {
            emit(JobEvent::InputsUnexplained { names });
        }
        if let Some(sound) = &tags.decoded_with_soundtrack {
            emit(JobEvent::SoundAddedLater { video, name: &sound.name });
        }

        let finder = Finder::new(video, typed, saved, &tags.weights);
        let run_keys = [keys_of::<WeightSettings>(), keys_of::<LossySettings>(), vec!["quality".into()]].concat();
        let mut settings = finder.with_weights(parse::from_words(&run_flags, &run_keys)?.left_by(typed))?;
        let mut shot_keys = LineFile::Film.keys();
        shot_keys.retain(|key| key != "prompt-file");
        let find_inputs = |mut tagged: Settings, own: &ShotTags| {
            tagged.shot.inputs.fit = tagged.shot.inputs.fit.or(own.fit(&tagged, typed));
            finder.with_inputs(tagged, own)
        };
        let (mut first, mut shots) = (parse::from_words(&first_flags, &shot_keys)?, Vec::new());
        let shape: Shape = serde_json::from_str(&settings_json).unwrap_or_default();
        settings.shot.size.aspect = shape.aspect_for(typed.shot.size, first.shot.size.short_edge);
        if tags.shots.is_empty() {
            if first.shot.prompt.is_none() && !prompt.is_empty() {
                first.shot.prompt = Some(prompt);
            }
            settings.fill_from(&find_inputs(first, &tags.first_shot)?);
        } else if typed.takes.batch.is_none() && typed.takes.film.is_none() {
            for own in &tags.shots {
                shots.push(find_inputs(parse::from_words(own.flags.as_deref().unwrap_or_default(), &shot_keys)?, own)?);
            }
        }
        let (mut weights, typed_flags) = (tags.weights, typed.flags());
        weights.retain(|name, _| typed_flags.iter().all(|flag| flag.name != *name));
        Ok(Self { settings, shots, weights, device: tags.device })
    }
}
