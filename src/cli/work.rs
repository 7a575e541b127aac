//! What is left to do for a command's takes, as programs that run one after another in one arena.
//!
//! Several takes begin with one program for them all, which reads the text encoder and the AdaLN weights once and
//! leaves their results on disk. A program is traced when it is needed, so that only one is in memory.

use super::runner::Runner;
use super::takes::{Subject, Take};
use super::{print, say};
use crate::error::{Error, Result};
use crate::pipeline::inputs;
use crate::pipeline::output::{About, Latents, Outputs};
use crate::pipeline::planner::{Forecast, Origin, Planner};
use crate::pipeline::resume::State;
use crate::runtime::executor::{Sink, Spool};
use crate::runtime::inputs::Inputs;
use crate::weights::Checkpoint;
use h3run_plan::{
    Item, Op, Output, Program, Request, Scope, Shared, Spooled, trace_decoding, trace_part, trace_shared,
};
use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;

/// A take that is not finished.
pub struct Step<'a> {
    pub take: &'a Take,
    pub subject: &'a Subject,
    pub state: &'a State,
    pub about: About,
    pub first_pass: u32,
}

pub struct Work<'a> {
    planner: &'a Planner<'a>,
    checkpoint: &'a Checkpoint,
    steps: Vec<Step<'a>>,
    /// Those that the shared program serves. It is empty where only one take would gain.
    sharers: Vec<&'a Subject>,
    is_batch: bool,
    stop: &'a AtomicBool,
}

impl Step<'_> {
    /// A dump has the prompt's embeddings too.
    fn only_decodes(&self) -> bool {
        self.first_pass == self.about.passes
            && self.take.destinations.dump.is_none()
            && self.take.destinations.video.is_some()
    }
}

/// The shared program sends nothing out.
struct Nowhere;

impl Sink for Nowhere {
    fn accept(&mut self, output: Output, _: &[u8]) -> Result {
        Err(Error::failed(format!("{output:?} has nowhere to go, which is a bug")))
    }
}

impl<'a> Work<'a> {
    pub fn new(
        planner: &'a Planner,
        checkpoint: &'a Checkpoint,
        steps: Vec<Step<'a>>,
        is_batch: bool,
        stop: &'a AtomicBool,
    ) -> Self {
        let mut sharers = Vec::from_iter(steps.iter().filter(|step| !step.only_decodes()).map(|step| step.subject));
        if sharers.len() == 1 {
            sharers.clear();
        }
        sharers.dedup_by(|a, b| std::ptr::eq(*a, *b));
        Self { planner, checkpoint, steps, sharers, is_batch, stop }
    }

    fn shared_requests(&self) -> Vec<&Request> {
        self.sharers.iter().map(|subject| &subject.request).collect()
    }

