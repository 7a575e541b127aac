//! Chooses a plan for a request, forecasts all the memory that it will take, and refuses what does not fit.

mod baked;
#[cfg(test)]
mod tests;

pub use super::memory::{Budget, Claim, Watchdog};
use super::output;
use crate::error::{Error, Result};
use crate::runtime::{executor, reader};
use baked::{BAKED, Baked};
use h3run_plan::{
    BakedFor, BindError, Bound, Bytes, CHUNK_FRAMES, DType, Demand, Device, Layout, Model, Program, Request, Residency,
    TAIL_FRAMES, Target, bind, trace,
};
use std::fmt;
use std::path::{Path, PathBuf};

/// The program, its threads' stacks, what the tokenizer leaves behind, and the block on its way to or from the spool.
const PROCESS_BYTES: u64 = 160 << 20;
/// The context, the kernels and cuBLASLt. It has not been measured on a GPU.
pub const CUDA_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Baked(&'static str),
    Envelope(PathBuf),
    Request,
}

impl Origin {
    pub fn planned_at(&self) -> &'static str {
        if matches!(self, Self::Baked(_)) { "build" } else { "start" }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Baked(name) => write!(f, "{name}, baked at build time"),
            Self::Envelope(path) => write!(f, "{}, placed at start", path.display()),
            Self::Request => write!(f, "placed at start, for this request alone"),
        }
    }
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Forecast {
    pub arena_bytes: u64,
    pub staging_bytes: u64,
    /// For what cannot be placed in the arena: the process, the ops, the encoders and the CUDA context.
    pub allowance_bytes: u64,
}

impl Forecast {
    pub fn total_bytes(self) -> u64 {
        self.arena_bytes + self.staging_bytes + self.allowance_bytes
    }
}

impl fmt::Display for Forecast {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [arena, staging, allowance] = [self.arena_bytes, self.staging_bytes, self.allowance_bytes].map(Bytes);
        write!(f, "{} = arena {arena} + staging {staging} + allowance {allowance}", Bytes(self.total_bytes()))
    }
}

pub struct Plan<'a> {
    pub bound: Bound<'a>,
    pub origin: Origin,
    pub residency: Residency,
    pub forecast: Forecast,
}

/// What a plan asks of an arena that it shares with others.
pub struct Needs {
    forecast: Forecast,
    arena_min_bytes: u64,
    origin: Origin,
}

