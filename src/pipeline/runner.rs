//! Owns the arena, and runs programs in it while it reports progress, keeps the journal and watches the memory.

use super::dit::Dit;
use super::inputs;
use super::memory::system::HostMemory;
use super::memory::{Budget, Claim, Watchdog};
use super::options::IoChoice;
use super::planner::{Needs, Origin};
use super::planning::Planned;
use super::preview::Colours;
use super::progress::Progress;
use super::ranks::Team;
use super::report::{PeakMeter, Report};
use super::resolve::Pipeline;
use super::resume::Journal;
use super::shared::SharedPrograms;
use super::shot::Shot;
use super::time_left::{PlannedSeconds, TimeLeft};
use super::wall_time::{WallClock, WallTime};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{PipelineEvent, StageProgress, emit};
use crate::runtime::cuda::{Compilation, Images};
use crate::runtime::executor::{Execution, Executor, Sink, Spool, Timings};
use crate::runtime::inputs::Inputs;
use crate::runtime::link::Link;
use crate::runtime::reader::{Files, Io, WeightPieces};
use h3run_plan::{Forecast, Model, Numerics, Program, Request, Scope};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

/// When an allocation is retried, fewer spare bytes than this are not worth another attempt of their own.
const RETRY_SPARE_BYTES_MIN: u64 = 256 << 20;

/// A program, with the request and the prompts that it was traced for.
pub struct Traced {
    pub program: Program,
    pub needs: Rc<Needs>,
    pub request: Request,
    pub prompts: Vec<Rc<[u32]>>,
}

pub struct Runner<'a> {
    pub pipeline: &'a Pipeline,
    pub spool: Spool,
    /// For previews, once a shot has needed them.
    pub colours: Option<Colours>,
    forecast: Forecast,
    needs: Vec<Rc<Needs>>,
    shared: SharedPrograms,
    journal_folder: PathBuf,
    /// Made when the first program has been verified, so that nothing is refused after the allocation.
    allocation: Option<Allocation>,
    /// The other ranks, until they have done their part.
    team: Option<Team>,
    is_last_take: bool,
    claim: Option<Claim>,
    compilation: Option<Compilation>,
    pub clock: WallClock,
    meter: PeakMeter,
    timings: Timings,
    /// Of the first shot's plan.
    origin: Option<Origin>,
    /// The arithmetic that the user was told of at the start.
    numerics: Option<Numerics>,
    take_seconds: Vec<PlannedSeconds>,
    time_left: TimeLeft,
}

/// The arena, inside its executor, and what watches over it.
struct Allocation {
    executor: Executor,
    watchdog: Watchdog,
    journal: Journal,
}

impl<'a> Runner<'a> {
    /// The spool and the journal go in `folder`.
    pub fn new(
        pipeline: &'a Pipeline,
        planned: Planned,
        folder: PathBuf,
        numerics: Option<Numerics>,
        team: Option<Team>,
        began: Instant,
    ) -> Result<Self> {
        let Planned { forecast, needs, claim, shared, compilation } = planned;
        Ok(Self {
            pipeline,
            spool: Spool::new(&folder)?,
            colours: None,
            forecast,
            needs,
            shared,
            journal_folder: folder,
            allocation: None,
            team,
            is_last_take: false,
            claim,
            compilation,
            clock: WallClock::new(began),
            meter: PeakMeter::start()?,
            timings: Timings::default(),
            origin: None,
            numerics,
            take_seconds: pipeline.takes.iter().map(|take| pipeline.planned_seconds(take)).collect(),
            time_left: TimeLeft::default(),
        })
    }

    /// Makes the time left count from this take on.
    pub fn begin_take(&mut self, index: usize) {
        self.is_last_take = index + 1 == self.take_seconds.len();
        self.time_left.take = self.take_seconds[index].clone();
        self.time_left.later_takes = PlannedSeconds::sum(&self.take_seconds[index + 1..]);
    }

    /// Their time counts towards the first take's.
    pub fn run_shared(&mut self) -> Result {
        let shared = std::mem::take(&mut self.shared);
        if !shared.programs.is_empty() {
            self.begin_take(0);
            let own = Vec::from_iter(shared.programs.iter().map(|traced| self.planned_seconds(traced)));
            self.time_left.take = PlannedSeconds::sum(own.iter().chain([&self.time_left.take]));
        }
        shared.run(self)
    }

    fn planned_seconds(&self, Traced { program, needs, request, .. }: &Traced) -> PlannedSeconds {
        needs.seconds.get_or_init(|| self.pipeline.seconds_of(program, &[], request)).clone()
    }

