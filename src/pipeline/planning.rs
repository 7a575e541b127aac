//! Step two: finds one arena for all the programs of a command, or refuses the command. No weight is fetched for it.

use super::estimate::Rates;
use super::memory::system::HostMemory;
use super::memory::{Budget, Claim};
use super::planner::{CUDA_BYTES, Needs, Plan, Planner};
use super::preview;
use super::problems::Problems;
use super::resolve::{Pipeline, one_of_each_kind};
use super::shared::SharedPrograms;
use super::shot::Shot;
use super::take::Take;
use super::time_left::PlannedSeconds;
use crate::error::{Error, Result};
use crate::runtime::cuda::{Compilation, Families, Gpu};
use h3run_plan::{Forecast, Numerics, Program, Ranks, Request, Scope, kept_share, sketch};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

pub struct Planned {
    /// For all the programs, which run one after another in the same arena.
    pub forecast: Forecast,
    pub shared: SharedPrograms,
    /// Those of every program.
    pub(super) needs: Vec<Rc<Needs>>,
    pub(super) claim: Option<Claim>,
    /// On a GPU, it starts with the claim, and goes on while weights are fetched and inputs are read.
    pub(super) compilation: Option<Compilation>,
}

impl Pipeline {
    pub fn plan(&mut self) -> Result<Planned> {
        let (shared, mut seen) = (SharedPrograms::trace(&mut self.takes, &self.dits), HashSet::new());
        let mut needs = Vec::new();
        for (request, scope) in self.takes.iter().flat_map(|take| self.programs_of(take)) {
            let own = self.needs(&request, scope);
            if seen.insert(Rc::as_ptr(&own)) {
                self.planner_of(&own).check_exchanges(&request, scope)?;
                needs.push(own);
            }
        }
        needs.extend(shared.programs.iter().map(|traced| traced.needs.clone()));
        let mut forecast = self.share_arena(&needs)?;
        if let Some(take) =
            self.takes.first().filter(|_| self.has_previews() && !self.model().variant.has_light_preview)
        {
            let (request, scope) = preview::program_for(take.canvas);
            needs.push(self.needs(&request, scope));
            match self.share_arena(&needs) {
                Ok(with_previews) => forecast = with_previews,
                Err(error) if self.options.preview.is_some() => return Err(error.at("--preview")),
                // Nobody asked for the terminal's previews, so they give way.
                Err(_) => (_, self.options.shows_previews) = (needs.pop(), false),
            }
        }
        Ok(Planned { forecast, shared, needs, claim: None, compilation: None })
    }

    /// Plans again if there are now fewer than `count` takes, or if any has been begun. The claim on memory stays.
    pub(super) fn plan_what_is_left(&mut self, mut planned: Planned, count: usize) -> Result<Planned> {
        if self.takes.len() == count && self.shots().all(|shot| shot.first_pass == 0) {
            return Ok(planned);
        }
        let (claim, compilation) = (planned.claim.take(), planned.compilation.take());
        drop(planned);
        Ok(Planned { claim, compilation, ..self.plan()? })
    }

    /// Those of a take's programs that this rank runs.
    pub fn programs_of<'a>(&'a self, take: &'a Take) -> impl Iterator<Item = (Request, Scope)> + 'a {
        let (is_leader, model) = (self.ranks().is_leader(), self.model());
        take.programs(model).filter(move |(_, scope)| is_leader || scope.has_followers(&model.variant))
    }

    pub fn ranks(&self) -> Ranks {
        self.dits[0].planner.target.ranks
    }

    /// For `plan`: everything is planned for this rank from now on.
    pub fn become_rank(&mut self, ranks: Ranks) {
        self.dits.iter_mut().for_each(|dit| dit.planner = dit.planner.for_rank(ranks));
    }

    fn share_arena(&self, all: &[Rc<Needs>]) -> Result<Forecast> {
        self.dits[0].planner.share_arena(&Vec::from_iter(all.iter().map(|needs| (self.planner_of(needs), &**needs))))
    }

    pub(super) fn has_previews(&self) -> bool {
        self.ranks().is_leader() && (self.options.shows_previews || self.options.preview.is_some())
    }

    /// Finds the shots that do not fit even alone. The others of each shape are then all planned for the most tokens
    /// that any of them has, and so share one plan.
    pub(super) fn check_memory(&mut self, problems: &mut Problems) -> Result {
        let mut takes = std::mem::take(&mut self.takes);
        let mut counts = HashMap::<_, BTreeSet<u32>>::new();
        for shot in takes.iter().flat_map(|take| &take.shots) {
            counts.entry(shot.request.shape()).or_default().insert(shot.request.tokens);
        }
        let mut limits = HashMap::new();
        let result = problems.sift(&mut takes, |take| {
            let scope = take.whole_scope();
            take.shots.iter_mut().try_for_each(|shot| {
                let (shape, request) = (shot.request.shape(), &shot.request);
                let limit =
                    limits.entry(shape.clone()).or_insert_with(|| self.token_limit(request, scope, &counts[&shape]));
                shot.tokens_max = limit.0;
                limit.1.clone().filter(|_| shot.request.tokens > shot.tokens_max).map_or(Ok(()), |e| Err(shot.blame(e)))
            })
        });
        self.takes = takes;
        result
    }

