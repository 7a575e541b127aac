//! The link between ranks on GPUs: NCCL, with a limit on every wait.
//!
//! A transfer whose peer is gone would hold its stream for ever, and with it any call that frees memory. So transfers
//! have a stream of their own, the host polls for their end, and any failure aborts the communicator before it is
//! reported.

use super::driver::{DeviceMemory, DeviceSpan, Gpu, has_happened};
use super::nccl::{self, Communicator, UniqueId};
use crate::error::{Error, Result};
use crate::events::{RuntimeEvent, emit};
use crate::runtime::backend::{Backend, View};
use crate::runtime::link::Link;
use crate::runtime::rendezvous::{Fingerprints, Meeting, Peers};
use cudarc::driver::{CudaEvent, CudaStream};
use h3run_plan::{LEADER, Ranks, Transfer};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// The most that [`NcclLink::broadcast`] takes. It is on the GPU, and a part of NCCL's allowance.
const MAILBOX_BYTES: u64 = 8 << 10;
/// A rank may end as soon as its own side of a transfer has, so the other side gets this long to finish.
const GRACE: Duration = Duration::from_secs(2);
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The shortest and the longest pause between polls. Between them it is a fiftieth of the time so far, which delays an
/// exchange by 2 % at most.
const POLL: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(10)];

pub struct NcclLink {
    pub ranks: Ranks,
    timeout: Duration,
    stop: Arc<AtomicBool>,
    peers: Peers,
    state: Mutex<State>,
    queue: Arc<Queue>,
}

enum State {
    Open(Communicator),
    Aborted,
    /// The abort did not end, so the GPU may be busy until the process ends.
    Stuck,
}

struct Queue {
    stream: Arc<CudaStream>,
    done: CudaEvent,
    mailbox: DeviceMemory,
}

impl NcclLink {
    /// Waits up to `patience` for the other ranks, and refuses any whose fingerprints differ.
    pub fn join(
        gpu: &Gpu,
        meeting: &Meeting,
        fingerprints: Fingerprints,
        patience: Duration,
        stop: Arc<AtomicBool>,
    ) -> Result<Self> {
        super::libraries::check_nccl(gpu)?;
        let (&Meeting { ranks, timeout, .. }, context) = (meeting, gpu.context()?);
        let mailbox = DeviceMemory::new(&context, MAILBOX_BYTES)?;
        let queue = Arc::new(Queue { stream: context.new_stream()?, done: context.new_event(None)?, mailbox });
        emit(RuntimeEvent::WaitingForRanks { ranks, address: meeting.addresses[0], patience, gpu: gpu.ordinal });
        let (id, peers) = meeting.meet(fingerprints, patience, &stop, || Ok(nccl::new_id()?.0.into()))?;
        let id = UniqueId(id.try_into().map_err(|_| Error::failed("rank 0 sent no id of NCCL's"))?);
        let advise = |error: Error| {
            error.or_remedy(
                "each rank needs a GPU of its own, and each RoCE device an IPv4 address; NCCL_DEBUG=INFO shows the \
                 interface that NCCL tried",
            )
        };
        let state = Mutex::new(State::Open(Communicator::begin(id, ranks).map_err(advise)?));
        let link = Self { ranks, timeout, stop, peers, state, queue };
        link.attempt(|communicator| link.wait(Instant::now(), || communicator.is_ready())).map_err(advise)?;
        link.connect_all().map_err(advise)?;
        Ok(link)
    }

    /// Makes a first transfer with every peer, at which NCCL connects and allocates. That must come before the hot
    /// path.
    fn connect_all(&self) -> Result {
        let slot = |rank: u32| self.queue.mailbox.span(16 * u64::from(rank)..16 * u64::from(rank + 1));
        slot(self.ranks.rank).fill(&self.queue.stream, 0)?;
        let both_ways = |peer| [Transfer::send(peer, slot(self.ranks.rank)), Transfer::receive(peer, slot(peer))];
        self.transfer(self.ranks.peers().flat_map(both_ways))
    }

    /// Gives every rank the leader's `words`. All must pass the same number of them.
    pub fn broadcast(&self, words: &mut [u32]) -> Result {
        let (Queue { stream, mailbox, .. }, bytes) = (&*self.queue, bytemuck::cast_slice_mut(words));
        let span = mailbox.span(0..bytes.len() as u64);
        if self.ranks.is_leader() {
            self.attempt(|_| span.write(stream, bytes))?;
            self.transfer(self.ranks.peers().map(|peer| Transfer::send(peer, span)))
        } else {
            self.transfer([Transfer::receive(LEADER, span)].into_iter())?;
            span.read(stream, bytes)
        }
    }

