//! Follows the executor through a program. The executor only stores numbers here, and other threads report them.

use super::wall_time::WallClock;
use crate::events::{EventSink, JobEvent, StageProgress, emit};
use crate::job::{PlannedSeconds, TimeLeft};
use crate::runtime::executor::Observer;
use crate::runtime::sync::OnExit;
use h3run_plan::{Op, Program, StageOps};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);

pub struct Progress {
    stages: Vec<StageCounter>,
    planned: PlannedSeconds,
    /// The time left when this program began.
    time_left: TimeLeft,
}

struct StageCounter {
    at_start: StageProgress,
    steps_done: AtomicUsize,
    /// The steps that are done at the end of each pass. A skipped pass has none of its own.
    pass_ends: Vec<usize>,
    /// When the stage began and ended. The executor sets both, so a stage shorter than a tick is timed correctly.
    began: OnceLock<Instant>,
    ended: OnceLock<Instant>,
}

impl Progress {
    /// `passes` are those of the whole shot, of which the program may run only some.
    pub fn new(program: &Program, passes: u32, planned: PlannedSeconds, time_left: TimeLeft) -> Self {
        Self {
            stages: program.stages.iter().map(|stage| StageCounter::new(stage, passes)).collect(),
            planned,
            time_left,
        }
    }

    /// The time left, with all that has run of this program taken into account.
    pub fn time_left(&self) -> TimeLeft {
        let mut time_left = self.time_left.clone();
        for stage in &self.stages {
            let StageProgress { stage: id, steps, steps_done, elapsed, .. } = stage.now();
            let share = if stage.ended.get().is_some() { 1.0 } else { steps_done as f64 / steps.max(1) as f64 };
            time_left.record(&self.planned, id, share, elapsed.as_secs_f64());
        }
        time_left
    }

    /// Tells `clock` when the program began and ended, as far as it has.
    pub fn note_on(&self, clock: &mut WallClock) {
        if let Some(&first_op) = self.stages.first().and_then(|stage| stage.began.get()) {
            clock.program_began(first_op);
        }
        if let Some(&last_op) = self.stages.last().and_then(|stage| stage.ended.get()) {
            clock.program_ended(last_op);
        }
    }

    fn now(&self, stage: &StageCounter) -> StageProgress {
        let (take_left, batch_left) = self.time_left().estimate();
        StageProgress { take_left, batch_left, ..stage.now() }
    }

    fn emit_progress(&self, stage: &StageCounter) {
        if stage.began.get().is_some() && stage.at_start.steps > 0 {
            emit(JobEvent::StageAdvanced(self.now(stage)));
        }
    }

    /// While `work` runs, one thread emits events and another calls `record`. Either may block, on a terminal or on a
    /// disk, without holding up the other or the work.
    pub fn report_during<R>(&self, mut record: impl FnMut(StageProgress) + Send, work: impl FnOnce() -> R) -> R {
        let (is_over, events) = (AtomicBool::new(false), EventSink::of_this_thread());
        let tick = || {
            thread::park_timeout(if is_over.load(Relaxed) { Duration::ZERO } else { TICK });
            !is_over.load(Relaxed)
        };
        let follow = |on_tick: &mut dyn FnMut(&StageCounter), on_end: fn(&StageCounter)| {
            let _attached = events.attach();
            for stage in &self.stages {
                while stage.ended.get().is_none() && tick() {
                    on_tick(stage);
                }
                on_end(stage);
            }
        };
        thread::scope(|scope| {
            let threads = [
                scope.spawn(|| follow(&mut |stage| self.emit_progress(stage), StageCounter::emit_end)),
                scope.spawn(|| follow(&mut |stage| record(self.now(stage)), |_| ())),
            ];
            let _stop = OnExit(|| {
                is_over.store(true, Relaxed);
                threads.iter().for_each(|thread| thread.thread().unpark());
            });
            work()
        })
    }
}

impl StageCounter {
    fn new(StageOps { id, ops, .. }: &StageOps, passes: u32) -> Self {
        let first_pass = ops.iter().find_map(|op| if let Op::EndPass(pass) = op { Some(*pass as usize) } else { None });
        let (mut steps, mut pass_ends) = (0, Vec::new());
        for op in ops {
            steps += usize::from(matches!(op, Op::Release(_) | Op::EndTile));
            pass_ends.extend(matches!(op, Op::EndPass(_)).then_some(steps));
        }
        let at_start = StageProgress {
            stage: *id,
            steps,
            steps_done: 0,
            passes: if pass_ends.is_empty() { 0 } else { passes as usize },
            passes_done: first_pass.unwrap_or(0),
            elapsed: Duration::ZERO,
            take_left: Duration::ZERO,
            batch_left: None,
        };
        Self { at_start, steps_done: AtomicUsize::new(0), pass_ends, began: OnceLock::new(), ended: OnceLock::new() }
    }

    fn now(&self) -> StageProgress {
        let end = self.ended.get().copied().unwrap_or_else(Instant::now);
        let elapsed = self.began.get().map(|&began| end - began).unwrap_or_default();
        let steps_done = self.steps_done.load(Relaxed);
        let passes_done = self.at_start.passes_done + self.pass_ends.partition_point(|&end| end <= steps_done);
        StageProgress { steps_done, passes_done, elapsed, ..self.at_start }
    }

    fn emit_end(&self) {
        if self.at_start.steps > 0
            && let Some(began) = self.began.get()
        {
            let took = self.ended.get().map(|ended| *ended - *began);
            emit(JobEvent::StageEnded { stage: self.at_start.stage, took });
        }
    }
}

impl Observer for Progress {
    fn advanced(&self, stage: usize, steps: usize) {
        if let Some(previous) = self.stages[..stage].last() {
            previous.ended.get_or_init(Instant::now);
        }
        self.stages[stage].began.get_or_init(Instant::now);
        self.stages[stage].steps_done.store(steps, Relaxed);
    }

    fn finished(&self) {
        for stage in &self.stages {
            stage.ended.get_or_init(Instant::now);
        }
    }
}
