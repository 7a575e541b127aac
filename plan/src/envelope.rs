//! An envelope is the set of requests that one plan serves, and the budget that the plan must meet.

use crate::{
    BindError, Bytes, Condition, Conditions, Demand, Device, EDGE_PIXELS_MAX, FRAMES_MAX, Footage, Layout, Model,
    PATCH_PIXELS, Request, Role, SamplerMethod, Schedule, Scope, Stage, Target, Tiling, bind, default_canvases,
    round_frames, trace_part,
};

const FORMAT_VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum EnvelopeError {
    #[error("{0}")]
    Syntax(#[from] toml::de::Error),
    #[error("{0}")]
    Invalid(String),
    #[error("{stage} needs {needed}, and `arena_max` is {budget}; raise it, or shrink the envelope")]
    OverBudget { stage: Stage, needed: Bytes, budget: Bytes },
    #[error("the planner made an unsound plan: {0}")]
    Unsound(#[from] BindError),
}

#[derive(Clone, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Envelope {
    pub version: u32,
    pub device: Device,
    /// The budget for the arena alone, with no resident layers.
    pub arena_max: Bytes,
    /// The most tokens in the prompt's own text.
    pub tokens_max: u32,
    pub steps_max: u32,
    pub frames_max: u32,
    /// Stands for every canvas that an aspect ratio gives at this short edge.
    pub short_edge: Option<u32>,
    /// Further canvases, as `[width, height]`.
    #[serde(default)]
    pub canvases: Vec<[u32; 2]>,
    /// Room for a first and a last frame.
    #[serde(default)]
    pub keyframes: bool,
    #[serde(default)]
    pub references: Vec<Reference>,
}

/// Room for one reference. A sound lasts as long as the video.
#[derive(Clone, Copy, Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reference {
    /// The size after resizing. A sound alone has none.
    pub size: Option<[u32; 2]>,
    /// The length of a clip. A picture has none.
    pub frames: Option<u32>,
    #[serde(default)]
    pub sound: bool,
}

impl Envelope {
    pub fn parse(text: &str) -> Result<Self, EnvelopeError> {
        // The version is read first, so that a later format is not reported as a typing mistake.
        let table: toml::Table = toml::from_str(text)?;
        match table.get("version").and_then(toml::Value::as_integer) {
            Some(version) if version == i64::from(FORMAT_VERSION) => Ok(toml::from_str(text)?),
            _ => {
                Err(EnvelopeError::Invalid(format!("this h3run reads envelopes that say `version = {FORMAT_VERSION}`")))
            }
        }
    }

    /// One layout for every request of the envelope on each of `targets`, verified against each worst case.
    /// It has room for what `method` carries between passes and, with `skips_passes`, for the velocities.
    pub fn plan(
        &self,
        model: &Model,
        targets: &[Target],
        skips_passes: bool,
        method: SamplerMethod,
    ) -> Result<Layout, EnvelopeError> {
        if self.keyframes || !self.references.is_empty() {
            model
                .check_encoders()
                .map_err(|(_, problem)| EnvelopeError::Invalid(format!("the model takes no inputs: {problem}")))?;
        }
        let mut worst_cases = self.worst_cases(model, Target::new(self.device)).map_err(EnvelopeError::Invalid)?;
        for Request { schedule, .. } in &mut worst_cases {
            *schedule = schedule.clone().with_shortcuts(if skips_passes { 2 } else { 1 }, Some(0)).with_method(method);
        }
        // The last two full passes stand for them all. One would not do, since what every pass reads would die within
        // it. A pass with dense attention needs only some of the buffers of one with Sol-Attn, and a skipped pass fewer
        // still. A real request is verified whole.
        let last_passes = |Request { schedule, .. }: &Request| Scope::Sample {
            first_pass: (0..schedule.passes() - 1).rfind(|&pass| schedule.is_full(pass)).unwrap_or(0),
            decodes: true,
            shared: None,
        };
        let programs = || {
            targets.iter().flat_map(|&target| {
                worst_cases.iter().map(move |request| trace_part(model, request, target, last_passes(request)))
            })
        };
        let mut demand = Demand::default();
        for program in programs() {
            demand.add(&program);
        }
        let layout = demand.place();
        for program in programs() {
            bind(&program, &layout)?;
        }

        let largest = layout.largest_stage();
        if largest.peak_bytes > self.arena_max.0 {
            let needed = Bytes(largest.peak_bytes).rounded_up();
            return Err(EnvelopeError::OverBudget { stage: largest.id, needed, budget: self.arena_max });
        }
        Ok(layout)
    }

