//! Turns what a file records into settings, and finds the files that those name.

use super::finder::Finder;
use super::recorded::{OwnRecord, Recorded};
use super::shape::Shape;
use super::tags::{ShotTags, take_soundtrack_of_film};
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::request::record::shot_record;
use crate::request::settings::{Layer, Settings};
use crate::store::fingerprint::WeightRecords;
use std::path::Path;

/// The settings from the file of `--like`, less those that typed flags override. The files that they name are found.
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
    /// Reads a file's record, and finds the files that it names. The `saved` defaults only help to find the weights.
    pub fn read(video: &Path, typed: &Settings, saved: &Settings) -> Result<Self> {
        match Recorded::read(video, typed, saved)? {
            Recorded::Own(record) => Self::of_own(*record, video, typed, saved),
            Recorded::ComfyUi(graph) => {
                let size = graph.shot.size;
                let mut settings = graph.left_by(typed);
                if let (Some(width), Some(height)) = (size.width, size.height) {
                    settings.shot.size.aspect = Shape::of_size([width, height]).aspect_for(typed.shot.size, None);
                }
                emit(JobEvent::NoiseDiffersFromComfyUi);
                Ok(Self { settings, ..Self::default() })
            }
        }
    }

    fn of_own(record: OwnRecord, video: &Path, typed: &Settings, saved: &Settings) -> Result<Self> {
        let OwnRecord { tags, shape, run, first_shot, shots: tagged_shots, .. } = record;
        let names = &tags.first_shot.inputs;
        if tags.first_shot.flags.is_none() && !names.is_empty() && shot_record(&typed.shot).1.is_empty() {
            emit(JobEvent::InputsUnexplained { names });
        }
        if let Some(sound) = &tags.decoded_with_soundtrack {
            emit(JobEvent::SoundAddedLater { video, name: &sound.name });
        }

        let finder = Finder::new(video, typed, saved, &tags.weights);
        let (mut settings, mut shots) = (finder.with_weights(run.left_by(typed))?, Vec::new());
        // The crop was for the video's own size, and the trim for its own length.
        let size = typed.shot.size;
        settings.run.framing.crop.take_if(|_| size.has_shape() || size.short_edge.is_some());
        settings.run.framing.trim.take_if(|_| size.frames().is_some());
        let preset = settings.run.lossy.preset();
        let find_inputs =
            |tagged: Settings, own: &ShotTags| finder.with_inputs(own.with_implied(tagged, preset, typed), own);
        settings.shot.size.aspect = shape.aspect_for(typed.shot.size, first_shot.shot.size.short_edge);
        if tags.shots.is_empty() {
            settings.fill_from(&find_inputs(first_shot, &tags.first_shot)?);
        } else if typed.takes.batch.is_none() && typed.takes.film.is_none() {
            for (tagged, own) in tagged_shots.into_iter().zip(&tags.shots) {
                shots.push(find_inputs(tagged, own)?);
            }
            settings.shot.edit.soundtrack = take_soundtrack_of_film(&mut shots, &tags.shots);
        }
        if let Some(music) = tags.music.as_ref().filter(|_| typed.takes.music.is_none() && !typed.takes.no_decode) {
            let mut choice = music.choice();
            choice.path = finder.input("music", &choice.path, &[&music.file])?;
            settings.takes.music = Some(choice);
        }
        let (mut weights, typed_flags) = (tags.weights, typed.flags());
        weights.retain(|name, _| typed_flags.iter().all(|flag| flag.name != *name));
        Ok(Self { settings, shots, weights, device: tags.device })
    }
}
