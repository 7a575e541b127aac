//! Generating: every check of every take first, then the one allocation, then the work.

use super::args::GenerateArgs;
use super::runner::{Runner, stop_on_signals};
use super::setup::{self, EnvelopeFile, Machine};
use super::takes::{self, Subject, Take, last_name};
use super::work::{Step, Work};
use super::{batch, print, say, weights};
use crate::error::Result;
use crate::pipeline::output::Latents;
use crate::pipeline::planner::{Budget, Planner};
use crate::pipeline::resume::{Fingerprint, Journal, Stamps, State, mention_other_states};
use crate::weights::{Checkpoint, Purpose};
use h3run_plan::{Component, Request};
use serde_json::{Value, json};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

pub fn generate(args: &GenerateArgs) -> Result {
    let (began, run) = (Instant::now(), &args.run);
    let asked = takes::check_lines(batch::lines(args)?)?;
    let envelope = run.plan.as_deref().map(EnvelopeFile::read).transpose()?;
    let conditions = Vec::from_iter(asked.iter().flat_map(|asked| asked.shape.conditions()));
    let checkpoint = Checkpoint::open(weights::choice(&args.weights)?, &conditions, Purpose::Run)?;
    checkpoint.announce();
    let model = &checkpoint.config.model;
    let machine = Machine::find(EnvelopeFile::device_choice(envelope.as_ref(), run.device)?, model).usable()?;
    let target = weights::target(run, &machine)?;
    let tokenizer = checkpoint.tokenizer()?;
    let subjects =
        asked.into_iter().map(|asked| Subject::new(asked, &checkpoint, &tokenizer)).collect::<Result<Vec<_>>>()?;
    drop(tokenizer);

    let layout = envelope.as_ref().map(|file| file.place(model, target)).transpose()?;
    let budget = Budget::available(machine.gpu())?.capped(run.memory);
    let planner = Planner { model, target, budget: &budget, envelope: run.plan.as_deref().zip(layout.as_ref()) };
    let lossy_steps = check_fit(&planner, &checkpoint, &subjects, &machine)?;
    let settings = shared_settings(args, &machine, &lossy_steps);

    let stop = stop_on_signals()?;
    let takes = takes::list(args, &subjects)?;
    Journal::report_killed(&takes[0].folder);
    let states = states_of(&takes, &subjects, &planner, &checkpoint, (&machine, &lossy_steps), &stop)?;
    mention_other_states(&states);

    let mut steps = Vec::new();
    for (take, state) in takes.iter().zip(&states) {
        let subject = &subjects[take.subject];
        if args.fresh {
            state.remove();
        }
        if let Some(path) = state.finished_as().filter(|_| takes.len() > 1) {
            say(format_args!("note: an earlier run of this batch made {}; --fresh makes it again", path.display()));
            print(format_args!("Output written to: {}", path.display()))?;
            continue;
        }
        let about = subject.about(take.seed, &state.fingerprint, settings.clone(), args);
        let saved = state.load(&Latents::new(model, &subject.request, about.clone()))?;
        steps.push(Step { take, subject, state, about, first_pass: saved.map_or(0, |saved| saved.about.passes_done) });
    }

    let resumed_at_pass = steps.first().map_or(0, |step| step.first_pass);
    let work = Work::new(&planner, &checkpoint, steps, takes.len() > 1, &stop);
    let forecast = work.forecast(&subjects[0].request)?;
    if takes.len() > 1 {
        say(format_args!("{} takes share one arena. Memory forecast: {}", takes.len(), forecast.0));
    }
    let smallest = || work.smallest_arena_bytes(&subjects[0].request);
    let runner = work.run(|| Runner::open(&machine, run, &stop, &takes[0].folder, forecast, smallest))?;
    states.iter().for_each(State::remove);
    runner.finish(began.elapsed().as_secs_f64(), resumed_at_pass)
}