impl Plan<'_> {
    pub fn needs(&self) -> Needs {
        Needs {
            forecast: self.forecast,
            arena_min_bytes: self.bound.layout().arena_bytes(),
            origin: self.origin.clone(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub model: &'a Model,
    pub target: Target,
    pub budget: &'a Budget,
    /// The user's envelope, already placed.
    pub envelope: Option<(&'a Path, &'a Layout)>,
}

impl Planner<'_> {
    pub fn trace(&self, request: &Request) -> Program {
        trace(self.model, request, self.target)
    }

    /// The user's plan; or the smallest baked plan that serves and fits; or a plan for this request alone.
    pub fn plan<'p>(&self, program: &'p Program, request: &Request) -> Result<Plan<'p>> {
        let overhead = self.overhead(program, request);
        let forecast_for = |layout: &Layout| Forecast { arena_bytes: layout.arena_bytes(), ..overhead };
        let fits = |layout: &Layout| forecast_for(layout).total_bytes() <= self.budget.bytes;
        let (bound, origin) = if let Some((path, layout)) = self.envelope {
            (bind(program, layout).map_err(|error| outside(path, request, &error))?, Origin::Envelope(path.into()))
        } else if let Some(baked) = self.bind_baked(program, fits) {
            baked
        } else {
            let unsound = |error| Error::failed(format!("the planner made an unsound plan, which is a bug: {error}"));
            (bind(program, &Demand::of(program).place()).map_err(unsound)?, Origin::Request)
        };

        let floor = forecast_for(bound.layout());
        let spare_bytes = self.budget.bytes.checked_sub(floor.total_bytes());
        let spare_bytes = spare_bytes.ok_or_else(|| self.refusal(request, bound.layout(), floor))?;
        let residency = Residency::new(&bound, floor.arena_bytes + spare_bytes);
        Ok(Plan { forecast: Forecast { arena_bytes: residency.arena_bytes, ..floor }, bound, origin, residency })
    }

    /// The same, for an arena that [`Self::share_arena`] has sized.
    pub fn plan_within<'p>(&self, program: &'p Program, request: &Request, arena_bytes: u64) -> Result<Plan<'p>> {
        let budget = Budget::given(Bytes(arena_bytes + self.overhead(program, request).total_bytes()));
        Planner { budget: &budget, ..*self }.plan(program, request)
    }

    /// One forecast for several plans that run one after another, and the origin of the first.
    pub fn share_arena(&self, all: &[Needs]) -> Result<(Forecast, Origin)> {
        let most = |figure: fn(&Needs) -> u64| all.iter().map(figure).max().unwrap_or(0);
        let (staging_bytes, allowance_bytes) =
            (most(|needs| needs.forecast.staging_bytes), most(|needs| needs.forecast.allowance_bytes));
        let floor = Forecast { arena_bytes: most(|needs| needs.arena_min_bytes), staging_bytes, allowance_bytes };
        let Some(spare_bytes) = self.budget.bytes.checked_sub(floor.total_bytes()) else {
            let (needed, budget) = (Bytes(floor.total_bytes()).rounded_up(), self.budget);
            return Err(Error::does_not_fit(format!(
                "not enough memory: these takes need {needed} together, and there is {budget}; raise --memory, \
                 or split the batch"
            )));
        };
        let arena_bytes = most(|needs| needs.forecast.arena_bytes).min(floor.arena_bytes + spare_bytes);
        Ok((Forecast { arena_bytes, ..floor }, all.first().map_or(Origin::Request, |needs| needs.origin.clone())))
    }

    /// The arena of the program's smallest plan, with no resident layer. A baked plan may need more.
    pub fn smallest_arena_bytes(&self, program: &Program) -> u64 {
        self.envelope.map_or_else(|| Demand::of(program).place().arena_bytes(), |(_, layout)| layout.arena_bytes())
    }

    fn bind_baked<'p>(&self, program: &'p Program, fits: impl Fn(&Layout) -> bool) -> Option<(Bound<'p>, Origin)> {
        let weights =
            [BakedFor::Official, BakedFor::Comfy].into_iter().find(|weights| weights.model() == *self.model)?;
        let serves = |baked: &&Baked| (baked.weights, baked.device) == (weights, self.target.device);
        let mut candidates = Vec::from_iter(BAKED.iter().filter(serves).filter(|baked| fits(&baked.layout)));
        candidates.sort_by_key(|baked| baked.layout.arena_bytes());
        candidates.into_iter().find_map(|baked| Some((bind(program, &baked.layout).ok()?, Origin::Baked(baked.name))))
    }

    /// Everything but the arena.
    fn overhead(&self, program: &Program, request: &Request) -> Forecast {
        let device_bytes = if self.target.device == Device::Cuda { CUDA_BYTES } else { 0 };
        let output_bytes = executor::OUTBOX_BYTES + output::host_bytes(self.model, request);
        // A scale that a file has once for a whole matrix is held for each row.
        let scales =
            program.groups.iter().flat_map(|group| &group.parts).filter(|part| part.name.contains(".weight_scale"));
        let scale_bytes: u64 = scales.filter(|part| part.dtype == DType::F32).map(|part| 4 * part.elements).sum();
        Forecast {
            arena_bytes: 0,
            staging_bytes: (reader::THREADS * reader::THREAD_STAGING_BYTES) as u64,
            allowance_bytes: PROCESS_BYTES + device_bytes + program.host_bytes() + scale_bytes + output_bytes,
        }
    }

    fn refusal(&self, request: &Request, layout: &Layout, floor: Forecast) -> Error {
        let (stage, needed) = (layout.largest_stage().id, Bytes(floor.total_bytes()).rounded_up());
        let mut message = format!(
            "not enough memory: the {stage} stage needs {needed} in all ({} of arena, {} of staging and allowance), \
             and there is {}.\nThe smallest budget that works is --memory {}.",
            Bytes(floor.arena_bytes),
            Bytes(floor.staging_bytes + floor.allowance_bytes),
            self.budget,
            needed.to_string().replace(' ', ""),
        );
        let Request { width, height, .. } = request;
        message += &match self.envelope.is_none().then(|| self.longest_clip(request)) {
            None => " Without --plan, the request may need less.".into(),
            Some(Some(frames)) => format!(" The longest clip that fits at {width}x{height} is --num-frames {frames}."),
            Some(None) => format!(" No clip fits at {width}x{height}, however short."),
        };
        Error::does_not_fit(message)
    }

    fn longest_clip(&self, request: &Request) -> Option<u32> {
        let lengths = Vec::from_iter((1..request.frame_chunks()).map(|chunks| chunks * CHUNK_FRAMES + TAIL_FRAMES));
        let fitting = lengths.partition_point(|&frames| {
            let shorter = Request { frames, ..request.clone() };
            let program = self.trace(&shorter);
            Demand::of(&program).place().arena_bytes() + self.overhead(&program, &shorter).total_bytes()
                <= self.budget.bytes
        });
        lengths[..fitting].last().copied()
    }
}

fn outside(envelope: &Path, request: &Request, error: &BindError) -> Error {
    let Request { width, height, frames, tokens, schedule, .. } = request;
    Error::does_not_fit(format!(
        "--plan {}: {width}x{height} with {frames} frames, {tokens} tokens and {} steps is outside this envelope \
         ({error}); widen the envelope, or leave --plan out",
        envelope.display(),
        schedule.passes() + 1
    ))
}
