//! Step three: finds the weights and any saved state, and then makes each take.

use super::output::{FileKind, OutputName, Reservation, replaceable_frames, reserve_number};
use super::planning::Planned;
use super::ranks::Team;
use super::report::Report;
use super::resolve::Pipeline;
use super::resume::{self, Journal, SHOTS_FOLDER, Standing, State};
use super::runner::Runner;
use super::take::Take;
use super::wall_time::WallTime;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{PipelineEvent, emit};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

/// What a run needs besides its takes.
struct Prepared {
    planned: Planned,
    /// Those that are finished too.
    all_takes: Vec<Take>,
    team: Option<Team>,
    /// Of the states and the frames. They must last as long as the run.
    _reservations: [Reservation; 2],
}

impl Pipeline {
    /// Calls `on_written` with each take's file as soon as it is in place. Returns the time since the command `began`.
    pub fn run(mut self, planned: Planned, began: Instant, on_written: &mut dyn FnMut(&Path)) -> Result<WallTime> {
        let report = self.options.report.clone();
        if !self.ranks().is_leader() {
            return self.follow(planned, began);
        }
        let refused = |error: &Error| Report::write_refusal(report.as_deref(), error, began.elapsed());
        let first_numerics = self.shots().next().map(|shot| self.numerics(shot));
        let Prepared { planned, all_takes, team, _reservations } =
            self.prepare(planned, on_written).inspect_err(refused)?;
        let folder = all_takes[0].destinations.folder()?;
        let mut runner = Runner::new(&self, planned, folder, first_numerics, team, began).inspect_err(refused)?;

        let result = self.make_all(&mut runner, all_takes.len(), on_written);
        if result.is_ok() {
            self.tidy_up(&all_takes)?;
        }
        if let Some(path) = &report {
            let name = OutputName::file("--report", path).and_then(|name| self.file_uses.check_again(&name));
            name.map_err(|error| result.clone().err().unwrap_or(error))?;
        }
        let (time, measured) = runner.finish(self.takes.first().map_or(0, Take::passes_done));
        let written = report.map(|path| measured.after(&result).write(&path));
        result.and(written.transpose()).map(|_| time)
    }

    /// Leaves only the takes that have yet to be made, and plans for those.
    fn prepare(&mut self, mut planned: Planned, on_written: &mut dyn FnMut(&Path)) -> Result<Prepared> {
        self.make_folders()?;
        self.assign_states()?;
        for state in self.takes.iter().flat_map(Take::states) {
            self.file_uses.read.check_spared_by(&OutputName::derived("the state", &state.path, true))?;
        }
        let _reservations = [self.reserve_states(&mut planned)?, self.reserve_frames()?];
        Journal::report_killed(&self.takes[0].destinations.folder()?);
        self.compare_weights();
        // Ranks that differ are refused before --fresh removes anything.
        let (all_takes, mut team) = (self.takes.clone(), Team::join(self)?);
        resume::mention_other_states(all_takes.iter().filter(|take| !take.is_film).flat_map(Take::states));
        let standings = self.standings(&all_takes)?;
        for (mut take, standing) in std::mem::take(&mut self.takes).into_iter().zip(standings) {
            match standing {
                Standing::Finished(path) => {
                    emit(PipelineEvent::TakeAlreadyMade { path: &path });
                    take.remove_passing_state();
                    on_written(&path);
                }
                Standing::Unfinished(destinations) => {
                    take.destinations = destinations;
                    self.check_frames(&take).map_err(|error| take.blame(error))?;
                    self.load_states(&mut take)?;
                    self.takes.push(take);
                }
            }
        }
        team.iter_mut().try_for_each(|team| team.announce(&all_takes, &self.takes))?;
        let planned = self.plan_what_is_left(planned, all_takes.len())?;
        if self.takes.len() > 1 {
            emit(PipelineEvent::ArenaShared { takes: self.takes.len(), forecast: planned.forecast });
        }
        self.drawn_seeds.save()?;
        Ok(Prepared { planned, all_takes, team, _reservations })
    }

