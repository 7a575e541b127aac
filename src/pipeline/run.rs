//! Step three: finds the weights and any saved state, and then makes each take.

use super::output::OutputName;
use super::planning::Planned;
use super::ranks::Team;
use super::report::Report;
use super::resolve::Pipeline;
use super::resume::{self, Journal, Manifest, SHOTS_FOLDER, State};
use super::runner::Runner;
use super::take::Take;
use super::wall_time::WallTime;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{PipelineEvent, emit};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

impl Pipeline {
    /// Calls `on_written` with each take's file as soon as it is in place. Returns the time since the command began.
    pub fn run(mut self, planned: Planned, on_written: &mut dyn FnMut(&Path)) -> Result<WallTime> {
        let (report, began) = (self.options.report.clone(), self.began);
        if !self.ranks().is_leader() {
            return self.follow(planned);
        }
        let refused = |error: &Error| Report::write_refusal(report.as_deref(), error, began.elapsed());
        let first_numerics = self.shots().next().map(|shot| self.numerics(shot));
        let (planned, all_takes, team) = self.prepare(planned, on_written).inspect_err(refused)?;
        let folder = all_takes[0].destinations.folder()?;
        let mut runner = Runner::new(&self, planned, folder, first_numerics, team).inspect_err(refused)?;

        let result = self.make_all(&mut runner, all_takes.len(), on_written);
        for take in all_takes.iter().filter(|_| result.is_ok()) {
            take.states().for_each(State::remove_marker);
            if take.is_film {
                emit(PipelineEvent::ShotsKept { folder: &take.destinations.folder()?.join(SHOTS_FOLDER) });
            }
        }
        let (time, measured) = runner.finish(self.takes.first().map_or(0, Take::passes_done));
        let written = report.map(|path| measured.after(&result).write(&path));
        result.and(written.transpose()).map(|_| time)
    }

    /// Leaves only the takes that have yet to be made, and plans for those. Also returns all the takes, and any other
    /// ranks.
    fn prepare(
        &mut self,
        planned: Planned,
        on_written: &mut dyn FnMut(&Path),
    ) -> Result<(Planned, Vec<Take>, Option<Team>)> {
        self.make_folders()?;
        Journal::report_killed(&self.takes[0].destinations.folder()?);
        self.assign_states()?;
        self.compare_weights();
        // Ranks that differ are refused before --fresh removes anything.
        let (all_takes, mut team) = (self.takes.clone(), Team::join(self)?);
        resume::mention_other_states(all_takes.iter().filter(|take| !take.is_film).flat_map(Take::states));
        for mut take in std::mem::take(&mut self.takes) {
            match self.finished_as(&take, all_takes.len())? {
                Some(path) => {
                    emit(PipelineEvent::TakeAlreadyMade { path: &path });
                    take.remove_passing_state();
                    on_written(&path);
                }
                None => self.load_states(&mut take).map(|()| self.takes.push(take))?,
            }
        }
        team.iter_mut().try_for_each(|team| team.announce(&all_takes, &self.takes))?;
        let planned = self.plan_what_is_left(planned, all_takes.len())?;
        if self.takes.len() > 1 {
            emit(PipelineEvent::ArenaShared { takes: self.takes.len(), forecast: planned.forecast });
        }
        Ok((planned, all_takes, team))
    }

    /// A command with one take and no batch file always makes a new video, and so keeps no record.
    fn manifest<'a>(&self, take: &'a Take, count: usize) -> Result<Option<Manifest<'a>>> {
        let (is_batch, format) = (self.options.is_batch, (self.options.quality as u8, self.options.has_metadata));
        (is_batch || count > 1).then(|| Manifest::of(take, is_batch, format)).transpose()
    }

    fn finished_as(&self, take: &Take, count: usize) -> Result<Option<PathBuf>> {
        let manifest = self.manifest(take, count)?;
        if self.options.is_fresh {
            take.states().for_each(State::remove);
            manifest.iter().try_for_each(Manifest::forget)?;
        }
        Ok(manifest.map(|manifest| manifest.finished_as()).transpose()?.flatten())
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
            match self.manifest(take, count).and_then(|manifest| runner.make(take, manifest.as_ref())) {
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
            for name in take.destinations.names()?.into_iter().chain(others).flatten() {
                if made.insert(name.folder().to_owned()) {
                    name.begin().map_err(|error| take.blame(error))?;
                }
            }
        }
        self.options.report.iter().try_for_each(|path| OutputName::file("--report", path)?.begin().map(drop))
    }
}
