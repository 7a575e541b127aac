//! Chooses a plan for a request, forecasts all the memory that it will take, and refuses what does not fit.
//!
//! All of this works on outlines, which take milliseconds to make. Only [`Plan::bind`] needs a program's every op.

mod baked;
mod refusal;
#[cfg(test)]
mod tests;

use super::time_left::PlannedSeconds;
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::output;
use crate::runtime::{executor, reader};
use baked::BAKED;
use h3run_plan::{
    BakedFor, Bound, Bytes, CHUNK_FRAMES, Device, Forecast, Layout, Model, Outline, Program, Ranks, Request,
    RequestShape, Residency, Scope, TAIL_FRAMES, Target, bind, check_exchanges, outline, sketch, trace_part,
};
use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;

/// Room for the executable, thread stacks, what the tokenizer leaves behind, and one block of the spool.
const PROCESS_BYTES: u64 = 160 << 20;
/// Room for the CUDA context, the kernels and cuBLASLt. It has not been measured on a GPU.
pub const CUDA_BYTES: u64 = 512 << 20;
/// Room for NCCL's buffers and kernels on each rank. It has not been measured on a GPU.
pub const NCCL_BYTES: u64 = 512 << 20;

/// A baked plan is used only if its arena is at most this much above the least that the request could have. Beyond
/// that, the memory is worth more than the time that placing takes.
const BAKED_EXCESS_BYTES_MAX: u64 = 768 << 20;

/// Where a layout comes from.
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

/// What one program asks of memory, whatever the budget.
pub struct Needs {
    pub outline: Outline,
    /// A forecast with no arena.
    overhead: Forecast,
    request: Request,
    /// The program's scope. The program that several shots share has none.
    scope: Option<Scope>,
    /// A layout for this program alone. Placing is slow and a baked plan often serves, so it is made on demand.
    own_layout: OnceCell<Layout>,
    /// The estimate, once a run has asked for it.
    pub seconds: OnceCell<PlannedSeconds>,
}

impl Needs {
    fn own_layout(&self) -> &Layout {
        self.own_layout.get_or_init(|| self.outline.demand.place())
    }

    /// The program's forecast on a layout, with no resident layer.
    fn forecast_on(&self, layout: &Layout) -> Forecast {
        Forecast { arena_bytes: layout.arena_bytes(), ..self.overhead }
    }
}

pub struct Plan {
    layout: Layout,
    pub origin: Origin,
    /// The forecast, whose arena includes the resident layers.
    pub forecast: Forecast,
}

impl Plan {
    /// Verifies every op against the layout, and schedules the reads of the weights.
    pub fn bind<'p>(&self, program: &'p Program) -> Result<(Bound<'p>, Residency)> {
        let bound = self.verify(program)?;
        let residency = Residency::new(&bound, self.forecast.arena_bytes);
        Ok((bound, residency))
    }

    pub fn verify<'p>(&self, program: &'p Program) -> Result<Bound<'p>> {
        let unsound = |error| Error::failed("the planner made an unsound plan, which is a bug").caused_by(error);
        bind(program, &self.layout).map_err(unsound)
    }

    /// The arena without any resident layer.
    pub fn layout_bytes(&self) -> u64 {
        self.layout.arena_bytes()
    }
}

pub struct Planner {
    pub model: Model,
    pub target: Target,
    pub budget: Budget,
    /// The user's envelope, already placed.
    envelope: Option<(PathBuf, Layout)>,
    /// Whether the DiT has the real model's size, which is the one that baked layouts are for.
    is_full_size: bool,
    /// The host memory for decoding the most demanding of the command's pictures and clips.
    loading_bytes: u64,
    /// The needs that have been worked out, by shape, tokens and scope.
    known: RefCell<HashMap<(RequestShape, u32, Scope), Rc<Needs>>>,
    alone: OnceCell<Box<Self>>,
}

impl Planner {
    pub fn new(model: &Model, target: Target, budget: Budget) -> Self {
        let is_full_size = model.transformer == Model::official().transformer;
        Self {
            model: model.clone(),
            target,
            budget,
            envelope: None,
            is_full_size,
            loading_bytes: 0,
            known: RefCell::default(),
            alone: OnceCell::new(),
        }
    }

    pub fn with_envelope(self, envelope: Option<(PathBuf, Layout)>) -> Self {
        Self { envelope, ..self }
    }

