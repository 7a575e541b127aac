//! The leader's walk through a job's steps. One rank alone is a leader with no followers.

use super::admission::{Admitted, job_for};
use super::arena::Arena;
use super::making::Making;
use super::preparation::{Prepared, prepare};
use super::prompts;
use super::report::Report;
use super::runner::Runner;
use super::sampling::Sampler;
use super::states::{States, folder_of_states};
use super::wall_time::WallTime;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{JobEvent, emit};
use crate::job::{Job, Step};
use crate::request::{DrawnSeeds, Take};
use crate::store::files::OutputName;
use crate::store::resume::{Manifest, State};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

struct Leader<'a> {
    job: &'a Job,
    states: &'a States<'a>,
    manifests: BTreeMap<usize, Manifest>,
    runner: Runner<'a>,
    sampler: Sampler,
    /// The take that is under way, between its first step and its last.
    making: Option<Making<'a>>,
    on_written: &'a mut dyn FnMut(&Take, &Path),
}

pub fn lead(
    admitted: Admitted,
    seeds: &mut DrawnSeeds,
    arena: &mut Option<Arena>,
    began: Instant,
    on_written: &mut dyn FnMut(&Take, &Path),
) -> Result<WallTime> {
    let Admitted { resolved, job, mut booking } = admitted;
    let resolved = &resolved;
    let report_path = resolved.submission.settings.run.report.as_deref();
    let refused = |error: &Error| Report::write_refusal(report_path, error, began.elapsed());
    let Prepared { states, manifests, left, team, reservations: _reservations } =
        prepare(resolved, &mut booking, on_written).inspect_err(refused)?;
    let job = &job_for(left, job, resolved, &booking).inspect_err(refused)?;
    if job.takes.len() > 1 {
        emit(JobEvent::ArenaShared { takes: job.takes.len(), forecast: job.memory.forecast });
    }
    seeds.save().inspect_err(refused)?;
    let folder = resolved.takes[0].destinations.folder()?;
    let runner = Runner::new(resolved, job, arena, booking, team, folder, began).inspect_err(refused)?;

    let sampler = Sampler::new(resolved, job.has_previews);
    let mut leader = Leader { job, states: &states, manifests, runner, sampler, making: None, on_written };
    let result = leader.walk();
    if result.is_ok() {
        states.all().for_each(State::remove_marker);
        for take in resolved.takes.iter().filter(|take| take.timeline.is_film) {
            emit(JobEvent::ShotsKept { folder: &folder_of_states(take)? });
        }
    }
    let resumed_at_pass = job.takes.first().map_or(0, |start| start.first_passes.iter().sum());
    let (time, report) = leader.runner.finish(&result, resumed_at_pass);
    let written = report_path.map_or(Ok(()), |path| {
        resolved.file_uses.check_again(&OutputName::file("--report", path)?)?;
        report.write(path)
    });
    result.and(written).and(Ok(time))
}

