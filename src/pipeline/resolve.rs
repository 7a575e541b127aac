//! Step one: turns options into takes, a checkpoint and a machine. It reads headers and configs, but no weight.
//!
//! The checks come in the order of their cost, so that a mistake in the flags is found before any download.

use super::dit::Dit;
use super::edit::Recording;
use super::envelope::EnvelopeFile;
use super::listing::{check_decoding, check_destinations, check_prompts, list_takes, loading_bytes, measure_takes};
use super::lossy;
use super::machine::{Machine, decoder_parameters, dit_parameters};
use super::measure::Defaults;
use super::memory::Budget;
use super::options::{LossyOptions, NamedFile, Options, RunOptions};
use super::output::{About, Destinations, FileUses, LatentFile, LatentShape, Numbers, ReadFiles, format_of};
use super::planner::Planner;
use super::problems::Problems;
use super::resume::{DrawnSeeds, Stamps, WeightRecords};
use super::shot::{Shot, ShotKind};
use super::signals::Signals;
use super::soundtrack::SoundChoice;
use super::states::WeightStamps;
use super::take::{Scene, Take};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{PipelineEvent, emit};
use crate::media::Soundtrack;
use crate::runtime::rendezvous::Meeting;
use crate::weights::{Checkpoint, DecoderChoice, Purpose, Tokenizer, WeightOptions};
use h3run_plan::{Component, Device, Model, Preset, Request, Target};
use serde_json::{Map, Value};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The takes of one command, and all that they share.
pub struct Pipeline {
    pub takes: Vec<Take>,
    /// One, or two if only some shots have references. The first shot's comes first.
    pub dits: Vec<Dit>,
    pub machine: Machine,
    pub options: RunOptions,
    /// For a run on several ranks.
    pub(super) meeting: Option<Meeting>,
    pub(super) signals: Signals,
    pub(super) run_tags: Map<String, Value>,
    pub(super) expected_weights: WeightRecords,
    /// The weights that each kind of shot uses, once they have been found.
    pub(super) weight_stamps: BTreeMap<ShotKind, WeightStamps>,
    pub(super) stamps: Stamps,
    pub(super) file_uses: FileUses,
    pub(super) drawn_seeds: DrawnSeeds,
    /// See [`About::decoders`].
    pub(super) decoder_paths: [Option<PathBuf>; 3],
    /// With `--keep-going`, the kind of error of each line that is left out.
    pub(super) skipped: Vec<ErrorKind>,
}

