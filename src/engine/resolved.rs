//! A command whose takes, device and checkpoints are settled.

use super::checkpoints::OpenCheckpoint;
use super::machine::Machine;
use crate::error::{Error, ErrorKind, Result};
use crate::events::EventSink;
use crate::job::{Job, PerDit, Planners, Previews, Step, TakeStart};
use crate::request::{DrawnSeeds, Shot, Submission, Take, one_shot_of_each_kind};
use crate::runtime::rendezvous::Meeting;
use crate::store::destinations::FileUses;
use h3run_plan::{Model, Request};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// How a caller follows a job, and cancels it.
#[derive(Clone, Default)]
pub struct Control {
    pub events: EventSink,
    /// The flag that cancels the job. The watchdog sets it too.
    pub stop: Arc<AtomicBool>,
}

impl Control {
    /// Fails if the job has been cancelled.
    pub fn check(&self) -> Result {
        if self.stop.load(SeqCst) { Err(Error::interrupted()) } else { Ok(()) }
    }
}

pub struct Resolved {
    pub submission: Submission,
    pub takes: Vec<Take>,
    pub machine: Machine,
    pub checkpoints: PerDit<Rc<OpenCheckpoint>>,
    pub planners: Planners,
    pub control: Control,
    /// Where the ranks meet, if there are several.
    pub meeting: Option<Meeting>,
    pub file_uses: FileUses,
    pub drawn_seeds: DrawnSeeds,
    /// With `--keep-going`, the kind of error of each line that is left out.
    pub skipped: Vec<ErrorKind>,
    /// The jobs that follow this one, for a batch whose lines differ in their LoRAs, preset or quality.
    pub later_parts: Vec<Resolved>,
}

impl Resolved {
    /// This job, and those that follow it in the same command.
    pub fn parts(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.later_parts)
    }

    pub fn shots(&self) -> impl Iterator<Item = &Shot> {
        self.takes.iter().flat_map(|take| &take.shots)
    }

    pub fn checkpoint(&self, request: &Request) -> &OpenCheckpoint {
        self.checkpoints.of(request.transformer())
    }

    pub fn model(&self) -> &Model {
        self.planners.model()
    }

    pub fn previews(&self) -> Previews {
        match (&self.submission.settings.sampling.preview, self.submission.shows_previews) {
            (Some(_), _) => Previews::Required,
            (None, true) => Previews::IfRoom,
            (None, false) => Previews::None,
        }
    }

    /// Every take, as if no earlier run had begun any.
    pub fn starts_from_scratch(&self) -> Vec<TakeStart> {
        self.takes.iter().map(TakeStart::from_scratch).collect()
    }

    pub fn job(&self, takes: Vec<TakeStart>, keeps_weights: bool) -> Result<Job> {
        Job::new(takes, &self.planners, self.previews(), keeps_weights)
    }

    /// Makes the checks that a run makes between planning and allocating, as far as `plan` can without a download.
    pub fn rehearse(&self, job: &Job) -> Result {
        for shot in one_shot_of_each_kind(&self.takes) {
            let planner = self.planners.of(&shot.request).alone();
            self.checkpoint(&shot.request)
                .check_at_hand(&shot.groups(&planner.model, planner.target), &shot.token_ids)?;
        }
        for step in &job.steps {
            if let Step::EncodePrompts(program) = step {
                program.plan_within(job.memory.program_bytes())?.bind(&program.trace())?;
            }
        }
        Ok(())
    }
}
