//! The commands that make a video or fetch weights. Each only calls the pipeline, and says what it found.

use super::args::{DecodeArgs, DemoArgs, GenerateArgs, PullArgs, ScheduleArgs, SizeArgs, TakeArgs, WeightArgs};
use super::messages::describe;
use super::options::{options, run_options, weight_options};
use super::terminal::{print, say};
use crate::error::{Error, Result};
use crate::pipeline::{self, Pipeline, Planned, Signals, Take};
use crate::weights::{DecoderChoice, Purpose, tiny};

pub fn generate(args: &GenerateArgs) -> Result {
    let signals = Signals::handle()?;
    let mut pipeline = Pipeline::resolve(options(args)?, Purpose::Run, signals)?;
    let planned = plan_and_claim(&mut pipeline)?;
    let take @ Take { request, .. } = &pipeline.takes[0];
    say(format_args!("Plan: {}", planned.first_take.origin));
    say(format_args!("Request: {}", describe(request, &pipeline.machine)));
    say(format_args!("Arithmetic: {}", pipeline.numerics(take)));
    say(format_args!("Video sigmas: {:.4?}", request.schedule.video_sigmas()));
    say(format_args!("Audio sigmas: {:.4?}", request.schedule.audio_sigmas()));
    run(pipeline, planned)
}

pub fn decode(DecodeArgs { latents, weights, run: flags }: &DecodeArgs) -> Result {
    let signals = Signals::handle()?;
    let mut pipeline = Pipeline::resolve_decoding(
        latents,
        weight_options(weights, flags.lossy.decoder(true))?,
        run_options(flags),
        signals,
    )?;
    let planned = plan_and_claim(&mut pipeline)?;
    run(pipeline, planned)
}

fn plan_and_claim(pipeline: &mut Pipeline) -> Result<Planned> {
    let planned = pipeline.plan_and_claim()?;
    say(format_args!("Memory forecast: {}, of a budget of {}", planned.first_take.forecast, pipeline.planner.budget));
    Ok(planned)
}

fn run(pipeline: Pipeline, planned: Planned) -> Result {
    let took = pipeline.run(planned, &mut |path| print(format_args!("Output written to: {}", path.display())))?;
    print(format_args!("Generation time: {:.2}s", took.as_secs_f64()))
}

pub fn pull(PullArgs { refresh, generate: args }: &PullArgs) -> Result {
    let (signals, purpose) = (Signals::handle()?, if *refresh { Purpose::Refresh } else { Purpose::Run });
    pipeline::fetch(options(args)?, purpose, &signals)?;
    say("Every file that this request needs is on this machine.");
    Ok(())
}

pub fn demo(DemoArgs { keep_model, run }: DemoArgs) -> Result {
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
    let take = TakeArgs {
        prompt: Some("A robotic arm pours liquid into a glass.".into()),
        size: SizeArgs { width: Some(96), height: Some(64), num_frames: Some(107), ..SizeArgs::default() },
        schedule: ScheduleArgs { passes: Some(2), ..ScheduleArgs::default() },
        ..TakeArgs::default()
    };
    let weights = WeightArgs { model_path: Some(folder), ..WeightArgs::default() };
    generate(&GenerateArgs { take, weights, run, ..GenerateArgs::default() })
}
