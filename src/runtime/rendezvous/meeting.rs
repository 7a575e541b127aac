//! Where the ranks meet, and how long they wait for one another.

use crate::error::{Error, Result};
use h3run_plan::Ranks;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Meeting {
    pub ranks: Ranks,
    /// All that the leader's name resolves to. There is at least one.
    pub addresses: Vec<SocketAddr>,
    /// How long a rank waits for another, to join and at any later time.
    pub timeout: Duration,
}

/// A wait that ends after `patience`, or once `stop` is set.
pub struct Wait<'a> {
    pub began: Instant,
    pub patience: Duration,
    pub stop: &'a AtomicBool,
}

impl Wait<'_> {
    /// Sleeps for a moment, and says whether there is time for another attempt.
    pub fn goes_on(&self) -> Result<bool> {
        std::thread::sleep(POLL);
        if self.stop.load(Relaxed) { Err(Error::interrupted()) } else { Ok(self.began.elapsed() < self.patience) }
    }
}
