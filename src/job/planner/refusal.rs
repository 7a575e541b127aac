//! The errors for a request that does not fit, each with remedies that are known to work.

use crate::error::Error;
use crate::memory::Budget;
use h3run_plan::{Bytes, Forecast, Misfit, Request, Role, Stage};
use std::path::Path;

/// Refuses one program. `least` is the forecast of its smallest plan, and `stage` sets that plan's arena.
pub fn too_large(stage: Stage, least: Forecast, budget: &Budget, advice: &str) -> Error {
    let needed = Bytes(least.total_bytes()).rounded_up();
    Error::does_not_fit(format!(
        "not enough memory: the {stage} stage needs {needed} in all ({} of arena, {} of staging and allowance), and \
         there is {budget}.\nThe smallest budget that works is --memory {}.{advice}",
        Bytes(least.arena_bytes),
        Bytes(least.overhead_bytes()),
        needed.to_string().replace(' ', ""),
    ))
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
