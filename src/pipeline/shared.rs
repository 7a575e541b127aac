//! The program with which several takes begin. It reads the text encoder and the AdaLN weights once for them all, and
//! leaves each take's results in a file, the spool.

use super::inputs;
use super::planner::{Needs, Planner};
use super::take::Take;
use crate::error::{Error, Result};
use crate::runtime::executor::{Sink, Spool};
use crate::weights::Config;
use h3run_plan::{Item, Op, Output, Program, Scope, Shared, Spooled, trace_shared};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct SharedProgram {
    pub program: Program,
    pub needs: Rc<Needs>,
    /// One take of each line, since a line's seeds all get the same results.
    takes: Vec<Take>,
}

impl SharedProgram {
    /// Also tells each take where its results will be. `None` if fewer than two takes would use them.
    pub fn trace(takes: &mut [Take], planner: &Planner) -> Option<Self> {
        takes.iter_mut().for_each(|take| take.shared = None);
        let mut sampling = Vec::from_iter(takes.iter_mut().filter(|take| take.scope() != Scope::Decode));
        if sampling.len() < 2 {
            return None;
        }
        let lines = Vec::from_iter(sampling.chunk_by_mut(|a, b| a.line == b.line));
        let takes = Vec::from_iter(lines.iter().map(|seeds| seeds[0].clone()));
        let requests = Vec::from_iter(takes.iter().map(|take| &take.request));
        for (index, seeds) in lines.into_iter().enumerate() {
            let shared = Some(Shared::of(&requests, index));
            seeds.iter_mut().for_each(|take| take.shared = shared);
        }
        let program = trace_shared(&planner.model, &requests, planner.target);
        Some(Self { needs: planner.needs_of_program(&program, requests[0]).into(), program, takes })
    }

    pub fn prompts(&self) -> Vec<Rc<[u32]>> {
        self.takes.iter().map(|take| take.token_ids.clone()).collect()
    }

    /// Makes the spool, and writes every take's inputs to it, so that only one take's are in memory at a time.
    pub fn spool_inputs(&self, config: &Config, stop: &AtomicBool) -> Result<Spool> {
        let spool = Spool::new(&self.takes[0].destinations.folder()?, &self.program)?;
        let mut wanted = vec![BTreeSet::new(); self.takes.len()];
        for op in self.program.ops() {
            if let Op::Restore(Spooled { take, item: Item::Input(input) }, ..) = *op {
                wanted[take as usize].insert(input);
            }
        }
        for ((index, take), wanted) in (0..).zip(&self.takes).zip(wanted) {
            if stop.load(Relaxed) {
                return Err(Error::interrupted());
            }
            let mut loaded = take.load_inputs(stop)?;
            for input in wanted {
                let table = loaded.remove(&input).unwrap_or_else(|| inputs::compute(input, config, &take.request));
                spool.write(Spooled { take: index, item: Item::Input(input) }, 0, &table)?;
            }
        }
        Ok(spool)
    }
}

/// The shared program's results all go to the spool.
pub struct NoOutputs;

impl Sink for NoOutputs {
    fn accept(&mut self, output: Output, _: &[u8]) -> Result {
        Err(Error::failed(format!("{output:?} has nowhere to go, which is a bug")))
    }
}
