//! A follower's run: its part of each program, in step with the leader.

use super::Team;
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::pipeline::inputs::Noise;
use crate::pipeline::planning::Planned;
use crate::pipeline::resolve::Pipeline;
use crate::pipeline::resume::Journal;
use crate::pipeline::runner::Runner;
use crate::pipeline::shot::Shot;
use crate::pipeline::take::Take;
use crate::pipeline::wall_time::WallTime;
use crate::runtime::cache;
use crate::runtime::executor::Sink;
use crate::runtime::inputs::Inputs;
use h3run_plan::{Output, Scope};
use std::time::Instant;

/// Within h3run's cache. It holds a follower's spool and journal, since the outputs' folder is the leader's.
const FOLDER: &str = "follower";

impl Pipeline {
    pub(in crate::pipeline) fn follow(mut self, mut planned: Planned, began: Instant) -> Result<WallTime> {
        let folder = cache::path(FOLDER).filter(|folder| std::fs::create_dir_all(folder).is_ok());
        let folder = folder.ok_or_else(|| {
            Error::failed("h3run's cache folder cannot be written").remedy("set XDG_CACHE_HOME to a folder that can")
        })?;
        Journal::report_killed(&folder);
        self.assign_states()?;
        let (mut team, count) = (Team::join(&self)?.expect("a follower has a leader"), self.takes.len());
        let mut next = team.learn(&mut self.takes)?;
        planned = self.plan_what_is_left(planned, count)?;
        let mut runner = Runner::new(&self, planned, folder, None, Some(team), began)?;
        runner.run_shared()?;
        while let Some(take) = self.takes.get(next) {
            runner.begin_take(next);
            next = match runner.follow_take(take) {
                Ok(()) => next + 1,
                // Only the leader knows whether another take follows, so the first failure is the one to report.
                Err(error) if self.options.keeps_going && self.signals.check().is_ok() => {
                    let next = runner.rejoin(next).or_else(|_| self.signals.check().and(Err(error.clone())))?;
                    emit(PipelineEvent::Skipped { problem: &error });
                    next
                }
                Err(error) => return Err(error),
            };
        }
        runner.part()?;
        Ok(runner.finish(0).0)
    }
}

impl Runner<'_> {
    fn follow_take(&mut self, take: &Take) -> Result {
        let mut shots = take.shots.iter().filter(|shot| !shot.is_sampled());
        for (request, scope) in self.pipeline.programs_of(take) {
            let (traced, inputs) = match matches!(scope, Scope::Sample { .. }).then(|| shots.next()).flatten() {
                Some(shot) => (self.trace_shot(shot, scope)?, self.condition_inputs(shot)?),
                None => (self.trace(&request, scope)?, Inputs::new()),
            };
            self.run(&traced, inputs, &mut Discard)?;
        }
        self.part_after_last_take()
    }

    /// The pictures, clips and sounds, which every rank encodes for itself. Their noise is drawn first.
    fn condition_inputs(&self, shot: &Shot) -> Result<Inputs> {
        let mut inputs = shot.load_inputs(self.stop())?;
        inputs.extend(Noise::draw(&self.model().transformer, &shot.request, shot.seed).to_inputs());
        self.check_files_unchanged(shot).map(|()| inputs).map_err(|error| shot.blame(error))
    }
}

struct Discard;

impl Sink for Discard {
    fn accept(&mut self, _: Output, _: &[u8]) -> Result {
        Ok(())
    }
}
