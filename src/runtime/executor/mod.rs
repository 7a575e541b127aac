//! Runs a program on a back end, while other threads read its weights ahead of it and write its results behind it.

mod execution;
mod interpreter;
mod outbox;
mod spool;
mod timings;

pub use execution::{Execution, Observer, Probe, Unobserved};
pub use outbox::{Discard, OUTBOX_BYTES, Sink};
pub use spool::{Spool, SpoolWriter};
pub use timings::{StageTiming, Timings};

use crate::error::{Error, Result};
use crate::runtime::backend::Opened;
use crate::runtime::cuda::{Gpu, Images};
use crate::runtime::reader::Reader;
use crate::runtime::{cpu, cuda};
use h3run_plan::{Device, Target};
use interpreter::Interpreter;
use outbox::Outbox;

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
