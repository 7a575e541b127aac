//! `h3run plan`: the plan of a request, explained.

mod summary;
mod svg;
mod text;

use super::args::{PlanArgs, PlanFormat};
use super::batch::{self, Line};
use super::setup::{self, Defaults, EnvelopeFile, Machine, Shape};
use super::{print, say, weights};
use crate::error::{Error, Result};
use crate::pipeline::planner::{Budget, Planner};
use crate::pipeline::prompt::present;
use crate::weights::{Checkpoint, Purpose};
use h3run_plan::Conditions;
use summary::Summary;

pub fn plan(PlanArgs { format, generate: args }: &PlanArgs) -> Result {
    let (lines, run) = (batch::lines(args)?, &args.run);
    let envelope = run.plan.as_deref().map(EnvelopeFile::read).transpose()?;
    let defaults = envelope.as_ref().map_or(Ok(Defaults::USUAL), EnvelopeFile::largest)?;
    let read = |line: &Line| Ok((setup::prompt(&line.take)?, Shape::new(&line.take, defaults)?));
    let takes = lines.iter().map(|line| read(line).map_err(|error| line.blame(error))).collect::<Result<Vec<_>>>()?;
    let (prompt, shape) = takes.into_iter().max_by_key(|(_, shape)| shape.pixels()).expect("a command has a take");
    if lines.len() > 1 {
        say("note: this is the plan of the batch's largest clip");
    }
    let checkpoint = Checkpoint::open(weights::choice(&args.weights)?, &shape.conditions(), Purpose::Plan)?;
    checkpoint.announce();
    let model = &checkpoint.config.model;
    let assumed = |prompt_tokens: usize| {
        let (conditions, label_tokens) = Conditions::with_assumed_labels(shape.conditions());
        (prompt_tokens + label_tokens as usize, conditions)
    };
    let tokenizer = if prompt.is_some() { checkpoint.own_tokenizer()? } else { None };
    let (tokens, conditions) = match (&prompt, &tokenizer) {
        (Some(prompt), Some(tokenizer)) => {
            let (ids, conditions) = present(tokenizer, prompt, shape.conditions())?;
            (ids.len(), conditions)
        }
        (Some(prompt), None) => {
            let tokens = prompt.len().div_ceil(3);
            say(format_args!("note: no tokenizer is at hand, so the prompt is taken as {tokens} tokens"));
            assumed(tokens)
        }
        (None, _) => assumed(defaults.tokens as usize),
    };
    let request = shape.request(tokens, conditions, &checkpoint.recipe)?;

    let machine = Machine::find(EnvelopeFile::device_choice(envelope.as_ref(), run.device)?, model);
    let target = weights::target(run, &machine)?;
    let layout = envelope.as_ref().map(|file| file.place(model, target)).transpose()?;
    // The plan may be meant for another machine, so --memory is taken at its word.
    let budget = match (run.memory, &machine) {
        (Some(memory), _) => Budget::given(memory),
        (None, Machine::NoGpu(_)) => Budget::of_idle_spark(),
        (None, _) => Budget::available(machine.gpu())?,
    };
    let envelope = run.plan.as_deref().zip(layout.as_ref());
    let planner = Planner { model, target, budget: &budget, envelope };
    let program = planner.trace(&request);
    let plan = planner.plan(&program, &request)?;

    weights::say_arithmetic(&checkpoint, target, &program);
    let summary = Summary::new(&plan, setup::describe(&request, &machine), &budget, &checkpoint);
    print(match format {
        PlanFormat::Text => text::render(&summary),
        PlanFormat::Json => serde_json::to_string_pretty(&summary).map_err(|error| Error::failed(error.to_string()))?,
        PlanFormat::Svg => svg::render(&summary),
    })
}
