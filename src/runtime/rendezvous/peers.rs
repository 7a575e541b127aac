//! The connections that stay open during a run, to show when another rank has ended.

use std::io::ErrorKind;
use std::net::TcpStream;

/// The leader's connection to each follower, or a follower's to the leader.
pub struct Peers(pub(super) Vec<(u32, TcpStream)>);

impl Peers {
    /// The ranks that have ended. It neither waits nor allocates.
    pub fn gone(&self) -> impl Iterator<Item = u32> {
        self.0.iter().filter(|(_, stream)| is_closed(stream)).map(|(rank, _)| *rank)
    }

    pub fn are_all_gone(&self) -> bool {
        self.gone().count() == self.0.len()
    }
}

/// Whether the peer has ended. One that sends anything after its one line is no rank, and counts as ended too.
pub fn is_closed(stream: &TcpStream) -> bool {
    !stream.peek(&mut [0]).is_err_and(|error| matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted))
}
