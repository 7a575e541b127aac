//! The commands that make a video or fetch weights. Each only calls the pipeline, and says what it found.

use super::args::{DecodeFlags, DemoArgs};
use super::flags::Flags;
use super::messages::describe;
use super::named_files;
use super::options::{options, options_to_run, run_options, weight_options};
use super::prompt::warn_of_slips;
use super::ranks::RankArgs;
use super::settings::{Settings, set_style};
use super::terminal::{is_quiet, print, say, say_event, say_in_detail};
use crate::error::{Error, Result};
use crate::pipeline::{self, Pipeline, Planned, Report, Signals, SoundChoice, WallTime, remembers_model};
use crate::weights::{DecoderChoice, Purpose, tiny};
use h3run_plan::Forecast;
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// The saved defaults that `decode` takes. It takes the weights' too, unless the latents name their own.
const DECODING_KEYS: [&str; 9] =
    ["output", "device", "memory", "io", "progress", "quiet", "verbose", "no-metadata", "quality"];

pub fn generate(typed: Flags) -> Result {
    let (began, signals, report) = (Instant::now(), Signals::handle()?, report_path(&typed));
    let (_settings, pipeline, planned) = reporting_refusal(report, began, || {
        let settings = Settings::gather(typed, None)?;
        let mut pipeline = Pipeline::resolve(options_to_run(&settings)?, Purpose::Run, signals)?;
        warn_of_slips(&pipeline.takes);
        let planned = pipeline.plan_and_claim()?;
        introduce(&pipeline, &planned, &settings.like.device)?;
        Ok((settings, pipeline, planned))
    })?;
    run(pipeline, planned, began)
}

/// `like_device` is the device that made the video of `--like`, if there is one.
fn introduce(pipeline: &Pipeline, planned: &Planned, like_device: &str) -> Result {
    let (take, shot) = (&pipeline.takes[0], &pipeline.takes[0].shots[0]);
    let (plan, schedule) = (pipeline.plan_alone(take, shot)?, &shot.request.schedule);
    if !like_device.is_empty() && like_device != pipeline.machine.tag() {
        say(format_args!(
            "warning: the video of --like was made on {}, so this one will differ a little",
            like_device.escape_debug()
        ));
    }
    say_forecast(pipeline, if pipeline.takes.len() > 1 { plan.forecast } else { planned.forecast });
    say(format_args!("Plan: {}", plan.origin));
    say(format_args!("Request: {}", describe(take, &shot.request, &pipeline.machine)));
    say(format_args!("Arithmetic: {}", pipeline.numerics(shot)));
    say_in_detail(format_args!("Video sigmas: {:.4?}", schedule.video_sigmas()));
    say_in_detail(format_args!("Audio sigmas: {:.4?}", schedule.audio_sigmas()));
    if is_quiet() {
        for take in pipeline.takes.iter().filter(|take| take.is_seed_random) {
            print(format_args!("Seed: {}", take.seed))?;
        }
    }
    Ok(())
}

pub fn decode(latents: &Path, typed: Flags) -> Result {
    let (began, signals, report) = (Instant::now(), Signals::handle()?, report_path(&typed));
    let (_settings, pipeline, planned) = reporting_refusal(report, began, || {
        let of_weights = ["model-path", "vae", "audio-vae"].into_iter().filter(|_| !remembers_model(latents));
        let settings = Settings::gather(typed, Some(&Vec::from_iter(DECODING_KEYS.into_iter().chain(of_weights))))?;
        let DecodeFlags { soundtrack, no_soundtrack, weights, run } = settings.flags.parse()?;
        let (weights, options) = (weight_options(&weights, run.lossy.decoder(true))?, run_options(&run)?);
        let sound = match soundtrack {
            Some(path) => SoundChoice::File(path),
            None if no_soundtrack => SoundChoice::Decoded,
            None => SoundChoice::AsSampled,
        };
        let inputs = settings.inputs.clone();
        let mut pipeline = Pipeline::resolve_decoding(latents, sound, inputs, weights, options, signals)?;
        let planned = pipeline.plan_and_claim()?;
        say_forecast(&pipeline, planned.forecast);
        Ok((settings, pipeline, planned))
    })?;
    run(pipeline, planned, began)
}

