//! Runs programs in the one arena, while showing progress, keeping the journal and watching the machine's memory.

use super::args::{IoChoice, RunArgs};
use super::progress::Progress;
use super::report::{PeakMeter, Report};
use super::say;
use super::setup::Machine;
use crate::error::{Error, Result};
use crate::pipeline::memory::system::HostMemory;
use crate::pipeline::output::PendingFile;
use crate::pipeline::planner::{Budget, Claim, Forecast, Origin, Plan, Watchdog};
use crate::pipeline::resume::Journal;
use crate::runtime::executor::{Execution, Executor, Sink, Spool, Timings};
use crate::runtime::inputs::Inputs;
use crate::runtime::reader::{Files, Io, WeightPieces};
use h3run_plan::Bytes;
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use std::cell::LazyCell;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub struct Runner<'a> {
    machine: &'a Machine,
    args: &'a RunArgs,
    stop: &'a AtomicBool,
    forecast: Forecast,
    origin: Origin,
    /// Gone once the run is interrupted.
    executor: Option<Executor>,
    watchdog: Watchdog,
    _claim: Claim,
    meter: PeakMeter,
    journal: Journal,
    timings: Timings,
}

/// The first signal asks for a clean stop, which removes unfinished files. A second one ends the process at once.
pub fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    use signal_hook::flag::{register, register_conditional_shutdown};
    let stop = Arc::new(AtomicBool::new(false));
    let registered = [SIGINT, SIGTERM].into_iter().try_for_each(|signal| {
        register_conditional_shutdown(signal, crate::error::ErrorKind::Interrupted.exit_status().into(), stop.clone())?;
        register(signal, stop.clone()).map(drop)
    });
    // Handled, a limit on file sizes is an error of writing, and not the end of the process.
    let registered = registered.and_then(|()| register(SIGXFSZ, Arc::default()));
    registered.map(|_| stop).map_err(|error| Error::failed(format!("cannot handle signals: {error}")))
}

impl<'a> Runner<'a> {
    /// Makes the allocation. The journal goes in `folder`.
    pub fn open(
        machine: &'a Machine,
        args: &'a RunArgs,
        stop: &'a Arc<AtomicBool>,
        folder: &Path,
        (mut forecast, origin): (Forecast, Origin),
        smallest_arena_bytes: impl FnOnce() -> u64,
    ) -> Result<Self> {
        let (gpu, smallest_bytes) = (machine.gpu(), LazyCell::new(smallest_arena_bytes));
        gpu.and_then(|_| crate::runtime::cuda::libraries::cublaslt_warning())
            .inspect(|text| say(format_args!("warning: {text}")));
        let (claim, budget) = Budget::claim(gpu, forecast.total_bytes())?;
        if !budget.still_has(forecast.total_bytes()) {
            let overhead_bytes = forecast.total_bytes() - forecast.arena_bytes;
            forecast.arena_bytes = budget
                .bytes
                .checked_sub(overhead_bytes)
                .filter(|bytes| *bytes >= *smallest_bytes)
                .ok_or_else(|| {
                Error::does_not_fit(format!("not enough memory: there is now only {budget}; run the command again"))
            })?;
            say(format_args!("note: there is now only {budget}, so fewer layers are resident: {forecast}"));
        }
        let (journal, mut meter) = (Journal::begin(folder, format!("{forecast} ({origin})")), PeakMeter::start()?);
        meter.sample(gpu);
        let watchdog =
            Watchdog::start(Budget::shortage_check(gpu), stop.clone(), |error| say(format_args!("error: {error}")))?;
        let executor = loop {
            match Executor::open(gpu, forecast.arena_bytes) {
                Err(error)
                    if error.kind() == crate::error::ErrorKind::DoesNotFit
                        && forecast.arena_bytes > *smallest_bytes =>
                {
                    let refused = Bytes(forecast.arena_bytes);
                    let spare_bytes = (forecast.arena_bytes - *smallest_bytes) / 2;
                    forecast.arena_bytes = *smallest_bytes + if spare_bytes < 256 << 20 { 0 } else { spare_bytes };
                    say(format_args!(
                        "warning: an arena of {refused} could not be allocated, so h3run tries {}, with fewer resident layers",
                        Bytes(forecast.arena_bytes)
                    ));
                }
                opened => break Some(opened?),
            }
        };
        let timings = Timings::default();
        Ok(Self { machine, args, stop, forecast, origin, executor, watchdog, _claim: claim, meter, journal, timings })
    }

    pub fn arena_bytes(&self) -> u64 {
        self.forecast.arena_bytes
    }

    pub fn run(
        &mut self,
        plan: &Plan,
        inputs: &Inputs,
        weights: &WeightPieces,
        spool: Option<&Spool>,
        sink: &mut dyn Sink,
    ) -> Result {
        let (progress, source) = (Progress::new(plan.bound.program()), Files::open(&weights.files, self.io(weights)?)?);
        let (gpu, Self { stop, meter, journal, executor, .. }) = (self.machine.gpu(), &mut *self);
        let execution = Execution {
            bound: &plan.bound,
            residency: &plan.residency,
            inputs,
            weights,
            source: &source,
            spool,
            observer: &progress,
            stop,
        };
        let watch = |stage: &str, status: &str| {
            meter.sample(gpu);
            journal.note(stage, || status.trim().into());
        };
        match progress.show_during(watch, || executor.as_mut().ok_or(Error::interrupted())?.run(&execution, sink)) {
            Ok(timings) => self.timings.add(timings),
            Err(error) if error.kind() == crate::error::ErrorKind::Interrupted => {
                // Freeing would first wait for the block that is queued. The end of the process frees it all sooner.
                std::mem::forget(executor.take());
                return Err(self.watchdog.explain(Error::interrupted()));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// `auto` uses the page cache only beside a GPU with memory of its own, and only if all the weights fit in it.
    fn io(&self, weights: &WeightPieces) -> Result<Io> {
        let weight_bytes: u64 = weights.groups.iter().flatten().map(|piece| piece.bytes as u64).sum();
        let cache_holds_all =
            weight_bytes + self.forecast.allowance_bytes < HostMemory::for_this_process()?.available_bytes;
        Ok(match self.args.io {
            IoChoice::Mapped => Io::Mapped,
            IoChoice::Auto if self.machine.gpu().is_some_and(|gpu| !gpu.is_unified) && cache_holds_all => Io::Mapped,
            IoChoice::Auto | IoChoice::Direct => Io::Direct,
        })
    }

    pub fn finish(self, seconds: f64, resumed_at_pass: u32) -> Result {
        super::print(format_args!("Generation time: {seconds:.2}s"))?;
        let Some(path) = &self.args.report else { return Ok(()) };
        let report =
            Report::new(self.forecast, &self.origin, self.machine, &self.meter, self.timings, seconds, resumed_at_pass);
        report.write(PendingFile::replacing("--report", path)?)
    }
}
