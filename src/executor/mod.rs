//! Runs a bound program: the executor and its back end, the reader ahead of it, and the output behind it.

mod outbox;
#[cfg(test)]
mod tests;
mod walk;

pub use outbox::{OUTBOX_BYTES, Sink};

use crate::backend::Opened;

use crate::cuda::Gpu;
use crate::error::{Error, Result};
use crate::inputs::Inputs;
use crate::reader::{Reader, Source, Weights};
use crate::{cpu, cuda};
use h3run_plan::{Bound, Residency};
use outbox::Outbox;
use std::sync::atomic::AtomicBool;

pub struct Job<'a> {
    pub bound: &'a Bound<'a>,
    pub residency: &'a Residency,
    pub inputs: &'a Inputs,
    pub weights: &'a Weights,
    pub source: &'a dyn Source,
    /// `None` for the CPU.
    pub gpu: Option<&'a Gpu>,
    pub observer: &'a dyn Observer,
    pub stop: &'a AtomicBool,
}

/// Called on the executor's thread, so it must neither allocate nor block.
pub trait Observer: Sync {
    /// `steps` of the stage's `Release` and `EndTile` ops have finished. The first call comes before the first op.
    fn advanced(&self, stage: usize, steps: usize);

    /// The last op has finished.
    fn finished(&self);
}

#[derive(Debug, Default, serde::Serialize)]
pub struct Timings {
    pub pass_seconds: Vec<f64>,
    pub stages: Vec<StageTiming>,
}

#[derive(Debug, serde::Serialize)]
pub struct StageTiming {
    pub name: &'static str,
    pub seconds: f64,
    pub read_bytes: u64,
    /// With nothing left for the device to do.
    pub read_wait_seconds: f64,
}

/// Makes every allocation, and then runs every op.
pub fn execute(job: &Job, sink: &mut dyn Sink) -> Result<Timings> {
    let (bound, arena_bytes) = (job.bound, job.residency.arena_bytes);
    let workspace = bound.buffer(bound.program().workspace.buffer);
    let workspace_bytes = workspace.offset_bytes..workspace.end_bytes();
    let Opened { mut backend, mut uplinks } = match job.gpu {
        Some(gpu) => cuda::open(gpu, bound, arena_bytes, workspace_bytes)?,
        None => cpu::open(arena_bytes, workspace_bytes)?,
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(backend.threads()).thread_name(|_| "h3run-executor".into());
    let pool = pool.build().map_err(|error| Error::Failed(format!("cannot start a thread: {error}")))?;
    // A thread allocates when it first looks for work to steal.
    pool.broadcast(|_| rayon::yield_now());

    let (reader, outbox) = (Reader::new(job.source, job.weights, &job.residency.stages), Outbox::new());
    outbox.serve(sink, || {
        reader.serve(&mut uplinks, || pool.install(|| walk::Walk::new(job, backend.as_mut(), &reader, &outbox).run()))
    })
}
