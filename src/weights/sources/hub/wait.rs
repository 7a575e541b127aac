//! Waiting that ends when the user interrupts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

pub const POLL_PERIOD: Duration = Duration::from_millis(50);

/// A stop flag that nobody else can set, for the short requests that only their timeout ends.
pub fn never_stop() -> AtomicBool {
    AtomicBool::new(false)
}

pub fn check(stop: &AtomicBool) -> Result {
    if stop.load(Ordering::Relaxed) { Err(Error::interrupted()) } else { Ok(()) }
}

pub fn pause(duration: Duration, stop: &AtomicBool) -> Result {
    let start = Instant::now();
    while let Some(rest) = duration.checked_sub(start.elapsed()) {
        check(stop)?;
        thread::sleep(rest.min(POLL_PERIOD));
    }
    Ok(())
}

/// Runs an iterator on its own thread, because a thread that is blocked on a socket cannot watch the stop flag. Once
/// this is dropped, the thread ends after its current item.
pub struct Background<T>(Receiver<T>);

impl<T: Send + 'static> Background<T> {
    pub fn start(mut items: impl Iterator<Item = T> + Send + 'static) -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(64);
        thread::Builder::new()
            .spawn(move || items.try_for_each(|item| sender.send(item)).is_ok())
            .map_err(Error::no_thread)?;
        Ok(Self(receiver))
    }

    pub fn next(&self, stop: &AtomicBool) -> Result<Option<T>> {
        loop {
            check(stop)?;
            match self.0.recv_timeout(POLL_PERIOD) {
                Err(RecvTimeoutError::Timeout) => {}
                received => return Ok(received.ok()),
            }
        }
    }
}
