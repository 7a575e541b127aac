//! The only ways in which h3run prints.
//!
//! Messages quote files' names, tags and headers, which may come from anyone. So all text is made harmless here.

use crate::error::{Error, Result};
use indicatif::{ProgressBar, ProgressDrawTarget};
use rustix::io::Errno;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const EVENT_VERSION: u32 = 1;

static IS_JSON: AtomicBool = AtomicBool::new(false);
static IS_QUIET: AtomicBool = AtomicBool::new(false);
static IS_VERBOSE: AtomicBool = AtomicBool::new(false);
/// The bar that is on the screen, which a line has to be printed above.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);
/// The notes and warnings so far. Many lines of a batch may earn the same one, and it is said only once.
static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// The temporary file that stands in for standard input. Its path would mean nothing to the user.
pub static STDIN_COPY: OnceLock<String> = OnceLock::new();

thread_local! {
    /// Where this thread's lines go in place of the terminal, during [`lines_said_by`].
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// The lines that `speak` says. None is printed, and no style applies to them.
pub fn lines_said_by(speak: impl FnOnce()) -> Vec<String> {
    COLLECTED.set(Some(Vec::new()));
    speak();
    COLLECTED.take().unwrap_or_default()
}

fn is_collecting() -> bool {
    COLLECTED.with_borrow(Option::is_some)
}

pub fn set_style(is_json: bool, is_quiet: bool, is_verbose: bool) {
    IS_JSON.store(is_json, Relaxed);
    IS_QUIET.store(is_quiet, Relaxed);
    IS_VERBOSE.store(is_verbose, Relaxed);
}

pub fn is_json() -> bool {
    IS_JSON.load(Relaxed) && !is_collecting()
}

pub fn is_quiet() -> bool {
    IS_QUIET.load(Relaxed)
}

/// Whether standard error is a terminal that bars may be drawn on.
pub fn can_draw() -> bool {
    io::stderr().is_terminal()
        && !ProgressDrawTarget::stderr().is_hidden()
        && !is_json()
        && !is_quiet()
        && !is_collecting()
}

/// Whether pictures may be drawn on standard error too. See <https://no-color.org>.
pub fn can_draw_in_colour() -> bool {
    can_draw() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub fn columns() -> u32 {
    rustix::termios::tcgetwinsize(io::stderr())
        .ok()
        .filter(|size| size.ws_col > 0)
        .map_or(80, |size| size.ws_col.into())
}

/// Makes a bar, which is hidden where bars may not be drawn. Lines are printed above it until [`clear_bar`].
pub fn new_bar(length: u64) -> ProgressBar {
    let target = if can_draw() { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
    lock(&BAR).insert(ProgressBar::with_draw_target(Some(length), target)).clone()
}

pub fn clear_bar() {
    let bar = lock(&BAR).take();
    bar.inspect(ProgressBar::finish_and_clear);
}

/// A line on standard error. One that starts with `note: `, `warning: ` or `error: ` has that level.
pub fn say(line: impl Display) {
    let line = line.to_string();
    if is_collecting() {
        return COLLECTED.with_borrow_mut(|lines| lines.get_or_insert_default().push(line));
    }
    let line = STDIN_COPY.get().map(|path| line.replace(path, "standard input")).unwrap_or(line);
    let (level, text) = line
        .split_once(": ")
        .filter(|(level, _)| matches!(*level, "note" | "warning" | "error"))
        .unwrap_or(("info", &line));
    let is_repeat = matches!(level, "note" | "warning") && !lock(&SAID).insert(line.clone());
    if is_repeat || (is_quiet() && matches!(level, "info" | "note")) {
        return;
    }
    write_line(if is_json() { event_line("message", json!({ "level": level, "text": text })) } else { escaped(&line) });
}

/// A picture that h3run has made of escape sequences. Call it only if [`can_draw_in_colour`].
pub fn draw(picture: &str) {
    write_line(picture.into());
}

/// Spells out each character that a terminal would obey or that reorders a line, apart from newlines and tabs. The
/// spelling is JSON's, so a JSON text keeps its meaning.
fn escaped(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            safe.push_str(&format!("\\u{:04x}", u32::from(character)));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// Says a line only with `--verbose`.
pub fn say_in_detail(line: impl Display) {
    if IS_VERBOSE.load(Relaxed) {
        say(line);
    }
}

/// An event that programs may follow. People get `line` instead, if there is one.
pub fn say_event(name: &str, fields: Value, line: Option<String>) {
    match (is_json(), line) {
        (true, _) if !is_quiet() => write_line(event_line(name, fields)),
        (false, Some(line)) => say(line),
        _ => {}
    }
}

/// Says an error after memory has run out. `line` must need no escaping in JSON.
pub fn say_without_allocating(line: &'static str) {
    let text = line.trim_start_matches("error: ");
    let as_json = [r#"{"event":"message","level":"error","text":""#, text, "\",\"version\":1}\n"];
    for part in if is_json() { as_json } else { ["\n", line, "\n"] } {
        _ = rustix::io::write(io::stderr(), part.as_bytes());
    }
}

fn event_line(name: &str, mut fields: Value) -> String {
    (fields["version"], fields["event"]) = (EVENT_VERSION.into(), name.into());
    escaped(&fields.to_string())
}

/// Writes to standard error. Failure is ignored, since a closed terminal must not end an hour's run.
fn write_line(line: String) {
    let (write, bar) = (|| _ = io::stderr().write_all((line + "\n").as_bytes()), lock(&BAR).clone());
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

/// A line on standard output. A reader that has gone away is no failure, whether it is `head` or a terminal.
pub fn print(text: impl Display) -> Result {
    let is_gone = |error: &io::Error| match Errno::from_io_error(error) {
        // A terminal that has been closed no longer says that it is one, but it is still a device.
        Some(Errno::IO) => rustix::fs::fstat(io::stdout())
            .is_ok_and(|found| rustix::fs::FileType::from_raw_mode(found.st_mode).is_char_device()),
        errno => errno == Some(Errno::PIPE),
    };
    match writeln!(io::stdout(), "{}", escaped(&text.to_string())) {
        Err(error) if !is_gone(&error) => Err(Error::failed(error).at("standard output")),
        _ => Ok(()),
    }
}

/// Locks a mutex even if it is poisoned, since a panic in another thread is no reason to stop printing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
