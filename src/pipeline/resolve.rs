//! Step one: turns options into takes, a checkpoint and a machine. It reads headers and configs, but no weight.
//!
//! The checks come in the order of their cost, so that a mistake in the flags is found before any download.

use super::envelope::EnvelopeFile;
use super::lossy;
use super::machine::{Machine, decoder_parameters, dit_parameters};
use super::measure::Defaults;
use super::memory::Budget;
use super::options::{LossyOptions, Options, RunOptions};
use super::output::{About, Destinations, Latents, UsedNames, format_of};
use super::planner::Planner;
use super::signals::Signals;
use super::take::Take;
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::runtime::reader::WeightPieces;
use crate::weights::{Checkpoint, DecoderChoice, Purpose, WeightOptions};
use h3run_plan::{Device, Group, Numerics, Preset, Scope, Target, groups_of};
use serde_json::{Map, Value};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

/// The takes of one command, and all that they share.
pub struct Pipeline {
    pub takes: Vec<Take>,
    pub checkpoint: Checkpoint,
    pub machine: Machine,
    pub planner: Planner,
    pub(super) options: RunOptions,
    pub(super) signals: Signals,
    pub(super) began: Instant,
    pub(super) weight_tags: Map<String, Value>,
    /// See [`About::decoders`].
    pub(super) decoder_paths: [Option<PathBuf>; 3],
    located: RefCell<Option<Located>>,
}

struct Located {
    groups: Vec<Group>,
    prompts: Vec<Rc<[u32]>>,
    weights: Rc<WeightPieces>,
}

impl Pipeline {
    /// For `Purpose::Plan` nothing large is fetched, a single take needs no prompt, and a GPU may be assumed.
    pub fn resolve(options: Options, purpose: Purpose, signals: Signals) -> Result<Self> {
        let (began, is_run) = (Instant::now(), purpose != Purpose::Plan);
        let Options { takes: lines, weights, weight_tags, run: options } = options;
        let envelope = options.envelope.as_deref().map(EnvelopeFile::read).transpose()?;
        let defaults = envelope.as_ref().filter(|_| !is_run).map_or(Ok(Defaults::USUAL), EnvelopeFile::largest)?;
        let defaults = Defaults { preset: options.lossy.preset, ..defaults };
        let mut takes = Take::list(&lines, &options, defaults)?;
        if let Some(take) = takes.iter().find(|take| take.prompt.is_none() && (is_run || take.place.is_some())) {
            return Err(take.blame(Error::bad_input("there is no prompt").remedy("give --prompt or --prompt-file")));
        }
        check_destinations(&takes, &options, is_run)?;
        let device = envelope.as_ref().map_or(Ok(options.device), |file| file.device(options.device))?;
        let machine = Machine::find(device);
        if is_run {
            machine.check_software(device)?;
        }
        options.lossy.check(&machine)?;

        let decoder_paths = [&weights.model_path, &weights.vae, &weights.audio_vae].map(remembered);
        let checkpoint = open(weights, &takes, purpose)?;
        let model = &checkpoint.config.model;
        let machine = machine.or_cpu_for(device, dit_parameters(model));
        if is_run {
            machine.check_usable()?;
        }
        let target = options.lossy.target(&machine, model)?;
        let tokenizer = match purpose {
            Purpose::Plan if takes[0].prompt.is_none() => None,
            Purpose::Plan => checkpoint.own_tokenizer()?,
            _ => Some(checkpoint.tokenizer()?),
        };
        Take::complete_all(&mut takes, &lines, tokenizer.as_ref(), &checkpoint.recipe, defaults)?;
        // It takes a few hundred MiB, which would otherwise be missing from the budget.
        drop(tokenizer);
        lossy::advise(&takes, &lines, model, target, &checkpoint.recipe);

        let envelope = envelope.map(|file| file.place(model, target, &takes)).transpose()?;
        let budget = match (options.memory, &machine) {
            // A plan may be meant for another machine, so --memory is taken at its word.
            (Some(memory), _) if !is_run => Budget::given(memory),
            (_, Machine::NoGpu(_)) => Budget::of_idle_spark(),
            (memory, _) => Budget::available(machine.gpu())?.capped(memory),
        };
        let (planner, located) = (Planner::new(model, target, budget).with_envelope(envelope), None.into());
        Ok(Self { takes, checkpoint, machine, planner, options, signals, began, weight_tags, decoder_paths, located })
    }

