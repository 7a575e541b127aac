//! A stage's progress on standard error: a bar on a terminal, and plain lines elsewhere.

use crate::cli::terminal::say;
use crate::events::StageProgress;
use h3run_plan::Stage;
use indicatif::{ProgressBar, ProgressStyle};
use std::cell::RefCell;
use std::time::{Duration, Instant};

const TEMPLATE: &str = "{prefix:<12} [{bar:28}] {msg}";
const PLAIN_LINE_PERIOD: Duration = Duration::from_secs(10);

thread_local! {
    /// The current stage's bar, and when its last plain line was printed. One thread reports all of a run's progress.
    static CURRENT: RefCell<Option<(ProgressBar, Instant)>> = const { RefCell::new(None) };
}

pub fn show(now: StageProgress) {
    CURRENT.with_borrow_mut(|current| {
        let (bar, last_line) = current.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::new(now.steps as u64).with_style(style.progress_chars("=> "));
            (bar.with_prefix(now.stage.name()), Instant::now())
        });
        if bar.is_hidden() && last_line.elapsed() >= PLAIN_LINE_PERIOD {
            say(format_args!("{:<12} {now}", now.stage));
            *last_line = Instant::now();
        }
        bar.set_position(now.steps_done as u64);
        bar.set_message(now.to_string());
    });
}

pub fn end(stage: Stage, took: Option<Duration>) {
    if let Some((bar, _)) = CURRENT.take() {
        bar.finish_and_clear();
    }
    if let Some(took) = took {
        say(format_args!("{stage:<12} done in {:.1} s", took.as_secs_f64()));
    }
}
