//! A shot: one run of the sampler.

use super::edit::{Edit, Rescaled};
use super::measure::{self, Defaults};
use super::specs::ShotSpec;
use super::tokens::present;
use crate::error::{Error, Result};
use crate::media::{Fit, InputFile};
use crate::runtime::inputs::Inputs;
use crate::weights::{Recipe, Tokenizer, UpscalerNeed};
use h3run_plan::{Component, Conditions, Group, Model, Phase, Preset, Request, Scope, Target, draft_canvas, groups_of};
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
    /// The setup and the request of its draft passes, if it has any.
    draft: Option<(Rc<Setup>, Request)>,
}

/// What decides which weights a shot uses.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShotKind {
    dit: Component,
    needs_vision: bool,
    pub encodes_footage: bool,
    pub encodes_sound: bool,
    pub enlarges: bool,
}

impl Setup {
    /// Whether it may need the vision tower or a VAE's encoder.
    pub fn may_encode(&self, preset: Preset) -> bool {
        let Some(edit) = &self.edit else { return !self.files.is_empty() };
        let drafts_from_past = edit.givens.past.is_some() && self.upscaler_need(preset) != UpscalerNeed::None;
        !self.files.is_empty() || edit.may_encode(&self.size) || drafts_from_past
    }

    pub fn upscaler_need(&self, preset: Preset) -> UpscalerNeed {
        let enlarges_source = self.edit.as_ref().is_some_and(|edit| edit.givens.enlarged_from.is_some());
        if enlarges_source || self.spec.settings.schedule.draft_passes > Some(0) {
            UpscalerNeed::Required
        } else if measure::preset_drafts(&self.spec.settings, preset) {
            UpscalerNeed::OfPreset
        } else {
            UpscalerNeed::None
        }
    }

    /// The setup and the request of the draft passes of `request`. They use the full size's rows of the prompt.
    fn draft(&self, request: &Request) -> (Rc<Self>, Request) {
        let canvas @ [width, height] = draft_canvas(request.canvas());
        let files: Rc<[InputFile]> = self.files.iter().map(|file| file.on_canvas(canvas)).collect();
        let items = files.iter().map(|file| file.condition).collect();
        let conditions = Conditions { items, block_starts: Vec::new(), keeps_rows: request.conditions.keeps_rows };
        let size = Request { width, height, conditions, ..request.clone() };
        let schedule = request.schedule.clone().in_phase(Phase::Draft { rows_saved: request.rows() - size.rows() });
        let (edit, request) = (
            self.edit.as_ref().map(|edit| edit.for_draft(request.canvas(), &size)),
            Request { schedule, ..size.clone() },
        );
        (Self { spec: self.spec.clone(), size, files, fit: self.fit, edit }.into(), request)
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
            edit.check_schedule(&request, &settings.edit)?;
        }
        let shifts = measure::shifts(&settings.schedule, recipe);
        let draft = (request.schedule.draft_passes() > 0).then(|| setup.draft(&request));
        Ok(Self { setup: setup.clone(), token_ids: token_ids.into(), request, seed, shifts, draft })
    }

    pub fn with_seed(&self, seed: u64) -> Self {
        Self { seed, ..self.clone() }
    }

    /// Its draft, if it has one, as a shot of that size, and then itself.
    pub fn phases(&self) -> Vec<Self> {
        let draft = self.draft.clone().map(|(setup, request)| Self { setup, request, draft: None, ..self.clone() });
        draft.into_iter().chain([self.clone()]).collect()
    }

    pub fn in_phase(&self, phase: Phase) -> Self {
        let own = self.phases().into_iter().find(|shot| shot.request.schedule.phase() == phase);
        own.expect("steps name only the phases that a shot has")
    }

    pub fn passes(&self) -> u32 {
        self.request.schedule.passes()
    }

    pub fn kind(&self) -> ShotKind {
        let encodings = self.encodings();
        let all = || [&self.request].into_iter().chain(&encodings).map(|request| &request.conditions);
        ShotKind {
            dit: self.request.transformer(),
            needs_vision: self.request.conditions.needs_vision(),
            encodes_footage: all().any(|conditions| conditions.footage_rows() > 0),
            encodes_sound: all().any(|conditions| conditions.sound_rows() > 0),
            enlarges: self.enlarging().is_some(),
        }
    }

    /// Every weight that is read to sample and decode it.
    pub fn groups(&self, model: &Model, target: Target) -> Vec<Group> {
        let mut groups = groups_of(model, &self.request, target, Scope::WHOLE);
        for encoding in self.encodings() {
            groups.extend(groups_of(model, &encoding, target, Scope::Encode));
        }
        if let Some((request, scope)) = self.enlarging() {
            groups.extend(groups_of(model, &request, target, scope));
        }
        groups
    }

    /// What the VAEs have to encode before it is sampled, if anything.
    pub fn encoding(&self) -> Option<Request> {
        self.setup.edit.as_ref()?.encoding(&self.request)
    }

    /// The same for each of its phases.
    fn encodings(&self) -> Vec<Request> {
        self.phases().iter().filter_map(Self::encoding).collect()
    }

    pub fn rescaled(&self) -> Option<Rescaled> {
        self.setup.edit.as_ref()?.rescaled(&self.request)
    }

    /// Whether its latents depend on the video decoder.
    pub fn decodes_givens(&self) -> bool {
        self.phases().iter().any(|phase| phase.rescaled().is_some())
    }

    /// The request and the scope of the upscaler's program, if its draft or its source is enlarged.
    pub fn enlarging(&self) -> Option<(Request, Scope)> {
        let from = match &self.draft {
            Some((_, draft)) => draft.canvas(),
            None => self.setup.edit.as_ref()?.enlarged_from(&self.request)?,
        };
        Some((Request::of_size(self.request.canvas(), self.request.frames), Scope::Upscale { from }))
    }
}