    /// One take, which decodes the latents in a file.
    pub fn resolve_decoding(
        path: &Path,
        weights: WeightOptions,
        options: RunOptions,
        signals: Signals,
    ) -> Result<Self> {
        let began = Instant::now();
        if options.envelope.is_some() {
            return Err(Error::bad_input("decoding is planned at start").at("--plan").remedy("leave the flag out"));
        }
        if let Some(flag) = options.lossy.sol_flag() {
            return Err(Error::bad_input("decoding does not run the DiT").at(flag).remedy("leave the flag out"));
        }
        let (mut latents, request) = Latents::read(path)?;
        format_of(request.width, request.height).check()?;
        let About { passes_done, passes, .. } = latents.about;
        if passes_done < passes {
            emit(PipelineEvent::LatentsUnfinished { passes_done, passes });
        }
        let mut takes = vec![Take::new(request, Destinations::new(&options, None, None))];
        check_destinations(&takes, &options, true)?;
        let machine = Machine::find(options.device);
        machine.check_software(options.device)?;
        LossyOptions { preset: Preset::Exact, ..options.lossy }.check(&machine)?;

        let checkpoint = Checkpoint::open_decoders(with_remembered_decoders(weights, &latents.about))?;
        checkpoint.announce();
        let model = &checkpoint.config.model;
        if Latents::new(model, &takes[0].request, About::default()).shapes() != latents.shapes() {
            let error = Error::bad_file(path, "its channels are not those of these VAEs");
            return Err(error.remedy("give the checkpoint that sampled it"));
        }
        let machine = machine.or_cpu_for(options.device, decoder_parameters(model));
        machine.check_usable()?;
        let budget = Budget::available(machine.gpu())?.capped(options.memory);
        let planner = Planner::new(model, options.lossy.decoding_target(&machine, model)?, budget);
        let decoding = planner.needs(&takes[0].request, Scope::Decode);
        latents.about.set_decoder_tags(Numerics::of_decoder(&model.variant, &decoding.outline).tags());
        takes[0].latents = Some(latents.into());
        let (weight_tags, decoder_paths, located) = Default::default();
        Ok(Self { takes, checkpoint, machine, planner, options, signals, began, weight_tags, decoder_paths, located })
    }

    /// Fetches and checks the weights of `groups`. The latest answer is kept, since the next question is often the
    /// same.
    pub(super) fn locate(&self, groups: &[Group], prompts: &[Rc<[u32]>]) -> Result<Rc<WeightPieces>> {
        let mut latest = self.located.borrow_mut();
        if let Some(latest) = latest.as_ref().filter(|latest| latest.groups == groups && latest.prompts == prompts) {
            return Ok(latest.weights.clone());
        }
        let token_ids = Vec::from_iter(prompts.iter().map(|prompt| &prompt[..]));
        let weights = Rc::new(self.checkpoint.locate(groups, &token_ids, &self.signals.stop)?);
        *latest = Some(Located { groups: groups.into(), prompts: prompts.into(), weights: weights.clone() });
        Ok(weights)
    }
}

/// Fetches and checks every file that the takes would need, on any device.
pub fn fetch(Options { takes: lines, weights, run, .. }: Options, purpose: Purpose, signals: &Signals) -> Result {
    let mut takes = Take::list(&lines, &run, Defaults::USUAL)?;
    let checkpoint = open(weights, &takes, purpose)?;
    let tokenizer = checkpoint.tokenizer()?;
    Take::complete_all(&mut takes, &lines, Some(&tokenizer), &checkpoint.recipe, Defaults::USUAL)?;
    let (model, target) = (&checkpoint.config.model, Target::new(Device::Cuda));
    let groups = one_of_each_kind(&takes).flat_map(|take| groups_of(model, &take.request, target, Scope::WHOLE));
    checkpoint.locate(&Vec::from_iter(groups), &[&[]], &signals.stop)?;
    checkpoint.finish_refresh()
}

/// Together, these takes use every weight that any take does.
pub fn one_of_each_kind(takes: &[Take]) -> impl Iterator<Item = &Take> {
    let mut kinds = BTreeSet::new();
    takes.iter().filter(move |take| kinds.insert(take.input_kinds()))
}

fn open(weights: WeightOptions, takes: &[Take], purpose: Purpose) -> Result<Checkpoint> {
    let conditions = Vec::from_iter(takes.iter().flat_map(|take| take.request.conditions.items.iter().copied()));
    let checkpoint = Checkpoint::open(weights, &conditions, purpose)?;
    checkpoint.announce();
    Ok(checkpoint)
}

/// A plan may be meant for another machine, so only a run asks whether this one's folders can be written.
fn check_destinations(takes: &[Take], options: &RunOptions, is_run: bool) -> Result {
    let mut names = UsedNames::new(is_run);
    names.add_report(options.report.as_deref())?;
    takes.iter().try_for_each(|take| names.add(&take.destinations).map_err(|error| take.blame(error)))
}

/// A local path is made absolute, and a Hub id stays as it is. JSON cannot hold a path that is not UTF-8.
fn remembered(path: &Option<PathBuf>) -> Option<PathBuf> {
    let path = path.as_ref()?;
    Some(if path.exists() { std::path::absolute(path).ok()? } else { path.clone() })
        .filter(|path| path.to_str().is_some())
}

fn with_remembered_decoders(weights: WeightOptions, about: &About) -> WeightOptions {
    if weights.model_path.is_some() {
        return weights;
    }
    let [model_path, vae, audio_vae] = about.decoders.clone();
    let vae = vae.filter(|_| weights.decoder == DecoderChoice::Full);
    model_path.iter().for_each(|path| emit(PipelineEvent::ModelPathRemembered { path }));
    WeightOptions { model_path, vae: weights.vae.or(vae), audio_vae: weights.audio_vae.or(audio_vae), ..weights }
}
