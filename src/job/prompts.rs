//! Lets all of a job's shots share one reading of the text encoder and of AdaLN's weights. The results wait in the spool.

use super::planners::Planners;
use super::program::{ProgramKind, ProgramSpec, PromptWork};
use crate::request::Shot;
use h3run_plan::{Request, Shared};
use std::rc::Rc;

pub struct SharedPrompts {
    /// One shot for each setup, since seeds make no difference here.
    shots: Rc<[Shot]>,
}

impl SharedPrompts {
    /// Picks one shot for each setup from `sampled`, which are all the shots whose programs will run.
    pub fn new<'a>(sampled: impl Iterator<Item = &'a Shot>) -> Self {
        let mut shots: Vec<Shot> = Vec::new();
        for shot in sampled {
            if !shots.iter().any(|known| Rc::ptr_eq(&known.setup, &shot.setup)) {
                shots.push(shot.clone());
            }
        }
        Self { shots: shots.into() }
    }

    /// Where in the spool a shot's results will be.
    pub fn place_of(&self, shot: &Shot) -> Option<Shared> {
        let index = self.shots.iter().position(|known| Rc::ptr_eq(&known.setup, &shot.setup))?;
        Some(Shared::of(&self.requests(), index))
    }

    /// One program for each DiT, which makes the tables of the shots that use it. The first also encodes every prompt.
    pub fn programs(&self, planners: &Planners) -> Vec<ProgramSpec> {
        let (requests, mut programs) = (self.requests(), Vec::<ProgramSpec>::new());
        let takes = 0..requests.len() as u32;
        for &request in &requests {
            let (planner, dit) = (planners.of(request), request.transformer());
            if programs.iter().any(|known| known.request.transformer() == dit) {
                continue;
            }
            let owns_tables = |&take: &u32| {
                requests[take as usize].transformer() == dit && Shared::of(&requests, take as usize).tables == take
            };
            let work = PromptWork {
                shots: self.shots.clone(),
                prompts: if programs.is_empty() { takes.clone().collect() } else { Vec::new() },
                tables: takes.clone().filter(owns_tables).collect(),
            };
            let needs = planner.needs_of_program(&work.trace(planner), request).into();
            programs.push(ProgramSpec {
                planner: planner.clone(),
                request: request.clone(),
                prompts: self.shots.iter().map(|shot| shot.token_ids.clone()).collect(),
                kind: ProgramKind::Shared { work, needs },
            });
        }
        programs
    }

    fn requests(&self) -> Vec<&Request> {
        self.shots.iter().map(|shot| &shot.request).collect()
    }
}
