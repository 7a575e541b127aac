//! The argument that the ranks' programs fit together: played side by side, every send meets a receive of its size,
//! and no rank waits for ever.

use crate::{Direction, Program, Transfer};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a transfer between ranks {rank} and {peer} {problem}")]
pub struct Unpaired {
    rank: usize,
    peer: u32,
    problem: &'static str,
}

/// Checks that every send has its receive. `programs` has one for each rank, in order. Sketches will do, since all
/// ranks leave out the same exchanges.
pub fn check_exchanges(programs: &[Program]) -> Result<(), Unpaired> {
    let mut later = Vec::from_iter(programs.iter().map(Program::exchanges));
    // What is left of the exchange that each rank is waiting in.
    let mut waiting = vec![Vec::<Transfer>::new(); programs.len()];
    let mut has_moved = true;
    while std::mem::take(&mut has_moved) {
        for (own, later) in waiting.iter_mut().zip(&mut later).filter(|(own, _)| own.is_empty()) {
            own.extend(later.next().unwrap_or_default());
        }
        for rank in 0..programs.len() {
            for transfer in std::mem::take(&mut waiting[rank]) {
                let Transfer { direction, peer, tensor } = transfer;
                let answers = |other: &Transfer| other.peer as usize == rank && other.direction == Direction::Receive;
                let is_sent_to_other = direction == Direction::Send && peer as usize != rank;
                let of_peer = if is_sent_to_other { waiting.get(peer as usize) } else { None };
                let Some(index) = of_peer.and_then(|all| all.iter().position(answers)) else {
                    waiting[rank].push(transfer);
                    continue;
                };
                let [sent, received] = [tensor, waiting[peer as usize].remove(index).tensor]
                    .map(|tensor| (tensor.shape.dtype, tensor.shape.rows, tensor.shape.cols));
                if sent != received {
                    return Err(Unpaired { rank, peer, problem: "has another shape at each end" });
                }
                has_moved = true;
            }
        }
    }
    let stuck = waiting.iter().enumerate().find_map(|(rank, own)| Some((rank, own.first()?.peer)));
    match stuck {
        Some((rank, peer)) => Err(Unpaired { rank, peer, problem: "would wait for ever" }),
        None => Ok(()),
    }
}
