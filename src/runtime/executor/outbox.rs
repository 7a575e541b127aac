//! Carries results from the executor to a thread that may allocate and write files, in a fixed set of blocks.

use crate::error::{Error, Result};
use crate::runtime::sync::{Monitor, OnExit};
use h3run_plan::{Output, Shape};
use std::collections::VecDeque;
use std::thread;

const BLOCK_BYTES: usize = 4 << 20;
/// Enough for a chunk of 768p frames, so that the next chunk is decoded while this one is encoded.
const BLOCKS: usize = 16;
pub const OUTBOX_BYTES: u64 = (BLOCKS * BLOCK_BYTES) as u64;

pub trait Sink: Send {
    /// The next bytes of a result: whole elements, in the order of the program's `Download` ops.
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result;

    /// Whether the run should go on after a result that has a NaN or an infinity, and leave the sink to judge it.
    fn takes_non_finite(&self) -> bool {
        false
    }
}

/// The sink of a run whose results nobody wants.
pub struct Discard;

impl Sink for Discard {
    fn accept(&mut self, _: Output, _: &[u8]) -> Result {
        Ok(())
    }
}

struct Parcel {
    output: Output,
    block: Vec<u8>,
    bytes: usize,
}

struct State {
    empty: Vec<Vec<u8>>,
    full: VecDeque<Parcel>,
    /// One side has finished, or has failed.
    is_closed: bool,
}

pub struct Outbox(Monitor<State>);

impl Outbox {
    pub fn new() -> Self {
        let empty = (0..BLOCKS).map(|_| vec![0; BLOCK_BYTES]).collect();
        Self(Monitor::new(State { empty, full: VecDeque::with_capacity(BLOCKS), is_closed: false }))
    }

    /// Runs `producer`, and returns once `sink` has taken all that it sent.
    pub fn serve<R>(&self, sink: &mut dyn Sink, producer: impl FnOnce() -> Result<R>) -> Result<R> {
        let close = || OnExit(|| self.0.update(|state| state.is_closed = true));
        thread::scope(|scope| {
            let delivery = scope.spawn(|| {
                let _close = close();
                _ = rustix::thread::set_name(c"h3run-output");
                self.deliver(sink)
            });
            let produced = {
                let _close = close();
                producer()
            };
            if produced.is_err() {
                // The latents of a finished pass are still worth saving.
                self.0.lock().full.retain(|parcel| matches!(parcel.output, Output::State { .. }));
            }
            // The sink's error comes first, because a sink that fails makes the producer fail too.
            delivery.join().unwrap_or_else(|_| Err(Error::failed("the output thread crashed"))).and(produced)
        })
    }

    /// Sends a dense tensor. `fill` is given each part's offset in it, and a block for that part.
    pub fn send(&self, output: Output, shape: Shape, mut fill: impl FnMut(u64, &mut [u8]) -> Result) -> Result {
        for offset_bytes in (0..shape.extent_bytes()).step_by(BLOCK_BYTES) {
            let take = |state: &mut State| if state.is_closed { Some(None) } else { state.empty.pop().map(Some) };
            let mut block = self.0.wait_for(take).ok_or_else(Error::interrupted)?;
            let bytes = BLOCK_BYTES.min((shape.extent_bytes() - offset_bytes) as usize);
            fill(offset_bytes, &mut block[..bytes])?;
            self.0.update(|state| state.full.push_back(Parcel { output, block, bytes }));
        }
        Ok(())
    }

    fn deliver(&self, sink: &mut dyn Sink) -> Result {
        while let Some(parcel) =
            self.0.wait_for(|state| state.full.pop_front().map(Some).or(state.is_closed.then_some(None)))
        {
            sink.accept(parcel.output, &parcel.block[..parcel.bytes])?;
            self.0.update(|state| state.empty.push(parcel.block));
        }
        Ok(())
    }
}