/// Where a refusal is reported. Only the leader writes it, and only if no other flag has a claim on that path.
fn report_path(typed: &Flags) -> Option<PathBuf> {
    let is_follower = RankArgs::among(typed).is_ok_and(|options| !options.ranks().is_leader());
    let path = Path::new(typed.value("report").filter(|path| *path != "-" && !is_follower)?);
    (!named_files::is_among(path, &typed.without(&["report"]))).then(|| path.into())
}

fn reporting_refusal<T>(report: Option<PathBuf>, began: Instant, prepare: impl FnOnce() -> Result<T>) -> Result<T> {
    prepare().inspect_err(|error| {
        let is_name_refused = error.place().is_some_and(|place| place.starts_with("--report "));
        if !is_name_refused {
            Report::write_refusal(report.as_deref(), error, began.elapsed());
        }
    })
}

fn say_forecast(pipeline: &Pipeline, forecast: Forecast) {
    say(format_args!("Memory forecast: {forecast}, of a budget of {}", pipeline.budget()));
}

/// The videos matter more than the lines about them, so a failure to print is returned only after the last.
fn run(pipeline: Pipeline, planned: Planned, began: Instant) -> Result {
    let mut printed = Ok(());
    let time = pipeline.run(planned, began, &mut |path| {
        say_event("output", json!({ "path": path.to_string_lossy() }), None);
        printed = printed.clone().and(print(format_args!("Output written to: {}", path.display())));
    })?;
    printed.and(print(format_args!("Generation time: {:.2}s", time.seconds)))?;
    say_time(&time);
    Ok(())
}

/// The parts go to the standard error, so that the line before them stays easy for a script to read.
fn say_time(time: &WallTime) {
    let stages = time.stage_seconds.iter().map(|&(stage, seconds)| (stage.name(), seconds));
    let parts = [("start-up", time.start_up_seconds)].into_iter().chain(stages);
    let parts = parts.chain([("output", time.output_seconds), ("other", time.other_seconds)]);
    let parts = Vec::from_iter(parts.map(|(name, seconds)| format!("{name} {seconds:.2}")));
    say(format_args!("Time: {:.2} s = {}", time.seconds, parts.join(" + ")));
}

pub fn pull(refresh: bool, typed: Flags) -> Result {
    let (signals, purpose) = (Signals::handle()?, if refresh { Purpose::Refresh } else { Purpose::Run });
    pipeline::fetch(options(&Settings::gather(typed, None)?)?, purpose, &signals)?;
    say("Every file that this request needs is on this machine.");
    Ok(())
}

pub fn demo(DemoArgs { keep_model, run }: DemoArgs, mut flags: Flags) -> Result {
    set_style(&flags);
    let failed = |error| Error::failed("cannot write the demo's model").caused_by(error);
    let scratch = tempfile::tempdir().map_err(failed)?;
    let folder = keep_model.unwrap_or_else(|| scratch.path().join("demo"));
    if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        let place = format!("--keep-model {}", folder.display());
        return Err(Error::bad_input("the folder is not empty").at(place).remedy("name a new one"));
    }
    tiny::write(&folder, &tiny::model()).map_err(failed)?;
    if run.lossy.decoder(true) == DecoderChoice::Light {
        tiny::write_light_decoder(&folder).map_err(failed)?;
    }
    say("This demo runs the whole pipeline on a tiny model with random weights, so its picture and sound are noise.");
    let prompt = "A robotic arm pours liquid into a glass.";
    for (name, value) in [("prompt", prompt), ("width", "96"), ("height", "64"), ("num-frames", "107"), ("passes", "2")]
    {
        flags.push(name, value);
    }
    flags.push("model-path", folder);
    generate(flags.with_switch("no-config"))
}
