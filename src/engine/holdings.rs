//! What the engine owns from one job to the next: the GPU, the open checkpoints and the arena.

use super::arena::Arena;
use super::checkpoints::OpenCheckpoint;
use super::machine::Machine;
use crate::error::Result;
use crate::memory::Budget;
use crate::request::settings::DeviceChoice;
use crate::runtime::cuda::{Gpu, context};
use crate::weights::{Checkpoint, Purpose, WeightOptions};
use h3run_plan::Component;
use std::rc::Rc;

#[derive(Default)]
pub struct Holdings {
    pub arena: Option<Arena>,
    gpu: Option<Rc<Gpu>>,
    /// The open checkpoints, at most one for each DiT.
    checkpoints: Vec<(Opening, Rc<OpenCheckpoint>)>,
}

/// The arguments with which a checkpoint is opened.
#[derive(PartialEq)]
pub struct Opening {
    pub options: WeightOptions,
    pub dit: Component,
    pub needs_encoders: bool,
    pub purpose: Purpose,
}

impl Holdings {
    /// The device for a job. An engine stays with the first GPU that it finds.
    pub fn machine(&mut self, choice: DeviceChoice, local_rank: u32) -> Machine {
        if choice == DeviceChoice::Cpu {
            return Machine::Cpu;
        }
        match self.gpu.take().map_or_else(|| Gpu::find(local_rank).map(Rc::new), Ok) {
            Ok(gpu) => Machine::Gpu(self.gpu.insert(gpu).clone()),
            Err(reason) => Machine::NoGpu(reason),
        }
    }

    pub fn has_faulted(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| !context::is_usable(gpu))
    }

    /// Opens a checkpoint, unless an earlier job has opened the same one and its files are unchanged.
    pub fn checkpoint(&mut self, wanted: Opening) -> Result<Rc<OpenCheckpoint>> {
        let earlier = self.checkpoints.extract_if(.., |(opening, _)| opening.dit == wanted.dit).last();
        let checkpoint = match earlier {
            Some((opening, checkpoint)) if opening == wanted && checkpoint.is_current() => checkpoint,
            _ => OpenCheckpoint::new(Checkpoint::open(
                wanted.options.clone(),
                wanted.dit,
                wanted.needs_encoders,
                wanted.purpose,
            )?),
        };
        checkpoint.weights.announce();
        self.checkpoints.push((wanted, checkpoint.clone()));
        Ok(checkpoint)
    }

    /// The memory that a job may take. An arena that the engine holds counts as free, since the job would take it over.
    pub fn budget(&self, machine: &Machine) -> Result<Budget> {
        match &self.arena {
            Some(arena) if arena.is_on(machine) => Ok(arena.budget.clone()),
            _ => Budget::available(machine.gpu()),
        }
    }
}
