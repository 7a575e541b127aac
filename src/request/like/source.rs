//! The prompt and the settings that a `--source` gives its edit, if h3run made it.
//!
//! It does not give its seed, since the same noise would tend to give the same result again. It gives nothing
//! lossy, since a draft is often the source of the final video.

use super::finder::Finder;
use super::read::Like;
use super::recorded::OwnRecord;
use super::tags::ShotTags;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::settings::values::Seed;
use crate::request::settings::{Framing, Layer, ScheduleSettings, Settings};
use h3run_plan::FRAMES_PER_SECOND;
use std::path::Path;

/// The times that a run prints for its shots are rounded to this.
const ROUNDING_SECONDS: f64 = 1e-3;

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
        // An upscaled video's schedule and LoRAs were for refining, and would make nothing from noise.
        let was_upscaled = record.run.weights.upscaler.is_some() && record.first_shot.shot.edit.source.is_some();
        let has_other_work = was_upscaled && typed.weights.upscaler.is_none();
        // The source's schedule would not suit the LoRAs of the saved defaults.
        weights.weights.no_lora = weights.weights.lora.is_empty() && !saved.weights.lora.is_empty() && !has_other_work;
        if has_other_work {
            weights.weights.lora.clear();
        }
        let mut settings = finder.with_weights(weights.left_by(typed)).map_err(blame)?;
        if let Some((shot, tags)) = shot_under_edit(&record, &typed.shot.edit.redo) {
            let mut own = of_shot(shot, typed, record.shots.is_empty());
            if has_other_work {
                own.shot.schedule = ScheduleSettings::default();
            }
            if needs_listed_prompts(&record, &typed.shot.edit.redo) {
                (own.shot.prompt, own.shot.inputs.image, own.shot.inputs.last_image) = (None, None, None);
                // Upscaling takes no references.
                if typed.weights.upscaler.is_some() {
                    own.shot.inputs = Default::default();
                }
            }
            if saved.shot.seed.is_none() {
                own.shot.seed = seed_for_redoing(shot.shot.seed, typed);
            }
            settings.fill_from(&finder.with_inputs(own, tags).map_err(blame)?);
        }
        if settings.is_given() {
            emit(JobEvent::SettingsInherited { source, settings: &settings });
        }
        Ok(settings)
    }

    /// The prompt of a file that h3run made, unless it has several, as a film does.
    pub fn only_prompt_of(file: &Path) -> Option<String> {
        let record = OwnRecord::of_file(file)?;
        let is_single = record.shots.is_empty() && !needs_listed_prompts(&record, &[]);
        record.first_shot.shot.prompt.filter(|_| is_single)
    }

    /// Whether the windows of an edit of these `ranges` take their prompts from a file's shots, unless one is given.
    pub fn gives_prompts_of_shots(file: &Path, ranges: &[[f64; 2]]) -> bool {
        OwnRecord::of_file(file).is_some_and(|record| needs_listed_prompts(&record, ranges))
    }

    /// How the video of some latents was cropped and trimmed. The trim is left out unless they hold all of it.
    pub fn framing_of(latents: &Path) -> Framing {
        let Some(record) = OwnRecord::of_file(latents) else { return Framing::default() };
        let framing = record.run.run.framing;
        let is_whole = record.first_frame.is_some() && record.tags.first_frame.is_none();
        Framing { trim: framing.trim.filter(|_| is_whole), ..framing }
    }
}

/// The default seed for redoing a part of a source, where the usual 0 would give the source's own noise again.
pub fn seed_for_redoing(of_source: Option<Seed>, typed: &Settings) -> Option<Seed> {
    let (edit, has_seed) = (&typed.shot.edit, typed.shot.seed.is_some() || typed.takes.seeds.is_given());
    let would_repeat = of_source == Some(Seed::Number(0)) && (edit.redo.is_given() || edit.mask.is_given());
    (would_repeat && !has_seed).then_some(Seed::Number(1))
}

/// The source's only shot, or the one shot of a film in which all the ranges lie.
fn shot_under_edit<'a>(record: &'a OwnRecord, ranges: &[[f64; 2]]) -> Option<(&'a Settings, &'a ShotTags)> {
    if record.shots.is_empty() {
        return Some((&record.first_shot, &record.tags.first_shot));
    }
    let starts = record.tags.shots.iter().map(|shot| seconds_into_file(record, shot.first_new_frame?));
    let starts: Vec<f64> = starts.collect::<Option<_>>()?;
    let first = ranges.iter().map(|range| range[0]).reduce(f64::min)?;
    let index = starts.iter().rposition(|&start| start <= first + ROUNDING_SECONDS)?;
    let end = starts.get(index + 1).map_or(f64::MAX, |next| next + ROUNDING_SECONDS);
    ranges.iter().all(|range| range[1] <= end).then(|| (&record.shots[index], &record.tags.shots[index]))
}

/// Whether the ranges touch shots that the tags only list: those of an edited film, or of a continued video's old part.
/// With no range, all of the source is edited.
fn needs_listed_prompts(record: &OwnRecord, ranges: &[[f64; 2]]) -> bool {
    let Some(last) = record.tags.earlier_shots.last() else { return !record.tags.source_shots.is_empty() };
    let first = ranges.iter().map(|range| range[0]).reduce(f64::min).unwrap_or(0.0);
    seconds_into_file(record, last.end_frame).is_some_and(|end| first + ROUNDING_SECONDS < end)
}

/// The time in the file of a frame of its video. It is negative for a frame of an earlier scene.
fn seconds_into_file(record: &OwnRecord, frame: u32) -> Option<f64> {
    Some((f64::from(frame) - f64::from(record.first_frame?)) / f64::from(FRAMES_PER_SECOND))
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
        own.shot.schedule = shot.schedule.clone().without_lossy_passes();
    }
    own
}
