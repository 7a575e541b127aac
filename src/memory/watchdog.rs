//! Stops a run when the machine is about to run out of memory.
//!
//! Its thread touches neither the terminal nor the disk until it has stopped the run, since either can block for ever.

use crate::error::{Error, Result};
use crate::events::{EventSink, JobEvent, emit};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

const CHECK_PERIOD: Duration = Duration::from_millis(100);
/// How long a run gets to stop cleanly. At 768p, the work that is queued on a Spark takes under two seconds.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Watches until it is dropped.
pub struct Watchdog {
    shortage: Arc<OnceLock<Error>>,
}

impl Watchdog {
    /// Sets `stop` as soon as `check` finds a shortage, and emits [`JobEvent::GraceExpired`] a little later.
    pub fn start(check: impl Fn() -> Option<Error> + Send + 'static, stop: Arc<AtomicBool>) -> Result<Self> {
        let (shortage, events) = (Arc::new(OnceLock::new()), EventSink::of_this_thread());
        let watched = Arc::downgrade(&shortage);
        let watch = move || {
            let error = loop {
                let Some(shortage) = watched.upgrade() else { return };
                if let Some(error) = check() {
                    break shortage.get_or_init(|| error).clone();
                }
                thread::sleep(CHECK_PERIOD);
            };
            stop.store(true, Relaxed);
            thread::sleep(GRACE_PERIOD);
            let _attached = events.attach();
            emit(JobEvent::GraceExpired { cause: &error });
        };
        let started = thread::Builder::new().name("h3run-watchdog".into()).spawn(watch);
        started.map(|_| Self { shortage }).map_err(Error::no_thread)
    }

    /// Why it has stopped the run, if it has.
    pub fn shortage(&self) -> Option<&Error> {
        self.shortage.get()
    }
}
