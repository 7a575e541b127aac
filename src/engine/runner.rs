//! Runs one job's programs in the arena, while it reports progress, keeps the journal and watches the memory.

use super::arena::{Arena, Booking};
use super::inputs;
use super::progress::Progress;
use super::ranks::Team;
use super::report::{PeakMeter, Report};
use super::resolved::Resolved;
use super::wall_time::{WallClock, WallTime};
use crate::error::{Error, ErrorKind, Result};
use crate::events::StageProgress;
use crate::job::estimate::Rates;
use crate::job::planner::Origin;
use crate::job::{Job, MemoryPlan, Piece, PlannedSeconds, ProgramSpec, TimeLeft};
use crate::memory::system::HostMemory;
use crate::memory::{Budget, Watchdog};
use crate::request::settings::IoChoice;
use crate::runtime::executor::{Execution, Sink, Spool, Timings};
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::runtime::link::Link;
use crate::runtime::reader::{Files, Io, WeightPieces};
use crate::store::latents::Reel;
use crate::store::resume::Journal;
use h3run_plan::{Input, Program, Residency, SamplerState};
use std::path::PathBuf;
use std::time::Instant;

pub struct Runner<'a> {
    pub resolved: &'a Resolved,
    pub spool: Spool,
    pub clock: WallClock,
    /// The other ranks, until they have done their part.
    pub team: Option<Team>,
    /// The engine's arena. It is allocated only once the first program has been verified.
    arena: &'a mut Option<Arena>,
    booking: Booking,
    memory: MemoryPlan,
    /// Where the layout of the job's first shot comes from.
    origin: Origin,
    journal_folder: PathBuf,
    /// The watchdog and the journal, which start with the first program.
    watchers: Option<(Watchdog, Journal)>,
    meter: PeakMeter,
    timings: Timings,
    rates: Rates,
    take_seconds: Vec<PlannedSeconds>,
    time_left: TimeLeft,
}

impl<'a> Runner<'a> {
    /// Makes a runner, whose spool and journal go in `folder`.
    pub fn new(
        resolved: &'a Resolved,
        job: &Job,
        arena: &'a mut Option<Arena>,
        booking: Booking,
        team: Option<Team>,
        folder: PathBuf,
        began: Instant,
    ) -> Result<Self> {
        let mut memory = job.memory.clone();
        arena.take_if(|held| !held.serves(resolved, &memory));
        if let Some(held) = arena {
            memory.resize(held.bytes);
            held.kept = memory.kept.clone().inheriting(&held.kept);
        }
        let rates = resolved.machine.gpu().and_then(Rates::measured_on).unwrap_or_default();
        // The steps before the first take count towards its time.
        let mut seconds = job.seconds(&rates);
        let time_left =
            TimeLeft::new(PlannedSeconds::sum(seconds.iter().take(2)), PlannedSeconds::sum(seconds.iter().skip(2)));
        Ok(Self {
            resolved,
            spool: Spool::new(&folder)?,
            clock: WallClock::new(began),
            team,
            arena,
            booking,
            memory,
            origin: job.origin()?,
            journal_folder: folder,
            watchers: None,
            meter: PeakMeter::start()?,
            timings: Timings::default(),
            rates,
            take_seconds: seconds.split_off(1),
            time_left,
        })
    }

    /// Makes the time left count from this take on.
    pub fn begin_take(&mut self, index: usize) {
        self.time_left.take = self.take_seconds[index].clone();
        self.time_left.later_takes = PlannedSeconds::sum(&self.take_seconds[index + 1..]);
    }

    /// Traces a program, and makes room for it in the spool.
    pub fn trace(&mut self, spec: &ProgramSpec) -> Result<Program> {
        let program = spec.trace();
        self.spool.make_room(&program)?;
        Ok(program)
    }

    /// Traces and runs a program. `given` has the inputs that do not follow from the request alone.
    pub fn trace_and_run(&mut self, spec: &ProgramSpec, given: Inputs, sink: &mut dyn Sink) -> Result {
        let program = self.trace(spec)?;
        self.run(spec, &program, given, sink)
    }

    pub fn decode(&mut self, piece: &Piece, reel: &Reel, sink: &mut dyn Sink) -> Result {
        let rows = bytes_of(reel.rows(piece.modality, piece.latents.clone())?);
        self.trace_and_run(
            &piece.program,
            Inputs::from([(Input::State(SamplerState::Latents(piece.modality)), rows)]),
            sink,
        )
    }

    /// Runs a program in step with any other ranks.
    pub fn run(&mut self, spec: &ProgramSpec, program: &Program, given: Inputs, sink: &mut dyn Sink) -> Result {
        match &self.team {
            Some(team) if program.exchanges().next().is_some() => team.wait_for_leader()?,
            _ => self.keep_alive()?,
        }
        self.run_alone(spec, program, given, sink)
    }