impl Leader<'_> {
    /// Performs every step. With `--keep-going`, a take that fails is reported, and the rest of its steps are left out.
    fn walk(&mut self) -> Result {
        let (job, resolved) = (self.job, self.states.resolved);
        let (mut next, mut current, mut failures) = (0, None, resolved.skipped.clone());
        while let Some(step) = job.steps.get(next) {
            next += 1;
            if let Step::BeginTake { take, .. } = step {
                current = Some(*take);
            }
            let Err(error) = self.perform(step) else { continue };
            self.making = None;
            let Some(index) = current else { return Err(error) };
            let take = &job.takes[index].take;
            if let Some(state) = self.states.of(take).iter().rfind(|state| state.path.exists()) {
                emit(JobEvent::StateKept { state: &state.path });
            }
            // Cancelling, by the caller or by the watchdog, ends the whole job.
            if !resolved.submission.settings.sampling.keep_going || resolved.control.check().is_err() {
                return Err(error);
            }
            failures.push(error.kind());
            let is_named = error.place() == take.place.as_deref();
            emit(JobEvent::Skipped { problem: &if is_named { error } else { take.blame(error) } });
            if index + 1 < job.takes.len() {
                self.runner.rejoin(index + 1)?;
            }
            next = job.first_step_of(index + 1);
        }
        let Some(&first) = failures.first() else { return self.runner.part() };
        let kind = if failures.iter().all(|&kind| kind == first) { first } else { ErrorKind::Failed };
        let error = Error::new(kind, format!("{} of the lines or takes could not be made", failures.len()));
        Err(error.remedy("mend them, and the same command makes only those"))
    }

    fn perform(&mut self, step: &Step) -> Result {
        let runner = &mut self.runner;
        match (step, &mut self.making) {
            (Step::EncodePrompts(program), _) => prompts::encode(runner, self.states, program)?,
            (Step::FitColours(program), _) => self.sampler.fit_colours(runner, self.states, program)?,
            (Step::BeginTake { take, tags_each_shot }, _) => self.begin_take(*take, *tags_each_shot)?,
            (Step::ReleaseFollowers, _) => runner.part()?,
            (_, None) => return Err(Error::unexpected("a step outside any take")),
            (Step::AnnounceShot { shot }, Some(making)) => making.announce_shot(*shot),
            (Step::AnnounceResuming { shot }, Some(making)) => making.announce_resuming(*shot),
            (Step::Rescale { shot, phase, piece }, Some(making)) => making.rescale(runner, *shot, *phase, piece)?,
            (Step::EncodeMedia { shot, phase, program }, Some(making)) => {
                making.encode_media(runner, *shot, *phase, program)?
            }
            (Step::Enlarge { shot, program }, Some(making)) => making.enlarge(runner, *shot, program)?,
            (Step::Sample { shot, scene, program, feeds_movie, .. }, Some(making)) => {
                self.sampler.sample(runner, making, *shot, *scene, program, *feeds_movie)?
            }
            (Step::JoinShot { shot, scene }, Some(making)) => making.join_shot(*shot, *scene)?,
            (Step::SaveLatents { scene }, Some(making)) => making.save_latents(*scene)?,
            (Step::SpliceLatents, Some(making)) => making.splice_latents(),
            (Step::SpliceFrames, Some(making)) => making.splice_frames(runner)?,
            (Step::CopyClip, Some(making)) => making.copy_clip(runner)?,
            (Step::BeginScene { scene }, Some(making)) => making.begin_scene(*scene),
            (Step::Decode { scene, piece }, Some(making)) => {
                runner.decode(piece, &making.reels[*scene], &mut making.movie)?
            }
            (Step::KeepSound { samples }, Some(making)) => making.movie.end_window(samples.clone())?,
            (Step::DumpLatents { scene }, Some(making)) => making.dump_latents(*scene)?,
            (Step::FinishTake { keeps_states }, Some(_)) => self.finish_take(*keeps_states)?,
        }
        Ok(())
    }

    fn begin_take(&mut self, index: usize, tags_each_shot: bool) -> Result {
        let start = &self.job.takes[index];
        let Take { place, numbers, shots, .. } = &start.take;
        if !shots.is_empty() {
            emit(JobEvent::TakeBegan {
                number: index + 1,
                count: self.job.takes.len(),
                place: place.as_deref(),
                seed: numbers.seed,
            });
        }
        self.runner.begin_take(index);
        self.making = Some(Making::begin(self.states, start, tags_each_shot, self.manifests.remove(&numbers.take))?);
        Ok(())
    }

    fn finish_take(&mut self, keeps_states: bool) -> Result {
        let Some(making) = self.making.take() else { return Ok(()) };
        let take = &making.start.take;
        let paths = making.finish(keeps_states)?;
        self.runner.clock.take_finished();
        for path in &paths {
            (self.on_written)(take, path);
        }
        Ok(())
    }
}
