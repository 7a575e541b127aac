//! Where a command's wall time has gone, besides the stages of its programs.

use crate::runtime::executor::Timings;
use h3run_plan::Stage;
use std::time::{Duration, Instant};

/// A clock that is told when each program has run, and when each take's files are in place.
pub struct WallClock {
    began: Instant,
    /// The time until the first op.
    start_up: Option<Duration>,
    /// The end of the latest op, unless its take has been finished since.
    last_op: Option<Instant>,
    output: Duration,
}

/// A command's wall time, in parts that add up to `seconds`.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct WallTime {
    pub seconds: f64,
    /// The time before the first op: reading headers and inputs, planning, compiling, allocating and tuning.
    pub start_up_seconds: f64,
    /// The time of each stage. It is not serialised, since a report has it among its [`Timings`].
    #[serde(skip)]
    pub stage_seconds: Vec<(Stage, f64)>,
    /// The time from each take's last op until its files are in place, which is mostly the end of the MP4's encoding.
    pub output_seconds: f64,
    /// The rest: preparing each later program, freeing the arena, and any program that did not finish.
    pub other_seconds: f64,
}

impl WallTime {
    /// Adds the time of a job that came afterwards.
    pub fn add(&mut self, later: Self) {
        self.seconds += later.seconds;
        self.start_up_seconds += later.start_up_seconds;
        self.output_seconds += later.output_seconds;
        self.other_seconds += later.other_seconds;
        for (stage, seconds) in later.stage_seconds {
            match self.stage_seconds.iter_mut().find(|own| own.0 == stage) {
                Some(own) => own.1 += seconds,
                None => self.stage_seconds.push((stage, seconds)),
            }
        }
    }
}

impl WallClock {
    pub fn new(began: Instant) -> Self {
        Self { began, start_up: None, last_op: None, output: Duration::ZERO }
    }

    pub fn program_began(&mut self, first_op: Instant) {
        self.start_up.get_or_insert(first_op - self.began);
    }

    pub fn program_ended(&mut self, last_op: Instant) {
        self.last_op = Some(last_op);
    }

    pub fn take_finished(&mut self) {
        if let Some(last_op) = self.last_op.take() {
            self.output += last_op.elapsed();
        }
    }

    pub fn read(&self, timings: &Timings) -> WallTime {
        let total = self.began.elapsed();
        let (start_up_seconds, output_seconds) =
            (self.start_up.unwrap_or(total).as_secs_f64(), self.output.as_secs_f64());
        let stage_seconds = Vec::from_iter(timings.stages.iter().map(|stage| (stage.name, stage.seconds)));
        let named_seconds = start_up_seconds + output_seconds + stage_seconds.iter().map(|stage| stage.1).sum::<f64>();
        let seconds = total.as_secs_f64();
        WallTime {
            seconds,
            start_up_seconds,
            stage_seconds,
            output_seconds,
            other_seconds: (seconds - named_seconds).max(0.0),
        }
    }
}