    /// Runs a program without a word to the other ranks, which run the same one for themselves.
    pub fn run_alone(&mut self, spec: &ProgramSpec, program: &Program, given: Inputs, sink: &mut dyn Sink) -> Result {
        let Resolved { machine, control, .. } = self.resolved;
        let checkpoint = self.resolved.checkpoint(&spec.request);
        let weights = &checkpoint.locate(&program.groups, &spec.prompts, &control.stop)?;
        let inputs = &inputs::complete(given, program, &checkpoint.weights.config, &spec.request);
        let planned_bytes = self.memory.program_bytes();
        let mut bound = spec.plan_within(planned_bytes)?.verify(program)?;
        let source = &Files::open(&weights.files, self.io(weights)?)?;
        control.check()?;
        let (mut arena, (watchdog, mut journal)) = self.allocate()?;
        if self.memory.program_bytes() != planned_bytes {
            bound = spec.plan_within(self.memory.program_bytes())?.verify(program)?;
        }
        let digest = |group| weights.digest(group);
        let homes = arena.kept.homes(program, arena.bytes, digest);
        let residency = &Residency::with_homes(&bound, self.memory.program_bytes(), &homes);

        let progress =
            Progress::new(program, spec.request.schedule.passes(), spec.seconds(&self.rates), self.time_left.clone());
        let (bound, spool, observer, stop) = (&bound, &self.spool, &progress, &*control.stop);
        let link = self.team.as_ref().map(|team| &team.link as &dyn Link);
        let execution = Execution { bound, residency, inputs, weights, source, spool, link, observer, stop };
        let (gpu, meter) = (machine.gpu(), &mut self.meter);
        let record = |now: StageProgress| {
            meter.sample(gpu);
            journal.note(now.stage.name(), || now.to_string().trim().into());
        };
        let result = progress.report_during(record, || arena.executor.run(&execution, sink));
        progress.note_on(&mut self.clock);
        let shortage = watchdog.shortage().cloned();
        self.watchers = Some((watchdog, journal));
        let error = match result {
            Ok(timings) => {
                arena.kept.note_filled(program, residency, digest);
                self.timings.add(timings);
                (*self.arena, self.time_left) = (Some(arena), progress.time_left());
                return Ok(());
            }
            Err(error) => error,
        };
        // The arena is kept after the caller cancels, since it is still fit for use, and while NCCL holds it. Any other
        // failure frees it, and the next program gets a new one.
        let is_interrupted = error.kind() == ErrorKind::Interrupted;
        if (is_interrupted && shortage.is_none()) || self.team.as_ref().is_some_and(|team| team.link.is_stuck()) {
            *self.arena = Some(arena);
        }
        Err(if is_interrupted { shortage.unwrap_or(error) } else { error })
    }

    /// Takes out the arena, the watchdog and the journal, and creates any that does not exist yet.
    fn allocate(&mut self) -> Result<(Arena, (Watchdog, Journal))> {
        let gpu = self.resolved.machine.gpu();
        if let Some(arena) = self.arena.take() {
            return Ok((arena, self.take_watchers()?));
        }
        let confirmed = self.booking.confirm(gpu, &mut self.memory)?;
        let watchers = self.take_watchers()?;
        Ok((Arena::allocate(gpu, confirmed, &mut self.memory)?, watchers))
    }

    fn take_watchers(&mut self) -> Result<(Watchdog, Journal)> {
        if let Some(watchers) = self.watchers.take() {
            return Ok(watchers);
        }
        let gpu = self.resolved.machine.gpu();
        let journal = Journal::begin(&self.journal_folder, format!("{} ({})", self.memory.forecast, self.origin));
        self.meter = PeakMeter::start()?;
        self.meter.sample(gpu);
        Ok((Watchdog::start(Budget::shortage_check(gpu), self.resolved.control.stop.clone())?, journal))
    }

    fn io(&self, weights: &WeightPieces) -> Result<Io> {
        let weight_bytes: u64 = weights.groups.iter().flatten().map(|piece| piece.bytes as u64).sum();
        let has_own_memory = self.resolved.machine.gpu().is_some_and(|gpu| !gpu.is_unified);
        let cache_bytes =
            HostMemory::for_this_process()?.available_bytes.saturating_sub(self.memory.forecast.allowance_bytes);
        Ok(match self.resolved.submission.settings.run.preferences.io.unwrap_or_default() {
            IoChoice::Mapped => Io::Mapped,
            // The page cache helps only if it holds all the weights, and on a Spark it would compete with the arena.
            IoChoice::Auto if has_own_memory && weight_bytes < cache_bytes => Io::Mapped,
            IoChoice::Auto | IoChoice::Direct => Io::Direct,
        })
    }

    /// Keeps the followers from taking the leader for stalled while it works alone.
    pub fn keep_alive(&self) -> Result {
        self.team.as_ref().map_or(Ok(()), Team::keep_alive)
    }

    /// Ends the work with the other ranks, unless that has been done.
    pub fn part(&mut self) -> Result {
        self.team.take().map_or(Ok(()), Team::part)
    }

    /// Brings the ranks together again after a failed take. Returns the index of the take that the leader goes on with.
    pub fn rejoin(&mut self, next_take: usize) -> Result<usize> {
        if self.resolved.meeting.is_none() {
            return Ok(next_take);
        }
        let (Some(team), Some(gpu)) = (self.team.take(), self.resolved.machine.gpu()) else {
            return Err(Error::failed("the ranks have parted"));
        };
        let (team, next_take) = team.rejoin(gpu, next_take)?;
        self.team = Some(team);
        Ok(next_take)
    }

    /// Returns the job's time and report. First it frees the arena, unless the job failed or weights are to be kept.
    pub fn finish(self, result: &Result, resumed_at_pass: u32) -> (WallTime, Report) {
        if result.is_ok() && !self.booking.keeps_weights {
            *self.arena = None;
        }
        let (gpu, time) = (self.resolved.machine.gpu(), self.clock.read(&self.timings));
        let report = Report::new(
            self.memory.forecast,
            &self.origin,
            gpu,
            &self.meter,
            self.timings,
            time.clone(),
            resumed_at_pass,
        );
        (time, report.after(result))
    }
}
