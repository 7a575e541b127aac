//! A program that a step will run. Its ops take much memory, so it is traced only when they are needed.

use super::estimate::Rates;
use super::planner::{Needs, Plan, Planner};
use super::time_left::PlannedSeconds;
use crate::error::Result;
use crate::request::Shot;
use h3run_plan::{Program, Request, Scope, kept_share, sketch, trace_shared};
use std::collections::HashMap;
use std::rc::Rc;

#[derive(Clone)]
pub struct ProgramSpec {
    pub planner: Rc<Planner>,
    pub request: Request,
    /// The tokens whose rows of the embedding table it reads.
    pub prompts: Vec<Rc<[u32]>>,
    pub kind: ProgramKind,
}

#[derive(Clone)]
pub enum ProgramKind {
    /// A part of the work of one request. It is planned for `tokens_max`, so that requests of one shape share a plan.
    Part { scope: Scope, tokens_max: u32 },
    /// The text encoder and AdaLN, for all of a job's shots at once.
    Shared { work: PromptWork, needs: Rc<Needs> },
}

/// What a shared program computes. Its results go to the spool, under the index of their shot.
#[derive(Clone)]
pub struct PromptWork {
    pub shots: Rc<[Shot]>,
    /// The shots whose prompts it encodes, and those whose AdaLN tables it makes.
    pub prompts: Vec<u32>,
    pub tables: Vec<u32>,
}

impl PromptWork {
    pub fn trace(&self, planner: &Planner) -> Program {
        let [prompts, tables] = [&self.prompts, &self.tables]
            .map(|takes| Vec::from_iter(takes.iter().map(|&take| (take, &self.shots[take as usize].request))));
        trace_shared(&planner.model, &prompts, &tables, planner.target)
    }
}

impl ProgramSpec {
    pub fn trace(&self) -> Program {
        let Self { planner, request, .. } = self;
        match &self.kind {
            ProgramKind::Part { scope, .. } => planner.trace(request, *scope),
            ProgramKind::Shared { work, .. } => work.trace(planner),
        }
    }

    /// The shared program for a part of this one's work. It has the same needs, and so fits the same plan.
    pub fn for_part_of_work(&self, part: &PromptWork) -> Self {
        Self { kind: ProgramKind::Shared { work: part.clone(), needs: self.needs() }, ..self.clone() }
    }

    pub fn prompt_work(&self) -> Option<&PromptWork> {
        if let ProgramKind::Shared { work, .. } = &self.kind { Some(work) } else { None }
    }

    /// A short stand-in with the same kernels and weights, and how many ops each of its own stands for.
    pub fn sketch(&self) -> (Program, Vec<u64>) {
        match self.kind {
            ProgramKind::Part { scope, .. } => sketch(&self.planner.model, &self.request, self.planner.target, scope),
            ProgramKind::Shared { .. } => (self.trace(), Vec::new()),
        }
    }

    /// The program's needs. Programs with the same planner, shape, tokens and scope get the same `Rc`.
    pub fn needs(&self) -> Rc<Needs> {
        match &self.kind {
            ProgramKind::Part { scope, tokens_max } => {
                self.planner.needs(&Request { tokens: *tokens_max, ..self.request.clone() }, *scope)
            }
            ProgramKind::Shared { needs, .. } => needs.clone(),
        }
    }

    pub fn plan_within(&self, arena_bytes: u64) -> Result<Plan> {
        self.planner.plan_within(&self.needs(), arena_bytes)
    }

    pub fn runs_on_this_rank(&self) -> bool {
        let ProgramKind::Part { scope, .. } = self.kind else { return true };
        self.planner.target.ranks.is_leader() || scope.has_followers(&self.planner.model.variant)
    }

    /// The share of attention's work that sparsity leaves.
    pub fn kept_share(&self) -> f64 {
        kept_share(&self.planner.model.variant, self.planner.target, &self.request)
    }

    pub fn seconds(&self, rates: &Rates) -> PlannedSeconds {
        let estimate = || {
            let (program, copies) = self.sketch();
            PlannedSeconds::of(&program, &copies, rates, self.kept_share())
        };
        self.needs().seconds.get_or_init(estimate).clone()
    }
}

/// The first of each set of programs that have the same needs, with the size of its set.
pub fn distinct<'a>(programs: impl Iterator<Item = &'a ProgramSpec>) -> Vec<(&'a ProgramSpec, u32)> {
    let (mut distinct, mut indices) = (Vec::new(), HashMap::new());
    for program in programs {
        let index = *indices.entry(Rc::as_ptr(&program.needs())).or_insert(distinct.len());
        match distinct.get_mut(index) {
            Some((_, count)) => *count += 1,
            None => distinct.push((program, 1)),
        }
    }
    distinct
}
