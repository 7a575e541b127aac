//! `h3run plan`: the plan of a request, explained.

mod figures;
mod ranks;
mod summary;
mod svg;
mod text;
mod work;

use super::args::PlanFormat;
use super::gather::submission;
use super::prompt::warn_of_slips;
use super::signals::Signals;
use super::terminal::{print, say};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::request::settings::Settings;
use crate::weights::Purpose;
use figures::BatchSummary;
use std::rc::Rc;
use summary::{batch_seconds, largest_shot, summarise};

pub fn plan(format: PlanFormat, typed: Settings) -> Result {
    let (signals, (submission, _stdin_copy)) = (Signals::handle()?, submission(typed)?);
    let resolved = Engine::default().resolve(submission, Purpose::Plan, signals.control())?;
    warn_of_slips(resolved.parts().flat_map(|part| &part.takes).map(|take| &take.timeline));
    let job = resolved.job(resolved.starts_from_scratch(), false)?;
    resolved.rehearse(&job)?;

    let (take, shot) = largest_shot(&resolved);
    if resolved.takes.iter().any(|other| !Rc::ptr_eq(&other.timeline, &take.timeline)) {
        say("note: this is the plan of the batch's largest clip");
    }
    let take_count: usize = resolved.parts().map(|part| part.takes.len()).sum();
    if take_count > 1 {
        say(format_args!("note: the work and the time are those of one take, out of {take_count}"));
    }
    if !resolved.later_parts.is_empty() {
        say("note: the memory is that of the lines with the LoRAs, the preset and the quality of the first");
    }
    if shot.token_ids.is_empty()
        && let Some(tokens) = shot.setup.estimated_tokens()
    {
        say(format_args!("note: no tokenizer is at hand, so the prompt is taken as {tokens} tokens"));
    }
    say(format_args!("Arithmetic: {}", resolved.planners.numerics(shot)));
    let mut summary = summarise(&resolved, &resolved.planners, &job)?;
    if take_count > 1 {
        summary.batch = Some(BatchSummary { takes: take_count, estimated_seconds: batch_seconds(&resolved)? });
    }
    if resolved.planners.ranks().count > 1 {
        summary.ranks = Some(ranks::compare(&resolved)?);
    }
    print(match format {
        PlanFormat::Text => text::render(&summary),
        PlanFormat::Json => serde_json::to_string_pretty(&summary).map_err(Error::failed)?,
        PlanFormat::Svg => svg::render(&summary),
    })
}