    pub fn with_loading_bytes(self, loading_bytes: u64) -> Self {
        Self { loading_bytes, ..self }
    }

    /// Copies this planner for another rank or another budget.
    pub fn changed(&self, ranks: Ranks, budget: &Budget) -> Self {
        Self::new(&self.model, Target { ranks, ..self.target }, budget.clone())
            .with_envelope(self.envelope.clone())
            .with_loading_bytes(self.loading_bytes)
    }

    /// The planner of one rank that does all the work. Fingerprints come from it, so that saved state does not depend
    /// on the number of ranks.
    pub fn alone(&self) -> &Self {
        if self.target.ranks == Ranks::ONE {
            self
        } else {
            self.alone.get_or_init(|| self.changed(Ranks::ONE, &self.budget).into())
        }
    }

    /// Verifies that this program fits together with those of the other ranks.
    pub fn check_exchanges(&self, request: &Request, scope: Scope) -> Result {
        if self.target.ranks == Ranks::ONE || !scope.has_followers(&self.model.variant) {
            return Ok(());
        }
        let of_rank = |ranks| sketch(&self.model, request, Target { ranks, ..self.target }, scope).0;
        check_exchanges(&Vec::from_iter(self.target.ranks.all().map(of_rank)))
            .map_err(|error| Error::failed("the ranks' programs do not fit together, which is a bug").caused_by(error))
    }

    pub fn trace(&self, request: &Request, scope: Scope) -> Program {
        trace_part(&self.model, request, self.target, scope)
    }

    /// The needs of [`Self::trace`]'s program. They are worked out only once for each shape.
    pub fn needs(&self, request: &Request, mut scope: Scope) -> Rc<Needs> {
        // Which part of the spool a take reads makes no difference to its memory.
        if let Scope::Sample { shared: Some(shared), .. } = &mut scope {
            *shared = Default::default();
        }
        let mut known = self.known.borrow_mut();
        let needs = known.entry((request.shape(), request.tokens, scope)).or_insert_with(|| {
            self.needs_of(outline(&self.model, request, self.target, scope), request, Some(scope)).into()
        });
        needs.clone()
    }

    /// The needs of the program that several shots share. `request` is the first of those that it serves.
    pub fn needs_of_program(&self, program: &Program, request: &Request) -> Needs {
        self.needs_of(Outline::of(program), request, None)
    }

    fn needs_of(&self, outline: Outline, request: &Request, scope: Option<Scope>) -> Needs {
        let device_bytes = if self.target.device == Device::Cuda { CUDA_BYTES } else { 0 };
        let device_bytes = device_bytes + if self.target.ranks.count > 1 { NCCL_BYTES } else { 0 };
        let output_bytes = executor::OUTBOX_BYTES + output::host_bytes(&self.model, request);
        let overhead = Forecast {
            arena_bytes: 0,
            staging_bytes: (reader::THREADS * reader::THREAD_STAGING_BYTES) as u64,
            allowance_bytes: PROCESS_BYTES + device_bytes + outline.host_bytes + output_bytes + self.loading_bytes,
        };
        Needs {
            outline,
            overhead,
            request: request.clone(),
            scope,
            own_layout: OnceCell::new(),
            seconds: OnceCell::new(),
        }
    }

    /// Chooses a layout, and spends what the budget has to spare on resident layers.
    pub fn plan(&self, needs: &Needs) -> Result<Plan> {
        self.plan_for(needs, &self.budget)
    }

    /// Plans a program in an arena whose size is already settled.
    pub fn plan_within(&self, needs: &Needs, arena_bytes: u64) -> Result<Plan> {
        self.plan_for(needs, &Budget::given(Bytes(arena_bytes + needs.overhead.total_bytes())))
    }

    fn plan_for(&self, needs: &Needs, budget: &Budget) -> Result<Plan> {
        let (layout, origin) = self.choose_layout(needs, budget)?;
        if needs.forecast_on(layout).total_bytes() > budget.bytes {
            let advice = self.advice(needs, budget);
            return Err(refusal::too_large(layout.largest_stage().id, needs.forecast_on(layout), budget, &advice));
        }
        let arena_bytes = needs.outline.arena_bytes(layout, budget.bytes - needs.overhead.total_bytes());
        Ok(Plan { layout: layout.clone(), origin, forecast: Forecast { arena_bytes, ..needs.overhead } })
    }

