//! The errors for a request that does not fit, each with remedies that are known to work.

use super::{Needs, Planner};
use crate::error::Error;
use crate::memory::Budget;
use h3run_plan::{Bytes, CHUNK_FRAMES, Layout, Misfit, Request, Role, Scope, TAIL_FRAMES};
use std::path::Path;

impl Planner {
    pub(super) fn too_large(&self, needs: &Needs, layout: &Layout, budget: &Budget) -> Error {
        let (stage, least) = (layout.largest_stage().id, needs.forecast_on(layout));
        let needed = Bytes(least.total_bytes()).rounded_up();
        let mut message = format!(
            "not enough memory: the {stage} stage needs {needed} in all ({} of arena, {} of staging and allowance), \
             and there is {budget}.\nThe smallest budget that works is --memory {}.",
            Bytes(least.arena_bytes),
            Bytes(least.overhead_bytes()),
            needed.to_string().replace(' ', ""),
        );
        let Request { width, height, .. } = needs.request;
        if self.envelope_for(needs).is_some() {
            message += " Without --plan, the request may need less.";
        } else if matches!(needs.scope, Some(Scope::Sample { .. })) {
            message += &match self.longest_clip(&needs.request, budget) {
                Some(frames) => format!(" The longest clip that fits at {width}x{height} is --num-frames {frames}."),
                None => format!(" No clip fits at {width}x{height}, however short."),
            };
        }
        Error::does_not_fit(message)
    }

    fn longest_clip(&self, request: &Request, budget: &Budget) -> Option<u32> {
        let lengths = Vec::from_iter((1..request.frame_chunks()).map(|chunks| chunks * CHUNK_FRAMES + TAIL_FRAMES));
        let fitting = lengths.partition_point(|&frames| {
            let needs = self.needs(&Request { frames, ..request.clone() }, Scope::WHOLE);
            needs.forecast_on(needs.own_layout()).total_bytes() <= budget.bytes
        });
        lengths[..fitting].last().copied()
    }
}

pub fn too_large_together(needed_bytes: u64, budget: &Budget) -> Error {
    let needed = Bytes(needed_bytes).rounded_up();
    Error::does_not_fit(format!("not enough memory: these takes need {needed} together, and there is {budget}"))
        .remedy("raise --memory, or split the batch")
}

pub fn outside_envelope(path: &Path, request: &Request, misfit: &Misfit) -> Error {
    let (Request { width, height, frames, tokens, .. }, steps) = (request, request.schedule.passes() + 1);
    let has_guides = request.conditions.items.iter().any(|item| matches!(item.role, Role::Guide { .. }));
    let error = if request.conditions.keeps_rows.contains(&true) {
        Error::does_not_fit(
            "an envelope has no room for the latents that an edit, a soundtrack or a continued shot keeps",
        )
        .remedy("leave --plan out")
    } else {
        let guides = if has_guides { ", with its guides," } else { "" };
        let asked = format!("{width}x{height} with {frames} frames, {tokens} tokens and {steps} steps{guides}");
        Error::does_not_fit(format!("{asked} is outside this envelope ({misfit})"))
            .remedy("enlarge the envelope, or leave --plan out")
    };
    error.at(format_args!("--plan {}", path.display()))
}
