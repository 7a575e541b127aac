//! Turns a submission into takes, checkpoints and a device. It reads headers and configs, but no weight.
//!
//! The checks come in the order of their cost, so that a mistake in the flags is found before any download.

use super::arithmetic;
use super::checkpoints::OpenCheckpoint;
use super::holdings::{Holdings, Opening};
use super::machine::{Machine, dit_parameters};
use super::resolved::{Control, Resolved};
use crate::error::{Error, ErrorKind, Result};
use crate::job::planner::Planner;
use crate::job::{EnvelopeFile, PerDit, Planners, TokenLimits, whole_scope};
use crate::memory::Budget;
use crate::request::edit::Recording;
use crate::request::{
    Defaults, DrawnSeeds, Lines, MeasuredLine, Problems, Submission, Take, Timeline, measure_lines,
    one_shot_of_each_kind,
};
use crate::runtime::inputs::Inputs;
use crate::store::destinations::{FileUses, ReadFiles};
use crate::store::latents::LatentShape;
use crate::weights::{Purpose, Tokenizer, WeightOptions};
use h3run_plan::{Device, Model, Target};
use std::collections::HashMap;
use std::rc::Rc;

type Checkpoints = PerDit<Rc<OpenCheckpoint>>;

pub fn resolve(
    holdings: &mut Holdings,
    submission: Submission,
    purpose: Purpose,
    control: Control,
) -> Result<Resolved> {
    let mut problems = Problems::new(&submission);
    match resolve_good_lines(holdings, submission, purpose, control, &mut problems) {
        Ok(resolved) => Ok(Resolved { skipped: problems.settle()?, ..resolved }),
        // Bad lines were found before this error, so they are what the user is told of.
        Err(error) if error.kind() != ErrorKind::Interrupted && problems.is_fatal() => {
            problems.settle().and(Err(error))
        }
        Err(error) => Err(error),
    }
}

