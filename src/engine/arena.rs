//! The one allocation in which every program runs.

use super::machine::Machine;
use super::resolved::Resolved;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{JobEvent, emit};
use crate::job::{KeptWeights, MemoryPlan};
use crate::memory::{Budget, Claim};
use crate::runtime::cuda::{Compilation, Gpu, Images};
use crate::runtime::executor::Executor;

/// When an allocation is retried, fewer spare bytes than this are not worth another attempt of their own.
const RETRY_SPARE_BYTES_MIN: u64 = 256 << 20;

pub struct Arena {
    pub executor: Executor,
    pub bytes: u64,
    /// The weights at its top, and which of them have been read.
    pub kept: KeptWeights,
    /// The budget from before the arena was allocated.
    pub budget: Budget,
    is_on_gpu: bool,
    _claim: Claim,
}

/// What a job holds until its arena is allocated.
pub struct Booking {
    pub claim: Option<Claim>,
    /// The kernels, which compile while weights are fetched and inputs are read.
    pub compilation: Option<Compilation>,
    /// Whether the arena is to outlast the job.
    pub keeps_weights: bool,
}

/// A booking that has just been checked against the memory that is free.
pub struct Confirmed {
    claim: Claim,
    budget: Budget,
    images: Images,
}

impl Booking {
    /// Waits for the kernels, and claims the memory again, since a download may have taken an hour and other programs
    /// make no claims. If less is there now, `memory` shrinks.
    pub fn confirm(&mut self, gpu: Option<&Gpu>, memory: &mut MemoryPlan) -> Result<Confirmed> {
        let images = self.compilation.take().map_or(Ok(Images::default()), Compilation::finish)?;
        let (claim, budget) = Budget::claim(gpu, memory.forecast.total_bytes(), self.claim.take())?;
        if !budget.still_has(memory.forecast.total_bytes()) {
            let left_bytes = budget.bytes.saturating_sub(memory.forecast.overhead_bytes());
            if left_bytes < memory.smallest_arena_bytes() {
                let error = Error::does_not_fit(format!("not enough memory: there is now only {budget}"));
                return Err(error.remedy("run the command again"));
            }
            memory.resize(left_bytes);
            emit(JobEvent::BudgetFell { budget: &budget, forecast: memory.forecast });
        }
        Ok(Confirmed { claim, budget, images })
    }
}

impl Arena {
    /// Allocates the arena. If the device refuses, this tries one with fewer resident layers, and shrinks `memory`.
    pub fn allocate(gpu: Option<&Gpu>, confirmed: Confirmed, memory: &mut MemoryPlan) -> Result<Self> {
        let Confirmed { claim, budget, images } = confirmed;
        loop {
            let bytes = memory.forecast.arena_bytes;
            match Executor::open(gpu, &images, bytes) {
                Ok(executor) => {
                    let (kept, is_on_gpu) = (memory.kept.clone(), gpu.is_some());
                    return Ok(Self { executor, bytes, kept, budget, is_on_gpu, _claim: claim });
                }
                Err(error) if error.kind() == ErrorKind::DoesNotFit && bytes > memory.smallest_arena_bytes() => {
                    let smallest_bytes = memory.smallest_arena_bytes();
                    let spare_bytes = (bytes - smallest_bytes) / 2;
                    let next_bytes = smallest_bytes + if spare_bytes < RETRY_SPARE_BYTES_MIN { 0 } else { spare_bytes };
                    memory.resize(next_bytes);
                    emit(JobEvent::AllocationRefused { refused_bytes: bytes, next_bytes });
                }
                Err(error) => return Err(error),
            }
        }
    }

    pub fn is_on(&self, machine: &Machine) -> bool {
        self.is_on_gpu == machine.gpu().is_some()
    }

    /// Whether a later job can run in this arena: it is on the job's device, large enough, and within the job's budget.
    pub fn serves(&self, resolved: &Resolved, MemoryPlan { forecast, .. }: &MemoryPlan) -> bool {
        let is_affordable = self.bytes + forecast.overhead_bytes() <= resolved.planners.budget().bytes;
        self.is_on(&resolved.machine) && forecast.arena_bytes <= self.bytes && is_affordable
    }
}
