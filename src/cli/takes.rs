//! The takes of a command: what each asks for, where it goes, and what marks its state as its own.

use super::args::GenerateArgs;
use super::batch::Line;
use super::setup::{self, Defaults, Shape};
use crate::error::{Error, Result};
use crate::pipeline::output::{About, Destinations, PendingFile};
use crate::pipeline::prompt::present;
use crate::pipeline::resume::{Fingerprint, Stamps};
use crate::runtime::inputs::Inputs;
use crate::weights::{Checkpoint, Tokenizer};
use h3run_plan::{Component, Request};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

/// A line whose flags and inputs have been checked. That needs no checkpoint.
pub struct Asked {
    pub line: Line,
    prompt: String,
    pub shape: Shape,
}

/// What takes that differ only in their seeds have in common.
pub struct Subject {
    pub asked: Asked,
    pub token_ids: Vec<u32>,
    pub request: Request,
}

pub struct Take {
    /// An index into the command's subjects.
    pub subject: usize,
    pub seed: u64,
    pub destinations: Destinations,
    /// Where its state goes.
    pub folder: PathBuf,
}

pub fn check_lines(lines: Vec<Line>) -> Result<Vec<Asked>> {
    let mut all: Vec<Asked> = Vec::new();
    for line in lines {
        let missing = || Error::bad_input("there is no prompt; give --prompt or --prompt-file");
        let prompt = setup::prompt(&line.take)
            .and_then(|prompt| prompt.ok_or_else(missing))
            .map_err(|error| line.blame(error))?;
        let shape = Shape::new(&line.take, Defaults::USUAL).map_err(|error| line.blame(error))?;
        let dit = |shape: &Shape| Component::transformer_for(&shape.conditions());
        if all.first().is_some_and(|first| dit(&first.shape) != dit(&shape)) {
            let problem = "takes with and without references use different DiTs; put them in separate batches";
            return Err(line.blame(Error::bad_input(problem)));
        }
        all.push(Asked { line, prompt, shape });
    }
    Ok(all)
}

impl Subject {
    pub fn new(asked: Asked, checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<Self> {
        let presented = present(tokenizer, &asked.prompt, asked.shape.conditions());
        let (token_ids, conditions) = presented.map_err(|error| asked.line.blame(error))?;
        let request = asked.shape.request(token_ids.len(), conditions, &checkpoint.recipe);
        Ok(Self { request: request.map_err(|error| asked.line.blame(error))?, token_ids, asked })
    }

    /// Decodes its pictures, clips and sounds.
    pub fn load_inputs(&self, stop: &AtomicBool) -> Result<Inputs> {
        let mut tables = Inputs::new();
        let loaded =
            (0..).zip(&self.asked.shape.sources).try_for_each(|(item, source)| source.load(item, &mut tables, stop));
        loaded.map(|()| tables).map_err(|error| self.asked.line.blame(error))
    }

    /// `common` covers the weights and the device.
    pub fn fingerprint(&self, common: Fingerprint, stamps: &mut Stamps) -> Result<Fingerprint> {
        let (Request { width, height, frames, schedule, .. }, sources) = (&self.request, &self.asked.shape.sources);
        Ok(common
            .with((&self.token_ids, width, height, frames, schedule.video_sigmas(), schedule.audio_sigmas()))
            .with(Vec::from_iter(sources.iter().map(|source| source.treatment())))
            .with(sources.iter().map(|source| stamps.of(&source.path)).collect::<Result<Vec<_>>>()?))
    }

    /// `settings` holds what all takes share.
    pub fn about(&self, seed: u64, fingerprint: &str, mut settings: Value, args: &GenerateArgs) -> About {
        let Request { width, height, frames, schedule, .. } = &self.request;
        let rounded =
            |sigmas: &[f32]| Vec::from_iter(sigmas.iter().map(|&sigma| (f64::from(sigma) * 1e6).round() / 1e6));
        let own = json!({
            "seed": seed, "width": width, "height": height, "num_frames": frames, "passes": schedule.passes(),
            "video_sigmas": rounded(schedule.video_sigmas()), "audio_sigmas": rounded(schedule.audio_sigmas()),
            "inputs": Vec::from_iter(self.asked.shape.sources.iter().map(|source| last_name(&source.path))),
        });
        own.as_object().into_iter().flatten().for_each(|(key, value)| settings[key] = value.clone());
        // A Hub id stays as it is, and JSON cannot hold a path that is not UTF-8.
        let remembered = |path: &Option<PathBuf>| {
            let path = path.as_ref()?;
            Some(if path.exists() { std::path::absolute(path).ok()? } else { path.clone() })
                .filter(|path| path.to_str().is_some())
        };
        About {
            fingerprint: fingerprint.into(),
            passes_done: 0,
            passes: schedule.passes(),
            prompt: self.asked.prompt.clone(),
            settings: settings.to_string(),
            decoders: [&args.weights.model_path, &args.weights.vae, &args.weights.audio_vae].map(remembered),
        }
    }
}

/// A video gets passed around, so it does not carry the user's folders.
pub fn last_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

/// Every take, once each of its files is known to be writable and its own.
pub fn list(args: &GenerateArgs, subjects: &[Subject]) -> Result<Vec<Take>> {
    let count: usize = subjects.iter().map(|subject| subject.asked.line.seeds.len()).sum();
    let (mut takes, mut names) = (Vec::new(), Names::new(args.run.report.as_deref())?);
    for (index, line) in subjects.iter().map(|subject| &subject.asked.line).enumerate() {
        for &seed in &line.seeds {
            let number = takes.len() + 1;
            let numbered = |path: &Option<PathBuf>| {
                path.as_ref().map(|path| if count > 1 { with_number(path, number) } else { path.clone() })
            };
            let video = (!args.no_decode).then(|| line.output.as_ref().unwrap_or(&args.run.output).clone());
            let destinations =
                Destinations { video, dump: numbered(&args.run.dump), latents: numbered(&args.save_latents) };
            let folder = names.claim(&destinations).map_err(|error| line.blame(error))?;
            takes.push(Take { subject: index, seed, destinations, folder });
        }
    }
    Ok(takes)
}

/// `dump.safetensors` as `dump-0002.safetensors`.
fn with_number(path: &Path, number: usize) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(format!("-{number:04}"));
    path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
}

/// The files that a command will replace.
pub struct Names(BTreeSet<PathBuf>);

impl Names {
    pub fn new(report: Option<&Path>) -> Result<Self> {
        let report = report.map(|path| PendingFile::replacing("--report", path)).transpose()?;
        Ok(Self(report.iter().filter_map(PendingFile::fixed_path).collect()))
    }

    /// Returns the folder of the first of the files.
    pub fn claim(&mut self, destinations: &Destinations) -> Result<PathBuf> {
        let files = Vec::from_iter(destinations.open()?.into_iter().flatten());
        if let Some(path) = files.iter().filter_map(PendingFile::fixed_path).find(|path| !self.0.insert(path.clone())) {
            return Err(Error::bad_input(format!(
                "two takes, or two of --output, --save-latents, --dump and --report, name the same file, {}; \
                 give each its own, or give --output a folder",
                path.display()
            )));
        }
        Ok(files.first().map(|file| file.folder().into()).unwrap_or_default())
    }
}