    /// A user's envelope has no places for what only the shared program and a bare decoding need.
    fn unbounded_planner(&self) -> Planner<'a> {
        Planner { envelope: None, ..*self.planner }
    }

    fn shared_program(&self) -> Option<Program> {
        (!self.sharers.is_empty())
            .then(|| trace_shared(self.planner.model, &self.shared_requests(), self.planner.target))
    }

    fn program_of(&self, step: &Step) -> (Program, Planner<'a>) {
        let (Planner { model, target, .. }, request) = (*self.planner, &step.subject.request);
        if step.only_decodes() {
            return (trace_decoding(model, request, target), self.unbounded_planner());
        }
        let sharer = self.sharers.iter().position(|subject| std::ptr::eq(*subject, step.subject));
        let shared = sharer.map(|index| Shared::of(&self.shared_requests(), index));
        let scope = Scope { first_pass: step.first_pass, decodes: step.take.destinations.video.is_some(), shared };
        (trace_part(model, request, target, scope), *self.planner)
    }

    /// For all the programs, with the origin of the first take's plan. `idle` stands in where nothing is left to do.
    pub fn forecast(&self, idle: &Request) -> Result<(Forecast, Origin)> {
        let programs = self.programs(idle);
        let needs =
            programs.map(|((program, planner), request)| planner.plan(&program, request).map(|plan| plan.needs()));
        self.planner.share_arena(&needs.collect::<Result<Vec<_>>>()?)
    }

    pub fn smallest_arena_bytes(&self, idle: &Request) -> u64 {
        self.programs(idle).map(|((program, planner), _)| planner.smallest_arena_bytes(&program)).max().unwrap_or(0)
    }

    fn programs<'s>(&'s self, idle: &'s Request) -> impl Iterator<Item = ((Program, Planner<'a>), &'s Request)> {
        let mut steps = Vec::from_iter(&self.steps);
        steps.dedup_by_key(|step| (step.take.subject, step.first_pass));
        let own = steps.into_iter().map(|step| (self.program_of(step), &step.subject.request));
        let shared = std::iter::once_with(|| {
            Some(((self.shared_program()?, self.unbounded_planner()), &self.sharers[0].request))
        });
        let stand_in = self
            .steps
            .is_empty()
            .then(|| (trace_decoding(self.planner.model, idle, self.planner.target), self.unbounded_planner()));
        own.chain(shared.flatten()).chain(stand_in.map(move |program| (program, idle)))
    }

    /// Whatever can still be refused is tried before `allocate`.
    pub fn run<'r>(&self, allocate: impl FnOnce() -> Result<Runner<'r>>) -> Result<Runner<'r>> {
        let shared =
            self.shared_program().map(|program| Ok::<_, Error>((self.fill_spool(&program)?, program))).transpose()?;
        let mut first_inputs =
            self.steps.first().filter(|_| shared.is_none()).map(|step| self.load_inputs(step)).transpose()?;
        let mut runner = allocate()?;
        let spool = shared
            .map(|(spool, program)| self.run_shared(&mut runner, &program, &spool).map(|()| spool))
            .transpose()?;
        for (number, step) in (1..).zip(&self.steps) {
            if self.is_batch {
                say(format_args!(
                    "Take {number} of {}: {}seed {}",
                    self.steps.len(),
                    step.subject.asked.line.place,
                    step.take.seed
                ));
            }
            let tables = first_inputs.take().map_or_else(|| self.load_inputs(step), Ok)?;
            self.run_take(&mut runner, step, tables, spool.as_ref()).inspect_err(|_| {
                if step.state.path.exists() {
                    say(format_args!(
                        "The state is kept in {}; the same command goes on from there.",
                        step.state.path.display()
                    ));
                }
            })?;
        }
        Ok(runner)
    }

    fn load_inputs(&self, step: &Step) -> Result<Inputs> {
        if step.only_decodes() { Ok(Inputs::new()) } else { step.subject.load_inputs(self.stop) }
    }

    fn fill_spool(&self, program: &Program) -> Result<Spool> {
        let spool = Spool::new(&self.steps[0].take.folder, program)?;
        let restored = program.ops().filter_map(|op| if let Op::Restore(item, ..) = op { Some(*item) } else { None });
        let restored = BTreeSet::from_iter(restored);
        for (take, subject) in (0..).zip(&self.sharers) {
            let mut tables = subject.load_inputs(self.stop)?;
            for &item in restored.iter().filter(|item| item.take == take) {
                if let Spooled { item: Item::Input(input), .. } = item {
                    let table = tables.remove(&input);
                    spool.write(
                        item,
                        0,
                        &table.unwrap_or_else(|| inputs::compute(input, &self.checkpoint.config, &subject.request)),
                    )?;
                }
            }
        }
        Ok(spool)
    }

    fn run_shared(&self, runner: &mut Runner, program: &Program, spool: &Spool) -> Result {
        let plan = self.unbounded_planner().plan_within(program, &self.sharers[0].request, runner.arena_bytes())?;
        let prompts = Vec::from_iter(self.sharers.iter().map(|subject| &subject.token_ids[..]));
        let weights = self.checkpoint.locate(&program.groups, &prompts, self.stop)?;
        runner.run(&plan, &Inputs::default(), &weights, Some(spool), &mut Nowhere)
    }

    fn run_take(&self, runner: &mut Runner, step: &Step, mut tables: Inputs, spool: Option<&Spool>) -> Result {
        let (Step { take, subject: Subject { request, token_ids, .. }, state, first_pass, .. }, model) =
            (step, self.planner.model);
        let mut latents = Latents::new(model, request, About { passes_done: *first_pass, ..step.about.clone() });
        if *first_pass > 0 {
            let changed = || Error::bad_file(&state.path, "it changed after the run began; run the command again");
            latents.rows =
                state.load(&latents)?.filter(|saved| saved.about.passes_done == *first_pass).ok_or_else(changed)?.rows;
            tables.extend(latents.to_tables());
            say(format_args!(
                "Resuming after pass {first_pass} of {}, from {}; --fresh starts over",
                step.about.passes,
                state.path.display()
            ));
        }
        let (program, planner) = self.program_of(step);
        let plan = planner.plan_within(&program, request, runner.arena_bytes())?;
        let weights = self.checkpoint.locate(&program.groups, &[token_ids], self.stop)?;
        let inputs = crate::pipeline::inputs::complete(tables, &program, &self.checkpoint.config, request, take.seed);
        let mut outputs =
            Outputs::new(&take.destinations, Some(state.path.clone()), latents, model, request, token_ids)?;
        runner.run(&plan, &inputs, &weights, spool, &mut outputs)?;

        let Some(path) = outputs.finish()?.or_else(|| take.destinations.latents.clone()) else { return Ok(()) };
        print(format_args!("Output written to: {}", path.display()))?;
        if self.is_batch { state.mark_finished(&path) } else { Ok(()) }
    }
}
