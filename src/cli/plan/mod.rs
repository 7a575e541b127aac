//! `h3run plan`: the plan of a request, explained.

mod summary;
mod svg;
mod text;

use super::args::{PlanArgs, PlanFormat};
use super::setup::{self, Defaults, EnvelopeFile, Machine, Shape};
use super::{print, say};
use crate::checkpoint::{Config, Store, Tokenizer, stored_bytes};
use crate::conditions::present;
use crate::error::{Error, Result};
use crate::planning::{Budget, Planner};
use h3run_plan::{Component, Conditions, Model};
use summary::Summary;

pub fn plan(PlanArgs { format, generate: args }: &PlanArgs) -> Result {
    let (prompt, run) = (setup::prompt(args)?, &args.run);
    let envelope = run.plan.as_deref().map(EnvelopeFile::read).transpose()?;
    let defaults = envelope.as_ref().map_or(Ok(Defaults::USUAL), EnvelopeFile::largest)?;
    let shape = Shape::new(args, defaults)?;
    let store = args.model_path.as_deref().map(Store::open).transpose()?;
    let (model, shifts) = match store.as_ref().map(|store| Config::read(store, &shape.conditions())).transpose()? {
        Some(config) => (config.model, config.shifts),
        None => (Model::official(), Config::OFFICIAL_SHIFTS),
    };
    let assumed = |prompt_tokens: usize| {
        let (conditions, label_tokens) = Conditions::with_assumed_labels(shape.conditions());
        (prompt_tokens + label_tokens as usize, conditions)
    };
    let (tokens, conditions) = match (&prompt, &store) {
        (Some(prompt), Some(store)) => {
            let (ids, conditions) =
                present(&Tokenizer::read(store, model.text_encoder.vocab_size)?, prompt, shape.conditions())?;
            (ids.len(), conditions)
        }
        (Some(prompt), None) => {
            let tokens = prompt.len().div_ceil(3);
            say(format_args!(
                "note: without --model-path there is no tokenizer, so the prompt is taken as {tokens} tokens"
            ));
            assumed(tokens)
        }
        (None, _) => assumed(defaults.tokens as usize),
    };
    let layout = envelope.as_ref().map(|file| file.place(&model)).transpose()?;
    let request = shape.request(tokens, conditions, shifts)?;

    let machine = Machine::find(EnvelopeFile::device_choice(envelope.as_ref(), run.device)?, &model);
    // The plan may be meant for another machine, so --memory is taken at its word.
    let budget = match (run.memory, &machine) {
        (Some(memory), _) => Budget::given(memory),
        (None, Machine::NoGpu(_)) => Budget::of_idle_spark(),
        (None, _) => Budget::available(machine.gpu())?,
    };
    let envelope = run.plan.as_deref().zip(layout.as_ref());
    let planner =
        Planner { model: &model, target: h3run_plan::Target::new(machine.device()), budget: &budget, envelope };
    let program = planner.trace(&request);
    let plan = planner.plan(&program, &request)?;

    let stored =
        |component| store.as_ref().map_or(Some(official_bytes(component)), |store| stored_bytes(store, component));
    let summary = Summary::new(&plan, setup::describe(&request, &machine), &budget, stored);
    print(match format {
        PlanFormat::Text => text::render(&summary),
        PlanFormat::Json => serde_json::to_string_pretty(&summary).map_err(|error| Error::Failed(error.to_string()))?,
        PlanFormat::Svg => svg::render(&summary),
    })
}

/// All the tensors of a component of the official release.
fn official_bytes(component: Component) -> u64 {
    match component {
        Component::TextEncoder => 66_714_780_128,
        Component::Transformer | Component::TransformerRef => 66_280_430_080,
        Component::VideoVae => 10_415_475_936,
        Component::AudioVae => 605_306_340,
    }
}
