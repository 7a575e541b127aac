//! What one shot is given, and which of its rows it keeps.

use super::givens::{Givens, OVERLAP_LATENTS, Past};
use super::recording::Recording;
use super::region::Region;
use super::soundtrack::SoundtrackPart;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::media::Fit;
use crate::request::settings::EditSettings;
use crate::runtime::inputs::{Inputs, bytes_of};
use crate::store::fingerprint::Stamps;
use h3run_plan::{
    CONDITION_TIMESTEP, Condition, Conditions, FRAMES_PER_SECOND, Footage, Input, Modality, OVERLAP_FRAMES, Request,
    Role, RowClass,
};
use serde_json::{Value, json};

pub struct Edit {
    pub givens: Givens,
    region: Region,
    /// Whether `--redo`, `--mask` or `--keep` leaves any of the source's video as it is, and any of its audio.
    keeps_source: [bool; 2],
    conversions: Vec<String>,
}

/// The givens that may have to be encoded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Given {
    Source,
    Soundtrack,
    Past,
}

/// Latents of another canvas, which are decoded, scaled and encoded again. Interpolating them would leave specks and grids.
pub struct Rescaled {
    pub given: Given,
    pub canvas: [u32; 2],
    pub frames: u32,
}

impl Edit {
    /// The edit of a shot, or `None` if the shot is given nothing. Only the size of `request` counts.
    pub fn new(givens: Givens, settings: &EditSettings, request: &Request) -> Result<Option<Self>> {
        check_flags(&givens, settings)?;
        if givens.source.is_none() && givens.past.is_none() && givens.soundtrack.is_none() {
            return Ok(None);
        }
        let mut region = Region::whole(request);
        if !settings.redo.is_empty() {
            let seconds = f64::from(request.frames) / f64::from(FRAMES_PER_SECOND);
            // A window has the ranges of its whole scene.
            if givens.window.is_none() && settings.redo.iter().any(|&[start, _]| start >= seconds) {
                return Err(redo_past_the_end());
            }
            region.limit_to_seconds(&settings.redo);
        }
        if let Some(mask) = &givens.mask {
            region.limit_to_mask(mask, givens.source_start().frame, request);
        }
        if let Some(modality) = settings.kept_modality() {
            region.keep_all(modality);
        }
        let keeps_source = Modality::BOTH.map(|modality| region.keeps_any(modality, request));

        if givens.soundtrack.is_some() {
            region.keep_all(Modality::Audio);
        }
        if givens.past.is_some() {
            region.keep_until(Modality::Video, OVERLAP_LATENTS[Modality::Video as usize]);
            region.keep_until(Modality::Audio, givens.past_sound_latents());
            givens.announce_missing_sound();
        }
        if region.is_empty() {
            let flags = [
                ("--redo", !settings.redo.is_empty()),
                ("--keep", settings.keep.is_some()),
                ("--soundtrack", givens.soundtrack.is_some()),
                ("--continue", givens.past.is_some()),
            ];
            let flags = Vec::from_iter(flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)));
            let error =
                Error::bad_input("together they keep all of the picture and the sound, so they would redo nothing");
            return Err(error.at(flags.join(" and ")).remedy("leave one out"));
        }
        let conversions = givens.conversions(request.canvas());
        Ok(Some(Self { givens, region, keeps_source, conversions }))
    }

    /// The same edit for the draft of a shot on `canvas`. Such a shot has no source.
    pub fn for_draft(&self, canvas: [u32; 2], draft: &Request) -> Self {
        let follows_latents = self.givens.past.is_some() && self.past_recording().and_then(Recording::clip).is_none();
        let givens = Givens { past_canvas: follows_latents.then_some(canvas), ..self.givens.clone() };
        Self {
            givens,
            region: self.region.on_canvas_of(draft),
            keeps_source: self.keeps_source,
            conversions: Vec::new(),
        }
    }

    /// Whether it keeps any rows of the video, and any of the audio.
    pub fn keeps_rows(&self, request: &Request) -> [bool; 2] {
        Modality::BOTH.map(|modality| self.region.keeps_any(modality, request))
    }

    /// Reports the sigmas at which a source starts, and refuses a source that would be ignored by mistake.
    pub fn check_schedule(&self, request: &Request, settings: &EditSettings) -> Result {
        let Some(source) = &self.givens.source else { return Ok(()) };
        let sigmas = Modality::BOTH.map(|modality| request.schedule.sigmas(modality)[0]);
        // One window of several may be redone whole, though the edit leaves some of the source.
        let is_moving = self.givens.mask.as_ref().is_some_and(|mask| mask.clip().is_some());
        let is_partial = self.givens.window.is_some() && (is_moving || !settings.redo.is_empty());
        let (is_kept, has_strength) = (self.keeps_source.contains(&true) || is_partial, settings.strength.is_some());
        // A few-step schedule may start at 999 of 1000, which leaves as little of a source as 1000 does.
        let is_ignored = !is_kept && sigmas.iter().all(|&sigma| sigma >= CONDITION_TIMESTEP);
        if is_ignored && !has_strength {
            let error = Error::bad_file(source.path(), "all of it would be redone from noise, so it would be ignored");
            return Err(error.at("--source").remedy("add --strength, --redo, --mask or --keep to leave some of it"));
        }
        if has_strength || sigmas[0] < CONDITION_TIMESTEP {
            emit(JobEvent::StartsFromSigmas { sigmas });
        }
        if is_ignored {
            emit(JobEvent::SourceIgnored { path: source.path() });
        }
        Ok(())
    }

    /// Whether any VAE's encoder may be needed, whatever the schedule.
    pub fn may_encode(&self, request: &Request) -> bool {
        let is_other_size = self.givens.source.as_ref().is_some_and(|source| source.size() != request.canvas());
        let is_scaled = is_other_size && self.givens.enlarged_from.is_none();
        let has_clip = self.givens.source.iter().chain(self.past_recording()).any(|given| given.clip().is_some());
        is_scaled || has_clip || self.givens.soundtrack.is_some()
    }

    pub fn past_recording(&self) -> Option<&Recording> {
        self.givens.past_recording()
    }

    /// The source, if any of it reaches this modality's latents.
    pub fn source_for(&self, modality: Modality, request: &Request) -> Option<&Recording> {
        let is_replaced = modality == Modality::Audio && self.givens.soundtrack.is_some();
        let is_used = self.keeps_source[modality as usize] || request.schedule.sigmas(modality)[0] < 1.0;
        if is_used && !is_replaced { self.givens.source.as_ref() } else { None }
    }

    /// What has to go through the VAEs' encoders.
    pub fn to_encode(&self, request: &Request) -> Vec<(Given, Condition)> {
        let size = request.canvas();
        let condition = |size, frames, has_footage: bool, sound_latents| Condition {
            role: Role::Source,
            footage: has_footage.then_some(Footage { size, frames }),
            sound_latents,
        };
        let [video, audio] = Modality::BOTH.map(|modality| self.source_for(modality, request));
        let source_size = self.givens.enlarged_from.unwrap_or(size);
        let has_pixels = video.is_some_and(|source| source.clip().is_some() || source.size() != source_size);
        let past_has_pixels =
            self.past_recording().and_then(Recording::clip).is_some() || self.givens.past_canvas.is_some();
        let of_source = if audio.and_then(Recording::clip).is_some() { request.audio_latents() } else { 0 };
        let of_soundtrack = self.givens.soundtrack.as_ref().map_or(0, SoundtrackPart::encoded_latents);
        let of_past = if self.givens.past_clip_for_sound().is_some() { self.givens.past_sound_latents() } else { 0 };
        let all = [
            (Given::Source, condition(source_size, request.frames, has_pixels, of_source)),
            (Given::Soundtrack, condition(size, request.frames, false, of_soundtrack)),
            (Given::Past, condition(size, OVERLAP_FRAMES, past_has_pixels, of_past)),
        ];
        all.into_iter().filter(|(_, condition)| condition.footage_rows() + condition.sound_rows() > 0).collect()
    }

    /// The request of its `Scope::Encode` program, if it needs one.
    pub fn encoding(&self, request: &Request) -> Option<Request> {
        let items = Vec::from_iter(self.to_encode(request).into_iter().map(|(_, condition)| condition));
        if items.is_empty() {
            return None;
        }
        // The kept rows and the schedule decide how exactly it is encoded.
        let (keeps_rows, schedule) = (self.keeps_rows(request), request.schedule.clone());
        let conditions = Conditions { items, keeps_rows, ..Conditions::default() };
        Some(Request { conditions, schedule, ..Request::of_size(request.canvas(), request.frames) })
    }

    pub fn rescaled(&self, request: &Request) -> Option<Rescaled> {
        if let Some(canvas) = self.givens.past_canvas {
            return Some(Rescaled { given: Given::Past, canvas, frames: OVERLAP_FRAMES });
        }
        let canvas = self.source_for(Modality::Video, request)?.latents()?.shape.canvas;
        let is_rescaled = canvas != request.canvas() && self.givens.enlarged_from.is_none();
        is_rescaled.then_some(Rescaled { given: Given::Source, canvas, frames: request.frames })
    }

    /// The canvas from which the upscaler enlarges the source, if it does.
    pub fn enlarged_from(&self, request: &Request) -> Option<[u32; 2]> {
        self.source_for(Modality::Video, request).and(self.givens.enlarged_from)
    }

    /// Its share of the fingerprint of saved state. `previous` is the fingerprint of the shot before.
    pub fn stamp(&self, previous: Option<&str>, stamps: &Stamps) -> Result<Value> {
        let Givens { source, past, soundtrack, fit, .. } = &self.givens;
        let past = match past {
            Some(Past::Recording(recording)) => Some(recording.stamp(stamps)?),
            Some(Past::Shots) => previous.map(String::from),
            None => None,
        };
        let source = source.as_ref().map(|source| source.stamp(stamps)).transpose()?;
        let soundtrack = match soundtrack {
            Some(part) => Some((stamps.of(&part.track.path)?, part.start_sample)),
            None => None,
        };
        let mut parts =
            vec![json!(source), json!(past), json!(soundtrack), json!(*fit == Fit::Crop), json!(self.region)];
        parts.extend(self.conversions.iter().map(|conversion| json!(conversion)));
        Ok(parts.into())
    }

    /// Turns `latents` from noise into what the first pass starts from, and returns the tables that keep rows.
    /// `classes` are those that the rows would have if none were kept.
    pub fn start_from(
        &self,
        given: [Vec<f32>; 2],
        latents: &mut [Vec<f32>; 2],
        mut classes: Vec<u32>,
        request: &Request,
    ) -> Inputs {
        let mut inputs = Inputs::new();
        let streams = [
            (Modality::Video, request.video_range(), RowClass::ConditionFootage, CONDITION_TIMESTEP),
            (Modality::Audio, request.audio_range(), RowClass::ConditionSound, 1.0),
        ];
        for (((modality, rows, kept_class, clean_level), mut given), latents) in
            streams.into_iter().zip(given).zip(latents)
        {
            let (sigma, cols) = (request.schedule.first_sigma(modality), given.len() / rows.len());
            let is_kept = Vec::from_iter(self.region.kept_rows(modality, request));
            let mask = Vec::from_iter((0..given.len()).map(|index| f32::from(!is_kept[index / cols])));
            for ((x, z), &is_redone) in latents.iter_mut().zip(&mut given).zip(&mask) {
                let level = if is_redone == 1.0 { 1.0 - sigma } else { clean_level };
                (*x, *z) = (level * *z + (1.0 - level) * *x, (1.0 - is_redone) * *z);
            }
            if request.conditions.keeps_rows[modality as usize] {
                let anchor = Vec::from_iter(latents.iter().zip(&mask).map(|(x, is_redone)| (1.0 - is_redone) * x));
                let tables = [Input::RedoMask, Input::KeptAnchor, Input::KeptLatents].map(|input| input(modality));
                inputs.extend(tables.into_iter().zip([mask, anchor, given].map(bytes_of)));
            }
            for (row, is_kept) in rows.zip(is_kept) {
                if is_kept {
                    classes[row as usize] = kept_class as u32;
                }
            }
        }
        inputs.insert(Input::RowClasses, bytes_of(classes));
        inputs
    }
}

