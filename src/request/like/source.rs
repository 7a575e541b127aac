//! The prompt and the settings that a `--source` gives its edit, if h3run made it.
//!
//! It gives no seed, since the same noise would tend to give the same result again. It gives nothing lossy, since a
//! draft is often the source of the final video.

use super::finder::Finder;
use super::read::Like;
use super::recorded::OwnRecord;
use super::tags::ShotTags;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::settings::{Layer, ScheduleSettings, Settings};
use h3run_plan::FRAMES_PER_SECOND;
use std::path::Path;

impl Like {
    /// The settings from `--source`, less those that `typed` overrides. `saved` only helps to find the weights.
    pub fn of_source(typed: &Settings, saved: &Settings) -> Result<Settings> {
        let Some(source) = typed.shot.edit.source.as_ref().filter(|_| typed.takes.like.is_none()) else {
            return Ok(Settings::default());
        };
        let Some(record) = OwnRecord::of_file(source) else { return Ok(Settings::default()) };
        let finder = Finder::new(source, typed, saved, &record.tags.weights);
        let blame = |error: Error| error.at(format!("--source {}", source.display()));
        let mut weights = Settings { weights: record.run.weights.clone(), ..Settings::default() };
        // An inherited `--upscaler` would enlarge the source, which the user has not asked for.
        weights.weights.upscaler = None;
        // The source's schedule would not suit the LoRAs of the saved defaults.
        weights.weights.no_lora = weights.weights.lora.is_empty() && !saved.weights.lora.is_empty();
        let mut settings = finder.with_weights(weights.left_by(typed)).map_err(blame)?;
        if let Some((shot, tags)) = shot_under_edit(&record, &typed.shot.edit.redo) {
            let own = of_shot(shot, typed, record.shots.is_empty());
            settings.fill_from(&finder.with_inputs(own, tags).map_err(blame)?);
        }
        if settings.is_given() {
            emit(JobEvent::SettingsInherited { source, settings: &settings });
        }
        Ok(settings)
    }

    /// The prompt of a file that h3run made, unless it is a film, which has several.
    pub fn only_prompt_of(file: &Path) -> Option<String> {
        OwnRecord::of_file(file).filter(|record| record.shots.is_empty())?.first_shot.shot.prompt
    }
}

/// The source's only shot, or the one shot of a film in which all the ranges lie.
fn shot_under_edit<'a>(record: &'a OwnRecord, ranges: &[[f64; 2]]) -> Option<(&'a Settings, &'a ShotTags)> {
    if record.shots.is_empty() {
        return Some((&record.first_shot, &record.tags.first_shot));
    }
    let starts =
        record.tags.shots.iter().map(|shot| Some(f64::from(shot.first_new_frame?) / f64::from(FRAMES_PER_SECOND)));
    let starts: Vec<f64> = starts.collect::<Option<_>>()?;
    let first = ranges.iter().map(|range| range[0]).reduce(f64::min)?;
    // The times that the run printed are rounded to milliseconds.
    let index = starts.iter().rposition(|&start| start <= first + 1e-3)?;
    let end = starts.get(index + 1).map_or(f64::MAX, |next| next + 1e-3);
    ranges.iter().all(|range| range[1] <= end).then(|| (&record.shots[index], &record.tags.shots[index]))
}

/// What an edit takes from a shot. `is_whole` says that the shot is all of the source.
fn of_shot(Settings { shot, .. }: &Settings, typed: &Settings, is_whole: bool) -> Settings {
    let mut own = Settings::default();
    // The prompt names the keyframes and the references by their labels, so they come together or not at all.
    if typed.shot.prompt.is_none() && typed.shot.prompt_file.is_none() {
        own.shot.prompt = shot.prompt.clone();
        let (inputs, from) = (&mut own.shot.inputs, &shot.inputs);
        (inputs.references, inputs.reference_image_short_edge) =
            (from.references.clone(), from.reference_image_short_edge);
        if is_whole {
            (inputs.image, inputs.last_image) = (from.image.clone(), from.last_image.clone());
        }
    }
    // Likewise, a schedule goes with its LoRAs.
    if typed.weights.lora.is_empty() && !typed.weights.no_lora {
        let exact =
            ScheduleSettings { full_every: None, exact_passes: None, draft_passes: None, ..shot.schedule.clone() };
        own.shot.schedule = exact;
    }
    own
}
