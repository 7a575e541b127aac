//! A run that makes no video, for the doctor's checks. It is planned and verified as any other is.

mod random;

pub use random::with_small_text_encoder;

use crate::engine::inputs::{self, Noise};
use crate::error::{Error, Result};
use crate::job::planner::{CUDA_BYTES, Planner};
use crate::memory::Budget;
use crate::runtime::cuda::{Compilation, Families, Gpu, Images};
use crate::runtime::executor::{Execution, Executor, Spool, Unobserved};
use crate::runtime::reader::{Files, Io};
use crate::weights::{Checkpoint, Config, Statistics};
use h3run_plan::{Bytes, Component, Model, Request, Residency, Schedule, Scope, Target};
use std::sync::atomic::AtomicBool;

#[derive(Clone, Copy)]
pub enum TrialWeights<'a> {
    Random(&'a Model),
    Stored { checkpoint: &'a Checkpoint, token_ids: &'a [u32] },
}

pub struct Trial<'a> {
    /// `None` for the CPU.
    pub gpu: Option<&'a Gpu>,
    pub cap: Option<Bytes>,
    pub weights: TrialWeights<'a>,
    pub request: &'a Request,
    pub target: Target,
    /// Whether the decoders run after the last pass.
    pub decodes: bool,
}

impl Trial<'_> {
    /// Gives `body` an execution and an executor for it. No layer is resident, so the arena is the least that a run
    /// would take, and every layer streams through the ring. It refuses what does not fit, as a run does.
    pub fn prepare<R>(&self, body: impl FnOnce(&Execution, &mut Executor) -> Result<R>) -> Result<R> {
        let Self { gpu, cap, weights, request, target, decodes } = *self;
        let (config, stop) = (weights.config(), AtomicBool::new(false));
        let planner = Planner::new(&config.model, target, Budget::available(gpu)?.capped(cap));
        let scope = Scope::Sample { first_pass: 0, decodes, shared: None };
        let plan = planner.plan(&planner.needs(request, scope))?;
        let program = planner.trace(request, scope);
        let (bound, _) = plan.bind(&program)?;
        let residency = Residency::streamed(&bound);
        let weights = match weights {
            TrialWeights::Random(_) => random::weights(&program, &residency),
            TrialWeights::Stored { checkpoint, token_ids } => {
                checkpoint.locate(&program.groups, &[token_ids], &stop)?
            }
        };
        // A trial has a pass or two, so its spool is small enough for a folder that may be in memory.
        let mut spool = Spool::new(&std::env::temp_dir())?;
        spool.make_room(&program)?;
        let mut given = random::pixels_and_sounds(&program);
        given.extend(Noise::draw(&config.model.transformer, request, 0).to_inputs());
        let execution = Execution {
            bound: &bound,
            residency: &residency,
            inputs: &inputs::complete(given, &program, &config, request),
            weights: &weights,
            source: &Files::open(&weights.files, Io::Direct)?,
            spool: &spool,
            link: None,
            observer: &Unobserved,
            stop: &stop,
        };
        Budget::confirm_available(gpu, residency.arena_bytes)?;
        let mut images = Images::default();
        if let Some(gpu) = gpu {
            let mut families = Families::for_gpu(gpu);
            families.add(&program);
            images = Compilation::start(gpu, families, CUDA_BYTES)?.finish()?;
        }
        body(&execution, &mut Executor::open(gpu, &images, residency.arena_bytes)?)
    }
}

impl TrialWeights<'_> {
    fn config(self) -> Config {
        match self {
            Self::Stored { checkpoint, .. } => checkpoint.config.clone(),
            Self::Random(model) => {
                let [video_statistics, audio_statistics] =
                    [Component::VideoVae, Component::AudioVae].map(Statistics::official);
                Config { model: model.clone(), video_statistics, audio_statistics }
            }
        }
    }
}

/// Every pass runs the same kernels, so one is enough to check or to time them.
pub fn with_one_pass(request: &Request) -> Result<Request> {
    Ok(Request { schedule: Schedule::even(1, [1.0; 2]).map_err(Error::failed)?, ..request.clone() })
}