    pub fn model(&self) -> &'a Model {
        self.pipeline.model()
    }

    pub fn stop(&self) -> &'a AtomicBool {
        &self.pipeline.signals.stop
    }

    pub fn mention_numerics(&self, shot: &Shot) {
        let own = Some(self.pipeline.numerics(shot)).filter(|own| Some(own) != self.numerics.as_ref());
        own.iter().for_each(|numerics| emit(PipelineEvent::OtherNumerics { numerics }));
    }

    /// For a program that reads no prompt. This and the next also make room for it in the spool.
    pub fn trace(&mut self, request: &Request, scope: Scope) -> Result<Traced> {
        let (program, needs) =
            (self.pipeline.dit(request).planner.trace(request, scope), self.pipeline.needs(request, scope));
        self.spool.make_room(&program)?;
        Ok(Traced { program, needs, request: request.clone(), prompts: Vec::new() })
    }

    pub fn trace_shot(&mut self, shot: &Shot, scope: Scope) -> Result<Traced> {
        let planner = &self.pipeline.dit(&shot.request).planner;
        let (program, needs) = (planner.trace(&shot.request, scope), planner.needs(&shot.worst_case(), scope));
        self.spool.make_room(&program)?;
        if self.origin.is_none() {
            self.origin = Some(planner.plan_within(&needs, self.forecast.arena_bytes)?.origin);
        }
        let prompts =
            Vec::from_iter(matches!(scope, Scope::Sample { shared: None, .. }).then(|| shot.token_ids.clone()));
        Ok(Traced { program, needs, request: shot.request.clone(), prompts })
    }

    /// `given` has the inputs that do not follow from the request alone.
    pub fn run(&mut self, traced: &Traced, given: Inputs, sink: &mut dyn Sink) -> Result {
        match &self.team {
            Some(team) if traced.program.exchanges().next().is_some() => team.wait_for_leader()?,
            _ => self.keep_alive()?,
        }
        self.run_unannounced(traced, given, sink)
    }

    pub fn keep_alive(&self) -> Result {
        self.team.iter().try_for_each(Team::keep_alive)
    }

    /// The followers need not wait while the leader finishes its last file.
    pub fn part_after_last_take(&mut self) -> Result {
        if self.is_last_take { self.part() } else { Ok(()) }
    }

    pub fn part(&mut self) -> Result {
        self.team.take().map_or(Ok(()), Team::part)
    }

    /// After a failed take. Returns the index of the take that the leader goes on with.
    pub fn rejoin(&mut self, next_take: usize) -> Result<usize> {
        let Some((team, gpu)) = self.team.take().zip(self.pipeline.machine.gpu()) else {
            return if self.pipeline.meeting.is_some() {
                Err(Error::failed("the ranks have parted"))
            } else {
                Ok(next_take)
            };
        };
        let (team, next_take) = team.rejoin(gpu, next_take)?;
        self.team = Some(team);
        Ok(next_take)
    }

    /// For a program that each rank runs for itself.
    pub fn run_unannounced(&mut self, traced: &Traced, given: Inputs, sink: &mut dyn Sink) -> Result {
        let (Traced { program, needs, request, prompts }, Pipeline { machine, signals, .. }) = (traced, self.pipeline);
        let dit @ Dit { checkpoint, planner, .. } = self.pipeline.dit(request);
        let weights = &dit.locate(&program.groups, prompts, &signals.stop)?;
        let inputs = &inputs::complete(given, program, &checkpoint.config, request);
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

        let (bound, residency, _) = &verified;
        let progress = Progress::new(program, self.planned_seconds(traced), self.time_left.clone());
        let (source, spool, observer, stop) = (&source, &self.spool, &progress, &*signals.stop);
        let link = self.team.as_ref().map(|team| &team.link as &dyn Link);
        let execution = Execution { bound, residency, inputs, weights, source, spool, link, observer, stop };
        let (gpu, meter) = (machine.gpu(), &mut self.meter);
        let record = |now: StageProgress| {
            meter.sample(gpu);
            allocation.journal.note(now.stage.name(), || now.to_string().trim().into());
        };
        let result = progress.report_during(record, || allocation.executor.run(&execution, sink));
        progress.note_on(&mut self.clock);
        match result {
            Ok(timings) => self.timings.add(timings),
            Err(error)
                if error.kind() == ErrorKind::Interrupted || self.team.iter().any(|team| team.link.is_stuck()) =>
            {
                // Freeing the arena would first wait for the queued kernels. The end of the process frees it sooner.
                std::mem::forget(allocation.executor);
                return Err(allocation.watchdog.explain(error));
            }
            Err(error) => return Err(error),
        }
        (self.allocation, self.time_left) = (Some(allocation), progress.time_left());
        Ok(())
    }

    /// Frees the arena, and then reads the clock.
    pub fn finish(mut self, resumed_at_pass: u32) -> (WallTime, Report) {
        drop(self.allocation.take());
        let (gpu, origin) = (self.pipeline.machine.gpu(), self.origin.as_ref().unwrap_or(&Origin::Request));
        let time = self.clock.read(&self.timings);
        (time.clone(), Report::new(self.forecast, origin, gpu, &self.meter, self.timings, time, resumed_at_pass))
    }

    /// If the planned arena cannot be had, this settles for one with fewer resident layers.
    fn allocate(&mut self, origin: &Origin) -> Result<Allocation> {
        let (gpu, stop) = (self.pipeline.machine.gpu(), self.pipeline.signals.stop.clone());
        let images = match self.compilation.take() {
            Some(compilation) => compilation.finish()?,
            None => Images::default(),
        };
        self.renew_claim()?;
        let journal = Journal::begin(&self.journal_folder, format!("{} ({origin})", self.forecast));
        self.meter = PeakMeter::start()?;
        self.meter.sample(gpu);
        let last_words = |cause: &Error| emit(PipelineEvent::EndedByWatchdog { cause });
        let watchdog = Watchdog::start(Budget::shortage_check(gpu), stop, last_words)?;
        loop {
            let asked_bytes = self.forecast.arena_bytes;
            match Executor::open(gpu, &images, asked_bytes) {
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
        self.pipeline.smallest_arena_bytes(&self.needs)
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
