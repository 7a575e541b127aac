//! A follower's walk through a job's steps. It does its part of each program, and writes no file.

use super::admission::{Admitted, job_for};
use super::arena::Arena;
use super::inputs::Noise;
use super::prompts;
use super::ranks::Team;
use super::runner::Runner;
use super::states::States;
use super::wall_time::WallTime;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::job::{Job, Step};
use crate::request::Shot;
use crate::runtime::cache;
use crate::runtime::executor::Discard;
use crate::runtime::inputs::Inputs;
use crate::store::resume::Journal;
use h3run_plan::Phase;
use std::time::Instant;

/// The folder in h3run's cache for a follower's spool and journal, since the outputs' folder is the leader's.
const FOLDER: &str = "follower";

pub fn follow(admitted: Admitted, arena: &mut Option<Arena>, began: Instant) -> Result<WallTime> {
    let Admitted { resolved, job, booking } = admitted;
    let folder = cache::path(FOLDER).filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let folder = folder.ok_or_else(|| {
        Error::failed("h3run's cache folder cannot be written").remedy("set XDG_CACHE_HOME to a folder that can")
    })?;
    Journal::report_killed(&folder);
    let states = States::new(&resolved)?;
    let mut team = Team::join(&resolved)?.expect("a follower has a leader");
    let (left, first_take) = team.learn(&resolved.takes)?;
    let job = job_for(left, job, &resolved, &booking)?;
    let mut runner = Runner::new(&resolved, &job, arena, booking, Some(team), folder, began)?;

    let (mut next, mut current) = (0, None);
    while let Some(step) = job.steps.get(next) {
        next += 1;
        match step {
            // A follower that has been started again joins a leader which is further on.
            Step::BeginTake { take, .. } if *take < first_take => next = job.first_step_of(first_take),
            Step::BeginTake { take, .. } => current = Some(*take),
            _ => {}
        }
        let Err(error) = perform(&mut runner, &states, &job, current, step) else { continue };
        let goes_on = resolved.submission.settings.sampling.keep_going && resolved.control.check().is_ok();
        let (true, Some(take)) = (goes_on, current) else { return Err(error) };
        // Only the leader knows whether another take follows. If none does, the first failure is the one to report.
        let next_take = runner.rejoin(take).or_else(|_| resolved.control.check().and(Err(error.clone())))?;
        emit(JobEvent::Skipped { problem: &error });
        next = job.first_step_of(next_take);
    }
    runner.part()?;
    Ok(runner.finish(&Ok(()), 0).0)
}

/// Does this rank's part of a step. `take` is the one that was last begun.
fn perform(runner: &mut Runner, states: &States, job: &Job, take: Option<usize>, step: &Step) -> Result {
    match (step, take) {
        (Step::EncodePrompts(program), _) => prompts::encode(runner, states, program)?,
        (Step::BeginTake { take, .. }, _) => runner.begin_take(*take),
        (Step::ReleaseFollowers, _) => runner.part()?,
        (Step::Sample { shot, phase, program, .. }, Some(take)) => runner.trace_and_run(
            program,
            condition_inputs(states, &job.takes[take].take.shots[*shot], *phase)?,
            &mut Discard,
        )?,
        // The leader sends all else that a program needs.
        _ => {
            if let Some(program) = step.program() {
                runner.trace_and_run(program, Inputs::new(), &mut Discard)?;
            }
        }
    }
    Ok(())
}

/// A shot's pictures, clips and sounds, which every rank encodes for itself, and their noise.
fn condition_inputs(states: &States, shot: &Shot, phase: Phase) -> Result<Inputs> {
    let mut inputs = shot.in_phase(phase).setup.load_inputs(&states.resolved.control.stop)?;
    states.check_inputs_unchanged(shot).map_err(|error| shot.setup.blame(error))?;
    inputs.extend(Noise::of_phase(&states.resolved.model().transformer, shot, phase).to_inputs());
    Ok(inputs)
}