fn resolve_good_lines(
    holdings: &mut Holdings,
    mut submission: Submission,
    purpose: Purpose,
    control: Control,
    problems: &mut Problems,
) -> Result<Resolved> {
    let is_run = purpose != Purpose::Plan;
    let drawn_seeds = if is_run { DrawnSeeds::recall(&mut submission) } else { DrawnSeeds::default() };
    let (run, ranks) = (&submission.settings.run, &submission.ranks);
    let mut device = ranks.device(run)?;
    let meeting = if is_run { ranks.meeting()? } else { None };
    let envelope = run.plan.as_deref().map(EnvelopeFile::read).transpose()?;
    let defaults = match &envelope {
        Some(envelope) if !is_run => envelope.largest()?,
        _ => Defaults::USUAL,
    };
    let defaults = with_choices(defaults, &submission);
    let lines = measure_lines(&submission, defaults, problems)?;
    let (lines, file_uses) = check_lines(lines, &submission, is_run, &control, problems)?;

    if let Some(envelope) = &envelope {
        device = envelope.device(device)?;
    }
    let machine = holdings.machine(device, ranks.local_rank());
    if meeting.is_some() {
        machine.check_link()?;
    }
    if is_run {
        machine.check_software(device)?;
    }
    arithmetic::check(&run.lossy, &machine)?;

    // A batch that will be refused is still checked further, to list every bad line, but nothing is fetched for it.
    let purpose = if problems.is_fatal() { Purpose::Plan } else { purpose };
    let checkpoints = open(holdings, &submission, &lines, purpose)?;
    let machine = machine.or_cpu_for(device, dit_parameters(checkpoints.first.model()));
    if is_run {
        machine.check_usable()?;
    }
    let targets = checkpoints.try_map(|checkpoint| {
        ranks.check_heads(checkpoint.model())?;
        let target = arithmetic::target(&run.lossy, &machine, checkpoint.model())?;
        Ok((checkpoint.clone(), Target { ranks: ranks.ranks(), ..target }))
    })?;
    let tokenizer = match purpose {
        Purpose::Plan if lines.values().all(|line| line.timeline.setups[0].spec.prompt.is_none()) => None,
        Purpose::Plan => checkpoints.first.weights.own_tokenizer()?,
        _ => Some(checkpoints.first.weights.tokenizer()?),
    };
    // This frees the tokenizer's few hundred MiB, which would otherwise be missing from the budget.
    let lines = into_takes(lines, tokenizer, &checkpoints, defaults, problems)?;

    let budget = match (run.preferences.memory, &machine) {
        // A plan may be meant for another machine, so --memory is taken at its word.
        (Some(memory), _) if !is_run => Budget::given(memory),
        (_, Machine::NoGpu(_)) => Budget::of_idle_spark(),
        (memory, _) => holdings.budget(&machine)?.capped(memory),
    };
    let mut loading_bytes = 0;
    for takes in lines.values() {
        loading_bytes = takes[0].timeline.loading_bytes()?.max(loading_bytes);
    }
    let each = targets.try_map(|(checkpoint, target)| {
        let mut shots = Vec::from_iter(lines.values().flat_map(|takes| &takes[0].shots));
        shots.retain(|shot| Rc::ptr_eq(checkpoints.of(shot.request.transformer()), checkpoint));
        arithmetic::advise(&shots, checkpoint.model(), *target, &checkpoint.weights.recipe);
        let envelope = envelope.as_ref().map(|file| file.place(checkpoint.model(), *target, &shots)).transpose()?;
        let planner = Planner::new(checkpoint.model(), *target, budget.clone());
        Ok(Rc::new(planner.with_envelope(envelope).with_loading_bytes(loading_bytes)))
    })?;
    let shots = lines
        .values()
        .flat_map(|takes| takes[0].shots.iter().map(|shot| (shot, whole_scope(&takes[0], ranks.ranks()))));
    let token_limits = TokenLimits::new(&each, shots);
    let lines = problems.check(lines, |takes| takes[0].shots.iter().try_for_each(|shot| token_limits.check(shot)))?;

    let (takes, planners) = (lines.into_values().flatten().collect(), Planners { each, token_limits });
    let skipped = Vec::new();
    Ok(Resolved {
        submission,
        takes,
        machine,
        checkpoints,
        planners,
        control,
        meeting,
        file_uses,
        drawn_seeds,
        skipped,
        later_parts: Vec::new(),
    })
}

fn with_choices(defaults: Defaults, Submission { settings, .. }: &Submission) -> Defaults {
    Defaults { preset: settings.run.lossy.preset(), has_upscaler: settings.weights.upscaler.is_some(), ..defaults }
}

/// Checks the lines' prompts, outputs and inputs.
fn check_lines(
    lines: Lines<MeasuredLine>,
    submission: &Submission,
    is_run: bool,
    control: &Control,
    problems: &mut Problems,
) -> Result<(Lines<MeasuredLine>, FileUses)> {
    let lines = problems.check(lines, |line| line.check_prompts(is_run))?;
    let mut uses = file_uses(submission, is_run)?;
    let lines = problems.check(lines, |line| {
        let checked = line.takes.iter().try_for_each(|(_, destinations)| {
            uses.add(destinations)?;
            // A batch may have finished this take, and then leaves its frames alone.
            if submission.is_batch() { Ok(()) } else { destinations.check_frames() }
        });
        checked.map_err(|error| error.on_line(&line.spec.place))
    })?;
    // Decoding finds damage that a header does not show. Outside a batch, a shot does that before it runs.
    if is_run && !submission.is_batch() {
        return Ok((lines, uses));
    }
    let mut results = HashMap::new();
    let lines = problems.check(lines, |line| {
        for setup in &line.timeline.setups {
            for file in setup.files.iter() {
                let result =
                    results.entry(file.path.clone()).or_insert_with(|| file.load(0, &mut Inputs::new(), &control.stop));
                result.clone().map_err(|error| setup.blame(error))?;
            }
        }
        Ok(())
    })?;
    Ok((lines, uses))
}

