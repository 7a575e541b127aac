//! What SIGINT, SIGTERM and SIGHUP do.
//!
//! While there is nothing to clean up, a signal ends the process at once; a download resumes from wherever it stopped.
//! Later, the first signal asks for a clean stop, which removes unfinished files, and only a second one is abrupt.

use crate::engine::Control;
use crate::error::{Error, ErrorKind, Result};
use crate::events::EventSink;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag::{register, register_conditional_shutdown};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub struct Signals {
    /// The flag that the first signal sets.
    stop: Arc<AtomicBool>,
    is_abrupt: Arc<AtomicBool>,
}

impl Signals {
    pub fn handle() -> Result<Self> {
        let signals = Self { stop: Arc::default(), is_abrupt: Arc::new(true.into()) };
        signals.register().map_err(|error| Error::failed("cannot handle signals").caused_by(error))?;
        Ok(signals)
    }

    fn register(&self) -> std::io::Result<()> {
        for signal in [SIGINT, SIGTERM] {
            register_conditional_shutdown(signal, ErrorKind::Interrupted.exit_status().into(), self.is_abrupt.clone())?;
            register(signal, self.is_abrupt.clone())?;
            register(signal, self.stop.clone())?;
        }
        // A closed terminal or a dropped ssh link must not end an hour's run.
        register(SIGHUP, Arc::default())?;
        // With a handler, a limit on file sizes becomes an error of writing, which names its remedy.
        register(SIGXFSZ, Arc::default()).map(drop)
    }

    /// Lets the signals cancel a job, whose events go where this thread's do.
    pub fn control(&self) -> Control {
        Control { events: EventSink::of_this_thread(), stop: self.stop.clone() }
    }

    /// Makes the next signal ask for a clean stop. Call it before making any file that would need cleaning up.
    pub fn stop_cleanly_from_now(&self) {
        self.is_abrupt.store(false, SeqCst);
    }
}
