//! Works out a take's canvas, length and schedule, and measures its input files. None of this needs the weights.

use super::options::{InputOptions, ScheduleOptions, SizeOptions, TakeOptions};
use super::output::format_of;
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::media::footage::Picture;
use crate::media::{self, Fit, InputFile, Sizing};
use crate::weights::Recipe;
use h3run_plan::{Conditions, Preset, Request, Schedule, canvas_for, round_frames};
use std::ops::RangeInclusive;

const DEFAULT_SHORT_EDGE: u32 = 768;
const DEFAULT_REFERENCE_SHORT_EDGE: u32 = 2048;
/// 4 to 15 seconds, rounded as requests are.
const TRAINED_FRAMES: RangeInclusive<u32> = 107..=362;

/// What stands in for options that are left out.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub canvas: [u32; 2],
    pub frames: u32,
    pub passes: u32,
    /// For a plan with no prompt.
    pub tokens: u32,
    pub preset: Preset,
}

impl Defaults {
    pub const USUAL: Self = Self { canvas: [1344, 768], frames: 124, passes: 49, tokens: 512, preset: Preset::Exact };
}

/// The request's tokens and schedule are provisional, since they depend on the checkpoint.
pub fn measure(options: &TakeOptions, defaults: Defaults) -> Result<(Request, Vec<InputFile>)> {
    let TakeOptions { size, inputs, .. } = options;
    media::check_counts(!inputs.keyframes.is_empty(), &inputs.references)?;
    let canvas @ [width, height] = canvas(size, inputs, defaults)?;
    format_of(width, height).check()?;
    let asked = size.frames.unwrap_or(defaults.frames);
    let (frames, schedule) = (round_frames(asked), schedule(&options.schedule, &Recipe::default(), defaults)?);
    let mut request = Request { width, height, frames, tokens: 1, schedule, conditions: Conditions::default() };
    request.check().map_err(Error::bad_input)?;

    let mut files = Vec::new();
    // As in diffusers, a second keyframe is cropped to follow the first.
    for ((role, path), fit) in inputs.keyframes.iter().zip([inputs.fit, Fit::Crop]) {
        files.push(InputFile::keyframe(path, *role, canvas, fit)?);
    }
    let sizing = Sizing {
        image_short_edge: inputs.reference_image_short_edge.unwrap_or(DEFAULT_REFERENCE_SHORT_EDGE),
        clip_short_edge: size.short_edge.unwrap_or(DEFAULT_SHORT_EDGE),
        frames_max: frames,
    };
    for (kind, path) in &inputs.references {
        files.push(InputFile::reference(*kind, path, &sizing)?);
    }
    request.conditions.items = files.iter().map(|file| file.condition).collect();

    if frames != asked {
        emit(PipelineEvent::FramesRoundedUp { asked, frames });
    }
    if !TRAINED_FRAMES.contains(&frames) {
        emit(PipelineEvent::UntrainedLength { frames });
    }
    Ok((request, files))
}

/// A side that is not given follows the first keyframe's aspect ratio, or else 16:9.
fn canvas(size: &SizeOptions, inputs: &InputOptions, defaults: Defaults) -> Result<[u32; 2]> {
    let SizeOptions { width, height, short_edge, .. } = *size;
    let default = match inputs.keyframes.first().filter(|_| width.is_none() || height.is_none()) {
        Some((_, path)) => {
            let ratio = media::aspect_ratio(path, Picture::size_of(path)?, "crop it, or give --height and --width")?;
            canvas_for(ratio, short_edge.unwrap_or(DEFAULT_SHORT_EDGE))
        }
        None => short_edge.map_or(defaults.canvas, |edge| canvas_for(16.0 / 9.0, edge)),
    };
    Ok([width.unwrap_or(default[0]), height.unwrap_or(default[1])])
}

/// Options override the recipe. A few-step model keeps its own timesteps if as many passes are asked for as it has.
pub fn schedule(options: &ScheduleOptions, recipe: &Recipe, defaults: Defaults) -> Result<Schedule> {
    let ScheduleOptions { passes, ref timesteps, video_shift, audio_shift, full_every, exact_passes, method } =
        *options;
    let shifts = [video_shift.unwrap_or(recipe.shifts[0]), audio_shift.unwrap_or(recipe.shifts[1])];
    let follows_recipe = timesteps.is_empty() && passes.is_none_or(|passes| passes as usize == recipe.timesteps.len());
    let timesteps = if follows_recipe { &recipe.timesteps } else { timesteps };
    let (schedule, flag) = if timesteps.is_empty() {
        (Schedule::even(passes.or(recipe.passes).unwrap_or(defaults.passes), shifts), "--steps")
    } else {
        (Schedule::at(&Vec::from_iter(timesteps.iter().map(|timestep| timestep / 1000.0)), shifts), "--timesteps")
    };
    let schedule = schedule.map_err(|problem| Error::bad_input(problem).at(flag))?;
    let full_every = full_every.unwrap_or(defaults.preset.full_every(schedule.passes()));
    Ok(schedule.with_shortcuts(full_every, exact_passes).with_method(method))
}
