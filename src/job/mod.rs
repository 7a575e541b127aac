//! A job: the list of steps that makes a command's takes, with its memory plan and its estimate.
//!
//! `order.rs` writes the list. The planner, the estimate, the leader and the followers all walk it.

mod envelope;
pub mod estimate;
mod kept;
mod memory;
mod order;
mod per_dit;
pub mod planner;
mod planners;
mod program;
mod prompts;
mod segments;
mod step;
mod time_left;

pub use envelope::EnvelopeFile;
pub use kept::KeptWeights;
pub use memory::MemoryPlan;
pub use order::{TakeStart, whole_scope};
pub use per_dit::PerDit;
pub use planners::{Planners, TokenLimits};
pub use program::{ProgramSpec, distinct};
pub use segments::{Piece, first_frame_segment};
pub use step::Step;
pub use time_left::{PlannedSeconds, TimeLeft};

use crate::error::Result;
use estimate::Rates;
use h3run_plan::Phase;
use planner::Origin;

pub struct Job {
    pub takes: Vec<TakeStart>,
    pub steps: Vec<Step>,
    pub memory: MemoryPlan,
    pub has_previews: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Previews {
    None,
    /// Previews that no flag asked for, which are dropped if the budget has no room for them.
    IfRoom,
    Required,
}

impl Job {
    /// Finds one arena for all the steps, or refuses the job. No weight is fetched for that. With `keeps_weights`, the
    /// weights are to stay in the arena for a later job.
    pub fn new(takes: Vec<TakeStart>, planners: &Planners, previews: Previews, keeps_weights: bool) -> Result<Self> {
        let mut has_previews = previews != Previews::None && planners.ranks().is_leader();
        let mut steps = order::steps(&takes, planners, has_previews);
        let memory = match MemoryPlan::new(&steps, planners, keeps_weights) {
            Err(error) if has_previews => {
                steps.retain(|step| !matches!(step, Step::FitColours(_)));
                let memory = MemoryPlan::new(&steps, planners, keeps_weights)?;
                if previews == Previews::Required {
                    return Err(error.at("--preview"));
                }
                has_previews = false;
                memory
            }
            memory => memory?,
        };
        Ok(Self { takes, steps, memory, has_previews })
    }

    /// The index of a take's first step. Past the last take, it is the number of steps.
    pub fn first_step_of(&self, wanted: usize) -> usize {
        let is_first = |step: &Step| matches!(step, Step::BeginTake { take, .. } if *take == wanted);
        self.steps.iter().position(is_first).unwrap_or(self.steps.len())
    }

    /// Where the layout of the first shot comes from.
    pub fn origin(&self) -> Result<Origin> {
        for step in &self.steps {
            if let Step::Sample { phase: Phase::Final, program, .. } = step {
                return Ok(program.plan_within(self.memory.program_bytes())?.origin);
            }
        }
        Ok(Origin::Request)
    }

    /// The time of the steps that come before the first take, and then that of each take.
    pub fn seconds(&self, rates: &Rates) -> Vec<PlannedSeconds> {
        let mut parts = vec![PlannedSeconds::default()];
        for step in &self.steps {
            if let Step::BeginTake { .. } = step {
                parts.push(PlannedSeconds::default());
            }
            if let (Some(program), Some(part)) = (step.estimated_program(), parts.last_mut()) {
                part.add(&program.seconds(rates), 1.0);
            }
        }
        parts
    }
}
