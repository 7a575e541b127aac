//! Progress on standard error: a bar on a terminal, and plain lines elsewhere.

use super::say;
use crate::runtime::executor::Observer;
use crate::runtime::sync::OnExit;
use h3run_plan::{Op, Output, Program};
use indicatif::{FormattedDuration, ProgressBar, ProgressStyle};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
const PLAIN_LINE_INTERVAL: Duration = Duration::from_secs(10);

/// Progress is counted in steps: the `Release` and `EndTile` ops of each stage.
pub struct Progress {
    stages: Vec<StageProgress>,
}

struct StageProgress {
    name: &'static str,
    steps: usize,
    passes: usize,
    /// Those of an earlier run.
    passes_before: usize,
    steps_done: AtomicUsize,
    /// Set by the executor, so that a stage shorter than a tick is timed right.
    began: OnceLock<Instant>,
    ended: OnceLock<Instant>,
}

impl Progress {
    pub fn new(program: &Program) -> Self {
        let stages = program.stages.iter().map(|stage| StageProgress {
            name: stage.id.name(),
            steps: stage.ops.iter().filter(|op| matches!(op, Op::Release(_) | Op::EndTile)).count(),
            passes: stage.ops.iter().filter(|op| matches!(op, Op::EndPass)).count(),
            passes_before: stage
                .ops
                .iter()
                .find_map(
                    |op| if let Op::Download(Output::Latents { pass }, _) = op { Some(*pass as usize) } else { None },
                )
                .unwrap_or(0),
            steps_done: AtomicUsize::new(0),
            began: Default::default(),
            ended: Default::default(),
        });
        Self { stages: stages.collect() }
    }

    /// Draws on a thread of its own while `work` runs. That thread also calls `on_tick`, with the stage and its status.
    pub fn show_during<R>(&self, mut on_tick: impl FnMut(&str, &str) + Send, work: impl FnOnce() -> R) -> R {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let display = scope.spawn(|| {
                for stage in &self.stages {
                    stage.show(&mut |status| {
                        on_tick(stage.name, status);
                        thread::park_timeout(if is_over.load(Relaxed) { Duration::ZERO } else { TICK });
                        !is_over.load(Relaxed)
                    });
                }
            });
            let _stop = OnExit(|| {
                is_over.store(true, Relaxed);
                display.thread().unpark();
            });
            work()
        })
    }
}

impl StageProgress {
    /// Until the stage ends, or `wait` says that the run has.
    fn show(&self, wait: &mut dyn FnMut(&str) -> bool) {
        let style = ProgressStyle::with_template("{prefix:<12} [{bar:28}] {msg}")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(self.steps as u64).with_style(style.progress_chars("=> ")).with_prefix(self.name);
        let (mut last_line, mut status) = (Instant::now(), self.status(0, Duration::ZERO));
        while self.ended.get().is_none() && wait(&status) {
            let Some(began) = self.began.get() else { continue };
            let done = self.steps_done.load(Relaxed);
            status = self.status(done, began.elapsed());
            if bar.is_hidden() && last_line.elapsed() >= PLAIN_LINE_INTERVAL {
                say(format_args!("{:<12} {status}", self.name));
                last_line = Instant::now();
            }
            bar.set_position(done as u64);
            bar.set_message(status.clone());
        }
        bar.finish_and_clear();
        if let Some((began, ended)) = self.began.get().zip(self.ended.get()).filter(|_| self.steps > 0) {
            say(format_args!("{:<12} done in {:.1} s", self.name, (*ended - *began).as_secs_f64()));
        }
    }

    fn status(&self, done: usize, elapsed: Duration) -> String {
        let mut status = format!("{:>3} %", 100 * done / self.steps.max(1));
        if self.passes > 0 {
            status += &format!(
                ", pass {} of {}",
                self.passes_before + self.passes.min(done * self.passes / self.steps + 1),
                self.passes_before + self.passes
            );
        }
        if done > 0 {
            status +=
                &format!(", {} left", FormattedDuration(elapsed.mul_f64((self.steps - done) as f64 / done as f64)));
        }
        status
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
        self.stages.iter().for_each(|stage| _ = stage.ended.get_or_init(Instant::now));
    }
}
