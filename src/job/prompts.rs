//! Lets several shots share one reading of the text encoder and of AdaLN's weights. Their results wait in the spool.

use super::planners::Planners;
use super::program::{ProgramKind, ProgramSpec};
use crate::request::Shot;
use h3run_plan::{Request, Shared, trace_shared};
use std::rc::Rc;

pub struct SharedPrompts {
    /// One shot for each setup, since seeds make no difference here. It is empty if there is nothing to share.
    pub shots: Vec<Shot>,
}

impl SharedPrompts {
    /// Picks one shot for each setup from `sampled`, which are all the shots whose programs will run.
    pub fn new(sampled: Vec<&Shot>) -> Self {
        let mut shots: Vec<Shot> = Vec::new();
        for shot in &sampled {
            if sampled.len() > 1 && !shots.iter().any(|known| Rc::ptr_eq(&known.setup, &shot.setup)) {
                shots.push(Shot::clone(shot));
            }
        }
        Self { shots }
    }

    /// Where in the spool a shot's results will be.
    pub fn place_of(&self, shot: &Shot) -> Option<Shared> {
        let index = self.shots.iter().position(|known| Rc::ptr_eq(&known.setup, &shot.setup))?;
        Some(Shared::of(&self.requests(), index))
    }

    /// One program for each DiT.
    pub fn programs(&self, planners: &Planners) -> Vec<ProgramSpec> {
        let (requests, mut programs) = (self.requests(), Vec::<ProgramSpec>::new());
        for &request in &requests {
            let (planner, dit) = (planners.of(request), request.transformer());
            if programs.iter().all(|known| known.request.transformer() != dit) {
                let needs =
                    planner.needs_of_program(&trace_shared(&planner.model, &requests, dit, planner.target), request);
                programs.push(ProgramSpec {
                    planner: planner.clone(),
                    request: request.clone(),
                    prompts: self.shots.iter().map(|shot| shot.token_ids.clone()).collect(),
                    kind: ProgramKind::Shared {
                        requests: requests.iter().copied().cloned().collect(),
                        needs: needs.into(),
                    },
                });
            }
        }
        programs
    }

    fn requests(&self) -> Vec<&Request> {
        self.shots.iter().map(|shot| &shot.request).collect()
    }
}