/// Refuses a subject that does not fit, before anything is fetched. Describes the first, and returns what is lossy.
fn check_fit(
    planner: &Planner,
    checkpoint: &Checkpoint,
    subjects: &[Subject],
    machine: &Machine,
) -> Result<Vec<String>> {
    let mut lossy_steps = Vec::new();
    for (index, Subject { asked, request, .. }) in subjects.iter().enumerate() {
        let program = planner.trace(request);
        let plan = planner.plan(&program, request).map_err(|error| asked.line.blame(error))?;
        if index == 0 {
            say(format_args!("Memory forecast: {}, of a budget of {}", plan.forecast, planner.budget));
            say(format_args!("Plan: {}\nRequest: {}", plan.origin, setup::describe(request, machine)));
            lossy_steps = weights::say_arithmetic(checkpoint, planner.target, &program);
            say(format_args!("Video sigmas: {:.4?}", request.schedule.video_sigmas()));
            say(format_args!("Audio sigmas: {:.4?}", request.schedule.audio_sigmas()));
        }
    }
    Ok(lossy_steps)
}

/// Fetches and checks every weight that a take needs. The decoders do not count towards a take's fingerprint, so that
/// one which is damaged can be replaced without losing the sampling.
fn states_of(
    takes: &[Take],
    subjects: &[Subject],
    planner: &Planner,
    checkpoint: &Checkpoint,
    (machine, lossy_steps): (&Machine, &[String]),
    stop: &AtomicBool,
) -> Result<Vec<State>> {
    let (mut stamps, mut stamps_of_kind, mut fingerprints) = (Stamps::default(), BTreeMap::new(), Vec::new());
    let common =
        Fingerprint::new().with((machine.name(), lossy_steps, checkpoint.interpretation(|path| stamps.of(path))?));
    for subject @ Subject { request: Request { conditions, .. }, token_ids, .. } in subjects {
        // Requests of one kind use the same tensors.
        let kind @ (has_footage, has_sound) = (conditions.footage_rows() > 0, conditions.sound_rows() > 0);
        if let Entry::Vacant(entry) = stamps_of_kind.entry(kind) {
            let program = planner.trace(&subject.request);
            let weights = checkpoint.locate(&program.groups, &[token_ids], stop)?;
            let sampled = program.groups.iter().zip(&weights.groups).filter(|(group, _)| match group.component {
                Component::VideoVae => has_footage,
                Component::AudioVae => has_sound,
                _ => true,
            });
            let files = sampled.flat_map(|(_, pieces)| pieces).filter_map(|piece| piece.file);
            let stamped = BTreeSet::from_iter(files).into_iter().map(|file| stamps.of(&weights.files[file]));
            entry.insert(stamped.collect::<Result<BTreeSet<_>>>()?);
        }
        fingerprints.push(subject.fingerprint(common.clone().with(&stamps_of_kind[&kind]), &mut stamps)?);
    }
    // A take that is asked for twice has two states.
    let mut repeats = BTreeMap::new();
    let states = takes.iter().map(|take| {
        let fingerprint = fingerprints[take.subject].clone().with(take.seed);
        let repeat = repeats.entry(fingerprint.clone().finish()).and_modify(|count| *count += 1).or_insert(0);
        State::new(&take.folder, fingerprint.with(*repeat).finish(), &take.destinations)
    });
    Ok(states.collect())
}

/// For the MP4's tags.
fn shared_settings(args: &GenerateArgs, machine: &Machine, lossy_steps: &[String]) -> Value {
    let (flags, name) = (&args.weights, |path: &Option<PathBuf>| path.as_deref().map(last_name));
    let mut settings = json!({
        "version": 1, "h3run": env!("CARGO_PKG_VERSION"), "device": machine.name(), "lossy": lossy_steps,
        "model": name(&flags.model_path), "transformer": name(&flags.transformer),
        "text_encoder": name(&flags.text_encoder), "vae": name(&flags.vae), "audio_vae": name(&flags.audio_vae),
        "loras": Vec::from_iter(flags.lora.iter().map(|path| last_name(path))), "lora_strengths": flags.lora_strength,
    });
    if let Some(fields) = settings.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()));
    }
    settings
}