    /// Only now is it known which of a batch's frames will be replaced. With `--keep-going`, the take itself fails.
    fn check_frames(&self, take: &Take) -> Result {
        if !self.options.is_batch || self.options.keeps_going {
            return Ok(());
        }
        for file in take.files()?.iter().filter(|file| file.kind == FileKind::Frames && !file.is_numbered) {
            replaceable_frames(&take.destinations.name_of(file)?)?;
        }
        Ok(())
    }

    /// For a command that has succeeded.
    fn tidy_up(&self, all_takes: &[Take]) -> Result {
        self.drawn_seeds.forget();
        for take in all_takes {
            take.states().for_each(State::remove_marker);
            if take.is_film {
                emit(PipelineEvent::ShotsKept { folder: &take.destinations.folder()?.join(SHOTS_FOLDER) });
            }
        }
        Ok(())
    }

    /// Settles the names of a take's files, and makes it. `count` is that of all the command's takes.
    fn make_one(&self, runner: &mut Runner, take: &Take, count: usize) -> Result<Vec<PathBuf>> {
        let (destinations, _reservation) = reserve_number(take, &self.about_take(take)?, &self.file_uses)?;
        let take = Take { destinations, ..take.clone() };
        let (numbered, named): (Vec<_>, Vec<_>) = take.files()?.into_iter().partition(|file| file.is_numbered);
        for file in &named {
            self.file_uses.check_again(&take.destinations.name_of(file)?)?;
        }
        let paths = runner.make(&take, self.manifest(&take, count)?.as_ref())?;
        for file in numbered.iter().filter(|file| file.kind != FileKind::Video && !paths.contains(&file.path)) {
            emit(PipelineEvent::SideFileNumbered { flag: file.kind.flag(), path: &file.path });
        }
        Ok(paths)
    }

    fn make_all(&self, runner: &mut Runner, count: usize, on_written: &mut dyn FnMut(&Path)) -> Result {
        let mut failures = self.skipped.clone();
        runner.run_shared()?;
        for (number, take) in (1..).zip(&self.takes) {
            if !take.shots.is_empty() {
                let (count, place) = (self.takes.len(), take.place.as_deref());
                emit(PipelineEvent::TakeBegan { number, count, place, seed: take.seed });
            }
            runner.begin_take(number - 1);
            match self.make_one(runner, take, count) {
                Ok(paths) => {
                    runner.clock.take_finished();
                    take.remove_passing_state();
                    paths.iter().for_each(|path| on_written(path));
                }
                Err(error) => {
                    let kept = take.states().filter(|state| state.path.exists()).last();
                    kept.iter().for_each(|state| emit(PipelineEvent::StateKept { state: &state.path }));
                    // A signal or the watchdog ends the whole command.
                    if !self.options.keeps_going || self.signals.check().is_err() {
                        return Err(error);
                    }
                    failures.push(error.kind());
                    let is_named = error.place() == take.place.as_deref();
                    emit(PipelineEvent::Skipped { problem: &if is_named { error } else { take.blame(error) } });
                    if number < self.takes.len() {
                        runner.rejoin(number)?;
                    }
                }
            }
        }
        let Some(&first) = failures.first() else { return runner.part() };
        let kind = if failures.iter().all(|&kind| kind == first) { first } else { ErrorKind::Failed };
        let error = Error::new(kind, format!("{} of the lines or takes could not be made", failures.len()));
        Err(error.remedy("mend them, and the same command makes only those"))
    }

    /// Beginning a file in each folder also shows for certain that it can be written.
    fn make_folders(&self) -> Result {
        let mut made = BTreeSet::new();
        for take in &self.takes {
            let folder = take.destinations.folder()?;
            let others = [
                take.is_film.then(|| OutputName::within(folder.join(SHOTS_FOLDER))),
                take.destinations.preview_name()?,
            ];
            let own = take.files()?.iter().map(|file| take.destinations.name_of(file)).collect::<Result<Vec<_>>>()?;
            for name in own.into_iter().chain(others.into_iter().flatten()) {
                if made.insert(name.folder().to_owned()) {
                    name.begin().map_err(|error| take.blame(error))?;
                }
            }
        }
        self.options.report.iter().try_for_each(|path| OutputName::file("--report", path)?.begin().map(drop))
    }
}
