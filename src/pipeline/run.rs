//! Step three: finds the weights and any saved state, and then runs each program and writes its files.

use super::inputs;
use super::output::{Latents, OutputName, Outputs};
use super::planner::Origin;
use super::planning::Planned;
use super::resolve::{Pipeline, one_of_each_kind};
use super::resume::{self, Fingerprint, Journal, Stamps, State};
use super::runner::{ReadyProgram, Runner};
use super::shared::{NoOutputs, SharedProgram};
use super::take::Take;
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::runtime::executor::Spool;
use crate::runtime::inputs::Inputs;
use h3run_plan::{Component, Request, Scope, groups_of};
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::slice;
use std::time::Duration;

impl Pipeline {
    /// Calls `on_written` with each take's file as soon as it is in place. Returns the time since resolving began.
    pub fn run(mut self, mut planned: Planned, on_written: &mut dyn FnMut(&Path) -> Result) -> Result<Duration> {
        let (count, folder) = (self.takes.len(), self.takes[0].destinations.folder()?);
        self.make_folders()?;
        Journal::report_killed(&folder);
        let (first_numerics, states) = (self.numerics(&self.takes[0]), self.assign_states()?);
        resume::mention_other_states(&states);
        self.load_states(on_written)?;
        if !self.takes.is_empty() && (self.takes.len() < count || self.takes.iter().any(|take| take.first_pass > 0)) {
            let claim = planned.claim.take();
            drop(planned);
            planned = Planned { claim, ..self.plan()? };
        }
        if count > 1 {
            emit(PipelineEvent::ArenaShared { takes: count, forecast: planned.forecast });
        }

        let shared = planned.shared.take().filter(|_| !self.takes.is_empty());
        let mut origin = planned.first_take.origin.clone();
        let mut runner = Runner::new(&self, planned, folder)?;
        let spool = shared.map(|shared| self.run_shared(&mut runner, shared)).transpose()?;
        for (number, take) in (1..).zip(&self.takes) {
            if count > 1 {
                let (count, place) = (self.takes.len(), take.place.as_deref());
                emit(PipelineEvent::TakeBegan { number, count, place, seed: take.seed });
                let own = Some(self.numerics(take)).filter(|own| *own != first_numerics);
                own.iter().for_each(|numerics| emit(PipelineEvent::OtherNumerics { numerics }));
            }
            let (path, own_origin) = self.run_take(&mut runner, take, spool.as_ref()).inspect_err(|_| {
                let kept = take.state.iter().filter(|state| state.path.exists());
                kept.for_each(|state| emit(PipelineEvent::StateKept { state: &state.path }));
            })?;
            if number == 1 {
                origin = own_origin;
            }
            if let Some(path) = path {
                on_written(&path)?;
                take.state.iter().filter(|_| count > 1).try_for_each(|state| state.mark_finished(&path))?;
            }
        }
        states.iter().for_each(State::remove);

        let (took, resumed_at_pass) = (self.began.elapsed(), self.takes.first().map_or(0, |take| take.first_pass));
        if let Some(path) = &self.options.report {
            runner.into_report(&origin, took, resumed_at_pass).write(OutputName::file("--report", path)?.begin()?)?;
        }
        Ok(took)
    }

    /// Beginning a file in each folder also shows for certain that it can be written.
    fn make_folders(&self) -> Result {
        let mut made = BTreeSet::new();
        for take in &self.takes {
            for name in take.destinations.names()?.into_iter().flatten() {
                if made.insert(name.folder().to_owned()) {
                    name.begin().map_err(|error| take.blame(error))?;
                }
            }
        }
        self.options.report.iter().try_for_each(|path| OutputName::file("--report", path)?.begin().map(drop))
    }

    /// The MP4's tags about the device, the weights and the arithmetic.
    fn settings(&self, take: &Take) -> Map<String, Value> {
        let (device, lossy) = (self.machine.tag(), self.numerics(take).tags());
        let own = json!({ "version": 1, "h3run": env!("CARGO_PKG_VERSION"), "device": device, "lossy": lossy });
        let fields = own.as_object().into_iter().flatten().chain(&self.weight_tags);
        let is_given = |value: &Value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty());
        fields.filter(|(_, value)| is_given(value)).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    /// Fetches and checks every weight, and gives each take that samples the state that its fingerprint names.
    ///
    /// What goes into a fingerprint, and in which order, is part of a released format.
    fn assign_states(&mut self) -> Result<Vec<State>> {
        if self.takes[0].whole_scope() == Scope::Decode {
            return Ok(Vec::new());
        }
        let (mut stamps, mut of_kind) = (Stamps::default(), BTreeMap::new());
        let interpretation = self.checkpoint.interpretation(&mut |path| stamps.of(path))?;
        for take in one_of_each_kind(&self.takes) {
            of_kind.insert(take.input_kinds(), self.stamp_weights(take, &mut stamps)?);
        }
        let (mut repeats, mut states) = (BTreeMap::new(), Vec::new());
        for take in &self.takes {
            let Request { width, height, frames, schedule, .. } = &take.request;
            let fingerprint = Fingerprint::new()
                .with((self.machine.tag(), self.numerics(take).tags(), &interpretation))
                .with(&of_kind[&take.input_kinds()])
                .with((&take.token_ids[..], width, height, frames, schedule.video_sigmas(), schedule.audio_sigmas()))
                .with(Vec::from_iter(take.files.iter().map(|file| file.treatment())))
                .with(take.files.iter().map(|file| stamps.of(&file.path)).collect::<Result<Vec<_>>>()?)
                .with(take.seed);
            let fingerprint = schedule.method().tag().into_iter().fold(fingerprint, Fingerprint::with);
            // A take that is asked for twice has two states.
            let repeat = repeats.entry(fingerprint.clone().finish()).and_modify(|count| *count += 1).or_insert(0);
            states.push(State::new(fingerprint.with(*repeat).finish(), &take.destinations)?);
        }
        drop(interpretation);
        self.takes.iter_mut().zip(&states).for_each(|(take, state)| take.state = Some(state.clone()));
        Ok(states)
    }

