//! Performs `Step::EncodePrompts`, which every rank does for itself. What an earlier run has cached is not computed.

use super::inputs;
use super::runner::Runner;
use super::states::States;
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::job::ProgramSpec;
use crate::request::Shot;
use crate::runtime::cuda::libraries;
use crate::runtime::executor::Discard;
use crate::runtime::inputs::Inputs;
use crate::store::fingerprint::Fingerprint;
use crate::store::prompt_cache::PromptCache;
use h3run_plan::{Component, Item, Op, RowClass, Spooled, TimeCurve};
use std::collections::BTreeSet;

/// An entry of the cache: its key, and the items of the spool that it holds.
type Entry = (String, Vec<Spooled>);

/// Leaves all the results of the program `whole` in the spool.
pub fn encode(runner: &mut Runner, states: &States, whole: &ProgramSpec) -> Result {
    let work = whole.prompt_work().expect("this step's program is a shared one");
    let preferences = &states.resolved.submission.settings.run.preferences;
    let Some(cache) = PromptCache::open(preferences.prompt_cache_bytes()) else {
        return compute(runner, states, whole, &work.shots);
    };
    // This makes room in the spool for every result.
    runner.trace(whole)?;
    let (start, mut left, mut new_entries) = (start_of_keys(states)?, work.clone(), Vec::new());
    let mut is_cached = |(key, items): Entry| -> Result<bool> {
        states.resolved.control.check()?;
        let is_loaded = cache.load(&key, &runner.spool, &items)?;
        if !is_loaded {
            new_entries.push((key, items));
        }
        Ok(is_loaded)
    };
    if !preferences.no_metadata {
        for &take in &work.prompts {
            if is_cached(prompt_entry(start.clone(), states, &work.shots[take as usize], take)?)? {
                left.prompts.retain(|&other| other != take);
            }
        }
    }
    // A pruned DiT's projections are smaller than the tables that they give.
    if whole.planner.model.variant.time_curve == TimeCurve::Embedded {
        for &take in &work.tables {
            if is_cached(table_entry(start.clone(), states, &work.shots[take as usize], take))? {
                left.tables.retain(|&other| other != take);
            }
        }
    }
    let (prompts, tables) = (work.prompts.len() - left.prompts.len(), work.tables.len() - left.tables.len());
    if prompts + tables > 0 {
        emit(JobEvent::PromptsCached { prompts, tables });
    }
    if left.prompts.is_empty() && left.tables.is_empty() {
        return Ok(());
    }
    compute(runner, states, &whole.for_part_of_work(&left), &work.shots)?;
    for (key, items) in new_entries {
        // A cache that cannot be written costs only time.
        _ = cache.save(&key, &runner.spool, &items);
    }
    Ok(())
}

/// Runs the program. Inputs and results go through the spool, so only one shot's are in memory at a time.
fn compute(runner: &mut Runner, states: &States, spec: &ProgramSpec, shots: &[Shot]) -> Result {
    let (program, resolved) = (runner.trace(spec)?, runner.resolved);
    let mut wanted = vec![BTreeSet::new(); shots.len()];
    for op in program.ops() {
        if let Op::Restore(Spooled { take, item: Item::Input(input) }, ..) = *op {
            wanted[take as usize].insert(input);
        }
    }
    for ((index, shot), wanted) in (0..).zip(shots).zip(wanted).filter(|(_, wanted)| !wanted.is_empty()) {
        resolved.control.check()?;
        let config = &resolved.checkpoint(&shot.request).weights.config;
        let mut loaded = shot.setup.load_inputs(&resolved.control.stop)?;
        states.check_inputs_unchanged(shot).map_err(|error| shot.setup.blame(error))?;
        for input in wanted {
            let table = loaded.remove(&input).unwrap_or_else(|| inputs::compute(input, config, &shot.request));
            runner.spool.write(Spooled { take: index, item: Item::Input(input) }, 0, &table)?;
        }
    }
    runner.run_alone(spec, &program, Inputs::new(), &mut Discard)
}

/// What every entry depends on: this very build of h3run, the device, and the libraries whose rounding counts.
fn start_of_keys(states: &States) -> Result<Fingerprint> {
    let machine = &states.resolved.machine;
    let binary = std::fs::metadata("/proc/self/exe").ok().map(|found| (found.len(), found.modified().ok()));
    let mut start = Fingerprint::new().with((env!("CARGO_PKG_VERSION"), binary, machine.tag()));
    if machine.gpu().is_some() {
        start = start.with((libraries::nvrtc()?.version, libraries::cublaslt(None)?.version));
    }
    Ok(start)
}

fn prompt_entry(start: Fingerprint, states: &States, shot: &Shot, take: u32) -> Result<Entry> {
    let (model, weights) = (states.resolved.model(), &states.weights[&shot.kind()]);
    let mut key = start
        .with((format!("{:?} {:?}", model.text_encoder, model.vision), weights.of(Component::TextEncoder)))
        .with(&shot.token_ids[..]);
    for file in shot.setup.files.iter().filter(|file| file.condition.is_in_prompt()) {
        key = key.with((file.treatment(), states.stamps.of(&file.path)?));
    }
    Ok((key.finish(), vec![Spooled { take, item: Item::TextHidden }]))
}

fn table_entry(start: Fingerprint, states: &States, shot: &Shot, take: u32) -> Entry {
    let (request, weights) = (&shot.request, &states.weights[&shot.kind()]);
    let key = start
        .with((&weights.interpretation, weights.of(request.transformer())))
        .with((RowClass::of(request).len(), Vec::from_iter(RowClass::timesteps(request))));
    (key.finish(), [Item::BlockTable, Item::OutputTable].map(|item| Spooled { take, item }).into())
}
