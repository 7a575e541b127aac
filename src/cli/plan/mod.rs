//! `h3run plan`: the plan of a request, explained.

mod summary;
mod svg;
mod text;

use super::args::{PlanArgs, PlanFormat};
use super::options::options;
use super::terminal::{print, say};
use crate::error::{Error, Result};
use crate::pipeline::{Pipeline, Signals, Take};
use crate::weights::Purpose;
use summary::Summary;

pub fn plan(PlanArgs { format, generate: args }: &PlanArgs) -> Result {
    let signals = Signals::handle()?;
    let mut pipeline = Pipeline::resolve(options(args)?, Purpose::Plan, signals)?;
    let planned = pipeline.plan()?;
    pipeline.rehearse(&planned)?;

    let size = |Take { request, .. }: &&Take| {
        (u64::from(request.width * request.height) * u64::from(request.frames), request.rows())
    };
    let take = pipeline.takes.iter().max_by_key(size).expect("a command has a take");
    if pipeline.takes.iter().any(|other| other.line != take.line) {
        say("note: this is the plan of the batch's largest clip");
    }
    if pipeline.takes.len() > 1 {
        say(format_args!("note: the work and the time are those of one take, out of {}", pipeline.takes.len()));
    }
    if let Some(tokens) = take.estimated_tokens() {
        say(format_args!("note: no tokenizer is at hand, so the prompt is taken as {tokens} tokens"));
    }
    say(format_args!("Arithmetic: {}", pipeline.numerics(take)));
    let (plan, program) = (pipeline.plan_alone(take)?, pipeline.planner.trace(&take.request, take.whole_scope()));
    let summary = Summary::new(&pipeline, &planned, &take.request, &plan, &program)?;
    print(match format {
        PlanFormat::Text => text::render(&summary),
        PlanFormat::Json => serde_json::to_string_pretty(&summary).map_err(Error::failed)?,
        PlanFormat::Svg => svg::render(&summary),
    })
}
