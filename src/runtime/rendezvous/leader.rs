//! The leader's side: it listens until every follower has come, and compares their fingerprints with its own.

use super::line::Line;
use super::meeting::{Meeting, Wait};
use super::message::{Answer, COUNT_PART, Fingerprints, Hello, differs};
use super::peers::{Peers, is_closed};
use crate::error::{Error, Result};
use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::net::TcpListener;

/// Connections that have not yet said who they are. Beyond this many, the oldest is dropped.
const STRANGERS_MAX: usize = 128;

struct Follower {
    line: Line,
    /// The names of the fingerprints that are not the leader's.
    differences: Vec<String>,
}

pub fn gather(
    meeting: &Meeting,
    own: &Fingerprints,
    wait: &Wait,
    new_id: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, Peers)> {
    let mut followers = listen(meeting, own, wait)?;
    let differing = followers.iter().find(|(_, follower)| !follower.differences.is_empty());
    if let Some((rank, parts)) = differing.map(|(rank, follower)| (*rank, follower.differences.clone())) {
        tell_all(&mut followers, &Answer::Differs { rank, parts: parts.clone() });
        return Err(differs(rank, &parts));
    }
    if let Some(rank) = meeting.ranks.peers().find(|rank| !followers.contains_key(rank)) {
        let error = Error::failed(format!("rank {rank} did not come within {} s", wait.patience.as_secs()));
        return Err(error.remedy(format!("run the same command there with --rank {rank}, or raise --rank-timeout")));
    }
    let id = new_id()?;
    tell_all(&mut followers, &Answer::Id(hex::encode(&id)));
    Ok((id, Peers(followers.into_iter().map(|(rank, follower)| (rank, follower.line.stream)).collect())))
}

/// Sends every follower the answer. One that cannot be told has ended, which the caller finds out soon enough.
fn tell_all(followers: &mut BTreeMap<u32, Follower>, answer: &Answer) {
    followers.values_mut().for_each(|follower| _ = follower.line.write(answer));
}

/// Returns those that came in time. The socket no longer listens afterwards.
fn listen(meeting: &Meeting, own: &Fingerprints, wait: &Wait) -> Result<BTreeMap<u32, Follower>> {
    let (listener, mut strangers, mut followers) = (bind(meeting)?, VecDeque::new(), BTreeMap::<u32, Follower>::new());
    loop {
        let arrivals = std::iter::from_fn(|| listener.accept().ok()).take(STRANGERS_MAX);
        strangers.extend(arrivals.filter_map(|(stream, _)| Line::new(stream).ok()));
        // A follower that was killed while it waited may be started again.
        followers.retain(|_, follower| !is_closed(&follower.line.stream));
        for mut line in std::mem::take(&mut strangers) {
            match line.read() {
                Ok(None) => strangers.push_back(line),
                Ok(Some(Hello { h3run_rank: rank, fingerprints })) if fingerprints.contains_key(COUNT_PART) => {
                    let differences = differences(own, &fingerprints);
                    let is_expected = meeting.ranks.peers().any(|peer| peer == rank) || has_other_count(&differences);
                    if is_expected && !followers.contains_key(&rank) {
                        followers.insert(rank, Follower { line, differences });
                    } else {
                        _ = line.write(&Answer::RankIsTaken);
                    }
                }
                _ => {}
            }
        }
        strangers.drain(..strangers.len().saturating_sub(STRANGERS_MAX));
        // With another count, the ranks that the leader expects may not exist.
        let is_complete = followers.len() == meeting.ranks.peers().count()
            || followers.values().any(|follower| has_other_count(&follower.differences));
        if is_complete || !wait.goes_on()? {
            return Ok(followers);
        }
    }
}

fn bind(Meeting { addresses, .. }: &Meeting) -> Result<TcpListener> {
    let bound =
        TcpListener::bind(&addresses[..]).and_then(|listener| listener.set_nonblocking(true).map(|()| listener));
    bound.map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::AddrNotAvailable => "run rank 0 on the machine that has this address",
            _ => "choose another port, and give --rank 0 to only one process",
        };
        Error::bad_input(format!("cannot listen on {}", addresses[0])).at("--leader").caused_by(error).remedy(remedy)
    })
}

/// The names of the fingerprints that differ. They are the leader's own words, so nothing that a peer sent is ever
/// shown.
fn differences(own: &Fingerprints, other: &Fingerprints) -> Vec<String> {
    own.iter().filter(|(part, hash)| other.get(*part) != Some(hash)).map(|(part, _)| part.clone()).collect()
}

fn has_other_count(differences: &[String]) -> bool {
    differences.iter().any(|part| part == COUNT_PART)
}
