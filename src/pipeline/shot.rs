//! A shot: one run of the sampler, with all that has been resolved about it.

use super::edit::Edit;
use super::measure::{self, Defaults};
use super::options::ShotOptions;
use super::output::last_name;
use super::prompt::present;
use super::resume::State;
use crate::error::{Error, Result};
use crate::media::{Fit, InputFile};
use crate::runtime::inputs::Inputs;
use crate::weights::{Recipe, Tokenizer};
use h3run_plan::{Component, Conditions, Group, Model, Request, Scope, Shared, Target, groups_of};
use serde_json::{Map, Value, json};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

/// For a plan that is made without a tokenizer. English has about four bytes to a token, so this errs on the safe side.
const BYTES_PER_TOKEN: usize = 3;

#[derive(Clone)]
pub struct Shot {
    /// Shots that share these differ only in their seeds.
    pub options: Rc<ShotOptions>,
    /// Empty if there is no prompt or no tokenizer.
    pub token_ids: Rc<[u32]>,
    pub files: Rc<[InputFile]>,
    /// That of its options, once it is known whether the canvas follows an input.
    pub fit: Fit,
    pub edit: Option<Rc<Edit>>,
    pub request: Request,
    /// The most tokens of any shot of this shape. They are all planned for that many, and so share one plan.
    pub tokens_max: u32,
    pub seed: u64,
    /// Those that its schedule was made with.
    pub shifts: [f64; 2],
    /// Where its progress is saved. It is known once the weights have been found, since its name depends on them.
    pub state: Option<State>,
    /// The passes that an earlier run has made.
    pub first_pass: u32,
    /// Where the shared programs leave this shot's results.
    pub shared: Option<Shared>,
}

/// Shots of one kind use the same weights.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShotKind {
    dit: Component,
    needs_vision: bool,
    pub encodes_footage: bool,
    pub encodes_sound: bool,
}

impl Shot {
    pub fn new(
        options: Rc<ShotOptions>,
        request: Request,
        files: Rc<[InputFile]>,
        fit: Fit,
        edit: Option<Edit>,
    ) -> Self {
        let (token_ids, seed, shifts, state, first_pass, shared) = Default::default();
        let (edit, tokens_max) = (edit.map(Rc::new), request.tokens);
        Self { options, token_ids, files, fit, edit, request, tokens_max, seed, shifts, state, first_pass, shared }
    }

    /// Fills in what depends on the checkpoint: the tokens and the schedule.
    pub fn complete(&mut self, tokenizer: Option<&Tokenizer>, recipe: &Recipe, defaults: Defaults) -> Result {
        let Conditions { items, keeps_rows, .. } = self.request.conditions.clone();
        let (tokens, conditions) = if let Some((prompt, tokenizer)) = self.options.prompt.as_ref().zip(tokenizer) {
            let (token_ids, conditions) = present(tokenizer, prompt, items)?;
            self.token_ids = token_ids.into();
            (self.token_ids.len().try_into().unwrap_or(u32::MAX), conditions)
        } else {
            let (conditions, label_tokens) = Conditions::with_assumed_labels(items);
            (self.estimated_tokens().unwrap_or(defaults.tokens).saturating_add(label_tokens), conditions)
        };
        self.shifts = measure::shifts(&self.options.schedule, recipe);
        let schedule = measure::schedule(&self.options, recipe, defaults)?;
        self.request =
            Request { tokens, schedule, conditions: Conditions { keeps_rows, ..conditions }, ..self.request };
        self.request.check().map_err(Error::bad_input)?;
        let has_strength = self.options.edit.strength.is_some();
        self.edit.iter().try_for_each(|edit| edit.check_schedule(&self.request, has_strength))
    }

    /// The length that is assumed for a prompt which has not been tokenised.
    pub fn estimated_tokens(&self) -> Option<u32> {
        let prompt = self.options.prompt.as_ref().filter(|_| self.token_ids.is_empty())?;
        Some(prompt.len().div_ceil(BYTES_PER_TOKEN) as u32)
    }

    /// Names this shot's line in an error.
    pub fn blame(&self, error: Error) -> Error {
        self.options.blame(error)
    }

    /// The request that its plan is made for.
    pub fn worst_case(&self) -> Request {
        Request { tokens: self.tokens_max, ..self.request.clone() }
    }

    pub fn is_sampled(&self) -> bool {
        self.first_pass == self.request.schedule.passes()
    }

    pub fn state(&self) -> &State {
        self.state.as_ref().expect("every shot is given its state before any is made")
    }

    pub fn kind(&self) -> ShotKind {
        let encoding = self.encoding();
        let all = || [&self.request].into_iter().chain(&encoding).map(|request| &request.conditions);
        ShotKind {
            dit: self.request.transformer(),
            needs_vision: self.request.conditions.needs_vision(),
            encodes_footage: all().any(|conditions| conditions.footage_rows() > 0),
            encodes_sound: all().any(|conditions| conditions.sound_rows() > 0),
        }
    }

    /// Every weight that is read to sample and decode it.
    pub fn groups(&self, model: &Model, target: Target) -> Vec<Group> {
        let mut groups = groups_of(model, &self.request, target, Scope::WHOLE);
        groups.extend(self.encoding().iter().flat_map(|encoding| groups_of(model, encoding, target, Scope::Encode)));
        groups
    }

    pub fn encoding(&self) -> Option<Request> {
        self.edit.as_ref()?.encoding(&self.request)
    }

    pub fn may_encode(&self) -> bool {
        !self.files.is_empty() || self.edit.as_ref().is_some_and(|edit| edit.may_encode(&self.request))
    }

    /// Decodes its pictures, clips and sounds.
    pub fn load_inputs(&self, stop: &AtomicBool) -> Result<Inputs> {
        let mut inputs = Inputs::new();
        let loaded = (0..).zip(self.files.iter()).try_for_each(|(item, file)| file.load(item, &mut inputs, stop));
        loaded.map(|()| inputs).map_err(|error| self.blame(error))
    }

    /// What the MP4's tags say about it.
    pub fn settings(&self) -> Map<String, Value> {
        let Request { width, height, frames, schedule, .. } = &self.request;
        let rounded =
            |sigmas: &[f32]| Vec::from_iter(sigmas.iter().map(|&sigma| (f64::from(sigma) * 1e6).round() / 1e6));
        let own = json!({
            "seed": self.seed, "width": width, "height": height, "num_frames": frames, "passes": schedule.passes(),
            "video_sigmas": rounded(schedule.video_sigmas()), "audio_sigmas": rounded(schedule.audio_sigmas()),
            "inputs": Vec::from_iter(self.files.iter().map(|file| last_name(&file.path))),
        });
        let mut settings = own.as_object().cloned().unwrap_or_default();
        settings.extend(schedule.method().tag().map(|tag| ("sampler".into(), tag.into())));
        if self.uses_fit() {
            settings.insert("fit".into(), self.fit.name().into());
        }
        settings
    }

    /// Whether it has a keyframe or a source, or continues a file.
    fn uses_fit(&self) -> bool {
        let has_past = self.edit.as_ref().is_some_and(|edit| edit.past_recording().is_some());
        has_past || self.options.edit.source.is_some() || !self.options.inputs.keyframes.is_empty()
    }
}
