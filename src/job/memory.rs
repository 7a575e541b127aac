//! One arena for all the programs of a job, which run in it one after another.

use super::kept::KeptWeights;
use super::planner::{Needs, Planner};
use super::planners::Planners;
use super::program::{ProgramKind, distinct};
use super::step::Step;
use crate::error::Result;
use h3run_plan::{ALIGNMENT_BYTES, Forecast, TimeCurve};
use std::rc::Rc;

#[derive(Clone)]
pub struct MemoryPlan {
    pub forecast: Forecast,
    /// The slots at the top of the arena. There are none unless the budget holds them all.
    pub kept: KeptWeights,
    needs: Vec<(Rc<Planner>, Rc<Needs>)>,
}

impl MemoryPlan {
    /// Plans the arena. It keeps weights if they fit, and the job samples more than once or `keeps_weights` is set.
    pub fn new(steps: &[Step], planners: &Planners, keeps_weights: bool) -> Result<Self> {
        let (mut needs, mut parts) = (Vec::new(), Vec::new());
        for (program, _) in distinct(steps.iter().filter_map(Step::program)) {
            needs.push((program.planner.clone(), program.needs()));
            if let ProgramKind::Part { scope, .. } = program.kind {
                program.planner.check_exchanges(&program.request, scope)?;
                parts.push(program);
            } else if keeps_weights && program.planner.model.variant.time_curve != TimeCurve::Embedded {
                // A pruned DiT's projections are small, and every job needs them. A full one's tables are cached.
                parts.push(program);
            }
        }
        let borrowed = Vec::from_iter(needs.iter().map(|(planner, needs)| (&**planner, &**needs)));
        let forecast = planners.each.first.share_arena(&borrowed)?;
        let without_kept = Self { forecast, kept: KeptWeights::default(), needs };
        if !keeps_weights && steps.iter().filter(|step| matches!(step, Step::Sample { .. })).count() < 2 {
            return Ok(without_kept);
        }

        let (kept, mut below_bytes) = (KeptWeights::for_programs(&parts), 0);
        for (planner, needs) in &without_kept.needs {
            below_bytes = planner.plan(needs)?.layout_bytes().max(below_bytes);
        }
        let forecast =
            Forecast { arena_bytes: below_bytes.next_multiple_of(ALIGNMENT_BYTES) + kept.bytes(), ..forecast };
        let fits = forecast.total_bytes() <= planners.budget().bytes;
        Ok(if fits { Self { forecast, kept, ..without_kept } } else { without_kept })
    }

    /// Settles for another arena than the planned one. A smaller one keeps no weights between programs.
    pub fn resize(&mut self, arena_bytes: u64) {
        if arena_bytes < self.forecast.arena_bytes {
            self.kept = KeptWeights::default();
        }
        self.forecast.arena_bytes = arena_bytes;
    }

    /// The part of the arena that a program has to itself, below the kept weights.
    pub fn program_bytes(&self) -> u64 {
        match self.kept.bytes() {
            0 => self.forecast.arena_bytes,
            kept_bytes => self.forecast.arena_bytes / ALIGNMENT_BYTES * ALIGNMENT_BYTES - kept_bytes,
        }
    }

    /// The least arena within which the job would run.
    pub fn smallest_arena_bytes(&self) -> u64 {
        self.needs.iter().map(|(planner, needs)| planner.smallest_arena_bytes(needs)).max().unwrap_or(0)
    }
}
