//! Refuses a schedule that a model with several output heads cannot follow.
//!
//! Each head gives the mean velocity over its own fixed step. So a pass must cover whole steps, at the shifts that they
//! were trained with, and must take Euler's step with the result.

use super::settings::ShotSettings;
use super::upscale::REFINING_TIMESTEPS;
use crate::error::{Error, Result};
use crate::weights::Recipe;
use h3run_plan::Schedule;

pub fn check(schedule: &Schedule, settings: &ShotSettings, recipe: &Recipe) -> Result {
    let Some(count) = recipe.heads else { return Ok(()) };
    let refuse = |flag: &str, problem: &str, remedy: &str| {
        Err(Error::bad_input(format!("{} has {count} output heads, {problem}", recipe.name)).at(flag).remedy(remedy))
    };
    if settings.schedule.timesteps == REFINING_TIMESTEPS {
        let remedy = "give --passes 2 --strength 0.25, or other weights";
        return refuse("upscale", "which do not suit the usual passes for refining", remedy);
    }
    if let Some(sampler) = schedule.method().tag() {
        return refuse(&format!("--sampler {sampler}"), "which were trained for Euler's steps", "leave the flag out");
    }
    if schedule.skips_passes() {
        return refuse(
            "--full-every",
            "and a skipped pass would leave some of them out",
            "give fewer --passes instead",
        );
    }
    let given = [("--video-shift", settings.schedule.video_shift), ("--audio-shift", settings.schedule.audio_shift)];
    for ((flag, given), own) in given.into_iter().zip(recipe.shifts) {
        if given.is_some_and(|given| given != own) {
            return refuse(flag, &format!("which were trained for a shift of {own}"), "leave the flag out");
        }
    }
    if schedule.suits_heads(count) {
        return Ok(());
    }
    let (passes, problem) = (schedule.passes(), "and each pass must take a whole number of them");
    if !settings.schedule.timesteps.is_empty() {
        let step = 1000.0 / f64::from(count);
        refuse("--timesteps", problem, &format!("give positions that, times any --strength, are multiples of {step}"))
    } else if settings.edit.strength.is_some() && passes <= count {
        let step = f64::from(passes) / f64::from(count);
        refuse("--strength", problem, &format!("for {passes} passes, give a multiple of {step}"))
    } else {
        refuse("--passes", problem, &format!("give a number of passes that divides {count}, and not {passes}"))
    }
}