    /// The largest request on each canvas.
    pub fn largest_requests(&self) -> Result<Vec<Request>, String> {
        if self.frames_max > FRAMES_MAX {
            return Err(format!("`frames_max` must be at most {FRAMES_MAX}"));
        }
        if self.short_edge.is_some_and(|edge| !(PATCH_PIXELS..=EDGE_PIXELS_MAX).contains(&edge)) {
            return Err(format!("`short_edge` must be from {PATCH_PIXELS} to {EDGE_PIXELS_MAX}"));
        }
        let schedule = Schedule::even(self.steps_max.saturating_sub(1), [1.0; 2]);
        let schedule = schedule.map_err(|problem| format!("`steps_max`: {problem}"))?;
        let canvases = self.short_edge.into_iter().flat_map(default_canvases).chain(self.canvases.iter().copied());
        canvases.map(|canvas| self.largest_on(canvas, &schedule)).collect()
    }

    fn largest_on(&self, size @ [width, height]: [u32; 2], schedule: &Schedule) -> Result<Request, String> {
        let (frames, tokens) = (round_frames(self.frames_max), self.tokens_max);
        let plain =
            Request { width, height, frames, tokens, schedule: schedule.clone(), conditions: Conditions::default() };
        plain.check()?;
        if self.references.len() > 12 || (self.keyframes && !self.references.is_empty()) {
            return Err("an envelope has `keyframes` or up to 12 `references`, but not both".into());
        }
        let keyframe = |role| Condition { role, footage: Some(Footage { size, frames: 1 }), sound_latents: 0 };
        let keyframes =
            if self.keyframes { vec![keyframe(Role::FirstFrame), keyframe(Role::LastFrame)] } else { Vec::new() };
        let references = self.references.iter().map(|reference| Condition {
            role: Role::Reference,
            footage: reference.size.map(|size| Footage { size, frames: reference.frames.unwrap_or(1) }),
            sound_latents: if reference.sound { plain.audio_latents() + 1 } else { 0 },
        });
        let items = Vec::from_iter(keyframes.into_iter().chain(references));
        crate::conditions::check(&items)?;
        let (conditions, label_tokens) = Conditions::with_assumed_labels(items);
        let request = Request { tokens: tokens.saturating_add(label_tokens), conditions, ..plain };
        request.check()?;
        Ok(request)
    }

    /// The requests that each make some buffer its largest. No single canvas does that for all buffers: for example, a
    /// larger area can have fewer decoder tiles.
    fn worst_cases(&self, model: &Model, target: Target) -> Result<Vec<Request>, String> {
        let requests = self.largest_requests()?;
        let measures = |request: &Request| {
            let tiling = Tiling::new(&model.vae, request);
            let batch_rows = tiling.chunks_per_batch(target).min(request.frame_chunks()) * tiling.rows_per_chunk();
            let (tile_rows, rows_at_once) = (tiling.rows_per_tile(), tiling.rows_at_once(target).min(batch_rows));
            [
                request.rows(),
                request.tokens,
                request.width + request.height,
                tile_rows,
                rows_at_once,
                tiling.rows_per_chunk(),
                batch_rows,
            ]
        };
        let Some(first) = requests.first() else {
            return Err("the envelope has no canvas; give `short_edge` or `canvases`".into());
        };
        // On a small canvas the decoder takes several chunks at once, which keeps other buffers alive together.
        let mut worst_cases = vec![self.largest_on([PATCH_PIXELS; 2], &first.schedule)?];
        for measure in 0..measures(first).len() {
            let largest = requests.iter().max_by_key(|request| measures(request)[measure]).unwrap_or(first);
            if !worst_cases.contains(largest) {
                worst_cases.push(largest.clone());
            }
        }
        Ok(worst_cases)
    }
}
