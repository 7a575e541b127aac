//! Owns the arena, and runs programs in it while it reports progress, keeps the journal and watches the memory.

use super::memory::system::HostMemory;
use super::memory::{Budget, Claim, Watchdog};
use super::options::IoChoice;
use super::planner::{Needs, Origin};
use super::planning::Planned;
use super::progress::Progress;
use super::report::{PeakMeter, Report};
use super::resolve::Pipeline;
use super::resume::Journal;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{PipelineEvent, StageProgress, emit};
use crate::runtime::executor::{Execution, Executor, Sink, Spool, Timings};
use crate::runtime::inputs::Inputs;
use crate::runtime::reader::{Files, Io, WeightPieces};
use h3run_plan::{Forecast, Program};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

/// When an allocation is retried, fewer spare bytes than this are not worth another attempt of their own.
const RETRY_SPARE_BYTES_MIN: u64 = 256 << 20;

/// A program with all that it reads.
pub struct ReadyProgram<'a> {
    pub program: &'a Program,
    pub needs: &'a Needs,
    pub inputs: &'a Inputs,
    pub weights: &'a WeightPieces,
    pub spool: Option<&'a Spool>,
}

pub struct Runner<'a> {
    pipeline: &'a Pipeline,
    forecast: Forecast,
    needs: Vec<Rc<Needs>>,
    journal_folder: PathBuf,
    /// Made when the first program has been verified, so that nothing is refused after the allocation.
    allocation: Option<Allocation>,
    claim: Option<Claim>,
    meter: PeakMeter,
    timings: Timings,
}

/// The arena, inside its executor, and what watches over it.
struct Allocation {
    executor: Executor,
    watchdog: Watchdog,
    journal: Journal,
}

impl<'a> Runner<'a> {
    pub fn new(pipeline: &'a Pipeline, planned: Planned, journal_folder: PathBuf) -> Result<Self> {
        let Planned { forecast, needs, claim, .. } = planned;
        let (meter, timings) = (PeakMeter::start()?, Timings::default());
        Ok(Self { pipeline, forecast, needs, journal_folder, allocation: None, claim, meter, timings })
    }

    /// Returns where the program's plan came from.
    pub fn run(&mut self, ready: ReadyProgram, sink: &mut dyn Sink) -> Result<Origin> {
        let ReadyProgram { program, needs, inputs, weights, spool } = ready;
        let Pipeline { planner, machine, signals, .. } = self.pipeline;
        let verify = |arena_bytes| {
            let plan = planner.plan_within(needs, arena_bytes)?;
            plan.bind(program).map(|(bound, residency)| (bound, residency, plan.origin))
        };
        let planned_bytes = self.forecast.arena_bytes;
        let mut verified = verify(planned_bytes)?;
        let source = Files::open(&weights.files, self.io(weights)?)?;
        signals.check()?;
        let mut allocation = self.allocation.take().map_or_else(|| self.allocate(&verified.2), Ok)?;
        if self.forecast.arena_bytes != planned_bytes {
            verified = verify(self.forecast.arena_bytes)?;
        }

        let ((bound, residency, origin), progress) = (&verified, Progress::new(program));
        let (source, observer, stop) = (&source, &progress, &*signals.stop);
        let execution = Execution { bound, residency, inputs, weights, source, spool, observer, stop };
        let (gpu, meter) = (machine.gpu(), &mut self.meter);
        let record = |now: StageProgress| {
            meter.sample(gpu);
            allocation.journal.note(now.stage.name(), || now.to_string().trim().into());
        };
        match progress.report_during(record, || allocation.executor.run(&execution, sink)) {
            Ok(timings) => self.timings.add(timings),
            Err(error) if error.kind() == ErrorKind::Interrupted => {
                // Freeing the arena would first wait for the queued kernels. The end of the process frees it sooner.
                std::mem::forget(allocation.executor);
                return Err(allocation.watchdog.explain(error));
            }
            Err(error) => return Err(error),
        }
        self.allocation = Some(allocation);
        Ok(origin.clone())
    }

    pub fn into_report(self, origin: &Origin, took: Duration, resumed_at_pass: u32) -> Report {
        let gpu = self.pipeline.machine.gpu();
        Report::new(self.forecast, origin, gpu, &self.meter, self.timings, took, resumed_at_pass)
    }

    /// If the planned arena cannot be had, this settles for one with fewer resident layers.
    fn allocate(&mut self, origin: &Origin) -> Result<Allocation> {
        let (gpu, stop) = (self.pipeline.machine.gpu(), self.pipeline.signals.stop.clone());
        self.renew_claim()?;
        let journal = Journal::begin(&self.journal_folder, format!("{} ({origin})", self.forecast));
        self.meter = PeakMeter::start()?;
        self.meter.sample(gpu);
        let last_words = |cause: &Error| emit(PipelineEvent::EndedByWatchdog { cause });
        let watchdog = Watchdog::start(Budget::shortage_check(gpu), stop, last_words)?;
        loop {
            let asked_bytes = self.forecast.arena_bytes;
            match Executor::open(gpu, asked_bytes) {
                Ok(executor) => return Ok(Allocation { executor, watchdog, journal }),
                Err(error) if error.kind() == ErrorKind::DoesNotFit && asked_bytes > self.smallest_arena_bytes() => {
                    let smallest_bytes = self.smallest_arena_bytes();
                    let spare_bytes = (asked_bytes - smallest_bytes) / 2;
                    let next_bytes = smallest_bytes + if spare_bytes < RETRY_SPARE_BYTES_MIN { 0 } else { spare_bytes };
                    self.forecast.arena_bytes = next_bytes;
                    emit(PipelineEvent::AllocationRefused { refused_bytes: asked_bytes, next_bytes });
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// A download may have taken an hour since the memory was claimed, and other programs make no claims.
    fn renew_claim(&mut self) -> Result {
        let (claim, budget) =
            Budget::claim(self.pipeline.machine.gpu(), self.forecast.total_bytes(), self.claim.take())?;
        self.claim = Some(claim);
        if !budget.still_has(self.forecast.total_bytes()) {
            let left_bytes = budget.bytes.saturating_sub(self.forecast.overhead_bytes());
            if left_bytes < self.smallest_arena_bytes() {
                let error = Error::does_not_fit(format!("not enough memory: there is now only {budget}"));
                return Err(error.remedy("run the command again"));
            }
            self.forecast.arena_bytes = left_bytes;
            emit(PipelineEvent::BudgetFell { budget: &budget, forecast: self.forecast });
        }
        Ok(())
    }

    fn smallest_arena_bytes(&self) -> u64 {
        self.needs.iter().map(|needs| self.pipeline.planner.smallest_arena_bytes(needs)).max().unwrap_or(0)
    }

    fn io(&self, weights: &WeightPieces) -> Result<Io> {
        let weight_bytes: u64 = weights.groups.iter().flatten().map(|piece| piece.bytes as u64).sum();
        let has_own_memory = self.pipeline.machine.gpu().is_some_and(|gpu| !gpu.is_unified);
        let cache_bytes = HostMemory::for_this_process()?.available_bytes.saturating_sub(self.forecast.allowance_bytes);
        Ok(match self.pipeline.options.io {
            IoChoice::Mapped => Io::Mapped,
            // The page cache helps only if it holds all the weights, and on a Spark it would compete with the arena.
            IoChoice::Auto if has_own_memory && weight_bytes < cache_bytes => Io::Mapped,
            IoChoice::Auto | IoChoice::Direct => Io::Direct,
        })
    }
}
