//! The commands that make a video or fetch weights. Each only calls the engine, and says what it found.

use super::args::DecodeArgs;
use super::gather::{Gathered, gather, submission};
use super::messages::describe;
use super::prompt::warn_of_slips;
use super::signals::Signals;
use super::terminal::{can_draw_in_colour, is_quiet, print, say, say_event, say_in_detail};
use crate::engine::{Admitted, Engine, Report, WallTime};
use crate::error::Result;
use crate::request::settings::{Layer, Settings, WeightSettings};
use crate::request::{RankOptions, SoundChoice, Submission};
use crate::store::files::{FileId, real_path};
use crate::store::latents::About;
use crate::weights::Purpose;
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;
use tempfile::TempDir;

pub fn generate(typed: Settings) -> Result {
    run(report_path(&typed), |engine, signals| {
        let Gathered { settings, like, sources, stdin_copy } = gather(typed, |saved| saved)?;
        let (shows_previews, like_device) =
            (can_draw_in_colour() && !settings.sampling.no_preview, like.device.clone());
        let submission = Submission { shows_previews, ..Submission::new(settings, like, sources)? };
        let resolved = engine.resolve(submission, Purpose::Run, signals.control())?;
        warn_of_slips(resolved.parts().flat_map(|part| &part.takes).map(|take| &take.timeline));
        signals.stop_cleanly_from_now();
        let admitted = engine.admit(resolved)?;
        introduce(&admitted, &like_device)?;
        Ok((admitted, stdin_copy))
    })
}

/// Says what is about to be made. `like_device` is the device that made the video of `--like`, if there is one.
fn introduce(admitted @ Admitted { resolved, job, .. }: &Admitted, like_device: &str) -> Result {
    let (take, shot) = (&resolved.takes[0], &resolved.takes[0].shots[0]);
    if !like_device.is_empty() && like_device != resolved.machine.tag() {
        say(format_args!(
            "warning: the video of --like was made on {}, so this one will differ a little",
            like_device.escape_debug()
        ));
    }
    say_forecast(admitted);
    say(format_args!("Plan: {}", job.origin()?));
    say(format_args!("Request: {}", describe(take, &shot.request, &resolved.machine)));
    say(format_args!("Arithmetic: {}", resolved.planners.numerics(shot)));
    say_in_detail(format_args!("Video sigmas: {:.4?}", shot.request.schedule.video_sigmas()));
    say_in_detail(format_args!("Audio sigmas: {:.4?}", shot.request.schedule.audio_sigmas()));
    if is_quiet() {
        for take in resolved.parts().flat_map(|part| &part.takes).filter(|take| take.is_seed_random) {
            print(format_args!("Seed: {}", take.numbers.seed))?;
        }
    }
    Ok(())
}

fn say_forecast(Admitted { resolved, job, .. }: &Admitted) {
    say(format_args!("Memory forecast: {}, of a budget of {}", job.memory.forecast, resolved.planners.budget()));
}

pub fn decode(DecodeArgs { latents, soundtrack, no_soundtrack, music, weights, run: settings }: DecodeArgs) -> Result {
    let mut typed = Settings { weights, run: settings, ..Settings::default() };
    (typed.shot.edit.soundtrack, typed.takes.music) = (soundtrack, music);
    // Of the saved defaults, decoding takes the preferences, and the decoders unless the latents name their own.
    let select = |saved: Settings| {
        let mut selected = Settings::default();
        (selected.run.preferences, selected.run.quality) = (saved.run.preferences, saved.run.quality);
        if About::of_file(&latents).is_none_or(|about| about.decoders()[0].is_none()) {
            let WeightSettings { model_path, vae, audio_vae, .. } = saved.weights;
            selected.weights = WeightSettings { model_path, vae, audio_vae, ..WeightSettings::default() };
        }
        selected
    };
    run(report_path(&typed), |engine, signals| {
        let Gathered { settings, sources, stdin_copy, .. } = gather(typed, select)?;
        let sound = match settings.shot.edit.soundtrack.clone() {
            Some(path) => SoundChoice::File(path),
            None if no_soundtrack => SoundChoice::Decoded,
            None => SoundChoice::AsSampled,
        };
        let submission = Submission::without_takes(settings, sources)?;
        let resolved = engine.resolve_decoding(&latents, sound, submission, signals.control())?;
        signals.stop_cleanly_from_now();
        let admitted = engine.admit(resolved)?;
        say_forecast(&admitted);
        Ok((admitted, stdin_copy))
    })
}

/// Where a refusal is reported. Only the leader writes it, and only if no other flag has a claim on that path.
fn report_path(typed: &Settings) -> Option<PathBuf> {
    let path = typed.run.report.clone().filter(|path| path.as_os_str() != "-")?;
    let (real, id) = (real_path(&path), FileId::of(&path));
    let is_same = |other: &PathBuf| real_path(other) == real || (id.is_some() && FileId::of(other) == id);
    let is_claimed = typed.paths().iter().any(|(name, other)| name != "report" && is_same(other))
        || typed.run.save_frames.as_ref().is_some_and(|frames| real.starts_with(real_path(frames)));
    let is_follower = RankOptions::new(&typed.run.ranks).is_ok_and(|options| !options.ranks().is_leader());
    if is_claimed || is_follower { None } else { Some(path) }
}

/// Runs the job that `admit` returns, and keeps the copy of standard input that comes with it until the end.
fn run(
    report: Option<PathBuf>,
    admit: impl FnOnce(&mut Engine, &Signals) -> Result<(Admitted, Option<TempDir>)>,
) -> Result {
    let (began, signals, mut engine) = (Instant::now(), Signals::handle()?, Engine::default());
    let (admitted, _stdin_copy) = admit(&mut engine, &signals).inspect_err(|error| {
        let is_name_refused = error.place().is_some_and(|place| place.starts_with("--report "));
        if !is_name_refused {
            Report::write_refusal(report.as_deref(), error, began.elapsed());
        }
    })?;
    // The videos matter more than the lines about them, so a failure to print is returned only after the last.
    let mut printed = Ok(());
    let result = engine.run(admitted, began, &mut |path| {
        say_event("output", json!({ "path": path.to_string_lossy() }), None);
        printed = printed.clone().and(print(format_args!("Output written to: {}", path.display())));
    });
    engine.abandon();
    let time = result?;
    printed.and(print(format_args!("Generation time: {:.2}s", time.seconds)))?;
    say_time(&time);
    Ok(())
}

/// Lists the parts of the time on standard error, so that standard output stays easy for a script to read.
fn say_time(time: &WallTime) {
    let stages = time.stage_seconds.iter().map(|&(stage, seconds)| (stage.name(), seconds));
    let parts = [("start-up", time.start_up_seconds)].into_iter().chain(stages);
    let parts = parts.chain([("output", time.output_seconds), ("other", time.other_seconds)]);
    let parts = Vec::from_iter(parts.map(|(name, seconds)| format!("{name} {seconds:.2}")));
    say(format_args!("Time: {:.2} s = {}", time.seconds, parts.join(" + ")));
}

pub fn pull(refresh: bool, typed: Settings) -> Result {
    let (signals, (submission, _stdin_copy)) = (Signals::handle()?, submission(typed)?);
    Engine::default().fetch(&submission, if refresh { Purpose::Refresh } else { Purpose::Run }, &signals.control())?;
    say("Every file that this request needs is on this machine.");
    Ok(())
}
