//! A take: one video to be made, with all that has been resolved about it.

use super::measure::{self, Defaults};
use super::options::{RunOptions, TakeOptions};
use super::output::{About, Destinations, Latents, last_name};
use super::prompt::present;
use super::resume::State;
use crate::error::{Error, Result};
use crate::media::InputFile;
use crate::runtime::inputs::Inputs;
use crate::weights::{Recipe, Tokenizer};
use h3run_plan::{Conditions, Request, Scope, Shared};
use serde_json::{Map, Value, json};
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

/// For a plan that is made without a tokenizer. English has about four bytes to a token, so this errs on the safe side.
const BYTES_PER_TOKEN: usize = 3;

#[derive(Clone)]
pub struct Take {
    /// The index of its [`TakeOptions`]. Takes with the same one differ only in their seeds and destinations.
    pub line: usize,
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    pub prompt: Option<Rc<str>>,
    /// Empty if there is no prompt or no tokenizer, and when only decoding.
    pub token_ids: Rc<[u32]>,
    pub files: Rc<[InputFile]>,
    pub request: Request,
    /// The most tokens of any take of this shape. They are all planned for that many, and so share one plan.
    pub tokens_max: u32,
    pub seed: u64,
    pub destinations: Destinations,
    /// For `decode`, which starts from these instead of sampling.
    pub latents: Option<Rc<Latents>>,
    /// Where its progress is saved. It is known once the weights have been found, since its name depends on them.
    pub state: Option<State>,
    /// The passes that an earlier run has made.
    pub first_pass: u32,
    /// Where a batch's shared program leaves this take's results.
    pub shared: Option<Shared>,
}

impl Take {
    pub fn new(request: Request, destinations: Destinations) -> Self {
        Self {
            line: 0,
            place: None,
            prompt: None,
            token_ids: Rc::default(),
            files: Rc::default(),
            tokens_max: request.tokens,
            request,
            seed: 0,
            destinations,
            latents: None,
            state: None,
            first_pass: 0,
            shared: None,
        }
    }

    /// Every take of a command, checked as far as that can be done without a checkpoint.
    pub fn list(lines: &[TakeOptions], run: &RunOptions, defaults: Defaults) -> Result<Vec<Self>> {
        let count: usize = lines.iter().map(|options| options.seeds.len()).sum();
        let mut takes: Vec<Self> = Vec::with_capacity(count);
        for (line, options) in lines.iter().enumerate() {
            let key = |line: usize| (&lines[line].size, &lines[line].inputs, &lines[line].schedule);
            // Measuring a clip runs ffmpeg, so lines that differ only in their prompts share the result.
            let (request, files) = match takes.iter().find(|earlier| key(earlier.line) == key(line)) {
                Some(earlier) => (earlier.request.clone(), earlier.files.clone()),
                None => measure::measure(options, defaults)
                    .map(|(request, files)| (request, files.into()))
                    .map_err(|error| at(&options.place, error))?,
            };
            if takes.first().is_some_and(|first| first.request.transformer() != request.transformer()) {
                let error = Error::bad_input("takes with and without references use different DiTs");
                return Err(at(&options.place, error.remedy("put them in separate batches")));
            }
            let prompt = options.prompt.as_deref().map(Rc::from);
            for &seed in &options.seeds {
                let destinations =
                    Destinations::new(run, options.output.as_deref(), (count > 1).then_some(takes.len() + 1));
                let (place, prompt, files) = (options.place.clone(), prompt.clone(), files.clone());
                takes.push(Self { line, place, prompt, files, seed, ..Self::new(request.clone(), destinations) });
            }
        }
        Ok(takes)
    }

    /// Fills in what depends on the checkpoint: the tokens and the schedule.
    pub fn complete_all(
        takes: &mut [Self],
        lines: &[TakeOptions],
        tokenizer: Option<&Tokenizer>,
        recipe: &Recipe,
        defaults: Defaults,
    ) -> Result {
        let mut tokens_max = HashMap::new();
        for seeds in takes.chunk_by_mut(|a, b| a.line == b.line) {
            let first = &seeds[0];
            let completed = first.completed(&lines[first.line], tokenizer, recipe, defaults);
            let (request, token_ids) = completed.map_err(|error| first.blame(error))?;
            let most = tokens_max.entry(request.shape()).or_insert(0);
            *most = request.tokens.max(*most);
            for take in seeds {
                (take.request, take.token_ids) = (request.clone(), token_ids.clone());
            }
        }
        for take in takes {
            take.tokens_max = tokens_max[&take.request.shape()];
        }
        Ok(())
    }

