//! Ranks as threads, on ports of this machine.

use super::line::LINE_BYTES_MAX;
use super::*;
use crate::error::Error;
use crate::error::ErrorKind::{BadInput, Failed};
use h3run_plan::Ranks;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

const ID: [u8; 3] = [1, 2, 3];

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

fn start(
    address: SocketAddr,
    [rank, count]: [u32; 2],
    seed: &str,
    seconds: u64,
) -> JoinHandle<Result<(Vec<u8>, Peers)>> {
    let meeting =
        Meeting { ranks: Ranks { rank, count }, addresses: vec![address], timeout: Duration::from_secs(seconds) };
    let fingerprints = Fingerprints::from([("seed".into(), seed.into()), ("size".into(), "32".into())]);
    thread::spawn(move || meeting.meet(fingerprints, meeting.timeout, &AtomicBool::new(false), || Ok(ID.into())))
}

fn connect(address: SocketAddr) -> TcpStream {
    std::iter::repeat_with(|| TcpStream::connect(address)).find_map(Result::ok).unwrap()
}

fn refusal(rank: JoinHandle<Result<(Vec<u8>, Peers)>>) -> Error {
    rank.join().unwrap().err().unwrap()
}

#[test]
fn strays_do_not_end_the_wait_and_the_socket_closes_once_all_have_joined() {
    let address = free_address();
    let leader = start(address, [0, 3], "1", 60);
    let endless = "x".repeat(10 * LINE_BYTES_MAX);
    let messages =
        ["", "GET / HTTP/1.1\r\n\r\n", "{}\n", "{\"h3run_rank\": 1, \"fingerprints\": {}}\n", "{\"h3", &endless];
    let _strays = messages.map(|message| {
        let mut stray = connect(address);
        _ = stray.write_all(message.as_bytes());
        stray
    });
    drop(connect(address));
    let followers = [1, 2].map(|rank| start(address, [rank, 3], "1", 60));
    let (id, peers) = leader.join().unwrap().unwrap();
    let [first, second] = followers.map(|follower| follower.join().unwrap().unwrap());
    assert_eq!([id, first.0, second.0], [ID; 3]);
    assert!(TcpStream::connect(address).is_err());

    assert_eq!(peers.gone().count(), 0);
    drop(second.1);
    assert_eq!(std::iter::repeat_with(|| peers.gone().next()).flatten().next(), Some(2));
    assert!(!peers.are_all_gone() && !first.1.are_all_gone());
}

#[test]
fn every_rank_is_told_which_rank_differs_and_in_what() {
    let address = free_address();
    for error in [(0, "1"), (1, "1"), (2, "2")].map(|(rank, seed)| start(address, [rank, 3], seed, 60)).map(refusal) {
        assert!(error.kind() == BadInput && error.to_string().starts_with("rank 2 differs from rank 0 in its seed;"));
    }
    // Neither side waits for ranks that only the other expects.
    for [of_leader, of_follower] in [[[0, 4], [1, 2]], [[0, 2], [3, 4]]] {
        let errors = [of_leader, of_follower].map(|ranks| start(address, ranks, "1", 600)).map(refusal);
        assert!(errors.iter().all(|error| error.to_string().contains("in its --num-gpus;")));
    }
}

#[test]
fn a_rank_that_never_comes_is_named_and_a_second_one_of_a_number_is_sent_away() {
    let address = free_address();
    assert!(refusal(start(address, [1, 2], "1", 1)).to_string().starts_with("rank 0 did not come within 1 s"));
    let (leader, twins) = (start(address, [0, 3], "1", 3), [(); 2].map(|()| start(address, [1, 3], "1", 60)));
    assert!(refusal(leader).to_string().starts_with("rank 2 did not come within 3 s"));
    let kinds = twins.map(|twin| refusal(twin).kind());
    assert!(kinds.contains(&BadInput) && kinds.contains(&Failed));
}
