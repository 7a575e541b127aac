//! What a caller gives the executor for one run of a program.

use super::spool::Spool;
use crate::error::Result;
use crate::runtime::backend::{Backend, View};
use crate::runtime::inputs::Inputs;
use crate::runtime::link::Link;
use crate::runtime::reader::{ByteSource, WeightPieces};
use h3run_plan::{Bound, Kernel, Residency, StageOps, Tensor};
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