impl Pipeline {
    /// For `Purpose::Plan` nothing large is fetched, a single take needs no prompt, and a GPU may be assumed.
    pub fn resolve(options: Options, purpose: Purpose, signals: Signals) -> Result<Self> {
        let mut problems = Problems::new(&options.run);
        let resolved = Self::resolve_good_lines(options, purpose, signals, &mut problems);
        match resolved {
            Ok(pipeline) => Ok(Self { skipped: problems.settle()?, ..pipeline }),
            Err(error) if error.kind() != ErrorKind::Interrupted && problems.is_fatal() => {
                problems.settle().and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    fn new(takes: Vec<Take>, dits: Vec<Dit>, machine: Machine, options: RunOptions, signals: Signals) -> Self {
        Self {
            takes,
            dits,
            machine,
            options,
            meeting: None,
            signals,
            run_tags: Map::new(),
            expected_weights: WeightRecords::new(),
            weight_stamps: BTreeMap::new(),
            stamps: Stamps::default(),
            file_uses: FileUses::default(),
            drawn_seeds: DrawnSeeds::default(),
            decoder_paths: [None, None, None],
            skipped: Vec::new(),
        }
    }

    fn resolve_good_lines(
        mut all: Options,
        purpose: Purpose,
        signals: Signals,
        problems: &mut Problems,
    ) -> Result<Self> {
        let is_run = purpose != Purpose::Plan;
        let device = all.run.ranks.device(&all.run)?;
        let meeting = is_run.then(|| all.run.ranks.meeting()).transpose()?.flatten();
        let envelope = all.run.envelope.as_deref().map(EnvelopeFile::read).transpose()?;
        let defaults = envelope.as_ref().filter(|_| !is_run).map_or(Ok(Defaults::USUAL), EnvelopeFile::largest)?;
        let defaults = Defaults { preset: all.run.lossy.preset, ..defaults };
        let drawn_seeds = if is_run { DrawnSeeds::recall(&mut all) } else { DrawnSeeds::default() };
        let mut takes = measure_takes(&all, defaults, problems)?;
        let read = ReadFiles::new(&all.takes.inputs, &all.weights);
        let Options { weights, run_tags, expected_weights, run: options, .. } = all;
        problems.sift(&mut takes, |take| check_prompts(take, is_run))?;
        let file_uses = check_destinations(&mut takes, read, &options, is_run, problems)?;
        // A single shot decodes its files before its first program anyway.
        if !is_run || options.is_batch {
            check_decoding(&mut takes, &signals, problems)?;
        }
        // A batch that will be refused is still checked further, to list every bad line, but nothing is fetched for it.
        let purpose = if problems.is_fatal() { Purpose::Plan } else { purpose };
        let device = envelope.as_ref().map_or(Ok(device), |file| file.device(device))?;
        let machine = Machine::find(device, options.ranks.local_rank());
        if is_run {
            meeting.iter().try_for_each(|_| machine.check_link())?;
            machine.check_software(device)?;
        }
        options.lossy.check(&machine)?;

        let decoder_paths = [&weights.model_path, &weights.vae, &weights.audio_vae].map(remembered);
        let checkpoints = open(&weights, &takes, purpose)?;
        let machine = machine.or_cpu_for(device, dit_parameters(&checkpoints[0].1.config.model));
        if is_run {
            machine.check_usable()?;
        }
        let targets = checkpoints.iter().map(|(_, Checkpoint { config, .. })| {
            options.ranks.check_heads(&config.model)?;
            Ok(Target { ranks: options.ranks.ranks(), ..options.lossy.target(&machine, &config.model)? })
        });
        let targets = targets.collect::<Result<Vec<_>>>()?;
        let tokenizer = match purpose {
            Purpose::Plan if takes[0].shots[0].options.prompt.is_none() => None,
            Purpose::Plan => checkpoints[0].1.own_tokenizer()?,
            _ => Some(checkpoints[0].1.tokenizer()?),
        };
        complete(&mut takes, tokenizer.as_ref(), &checkpoints, defaults, problems)?;
        // It takes a few hundred MiB, which would otherwise be missing from the budget.
        drop(tokenizer);

        let budget = match (options.memory, &machine) {
            // A plan may be meant for another machine, so --memory is taken at its word.
            (Some(memory), _) if !is_run => Budget::given(memory),
            (_, Machine::NoGpu(_)) => Budget::of_idle_spark(),
            (memory, _) => Budget::available(machine.gpu())?.capped(memory),
        };
        let (mut dits, loading_bytes) = (Vec::new(), loading_bytes(&takes)?);
        for ((component, checkpoint), target) in checkpoints.into_iter().zip(targets) {
            let shots = Vec::from_iter(shots_of(&takes).filter(|shot| shot.request.transformer() == component));
            let model = &checkpoint.config.model;
            lossy::advise(&shots, model, target, &checkpoint.recipe);
            let envelope = envelope.as_ref().map(|file| file.place(model, target, &shots)).transpose()?;
            let planner =
                Planner::new(model, target, budget.clone()).with_envelope(envelope).with_loading_bytes(loading_bytes);
            dits.push(Dit::new(component, checkpoint, planner));
        }
        let mut pipeline = Self::new(takes, dits, machine, options, signals);
        pipeline.check_memory(problems)?;
        Ok(Self { meeting, run_tags, expected_weights, file_uses, drawn_seeds, decoder_paths, ..pipeline })
    }

    /// One take, which decodes the latents in a file. `inputs` are the other files that the command's flags name.
    pub fn resolve_decoding(
        path: &Path,
        sound: SoundChoice,
        mut inputs: Vec<NamedFile>,
        weights: WeightOptions,
        options: RunOptions,
        signals: Signals,
    ) -> Result<Self> {
        if options.envelope.is_some() {
            return Err(Error::bad_input("decoding is planned at start").at("--plan").remedy("leave the flag out"));
        }
        if let Some(flag) = options.lossy.sol_flag() {
            return Err(Error::bad_input("decoding does not run the DiT").at(flag).remedy("leave the flag out"));
        }
        let (device, meeting) = (options.ranks.device(&options)?, options.ranks.meeting()?);
        let file = Rc::new(LatentFile::open(path)?);
        let (LatentShape { canvas, frames, .. }, About { passes_done, passes, .. }) = (file.shape, &file.about);
        format_of(canvas).check()?;
        if passes_done < passes {
            emit(PipelineEvent::LatentsUnfinished { passes_done: *passes_done, passes: *passes });
        }
        let options = RunOptions { has_metadata: options.has_metadata && !file.about.no_metadata, ..options };
        let weights = with_remembered_decoders(weights, &file.about);
        inputs.push(NamedFile { source: "the latents".into(), path: path.into() });
        let (mut soundtrack, mut soundtrack_first_frame) = (None, 0);
        if let Some((path, first_frame)) = sound.soundtrack_for(&file)? {
            let probed = Soundtrack::probe(&path, first_frame + frames).map_err(|error| error.at("--soundtrack"))?;
            (soundtrack, soundtrack_first_frame) = (Some(probed), first_frame);
            inputs.push(NamedFile { source: "--soundtrack".into(), path });
        }
        let mut takes = vec![Take {
            earlier: Some(Recording::Latents(file.clone())),
            scenes: vec![Scene { shots: 0..0, frames: 0..frames }],
            soundtrack,
            soundtrack_first_frame,
            ..Take::new(canvas, Destinations::new(&options, None, Numbers::ALONE))
        }];
        let read = ReadFiles::new(&inputs, &weights);
        let file_uses = check_destinations(&mut takes, read, &options, true, &mut Problems::new(&options))?;
        let machine = Machine::find(device, options.ranks.local_rank());
        meeting.iter().try_for_each(|_| machine.check_link())?;
        machine.check_software(device)?;
        LossyOptions { preset: Preset::Exact, ..options.lossy }.check(&machine)?;

        let checkpoint = Checkpoint::open_decoders(weights)?;
        checkpoint.announce();
        let model = &checkpoint.config.model;
        check_channels(&takes[0], model)?;
        let machine = machine.or_cpu_for(device, decoder_parameters(model));
        machine.check_usable()?;
        let budget = Budget::available(machine.gpu())?.capped(options.memory);
        let target = Target { ranks: options.ranks.ranks(), ..options.lossy.decoding_target(&machine, model)? };
        let planner = Planner::new(model, target, budget);
        let dits = vec![Dit::new(Component::Transformer, checkpoint, planner)];
        Ok(Self { meeting, file_uses, ..Self::new(takes, dits, machine, options, signals) })
    }

    pub fn shots(&self) -> impl Iterator<Item = &Shot> {
        shots_of(&self.takes)
    }

    /// Either of them serves a program that does not run the DiT.
    pub fn dit(&self, request: &Request) -> &Dit {
        self.dits.iter().find(|dit| dit.component == request.transformer()).unwrap_or(&self.dits[0])
    }

    /// For what does not depend on the DiT.
    pub fn model(&self) -> &Model {
        &self.dits[0].planner.model
    }

    pub fn budget(&self) -> &Budget {
        &self.dits[0].planner.budget
    }
}

/// Fetches and checks every file that the takes would need, on any device.
pub fn fetch(options: Options, purpose: Purpose, signals: &Signals) -> Result {
    let (mut takes, mut problems) = (list_takes(&options)?, Problems::new(&options.run));
    let checkpoints = open(&options.weights, &takes, purpose)?;
    complete(&mut takes, Some(&checkpoints[0].1.tokenizer()?), &checkpoints, Defaults::USUAL, &mut problems)?;
    problems.settle()?;
    for (component, checkpoint) in &checkpoints {
        let shots = one_of_each_kind(&takes).filter(|shot| shot.request.transformer() == *component);
        let groups = shots.flat_map(|shot| shot.groups(&checkpoint.config.model, Target::new(Device::Cuda)));
        checkpoint.locate(&Vec::from_iter(groups), &[&[]], &signals.stop)?;
    }
    checkpoints.iter().try_for_each(|(_, checkpoint)| checkpoint.finish_refresh())
}

fn shots_of(takes: &[Take]) -> impl Iterator<Item = &Shot> {
    takes.iter().flat_map(|take| &take.shots)
}

/// Together, these shots use every weight that any shot does.
pub fn one_of_each_kind(takes: &[Take]) -> impl Iterator<Item = &Shot> {
    let mut kinds = BTreeSet::new();
    shots_of(takes).filter(move |shot| kinds.insert(shot.kind()))
}

/// One checkpoint for each DiT that is used.
fn open(weights: &WeightOptions, takes: &[Take], purpose: Purpose) -> Result<Vec<(Component, Checkpoint)>> {
    let (needs_encoders, mut seen) = (shots_of(takes).any(Shot::may_encode), BTreeSet::new());
    let dits = shots_of(takes).map(|shot| shot.request.transformer()).filter(|&dit| seen.insert(dit));
    let opened = dits.map(|dit| {
        let checkpoint = Checkpoint::open(weights.clone(), dit, needs_encoders, purpose)?;
        checkpoint.announce();
        Ok((dit, checkpoint))
    });
    opened.collect()
}

/// Fills in what depends on the checkpoints.
fn complete(
    takes: &mut Vec<Take>,
    tokenizer: Option<&Tokenizer>,
    checkpoints: &[(Component, Checkpoint)],
    defaults: Defaults,
    problems: &mut Problems,
) -> Result {
    let mut completed = HashMap::<_, Shot>::new();
    problems.sift(takes, |take| {
        check_channels(take, &checkpoints[0].1.config.model)?;
        for shot in &mut take.shots {
            if let Some(with_other_seed) = completed.get(&Rc::as_ptr(&shot.options)) {
                *shot = Shot { seed: shot.seed, ..with_other_seed.clone() };
                continue;
            }
            let recipe = &checkpoints[usize::from(checkpoints[0].0 != shot.request.transformer())].1.recipe;
            shot.complete(tokenizer, recipe, defaults).map_err(|error| shot.blame(error))?;
            completed.insert(Rc::as_ptr(&shot.options), shot.clone());
        }
        Ok(())
    })
}

fn check_channels(take: &Take, model: &Model) -> Result {
    let suits = |shape: LatentShape| shape == LatentShape::of_size(model, shape.canvas, shape.frames);
    take.latent_files().find(|file| !suits(file.shape)).map_or(Ok(()), |file| {
        let error = Error::bad_file(&file.path, "its channels are not those of these VAEs");
        Err(take.blame(error.remedy("give the checkpoint that sampled it")))
    })
}

/// A local path is made absolute, and a Hub id stays as it is.
fn remembered(path: &Option<PathBuf>) -> Option<PathBuf> {
    path.as_ref().and_then(|path| if path.exists() { std::path::absolute(path).ok() } else { Some(path.clone()) })
}

fn with_remembered_decoders(weights: WeightOptions, about: &About) -> WeightOptions {
    if weights.model_path.is_some() {
        return weights;
    }
    let [model_path, vae, audio_vae] = about.decoders();
    let vae = vae.filter(|_| weights.decoder == DecoderChoice::Full);
    model_path.iter().for_each(|path| emit(PipelineEvent::ModelPathRemembered { path }));
    WeightOptions { model_path, vae: weights.vae.or(vae), audio_vae: weights.audio_vae.or(audio_vae), ..weights }
}
