//! Runs jobs, one after another, on the device and in the arena that it owns.
//!
//! ```text
//! Submission --resolve--> Resolved --admit--> Admitted --run--> files
//! ```
//!
//! `plan` and `tune` stop after resolving.

mod admission;
mod arena;
mod arithmetic;
mod checkpoints;
mod decoding;
mod follower;
mod given_rows;
mod holdings;
pub mod inputs;
mod leader;
mod machine;
mod making;
mod parts;
mod preparation;
mod progress;
mod prompts;
pub mod ranks;
mod records;
mod report;
mod resolve;
mod resolved;
mod runner;
mod sampling;
mod shot_index;
mod states;
mod tags;
#[cfg(test)]
mod tests;
mod tune;
mod turns;
mod wall_time;

pub use admission::Admitted;
pub use machine::Machine;
pub use report::Report;
pub use resolved::{Control, Resolved};
pub use tune::tune;
pub use wall_time::WallTime;

use crate::error::Result;
use crate::request::{SoundChoice, Submission};
use crate::weights::Purpose;
use holdings::Holdings;
use std::path::Path;
use std::time::Instant;

#[derive(Default)]
pub struct Engine {
    holdings: Holdings,
    /// Whether the arena, with the weights in it, stays allocated for the next job.
    keeps_weights: bool,
}

impl Engine {
    /// An engine for many jobs. Its arena stays allocated, with the weights in it, until the engine is dropped.
    pub fn keeping_weights() -> Self {
        Self { keeps_weights: true, ..Self::default() }
    }

    /// Whether a kernel has faulted. No later job can then use the GPU in this process.
    pub fn has_faulted(&self) -> bool {
        self.holdings.has_faulted()
    }

    /// Turns a submission into takes. For `Purpose::Plan` nothing large is fetched, a single take needs no prompt, and
    /// a GPU may be assumed.
    pub fn resolve(&mut self, submission: Submission, purpose: Purpose, control: Control) -> Result<Resolved> {
        let _attached = control.events.attach();
        parts::resolve(&mut self.holdings, submission, purpose, control)
    }

    /// Turns a submission into one take, which decodes a file of latents.
    pub fn resolve_decoding(
        &mut self,
        latents: &Path,
        sound: SoundChoice,
        submission: Submission,
        control: Control,
    ) -> Result<Resolved> {
        let _attached = control.events.attach();
        decoding::resolve(&mut self.holdings, latents, sound, submission, control)
    }

    /// Fetches and checks every file that a submission would need, on any device.
    pub fn fetch(&mut self, submission: &Submission, purpose: Purpose, control: &Control) -> Result {
        let _attached = control.events.attach();
        for part in submission.clone().into_parts() {
            resolve::fetch(&mut self.holdings, &part, purpose, control)?;
        }
        Ok(())
    }

    /// Plans the job, and claims its memory, so that a run which starts later leaves that alone.
    pub fn admit(&mut self, resolved: Resolved) -> Result<Admitted> {
        let _attached = resolved.control.events.attach();
        Admitted::new(resolved, &mut self.holdings.arena, self.keeps_weights)
    }

    /// Runs a job, and returns the time since the command `began`. `on_written` gets each take's file once it is whole.
    pub fn run(&mut self, admitted: Admitted, began: Instant, on_written: &mut dyn FnMut(&Path)) -> Result<WallTime> {
        let _attached = admitted.resolved.control.events.attach();
        if admitted.resolved.planners.ranks().is_leader() {
            parts::lead(admitted, &mut self.holdings.arena, began, on_written)
        } else {
            follower::follow(admitted, &mut self.holdings.arena, began)
        }
    }

    /// Leaves the arena to the system, in a process that is about to end. Freeing it would wait for any kernels that a
    /// stopped job has queued, and for ever if NCCL is stuck.
    pub fn abandon(self) {
        if let Some(arena) = self.holdings.arena {
            std::mem::forget(arena.executor);
        }
    }
}