    fn completed(
        &self,
        options: &TakeOptions,
        tokenizer: Option<&Tokenizer>,
        recipe: &Recipe,
        defaults: Defaults,
    ) -> Result<(Request, Rc<[u32]>)> {
        let items = self.request.conditions.items.clone();
        let (tokens, token_ids, conditions) = if let Some((prompt, tokenizer)) = self.prompt.as_ref().zip(tokenizer) {
            let (token_ids, conditions) = present(tokenizer, prompt, items)?;
            (token_ids.len().try_into().unwrap_or(u32::MAX), token_ids, conditions)
        } else {
            let (conditions, label_tokens) = Conditions::with_assumed_labels(items);
            (self.estimated_tokens().unwrap_or(defaults.tokens).saturating_add(label_tokens), Vec::new(), conditions)
        };
        let schedule = measure::schedule(&options.schedule, recipe, defaults)?;
        let request = Request { tokens, schedule, conditions, ..self.request };
        request.check().map_err(Error::bad_input)?;
        Ok((request, token_ids.into()))
    }

    /// The length that is assumed for a prompt which has not been tokenised.
    pub fn estimated_tokens(&self) -> Option<u32> {
        let prompt = self.prompt.as_ref().filter(|_| self.token_ids.is_empty())?;
        Some(prompt.len().div_ceil(BYTES_PER_TOKEN) as u32)
    }

    /// Names this take's line in an error.
    pub fn blame(&self, error: Error) -> Error {
        at(&self.place, error)
    }

    /// The request that its plan is made for.
    pub fn worst_case(&self) -> Request {
        Request { tokens: self.tokens_max, ..self.request.clone() }
    }

    /// What it would take to make it alone and from the start.
    pub fn whole_scope(&self) -> Scope {
        if self.latents.is_some() { Scope::Decode } else { Scope::WHOLE }
    }

    /// What is left for its own program to do.
    pub fn scope(&self) -> Scope {
        let (first_pass, decodes) = (self.first_pass, self.destinations.video.is_some());
        // A dump holds the prompt's embeddings too, so it needs the text encoder even after the last pass.
        let is_sampled = first_pass == self.request.schedule.passes() && self.destinations.dump.is_none();
        if self.latents.is_some() || (is_sampled && decodes) {
            return Scope::Decode;
        }
        Scope::Sample { first_pass, decodes, shared: self.shared }
    }

    /// Takes that agree in this use the same weights: whether they have pictures or clips, and whether sounds.
    pub fn input_kinds(&self) -> (bool, bool) {
        (self.request.conditions.footage_rows() > 0, self.request.conditions.sound_rows() > 0)
    }

    /// Decodes its pictures, clips and sounds.
    pub fn load_inputs(&self, stop: &AtomicBool) -> Result<Inputs> {
        let mut inputs = Inputs::new();
        let loaded = (0..).zip(self.files.iter()).try_for_each(|(item, file)| file.load(item, &mut inputs, stop));
        loaded.map(|()| inputs).map_err(|error| self.blame(error))
    }

    /// What is stored with its latents. `settings` has the MP4's tags about the run, to which this adds its own.
    pub fn about(&self, mut settings: Map<String, Value>, decoders: [Option<PathBuf>; 3]) -> About {
        let Request { width, height, frames, schedule, .. } = &self.request;
        let rounded =
            |sigmas: &[f32]| Vec::from_iter(sigmas.iter().map(|&sigma| (f64::from(sigma) * 1e6).round() / 1e6));
        let own = json!({
            "seed": self.seed, "width": width, "height": height, "num_frames": frames, "passes": schedule.passes(),
            "video_sigmas": rounded(schedule.video_sigmas()), "audio_sigmas": rounded(schedule.audio_sigmas()),
            "inputs": Vec::from_iter(self.files.iter().map(|file| last_name(&file.path))),
        });
        settings.extend(own.as_object().cloned().unwrap_or_default());
        settings.extend(schedule.method().tag().map(|tag| ("sampler".into(), tag.into())));
        About {
            fingerprint: self.state.as_ref().map(|state| state.fingerprint.clone()).unwrap_or_default(),
            passes_done: self.first_pass,
            passes: schedule.passes(),
            prompt: self.prompt.as_deref().unwrap_or_default().into(),
            settings: Value::Object(settings).to_string(),
            decoders,
        }
    }
}

fn at(place: &Option<String>, error: Error) -> Error {
    place.iter().fold(error, Error::at)
}
