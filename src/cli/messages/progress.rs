//! A stage's progress on standard error: a bar and a small preview on a terminal, and plain lines or JSON elsewhere.

use crate::cli::terminal::{self, lock, say_event};
use crate::events::StageProgress;
use h3run_plan::Stage;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use std::sync::Mutex;
use std::time::{Duration, Instant};

const TEMPLATE: &str = "{prefix:<12} [{bar:16}] {msg}";
const PLAIN_LINE_PERIOD: Duration = Duration::from_secs(10);
const EVENT_PERIOD: Duration = Duration::from_secs(1);
/// The largest preview, in pixels. A character holds two, one above the other.
const PREVIEW_SIZE_MAX: [u32; 2] = [96, 24];

struct Current {
    bar: ProgressBar,
    /// When the last line or event was written, and after how many passes.
    last_said: (Instant, usize),
}

static CURRENT: Mutex<Option<Current>> = Mutex::new(None);
/// The latest preview, as lines that go below the bar.
static PREVIEW: Mutex<String> = Mutex::new(String::new());

pub fn show(now: StageProgress) {
    let mut current = lock(&CURRENT);
    let is_new = current.is_none();
    let Current { bar, last_said } = current.get_or_insert_with(|| {
        let style = ProgressStyle::with_template(TEMPLATE).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = terminal::new_bar(now.steps as u64).with_style(style.progress_chars("=> "));
        Current { bar: bar.with_prefix(now.stage.name()), last_said: (Instant::now(), now.passes_done) }
    });
    let is_due = match terminal::is_json() {
        true => is_new || last_said.1 != now.passes_done || last_said.0.elapsed() >= EVENT_PERIOD,
        false => bar.is_hidden() && last_said.0.elapsed() >= PLAIN_LINE_PERIOD,
    };
    if is_due {
        let fields = json!({
            "stage": now.stage, "steps_done": now.steps_done, "steps": now.steps, "passes_done": now.passes_done,
            "passes": now.passes, "take_seconds_left": now.take_left.as_secs_f64(),
            "seconds_left": now.batch_left.unwrap_or(now.take_left).as_secs_f64(),
        });
        say_event("progress", fields, Some(format!("{:<12} {now}", now.stage)));
        *last_said = (Instant::now(), now.passes_done);
    }
    bar.set_position(now.steps_done as u64);
    bar.set_message(format!("{now}{}", lock(&PREVIEW)));
}

pub fn end(stage: Stage, took: Option<Duration>) {
    if lock(&CURRENT).take().is_some() {
        terminal::clear_bar();
    }
    lock(&PREVIEW).clear();
    if let Some(seconds) = took.as_ref().map(Duration::as_secs_f64) {
        let line = format!("{stage:<12} done in {seconds:.1} s");
        say_event("stage_done", json!({ "stage": stage, "seconds": seconds }), Some(line));
    }
}

/// Shows a preview, whose RGB `scaled` gives at any size. A shot's last preview stays on the screen.
pub fn preview([width, height]: [u32; 2], scaled: &dyn Fn([u32; 2]) -> Vec<u8>, is_last: bool) {
    if !terminal::can_draw_in_colour() {
        return;
    }
    let columns_max = PREVIEW_SIZE_MAX[0].min(terminal::columns() - 1).min(PREVIEW_SIZE_MAX[1] * width / height).max(1);
    let size @ [columns, _] = [columns_max, (columns_max * height / width).next_multiple_of(2).max(2)];
    let rgb = scaled(size);
    let lines = String::from_iter(rgb.as_chunks::<3>().0.chunks(2 * columns as usize).map(|pair| {
        let (upper, lower) = pair.split_at(columns as usize);
        let cell = |([r, g, b], [r2, g2, b2]): (&[u8; 3], &[u8; 3])| {
            format!("\x1b[38;2;{r};{g};{b}m\x1b[48;2;{r2};{g2};{b2}m▀")
        };
        format!("\n{}\x1b[0m", String::from_iter(upper.iter().zip(lower).map(cell)))
    }));
    if is_last {
        lock(&PREVIEW).clear();
        terminal::draw(lines.trim_start());
    } else {
        *lock(&PREVIEW) = lines;
    }
}
