//! `h3run decode`: from saved latents to a video.

use super::args::DecodeArgs;
use super::runner::{Runner, stop_on_signals};
use super::setup::Machine;
use super::takes::Names;
use super::{print, say, weights};
use crate::error::{Error, Result};
use crate::pipeline::output::{About, Destinations, Latents, Outputs, format_of};
use crate::pipeline::planner::{Budget, Planner};
use crate::pipeline::resume::Journal;
use crate::weights::Checkpoint;
use h3run_plan::trace_decoding;
use std::time::Instant;

pub fn decode(DecodeArgs { latents: path, weights: flags, run }: &DecodeArgs) -> Result {
    let began = Instant::now();
    if run.plan.is_some() {
        return Err(Error::bad_input("--plan: decoding is planned at start; leave the flag out"));
    }
    let (latents, request) = Latents::read(path)?;
    format_of(request.width, request.height).check()?;
    let About { passes_done, passes, decoders, .. } = latents.about.clone();
    if passes_done < passes {
        say(format_args!(
            "warning: these latents have had {passes_done} of their {passes} passes, so the video will be noisy"
        ));
    }
    let mut choice = weights::choice(flags)?;
    if choice.model_path.is_none() {
        let [model_path, vae, audio_vae] = decoders;
        (choice.model_path, choice.vae, choice.audio_vae) =
            (model_path, choice.vae.or(vae), choice.audio_vae.or(audio_vae));
        choice
            .model_path
            .iter()
            .for_each(|path| say(format_args!("note: taking --model-path {}, as when sampling", path.display())));
    }
    let checkpoint = Checkpoint::open_decoders(choice)?;
    checkpoint.announce();
    let model = &checkpoint.config.model;
    if Latents::new(model, &request, About::default()).shapes() != latents.shapes() {
        return Err(Error::bad_file(
            path,
            "its channels are not those of these VAEs; give the checkpoint that sampled it",
        ));
    }

    let machine = Machine::for_decoder(run.device, model).usable()?;
    let (target, budget) = (weights::target(run, &machine)?, Budget::available(machine.gpu())?.capped(run.memory));
    let program = trace_decoding(model, &request, target);
    let planner = Planner { model, target, budget: &budget, envelope: None };
    let plan = planner.plan(&program, &request)?;
    say(format_args!("Memory forecast: {}, of a budget of {budget}", plan.forecast));

    let stop = stop_on_signals()?;
    let destinations = Destinations { video: Some(run.output.clone()), dump: run.dump.clone(), latents: None };
    let folder = Names::new(run.report.as_deref())?.claim(&destinations)?;
    Journal::report_killed(&folder);
    let weights = checkpoint.locate(&program.groups, &[], &stop)?;
    let inputs = crate::pipeline::inputs::complete(latents.to_tables(), &program, &checkpoint.config, &request, 0);
    let smallest = || planner.smallest_arena_bytes(&program);
    let mut runner = Runner::open(&machine, run, &stop, &folder, (plan.forecast, plan.origin), smallest)?;
    let plan = planner.plan_within(&program, &request, runner.arena_bytes())?;
    let mut outputs = Outputs::new(&destinations, None, latents, model, &request, &[])?;
    runner.run(&plan, &inputs, &weights, None, &mut outputs)?;
    outputs.finish()?.iter().try_for_each(|path| print(format_args!("Output written to: {}", path.display())))?;
    runner.finish(began.elapsed().as_secs_f64(), 0)
}