    /// A VAE counts only if it encodes an input, so a damaged decoder can be replaced without losing the sampling.
    fn stamp_weights(&self, take: &Take, stamps: &mut Stamps) -> Result<BTreeSet<String>> {
        let groups = groups_of(&self.planner.model, &take.request, self.planner.target, Scope::WHOLE);
        let weights = self.locate(&groups, slice::from_ref(&take.token_ids))?;
        let (has_footage, has_sound) = take.input_kinds();
        let sampled = groups.iter().zip(&weights.groups).filter(|(group, _)| match group.component {
            Component::VideoVae => has_footage,
            Component::AudioVae => has_sound,
            Component::LightDecoder => false,
            _ => true,
        });
        let files = BTreeSet::from_iter(sampled.flat_map(|(_, pieces)| pieces).filter_map(|piece| piece.file));
        files.into_iter().map(|file| stamps.of(&weights.files[file])).collect()
    }

    /// Drops the takes that an earlier run of the batch has finished, and moves the others on to their saved passes.
    fn load_states(&mut self, on_written: &mut dyn FnMut(&Path) -> Result) -> Result {
        let is_batch = self.takes.len() > 1;
        for mut take in std::mem::take(&mut self.takes) {
            if let Some(state) = &take.state {
                if self.options.is_fresh {
                    state.remove();
                }
                if let Some(path) = state.finished_as().filter(|_| is_batch) {
                    emit(PipelineEvent::TakeAlreadyMade { path: &path });
                    on_written(&path)?;
                    continue;
                }
                let saved = state.load(&self.planner.model, &take.request)?;
                take.first_pass = saved.map_or(0, |saved| saved.about.passes_done);
            }
            self.takes.push(take);
        }
        Ok(())
    }

    fn run_shared(&self, runner: &mut Runner, shared: SharedProgram) -> Result<Spool> {
        let spool = shared.spool_inputs(&self.checkpoint.config, &self.signals.stop)?;
        let (program, needs) = (&shared.program, &shared.needs);
        let weights = &self.locate(&program.groups, &shared.prompts())?;
        runner.run(
            ReadyProgram { program, needs, inputs: &Inputs::new(), weights, spool: Some(&spool) },
            &mut NoOutputs,
        )?;
        Ok(spool)
    }

    /// Returns the video's path, or else that of the latents, and where the take's plan came from.
    fn run_take(&self, runner: &mut Runner, take: &Take, spool: Option<&Spool>) -> Result<(Option<PathBuf>, Origin)> {
        let (Take { request, token_ids, destinations, .. }, scope) = (take, take.scope());
        let mut given = if scope == Scope::Decode { Inputs::new() } else { take.load_inputs(&self.signals.stop)? };
        let latents = self.starting_latents(take)?;
        given.extend(latents.to_inputs());

        let (program, needs) = (&self.planner.trace(request, scope), &self.planner.needs(&take.worst_case(), scope));
        let reads_prompt = matches!(scope, Scope::Sample { shared: None, .. });
        let weights = &self.locate(&program.groups, if reads_prompt { slice::from_ref(token_ids) } else { &[] })?;
        let inputs = &inputs::complete(given, program, &self.checkpoint.config, request, take.seed);
        let state = take.state.as_ref().map(|state| state.path.clone());
        let mut outputs = Outputs::new(destinations, state, latents, &self.planner.model, request, token_ids)?;
        let own_spool = Spool::if_needed(&destinations.folder()?, program)?;
        let spool = own_spool.as_ref().or(spool);
        let origin = runner.run(ReadyProgram { program, needs, inputs, weights, spool }, &mut outputs)?;
        Ok((outputs.finish()?.or_else(|| destinations.latents.clone()), origin))
    }

    /// They have no rows if the take starts from noise.
    fn starting_latents(&self, take: &Take) -> Result<Latents> {
        if let Some(latents) = &take.latents {
            return Ok(Latents::clone(latents));
        }
        let (model, about) = (&self.planner.model, take.about(self.settings(take), self.decoder_paths.clone()));
        let mut latents = Latents::new(model, &take.request, about);
        // The state is read a second time, because a batch could not keep those of all its takes in memory.
        if let Some(state) = take.state.as_ref().filter(|_| take.first_pass > 0) {
            let saved = state.load(model, &take.request)?.filter(|saved| saved.about.passes_done == take.first_pass);
            let changed =
                || Error::bad_file(&state.path, "it changed after the run began").remedy("run the command again");
            latents.take_tensors_of(saved.ok_or_else(changed)?);
            let (passes_done, passes) = (take.first_pass, latents.about.passes);
            emit(PipelineEvent::Resuming { passes_done, passes, state: &state.path });
        }
        Ok(latents)
    }
}
