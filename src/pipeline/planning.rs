//! Step two: finds one arena for all the programs of a command, or refuses the command. No weight is fetched for it.

use super::memory::{Budget, Claim};
use super::planner::{Needs, Plan};
use super::resolve::{Pipeline, one_of_each_kind};
use super::shared::SharedProgram;
use super::take::Take;
use crate::error::Result;
use crate::runtime::inputs::Inputs;
use h3run_plan::{Forecast, Numerics, groups_of};
use std::collections::BTreeSet;
use std::rc::Rc;

pub struct Planned {
    /// The plan that the first take would have if it were made alone and from the start.
    pub first_take: Plan,
    /// For all the programs, which run one after another in the same arena.
    pub forecast: Forecast,
    pub(super) shared: Option<SharedProgram>,
    /// Those of every program.
    pub(super) needs: Vec<Rc<Needs>>,
    pub(super) claim: Option<Claim>,
}

impl Pipeline {
    pub fn plan(&mut self) -> Result<Planned> {
        // Only the take with the longest prompt of its shape is tried, and so a refusal names the right line.
        for take in self.takes.iter().filter(|take| take.request.tokens == take.tokens_max) {
            self.plan_alone(take)?;
        }
        let shared = SharedProgram::trace(&mut self.takes, &self.planner);
        let own = self.takes.iter().map(|take| self.planner.needs(&take.worst_case(), take.scope()));
        let mut needs = Vec::from_iter(own.chain(shared.iter().map(|shared| shared.needs.clone())));
        needs.dedup_by(|a, b| Rc::ptr_eq(a, b));

        let (first, planner) = (&self.takes[0], &self.planner);
        let whole = planner.needs(&first.worst_case(), first.whole_scope());
        Ok(Planned {
            first_take: planner.plan(&whole)?,
            forecast: planner.share_arena(&needs)?,
            shared,
            needs,
            claim: None,
        })
    }

    /// The same, and then claims the memory, so that a run which starts later leaves it alone.
    pub fn plan_and_claim(&mut self) -> Result<Planned> {
        let mut planned = self.plan()?;
        self.signals.stop_cleanly_from_now();
        let (claim, budget) = Budget::claim(self.machine.gpu(), planned.forecast.total_bytes(), None)?;
        if !budget.still_has(planned.forecast.total_bytes()) {
            // A run that started at the same moment has made its claim first.
            self.planner.budget = budget.capped(self.options.memory);
            planned = self.plan()?;
        }
        Ok(Planned { claim: Some(claim), ..planned })
    }

    /// The plan that a take would have if it were made alone and from the start.
    pub fn plan_alone(&self, take: &Take) -> Result<Plan> {
        let needs = self.planner.needs(&take.worst_case(), take.whole_scope());
        self.planner.plan(&needs).map_err(|error| take.blame(error))
    }

    pub fn numerics(&self, take: &Take) -> Numerics {
        let needs = self.planner.needs(&take.worst_case(), take.whole_scope());
        Numerics::new(&self.planner.model.variant, self.planner.target, &take.request, &needs.outline)
    }

    /// The least `--memory` within which the whole command would run.
    pub fn smallest_budget_bytes(&self, planned: &Planned) -> u64 {
        let arenas_bytes = planned.needs.iter().map(|needs| self.planner.smallest_arena_bytes(needs));
        arenas_bytes.max().unwrap_or(0) + planned.forecast.overhead_bytes()
    }

    /// For `plan`: makes the checks that a run makes between planning and allocating, as far as that needs no download.
    pub fn rehearse(&self, planned: &Planned) -> Result {
        if self.checkpoint.has_weights_at_hand() {
            for take in one_of_each_kind(&self.takes) {
                let groups = groups_of(&self.planner.model, &take.request, self.planner.target, take.whole_scope());
                self.locate(&groups, std::slice::from_ref(&take.token_ids))?;
            }
        }
        let mut decoded = BTreeSet::new();
        for take in &self.takes {
            for file in take.files.iter().filter(|file| decoded.insert(&file.path)) {
                file.load(0, &mut Inputs::new(), &self.signals.stop).map_err(|error| take.blame(error))?;
            }
        }
        if let Some(SharedProgram { program, needs, .. }) = &planned.shared {
            self.planner.plan_within(needs, planned.forecast.arena_bytes)?.bind(program)?;
        }
        Ok(())
    }
}