pub fn redo_past_the_end() -> Error {
    let error = Error::bad_input("it starts after the end of the video, so it would redo nothing");
    error.at("--redo").remedy("give seconds within the video")
}

fn check_flags(givens: &Givens, settings: &EditSettings) -> Result {
    let (EditSettings { strength, redo, mask, .. }, keep) = (settings, settings.kept_modality());
    let of_source = [
        ("--strength", strength.is_some()),
        ("--redo", !redo.is_empty()),
        ("--mask", mask.is_some()),
        ("--keep", keep.is_some()),
    ];
    let is_silent = givens.source.as_ref().and_then(Recording::clip).is_some_and(|clip| clip.sound.is_none());
    // A silent clip that is only enlarged stays silent.
    let is_silent = is_silent && givens.enlarged_from.is_none();
    let (flag, problem, remedy) = match (of_source.into_iter().find(|(_, is_given)| *is_given), keep) {
        (Some((flag, _)), _) if givens.source.is_none() => (flag, "there is nothing to edit", "add --source FILE"),
        (_, Some(Modality::Video)) if mask.is_some() => {
            ("--mask", "--keep video keeps all of the picture, so it would redo nothing", "leave one of them out")
        }
        (_, Some(Modality::Audio)) if givens.soundtrack.is_some() => {
            ("--keep audio", "--soundtrack replaces the source's sound", "leave one of them out")
        }
        (_, Some(Modality::Audio)) if is_silent => {
            ("--keep audio", "the source has no sound", "leave the flag out, or give a --soundtrack")
        }
        _ => return Ok(()),
    };
    Err(Error::bad_input(problem).at(flag).remedy(remedy))
}