    /// What else would help a request that is too large for the budget.
    fn advice(&self, needs: &Needs, budget: &Budget) -> String {
        let request @ Request { width, height, .. } = &needs.request;
        if self.envelope_for(needs).is_some() {
            return " Without --plan, the request may need less.".into();
        }
        if !matches!(needs.scope, Some(Scope::Sample { .. })) {
            return String::new();
        }
        let lengths = Vec::from_iter((1..request.frame_chunks()).map(|chunks| chunks * CHUNK_FRAMES + TAIL_FRAMES));
        let fitting = lengths.partition_point(|&frames| {
            let needs = self.needs(&Request { frames, ..request.clone() }, Scope::WHOLE);
            needs.forecast_on(needs.own_layout()).total_bytes() <= budget.bytes
        });
        match lengths[..fitting].last() {
            Some(frames) => format!(" The longest clip that fits at {width}x{height} is --num-frames {frames}."),
            None => format!(" No clip fits at {width}x{height}, however short."),
        }
    }

    /// Chooses the user's envelope, or else a baked layout that fits and wastes little, or else places a new one.
    fn choose_layout<'a>(&'a self, needs: &'a Needs, budget: &Budget) -> Result<(&'a Layout, Origin)> {
        let demand = &needs.outline.demand;
        if let Some((path, layout)) = self.envelope_for(needs) {
            demand.fits(layout).map_err(|misfit| refusal::outside_envelope(path, &needs.request, &misfit))?;
            return Ok((layout, Origin::Envelope(path.clone())));
        }
        let arena_bytes_max = demand.lower_bound_bytes() + BAKED_EXCESS_BYTES_MAX;
        let mut affordable = Vec::from_iter(BAKED.iter().filter(|baked| {
            self.is_full_size
                && baked.device == self.target.device
                && needs.forecast_on(&baked.layout).total_bytes() <= budget.bytes
                && baked.layout.arena_bytes() <= arena_bytes_max
        }));
        // Prefer one that was baked for these weights and options, since its name will not puzzle the user.
        let weights = BakedFor::nearest_to(&self.model.variant);
        affordable.sort_by_cached_key(|baked| {
            (baked.weights != weights, baked.preset.target() != self.target, baked.layout.arena_bytes())
        });
        let baked = affordable.into_iter().find(|baked| demand.fits(&baked.layout).is_ok());
        Ok(baked
            .map_or_else(|| (needs.own_layout(), Origin::Request), |baked| (&baked.layout, Origin::Baked(baked.name))))
    }

    /// The user's envelope, for a program that samples. It has no places for the buffers of any other.
    fn envelope_for(&self, needs: &Needs) -> Option<&(PathBuf, Layout)> {
        if let Some(Scope::Sample { .. }) = needs.scope { self.envelope.as_ref() } else { None }
    }

    /// One forecast for programs that run one after another in the same arena. Each comes with its own DiT's planner.
    pub fn share_arena(&self, all: &[(&Self, &Needs)]) -> Result<Forecast> {
        let plans = all.iter().map(|(planner, needs)| planner.plan(needs).map(|plan| plan.forecast));
        let plans = plans.collect::<Result<Vec<_>>>()?;
        let most = |figure: fn(&Forecast) -> u64| plans.iter().map(figure).max().unwrap_or(0);
        let wanted = Forecast {
            arena_bytes: most(|plan| plan.arena_bytes),
            staging_bytes: most(|plan| plan.staging_bytes),
            allowance_bytes: most(|plan| plan.allowance_bytes),
        };
        if wanted.total_bytes() <= self.budget.bytes {
            return Ok(wanted);
        }
        // One program wants the largest arena and another the largest allowance, and the budget does not cover both.
        let arena_bytes = self.budget.bytes - wanted.overhead_bytes();
        if all.iter().all(|(planner, needs)| planner.plan_within(needs, arena_bytes).is_ok()) {
            return Ok(Forecast { arena_bytes, ..wanted });
        }
        let smallest_bytes = all.iter().map(|(planner, needs)| planner.smallest_arena_bytes(needs)).max().unwrap_or(0);
        Err(refusal::too_large_together(smallest_bytes + wanted.overhead_bytes(), &self.budget))
    }

    /// The arena of the program's smallest plan, with no resident layer. A baked plan may need more.
    pub fn smallest_arena_bytes(&self, needs: &Needs) -> u64 {
        self.envelope_for(needs).map_or_else(|| needs.own_layout(), |(_, layout)| layout).arena_bytes()
    }
}
