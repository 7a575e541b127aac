//! Shows a download's progress on stderr: a bar on a terminal, occasional lines in a log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::events::{WeightsEvent, emit};

const LINE_PERIOD: Duration = Duration::from_secs(30);
const TEMPLATE: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";

pub struct Progress {
    bar: ProgressBar,
    /// `None` where no plain lines are wanted.
    last_line: Option<Instant>,
}

impl Progress {
    pub fn new(total_bytes: u64) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::new(total_bytes).with_style(style).with_finish(ProgressFinish::AndClear);
        Self { last_line: bar.is_hidden().then(Instant::now), bar }
    }

    pub fn silent() -> Self {
        Self { bar: ProgressBar::hidden(), last_line: None }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.bar.inc(bytes);
        if self.last_line.take_if(|time| time.elapsed() >= LINE_PERIOD).is_some() {
            self.last_line = Some(Instant::now());
            let (done_bytes, total_bytes) = (self.bar.position(), self.bar.length().unwrap_or(0));
            emit(WeightsEvent::Fetched { done_bytes, total_bytes, time_left: self.bar.eta() });
        }
    }

    /// Accounts for bytes that must be fetched again.
    pub fn extend(&self, bytes: u64) {
        self.bar.inc_length(bytes);
    }
}
