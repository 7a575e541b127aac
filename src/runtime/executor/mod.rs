//! Runs a program on a back end, while other threads read its weights ahead of it and write its results behind it.

mod interpreter;
mod outbox;
mod spool;
mod timings;

pub use outbox::{Discard, OUTBOX_BYTES, Sink};
pub use spool::{Spool, SpoolWriter};
pub use timings::{StageTiming, Timings};

use crate::error::{Error, Result};
use crate::runtime::backend::{Backend, Opened, View};
use crate::runtime::cuda::{Gpu, Images};
use crate::runtime::inputs::Inputs;
use crate::runtime::link::Link;
use crate::runtime::reader::{ByteSource, Reader, WeightPieces};
use crate::runtime::{cpu, cuda};
use h3run_plan::{Bound, Device, Kernel, Residency, StageOps, Target, Tensor};
use interpreter::Interpreter;
use outbox::Outbox;
use std::sync::atomic::AtomicBool;

/// Everything that one run of a program needs.
pub struct Execution<'a> {
    pub bound: &'a Bound<'a>,
    pub residency: &'a Residency,
    pub inputs: &'a Inputs,
    pub weights: &'a WeightPieces,
    pub source: &'a dyn ByteSource,
    pub spool: &'a Spool,
    /// `None` for one rank alone.
    pub link: Option<&'a dyn Link>,
    pub observer: &'a dyn Observer,
    pub stop: &'a AtomicBool,
}

/// Is told of a run's progress. It is called on the executor's thread, so it must neither allocate nor block.
pub trait Observer: Sync {
    /// `steps` of the stage's `Release` and `EndTile` ops have finished. The first call comes before the first op.
    fn advanced(&self, stage: usize, steps: usize);

    /// The last op has finished.
    fn finished(&self);
}

/// For a run whose progress is not shown.
pub struct Unobserved;

impl Observer for Unobserved {
    fn advanced(&self, _: usize, _: usize) {}
    fn finished(&self) {}
}

/// Stands between the executor and the back end, so that the doctor can time or check each kernel of a real run.
/// It may allocate and block, which is why an ordinary run has none.
pub trait Probe: Send {
    /// Must run `placed` on `backend`. `traced` is the same kernel, before its operands were placed in the arena.
    fn run(
        &mut self,
        stage: &StageOps,
        traced: &Kernel<Tensor>,
        placed: &Kernel<View>,
        backend: &mut dyn Backend,
    ) -> Result;
}

/// An arena and its back end, which run any number of programs.
pub struct Executor {
    opened: Opened,
    pool: rayon::ThreadPool,
}

impl Executor {
    /// Makes every allocation. `gpu` is `None` for the CPU, which has no use for `images`.
    pub fn open(gpu: Option<&Gpu>, images: &Images, arena_bytes: u64) -> Result<Self> {
        let opened = match gpu {
            Some(gpu) => cuda::open(gpu, images, arena_bytes, 0..Target::new(Device::Cuda).workspace_bytes())?,
            None => cpu::open(arena_bytes, 0..Target::new(Device::Cpu).workspace_bytes())?,
        };
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(opened.backend.threads())
            .thread_name(|_| "h3run-executor".into());
        let pool = pool.build().map_err(Error::no_thread)?;
        // A rayon thread allocates when it first looks for work to steal. That must happen now, and not during a run.
        pool.broadcast(|_| rayon::yield_now());
        Ok(Self { opened, pool })
    }

    pub fn run(&mut self, execution: &Execution, sink: &mut dyn Sink) -> Result<Timings> {
        self.run_probed(execution, sink, None)
    }

    /// Like `run`, but passes every kernel through `probe` if there is one.
    pub fn run_probed(
        &mut self,
        execution: &Execution,
        sink: &mut dyn Sink,
        probe: Option<&mut dyn Probe>,
    ) -> Result<Timings> {
        let stops_at_non_finite = !sink.takes_non_finite();
        let (Self { opened: Opened { backend, uploaders }, pool }, program) = (self, execution.bound.program());
        assert_eq!(
            execution.bound.buffer(program.workspace.buffer).offset_bytes,
            0,
            "every plan has the workspace first"
        );
        // A program that was cancelled may have left kernels in the queue, which would overwrite the new weights.
        backend.drain()?;
        let (reader, outbox) =
            (Reader::new(execution.source, execution.weights, &execution.residency.stages), Outbox::new());
        outbox.serve(sink, || {
            reader.serve(uploaders, || {
                // The readers are already filling their staging memory. Once tuning is over, they may use the arena.
                backend.tune(program)?;
                reader.advance((0, 0));
                backend.prepare(program)?;
                pool.install(|| {
                    Interpreter::new(execution, backend.as_mut(), &reader, &outbox, stops_at_non_finite).run(probe)
                })
            })
        })
    }
}
