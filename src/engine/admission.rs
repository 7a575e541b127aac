//! A job that is planned, and whose memory is spoken for.

use super::arena::{Arena, Booking};
use super::resolved::Resolved;
use crate::error::Result;
use crate::job::planner::CUDA_BYTES;
use crate::job::{Job, Step, TakeStart, distinct};
use crate::memory::Budget;
use crate::memory::system::HostMemory;
use crate::runtime::cuda::{Compilation, Families, Gpu};

pub struct Admitted {
    pub resolved: Resolved,
    /// The job that makes every take from scratch. Earlier runs' progress is known only once the weights are found.
    pub job: Job,
    pub(super) booking: Booking,
}

impl Admitted {
    /// Plans the job and claims its memory. The engine's arena, `held`, is freed unless it can serve this job.
    pub(super) fn new(mut resolved: Resolved, held: &mut Option<Arena>, keeps_weights: bool) -> Result<Self> {
        let mut job = resolved.job(resolved.starts_from_scratch(), keeps_weights)?;
        if held.as_ref().is_some_and(|arena| arena.serves(&resolved, &job.memory)) {
            return Ok(Self { resolved, job, booking: Booking { claim: None, compilation: None, keeps_weights } });
        }
        *held = None;
        let wanted_bytes = job.memory.forecast.total_bytes();
        let (claim, budget) = Budget::claim(resolved.machine.gpu(), wanted_bytes, None)?;
        if !budget.still_has(wanted_bytes) {
            // A run that started at the same moment has made its claim first.
            let budget = budget.capped(resolved.submission.settings.run.preferences.memory);
            resolved.planners = resolved.planners.changed(resolved.planners.ranks(), &budget)?;
            job = resolved.job(job.takes, keeps_weights)?;
        }
        let compilation = resolved.machine.gpu().map(|gpu| start_compiling(gpu, &job)).transpose()?;
        Ok(Self { resolved, job, booking: Booking { claim: Some(claim), compilation, keeps_weights } })
    }
}

/// The job for the takes that are `left`. It reuses the plan of `whole` if earlier runs have done nothing.
pub fn job_for(left: Vec<TakeStart>, whole: Job, resolved: &Resolved, booking: &Booking) -> Result<Job> {
    if left.len() == whole.takes.len() && left.iter().flat_map(|start| &start.first_passes).all(|&pass| pass == 0) {
        return Ok(Job { takes: left, ..whole });
    }
    resolved.job(left, booking.keeps_weights)
}

fn start_compiling(gpu: &Gpu, job: &Job) -> Result<Compilation> {
    let mut families = Families::for_gpu(gpu);
    for (program, _) in distinct(job.steps.iter().filter_map(Step::program)) {
        families.add(&program.sketch().0);
    }
    // The compilers use the memory that the arena and the context will take afterwards. On a GPU with memory of its
    // own, that says nothing about the host's.
    let host_bytes = HostMemory::for_this_process()?.available_bytes / 2;
    Compilation::start(gpu, families, (job.memory.forecast.arena_bytes + CUDA_BYTES).min(host_bytes))
}
