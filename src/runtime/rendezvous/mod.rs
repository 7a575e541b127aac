//! How the ranks find one another. Each follower connects to the leader, and sends one line with its fingerprints. The
//! leader answers with one line: NCCL's id, or what differs.
//!
//! Nothing else is ever sent. The connections stay open only because the system closes them when a process ends, which
//! tells the other side at once.

mod follower;
mod leader;
mod line;
mod meeting;
mod message;
mod peers;
#[cfg(test)]
mod tests;

pub use line::Line;
pub use meeting::Meeting;
pub use message::{Answer, Fingerprints, Hello};
pub use peers::Peers;

use crate::error::Result;
use meeting::Wait;
use message::COUNT_PART;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

impl Meeting {
    /// Waits up to `patience` for all the ranks. The leader calls `new_id` once they agree, and every rank gets that
    /// id.
    pub fn meet(
        &self,
        mut fingerprints: Fingerprints,
        patience: Duration,
        stop: &AtomicBool,
        new_id: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<(Vec<u8>, Peers)> {
        fingerprints.insert(COUNT_PART.into(), self.ranks.count.to_string());
        let wait = Wait { began: Instant::now(), patience, stop };
        if self.ranks.is_leader() {
            leader::gather(self, &fingerprints, &wait, new_id)
        } else {
            follower::join(self, fingerprints, &wait)
        }
    }
}
