//! The planners of a command, and the programs that they give.

use super::per_dit::PerDit;
use super::planner::Planner;
use super::program::{ProgramKind, ProgramSpec};
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::request::Shot;
use h3run_plan::{Model, Numerics, Phase, Ranks, Request, RequestShape, Scope};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

#[derive(Clone)]
pub struct Planners {
    pub each: PerDit<Rc<Planner>>,
    pub token_limits: TokenLimits,
}

/// For each shape of shot, the longest of the command's prompts that fits the budget, and the error for any longer one.
/// All the shots of a shape are planned for that many tokens, and so share one plan.
#[derive(Clone, Default)]
pub struct TokenLimits(HashMap<RequestShape, (u32, Option<Error>)>);

impl Planners {
    pub fn of(&self, request: &Request) -> &Rc<Planner> {
        self.each.of(request.transformer())
    }

    /// The first DiT's model, for uses that do not depend on the DiT.
    pub fn model(&self) -> &Model {
        &self.each.first.model
    }

    pub fn ranks(&self) -> Ranks {
        self.each.first.target.ranks
    }

    pub fn budget(&self) -> &Budget {
        &self.each.first.budget
    }

    /// Copies the planners for another rank or another budget.
    pub fn changed(&self, ranks: Ranks, budget: &Budget) -> Result<Self> {
        let each = self.each.try_map(|planner| Ok(planner.changed(ranks, budget).into()))?;
        Ok(Self { each, token_limits: self.token_limits.clone() })
    }

    /// A program that reads no prompt.
    pub fn program(&self, request: Request, scope: Scope) -> ProgramSpec {
        let (planner, kind) = (self.of(&request).clone(), ProgramKind::Part { scope, tokens_max: request.tokens });
        ProgramSpec { planner, request, prompts: Vec::new(), kind }
    }

    /// The program of one phase of a shot, whose prompt waits in the spool.
    pub fn sampling(&self, shot: &Shot, phase: Phase, scope: Scope) -> ProgramSpec {
        ProgramSpec {
            planner: self.of(&shot.request).clone(),
            request: shot.in_phase(phase).request,
            prompts: Vec::new(),
            kind: ProgramKind::Part { scope, tokens_max: self.worst_case(shot).tokens },
        }
    }

    /// The request that a shot's plan is made for.
    pub fn worst_case(&self, Shot { request, .. }: &Shot) -> Request {
        Request { tokens: self.token_limits.0[&request.shape()].0, ..request.clone() }
    }

    /// The arithmetic of a shot, whatever the number of ranks.
    pub fn numerics(&self, shot: &Shot) -> Numerics {
        let planner = self.of(&shot.request).alone();
        let needs = planner.needs(&self.worst_case(shot), Scope::WHOLE);
        let mut numerics = Numerics::new(&planner.model.variant, planner.target, &shot.request, &needs.outline);
        if let Some(encoding) = shot.encoding() {
            numerics.add_encoding(&planner.model.variant, planner.target, &encoding);
        }
        numerics
    }
}

impl TokenLimits {
    /// Finds the limits. Each shot comes with the scope of the program that would make it alone.
    pub fn new<'a>(planners: &PerDit<Rc<Planner>>, shots: impl Iterator<Item = (&'a Shot, Scope)>) -> Self {
        let mut shapes = HashMap::new();
        for (Shot { request, .. }, scope) in shots {
            shapes.entry(request.shape()).or_insert((request, scope, BTreeSet::new())).2.insert(request.tokens);
        }
        let mut limits = HashMap::new();
        for (shape, (request, scope, counts)) in shapes {
            let planner = planners.of(request.transformer());
            let refusal =
                |tokens: u32| planner.plan(&planner.needs(&Request { tokens, ..request.clone() }, scope)).err();
            let mut fitting = Vec::from_iter(counts);
            let error = refusal(fitting[fitting.len() - 1]);
            if error.is_some() {
                fitting.truncate(fitting.partition_point(|&tokens| refusal(tokens).is_none()));
            }
            limits.insert(shape, (fitting.last().copied().unwrap_or(0), error));
        }
        Self(limits)
    }

    /// Refuses a shot that would not fit even alone.
    pub fn check(&self, shot: &Shot) -> Result {
        match &self.0[&shot.request.shape()] {
            (tokens_max, Some(error)) if shot.request.tokens > *tokens_max => Err(shot.setup.blame(error.clone())),
            _ => Ok(()),
        }
    }
}
