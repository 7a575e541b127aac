//! A shot: one run of the sampler.

use super::edit::Edit;
use super::measure::{self, Defaults};
use super::specs::ShotSpec;
use super::tokens::present;
use crate::error::{Error, Result};
use crate::media::{Fit, InputFile};
use crate::runtime::inputs::Inputs;
use crate::weights::{Recipe, Tokenizer};
use h3run_plan::{Component, Conditions, Group, Model, Request, Scope, Target, groups_of};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

/// The bytes per token that a plan assumes without a tokenizer. English has about four, so this errs on the safe side.
const BYTES_PER_TOKEN: usize = 3;

/// All of a shot that depends neither on the checkpoint nor on the seed.
pub struct Setup {
    pub spec: Rc<ShotSpec>,
    /// The canvas, the length and the conditions. The tokens and the schedule are in [`Shot::request`].
    pub size: Request,
    pub files: Rc<[InputFile]>,
    pub fit: Fit,
    pub edit: Option<Edit>,
}

#[derive(Clone)]
pub struct Shot {
    /// The setup. Shots that share one differ only in their seeds.
    pub setup: Rc<Setup>,
    /// The prompt's tokens, which are empty if there is no prompt or no tokenizer.
    pub token_ids: Rc<[u32]>,
    pub request: Request,
    pub seed: u64,
    /// The video's and the audio's shift, with which the schedule was made.
    pub shifts: [f64; 2],
}

/// What decides which weights a shot uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShotKind {
    dit: Component,
    needs_vision: bool,
    pub encodes_footage: bool,
    pub encodes_sound: bool,
}

impl Setup {
    /// Whether it may need the vision tower or a VAE's encoder.
    pub fn may_encode(&self) -> bool {
        !self.files.is_empty() || self.edit.as_ref().is_some_and(|edit| edit.may_encode(&self.size))
    }

    /// The length that is assumed for the prompt where no tokenizer is at hand.
    pub fn estimated_tokens(&self) -> Option<u32> {
        Some(self.spec.prompt.as_ref()?.len().div_ceil(BYTES_PER_TOKEN) as u32)
    }

    /// Names this shot's line in an error.
    pub fn blame(&self, error: Error) -> Error {
        error.on_line(&self.spec.place)
    }

    /// Decodes its pictures, clips and sounds.
    pub fn load_inputs(&self, stop: &AtomicBool) -> Result<Inputs> {
        let mut inputs = Inputs::new();
        for (item, file) in (0..).zip(self.files.iter()) {
            file.load(item, &mut inputs, stop).map_err(|error| self.blame(error))?;
        }
        Ok(inputs)
    }
}

impl Shot {
    /// Adds what depends on the checkpoint to a setup: the tokens and the schedule.
    pub fn new(
        setup: &Rc<Setup>,
        seed: u64,
        tokenizer: Option<&Tokenizer>,
        recipe: &Recipe,
        defaults: Defaults,
    ) -> Result<Self> {
        let (settings, Conditions { items, keeps_rows, .. }) = (&setup.spec.settings, setup.size.conditions.clone());
        let (token_ids, tokens, conditions) = if let (Some(prompt), Some(tokenizer)) = (&setup.spec.prompt, tokenizer) {
            let (token_ids, conditions) = present(tokenizer, prompt, items)?;
            let tokens = token_ids.len().try_into().unwrap_or(u32::MAX);
            (token_ids, tokens, conditions)
        } else {
            let (conditions, label_tokens) = Conditions::with_assumed_labels(items);
            (Vec::new(), setup.estimated_tokens().unwrap_or(defaults.tokens).saturating_add(label_tokens), conditions)
        };
        let schedule = measure::schedule(settings, recipe, defaults)?;
        let request = Request { tokens, schedule, conditions: Conditions { keeps_rows, ..conditions }, ..setup.size };
        request.check().map_err(Error::bad_input)?;
        if let Some(edit) = &setup.edit {
            edit.check_schedule(&request, settings.edit.strength.is_some())?;
        }
        let shifts = measure::shifts(&settings.schedule, recipe);
        Ok(Self { setup: setup.clone(), token_ids: token_ids.into(), request, seed, shifts })
    }

    pub fn passes(&self) -> u32 {
        self.request.schedule.passes()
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
        if let Some(encoding) = self.encoding() {
            groups.extend(groups_of(model, &encoding, target, Scope::Encode));
        }
        groups
    }

    /// What the VAEs have to encode before it is sampled, if anything.
    pub fn encoding(&self) -> Option<Request> {
        self.setup.edit.as_ref()?.encoding(&self.request)
    }

    /// The canvas of its source, if that is latents which must be decoded and scaled to its own.
    pub fn rescaled_canvas(&self) -> Option<[u32; 2]> {
        self.setup.edit.as_ref()?.rescaled_canvas(&self.request)
    }
}