    /// Sends `bytes` to the next rank and receives as many from the one before, `rounds` times. Returns the time that
    /// the rounds took, and whether what came is what was sent.
    pub fn pass_around(&self, bytes: u64, rounds: u32) -> Result<(Duration, bool)> {
        let (Ranks { rank, count }, stream) = (self.ranks, &self.queue.stream);
        let (next, previous) = ((rank + 1) % count, (rank + count - 1) % count);
        let pattern = |rank: u32| (0..bytes).map(move |index| (index % 251) as u8 ^ rank as u8);
        let (memory, mut host) = (DeviceMemory::new(stream.context(), 2 * bytes)?, Vec::from_iter(pattern(rank)));
        let (sent, received) = (memory.span(0..bytes), memory.span(bytes..2 * bytes));
        sent.write(stream, &host)?;
        let round = || self.transfer([Transfer::send(next, sent), Transfer::receive(previous, received)].into_iter());
        let mut time_rounds = || -> Result<_> {
            // The first round also waits for the slower rank, so it is not timed.
            round()?;
            let began = Instant::now();
            for _ in 0..rounds {
                round()?;
            }
            let took = began.elapsed();
            received.read(stream, &mut host)?;
            Ok(took)
        };
        let took = time_rounds();
        if self.is_stuck() {
            std::mem::forget(memory);
        }
        Ok((took?, host.into_iter().eq(pattern(previous))))
    }

    /// Ends the link after the last transfer. The leader goes last, so that nothing it sent is cut off.
    pub fn close(self) {
        let began = Instant::now();
        while self.ranks.is_leader() && !self.peers.are_all_gone() && began.elapsed() < ABORT_TIMEOUT {
            thread::sleep(POLL[1]);
        }
    }

    /// Whether an abort did not end. Memory on the GPU must then be left for the end of the process to free.
    pub fn is_stuck(&self) -> bool {
        matches!(*self.state(), State::Stuck)
    }

    fn transfer(&self, transfers: impl Iterator<Item = Transfer<DeviceSpan>>) -> Result {
        let (Queue { stream, done, .. }, began) = (&*self.queue, Instant::now());
        self.attempt(|communicator| {
            stream.context().bind_to_thread()?;
            communicator.begin_group(stream, transfers)?;
            self.wait(began, || communicator.is_ready())?;
            done.record(stream)?;
            self.wait(began, || {
                if has_happened(done)? {
                    return Ok(true);
                }
                // Asking NCCL brings out an error that would keep the event from ever happening.
                communicator.is_ready()?;
                Ok(false)
            })
        })
    }

    fn wait(&self, began: Instant, is_done: impl Fn() -> Result<bool>) -> Result {
        let mut gone_since = None;
        while !is_done()? {
            if self.stop.load(Relaxed) {
                return Err(Error::interrupted());
            }
            if self.peers.gone().next().is_some() && gone_since.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return self.check();
            }
            if began.elapsed() > self.timeout {
                let who = if self.ranks.count == 2 { format!("rank {}", 1 - self.ranks.rank) } else { "a rank".into() };
                let error = Error::failed(format!("{who} has not answered for {} s", self.timeout.as_secs()));
                return Err(error.remedy("check its machine and the link with `h3run doctor`, or raise --rank-timeout"));
            }
            thread::sleep((began.elapsed() / 50).clamp(POLL[0], POLL[1]));
        }
        Ok(())
    }

    /// Runs `work` on the communicator. After a failure, the communicator is gone.
    fn attempt(&self, work: impl FnOnce(&Communicator) -> Result) -> Result {
        let mut state = self.state();
        let State::Open(communicator) = &*state else {
            return Err(Error::failed("the link between the ranks is closed"));
        };
        work(communicator).map_err(|error| {
            let error = self.explain(error);
            self.abort(&mut state);
            error
        })
    }

    /// Blames a failure on a rank that has ended, if one has. That is the likeliest cause, and NCCL may learn of it
    /// before the rank's socket has closed.
    fn explain(&self, error: Error) -> Error {
        let began = Instant::now();
        while !self.stop.load(Relaxed) && self.peers.gone().next().is_none() && began.elapsed() < GRACE {
            thread::sleep(POLL[1]);
        }
        if self.stop.load(Relaxed) { Error::interrupted() } else { self.check().err().unwrap_or(error) }
    }

    /// Aborts the communicator. That waits for the GPU and for NCCL's own threads, so it runs on a thread that can be
    /// left behind.
    fn abort(&self, state: &mut State) {
        let communicator = match std::mem::replace(state, State::Stuck) {
            State::Open(communicator) => communicator,
            closed => return *state = closed,
        };
        let (queue, (ended, has_ended)) = (self.queue.clone(), mpsc::channel());
        _ = thread::Builder::new().spawn(move || {
            _ = queue.stream.context().bind_to_thread();
            communicator.abort();
            _ = queue.stream.synchronize();
            drop(queue);
            _ = ended.send(());
        });
        if has_ended.recv_timeout(ABORT_TIMEOUT).is_ok() {
            *state = State::Aborted;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link for NcclLink {
    fn exchange(&self, backend: &mut dyn Backend, transfers: &mut dyn Iterator<Item = Transfer<View>>) -> Result {
        let arena = backend.device_address().expect("only a GPU has other ranks");
        backend.drain()?;
        let span = |view: &View| DeviceSpan { address: arena + view.offset_bytes, bytes: view.shape.extent_bytes() };
        self.transfer(transfers.map(|transfer| transfer.map(span)))
    }

    fn check(&self) -> Result {
        let Some(rank) = self.peers.gone().next() else { return Ok(()) };
        Err(Error::failed(format!("rank {rank} has ended"))
            .remedy("see its messages, and then start every rank again, or rank 0 alone with --num-gpus 1"))
    }
}

impl Drop for NcclLink {
    fn drop(&mut self) {
        self.abort(&mut self.state());
    }
}