/// The command's inputs, its report and its sheet, before any take's files are added.
pub fn file_uses(Submission { inputs, weights, settings, ranks, .. }: &Submission, is_run: bool) -> Result<FileUses> {
    // A plan may be meant for another machine, and a follower writes nothing.
    let must_be_writable = is_run && ranks.ranks().is_leader();
    let of_command = [("--report", settings.run.report.as_deref()), ("--sheet", settings.takes.sheet.as_deref())];
    FileUses::new(ReadFiles::new(inputs, weights), &of_command, must_be_writable)
}

pub fn fetch(holdings: &mut Holdings, submission: &Submission, purpose: Purpose, control: &Control) -> Result {
    let mut problems = Problems::new(submission);
    let defaults = with_choices(Defaults::USUAL, submission);
    let lines = measure_lines(submission, defaults, &mut problems)?;
    problems.settle()?;
    let checkpoints = open(holdings, submission, &lines, purpose)?;
    let lines = into_takes(lines, Some(checkpoints.first.weights.tokenizer()?), &checkpoints, defaults, &mut problems)?;
    problems.settle()?;
    let takes = Vec::from_iter(lines.into_values().flatten());
    for checkpoint in checkpoints.iter() {
        let mut groups = Vec::new();
        for shot in one_shot_of_each_kind(&takes) {
            if Rc::ptr_eq(checkpoints.of(shot.request.transformer()), checkpoint) {
                groups.extend(shot.groups(checkpoint.model(), Target::new(Device::Cuda)));
            }
        }
        checkpoint.weights.locate(&groups, &[&[]], &control.stop)?;
    }
    checkpoints.iter().try_for_each(|checkpoint| checkpoint.weights.finish_refresh())
}

/// Opens one checkpoint for each DiT that is used.
fn open(
    holdings: &mut Holdings,
    submission: &Submission,
    lines: &Lines<MeasuredLine>,
    purpose: Purpose,
) -> Result<Checkpoints> {
    let setups = Vec::from_iter(lines.values().flat_map(|line| &line.timeline.setups));
    let preset = submission.settings.run.lossy.preset();
    let needs_encoders = setups.iter().any(|setup| setup.may_encode(preset));
    let upscaler_need = setups.iter().map(|setup| setup.upscaler_need(preset)).max().unwrap_or_default();
    let options = WeightOptions { upscaler_need, ..submission.weights.clone() };
    let first = setups[0].size.transformer();
    let second = setups.iter().map(|setup| setup.size.transformer()).find(|&dit| dit != first);
    let dits = PerDit { first, second: second.map(|dit| (dit, dit)) };
    dits.try_map(|&dit| holdings.checkpoint(Opening { options: options.clone(), dit, needs_encoders, purpose }))
}

fn into_takes(
    lines: Lines<MeasuredLine>,
    tokenizer: Option<Tokenizer>,
    checkpoints: &Checkpoints,
    defaults: Defaults,
    problems: &mut Problems,
) -> Result<Lines<Vec<Take>>> {
    let defaults = Defaults { has_upscaler: checkpoints.first.model().variant.upscaler_channels.is_some(), ..defaults };
    problems.sift(lines, |line| {
        check_channels(&line.timeline, checkpoints.first.model()).map_err(|error| error.on_line(&line.spec.place))?;
        line.into_takes(tokenizer.as_ref(), |dit| &checkpoints.of(dit).weights.recipe, defaults)
    })
}

/// Refuses latents that other VAEs have made.
pub fn check_channels(timeline: &Timeline, model: &Model) -> Result {
    for file in timeline.recordings().filter_map(Recording::latents) {
        if file.shape != LatentShape::of_size(model, file.shape.canvas, file.shape.frames) {
            let error = Error::bad_file(&file.path, "its channels are not those of these VAEs");
            return Err(error.remedy("give the checkpoint that sampled it"));
        }
    }
    Ok(())
}
