//! A follower's side: it calls until the leader listens, and then waits for the answer.

use super::line::Line;
use super::meeting::{Meeting, Wait};
use super::message::{Answer, Fingerprints, Hello};
use super::peers::Peers;
use crate::error::{Error, Result};
use h3run_plan::LEADER;
use std::io;
use std::net::TcpStream;
use std::time::Duration;

/// The limit for one attempt to connect, so that an address that never answers does not keep Ctrl-C waiting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

pub fn join(meeting: &Meeting, fingerprints: Fingerprints, wait: &Wait) -> Result<(Vec<u8>, Peers)> {
    let (address, rank) = (meeting.addresses[0], meeting.ranks.rank);
    let mut line = connect(meeting, wait)?;
    let unanswered = || {
        Error::failed(format!("rank 0 at {address} has ended, or something else listens there"))
            .remedy("see its messages, and start every rank again")
    };
    line.write(&Hello { h3run_rank: rank, fingerprints }).map_err(|_| unanswered())?;
    loop {
        match line.read::<Answer>().map_err(|_| unanswered())? {
            Some(answer) => {
                let id = answer.into_id(rank)?.ok_or_else(unanswered)?;
                return Ok((id, Peers(vec![(LEADER, line.stream)])));
            }
            None if wait.goes_on()? => {}
            None => {
                let problem = format!("rank 0 at {address} did not answer within {} s", wait.patience.as_secs());
                return Err(Error::failed(problem).remedy("start all the other ranks too, or raise --rank-timeout"));
            }
        }
    }
}

fn connect(Meeting { addresses, .. }: &Meeting, wait: &Wait) -> Result<Line> {
    let mut latest = io::Error::from(io::ErrorKind::TimedOut);
    for address in addresses.iter().cycle() {
        match TcpStream::connect_timeout(address, CONNECT_TIMEOUT).and_then(Line::new) {
            // While nothing listens on a port of its own machine, a socket can be given that port, and so reach itself.
            Ok(line) if line.stream.local_addr().is_ok_and(|own| own == *address) => {}
            Ok(line) => return Ok(line),
            Err(error) => latest = error,
        }
        if !wait.goes_on()? {
            break;
        }
    }
    let problem = format!("rank 0 did not come within {} s, at {}", wait.patience.as_secs(), addresses[0]);
    Err(Error::failed(problem)
        .caused_by(latest)
        .remedy("run the same command there with --rank 0, or raise --rank-timeout"))
}