    /// The largest of `counts` with which the request fits, or 0. If that is not the last, also says why.
    fn token_limit(&self, request: &Request, scope: Scope, counts: &BTreeSet<u32>) -> (u32, Option<Error>) {
        let refusal = |tokens: u32| {
            let needs = self.needs(&Request { tokens, ..request.clone() }, scope);
            self.planner_of(&needs).plan(&needs).err()
        };
        let (counts, most) = (Vec::from_iter(counts.iter().copied()), counts.last().copied().unwrap_or(0));
        let Some(error) = refusal(most) else { return (most, None) };
        let others = &counts[..counts.len() - 1];
        let fitting = if others.is_empty() || refusal(others[0]).is_some() {
            0
        } else {
            others.partition_point(|&tokens| refusal(tokens).is_none())
        };
        (others[..fitting].last().copied().unwrap_or(0), Some(error))
    }

    /// Of all that is left to run of a take.
    pub(super) fn planned_seconds(&self, take: &Take) -> PlannedSeconds {
        let each = Vec::from_iter(self.programs_of(take).map(|(request, scope)| {
            let (planner, needs) = (&self.dit(&request).planner, self.needs(&request, scope));
            let seconds = needs.seconds.get_or_init(|| {
                let (program, copies) = sketch(&planner.model, &request, planner.target, scope);
                self.seconds_of(&program, &copies, &request)
            });
            seconds.clone()
        }));
        PlannedSeconds::sum(&each)
    }

    pub(super) fn seconds_of(&self, program: &Program, copies: &[u64], request: &Request) -> PlannedSeconds {
        let (planner, rates) = (&self.dit(request).planner, self.machine.gpu().and_then(Rates::measured_on));
        let share = kept_share(&planner.model.variant, planner.target, request);
        PlannedSeconds::of(program, copies, &rates.unwrap_or_default(), share)
    }

    /// The same, and then claims the memory, so that a run which starts later leaves it alone.
    pub fn plan_and_claim(&mut self) -> Result<Planned> {
        let mut planned = self.plan()?;
        self.signals.stop_cleanly_from_now();
        let (claim, budget) = Budget::claim(self.machine.gpu(), planned.forecast.total_bytes(), None)?;
        if !budget.still_has(planned.forecast.total_bytes()) {
            // A run that started at the same moment has made its claim first.
            let budget = budget.capped(self.options.memory);
            self.dits.iter_mut().for_each(|dit| dit.planner.budget = budget.clone());
            planned = self.plan()?;
        }
        let compilation = self.machine.gpu().map(|gpu| self.start_compiling(gpu, &planned)).transpose()?;
        Ok(Planned { claim: Some(claim), compilation, ..planned })
    }

    /// The compilers use the memory that the arena and the context will take afterwards.
    fn start_compiling(&self, gpu: &Gpu, planned: &Planned) -> Result<Compilation> {
        let mut families = Families::for_gpu(gpu);
        for traced in &planned.shared.programs {
            families.add(&traced.program);
        }
        for needs in &planned.needs {
            if let Some(scope) = needs.scope {
                let planner = self.planner_of(needs);
                families.add(&sketch(&planner.model, &needs.request, planner.target, scope).0);
            }
        }
        // On a GPU with memory of its own, the arena says nothing about the host's.
        let host_bytes = HostMemory::for_this_process()?.available_bytes / 2;
        Compilation::start(gpu, families, (planned.forecast.arena_bytes + CUDA_BYTES).min(host_bytes))
    }

    pub fn needs(&self, request: &Request, scope: Scope) -> Rc<Needs> {
        self.dit(request).planner.needs(request, scope)
    }

    pub fn planner_of(&self, needs: &Needs) -> &Planner {
        &self.dit(&needs.request).planner
    }

    /// The plan that a shot would have if it were made alone and from the start.
    pub fn plan_alone(&self, take: &Take, shot: &Shot) -> Result<Plan> {
        let needs = self.needs(&shot.worst_case(), take.whole_scope());
        self.planner_of(&needs).plan(&needs).map_err(|error| shot.blame(error))
    }

    pub fn numerics(&self, shot: &Shot) -> Numerics {
        let planner = self.dit(&shot.request).planner.alone();
        let needs = planner.needs(&shot.worst_case(), Scope::WHOLE);
        let mut numerics = Numerics::new(&planner.model.variant, planner.target, &shot.request, &needs.outline);
        if let Some(encoding) = shot.encoding() {
            numerics.add_encoding(&planner.model.variant, planner.target, &encoding);
        }
        numerics
    }

    /// The least arena within which all of these would run.
    pub(super) fn smallest_arena_bytes(&self, all: &[Rc<Needs>]) -> u64 {
        all.iter().map(|needs| self.planner_of(needs).smallest_arena_bytes(needs)).max().unwrap_or(0)
    }

    /// The least `--memory` within which the whole command would run.
    pub fn smallest_budget_bytes(&self, planned: &Planned) -> u64 {
        self.smallest_arena_bytes(&planned.needs) + planned.forecast.overhead_bytes()
    }

    /// For `plan`: makes the checks that a run makes between planning and allocating, as far as that needs no download.
    pub fn rehearse(&self, planned: &Planned) -> Result {
        for shot in one_of_each_kind(&self.takes) {
            let dit = self.dit(&shot.request);
            dit.checkpoint
                .check_at_hand(&shot.groups(&dit.planner.model, dit.planner.alone().target), &[&shot.token_ids])?;
        }
        for traced in &planned.shared.programs {
            let plan = self.planner_of(&traced.needs).plan_within(&traced.needs, planned.forecast.arena_bytes)?;
            plan.bind(&traced.program)?;
        }
        Ok(())
    }
}
