//! An *order*: all the settings of a requested video, before it is planned.

use super::defaults::Defaults;
use super::fields::{Fields, Kind};
use super::folder::JobFolder;
use super::form::Form;
use super::inherit::defaults_for;
use super::queue::Queue;
use super::refusal::{Answer, Refusal};
use super::video::seconds_text;
use crate::request::like::Like;
use crate::request::settings::values::frames_in;
use crate::request::settings::{EditSettings, Framing, Layer, Settings};
use crate::request::upscale::upscaling_from;
use h3run_plan::{OVERLAP_FRAMES, PATCH_PIXELS, round_frames};

/// How far an edit noises its source, if nothing says what to keep of it.
const EDIT_STRENGTH: f64 = 0.25;

pub struct Order {
    pub settings: Settings,
    /// The frames that an extension is to add, if `seconds` gives them.
    pub added_frames: Option<u32>,
    /// The frames that the continued video shows, if that is one of the server's.
    pub earlier_frames: Option<u32>,
    pub remixed_from: Option<String>,
}

impl Order {
    pub fn new(kind: Kind, form: Form, folder: &JobFolder, queue: &Queue, defaults: &Defaults) -> Answer<Self> {
        let mut fields = Fields::read(&kind, form, folder, queue, defaults)?;
        fields.own = with_recipe(&kind, fields.own)?;
        let mut settings = fields.own.clone().over(&defaults_for(&kind, &fields, folder, defaults)?);
        if let (None, Some(source)) = (&settings.shot.prompt, &settings.shot.edit.source) {
            settings.shot.prompt = Like::only_prompt_of(&folder.path.join(source));
        }
        let earlier_frames = match (&fields.own.shot.edit.r#continue, &kind) {
            (Some(_), _) => fields.original.map(|video| video.record.outcome.frames),
            (None, Kind::Remix(video)) => video.record.outcome.earlier_frames,
            (None, _) => None,
        };
        let added_frames = meet_seconds(&mut settings, earlier_frames)?;
        let remixed_from = if let Kind::Remix(video) = kind { Some(video.folder.id.clone()) } else { None };
        Ok(Self { settings, added_frames, earlier_frames, remixed_from })
    }
}

/// The request's `own` settings, with those that its kind implies.
fn with_recipe(kind: &Kind, mut own: Settings) -> Answer<Settings> {
    let EditSettings { source, r#continue, strength, redo, mask, keep, .. } = &mut own.shot.edit;
    let no_video = || Err(Refusal::bad_field("video", "give a video's id, or upload one"));
    match (kind, source.clone()) {
        (Kind::Edit, None) => return no_video(),
        (Kind::Extend, _) if r#continue.is_none() => return no_video(),
        (Kind::Edit, _) if !(redo.is_given() || mask.is_given() || keep.is_given()) => {
            strength.get_or_insert(EDIT_STRENGTH);
        }
        (Kind::Upscale(video), Some(file)) => {
            *source = None;
            let (outcome, framing) = (&video.record.outcome, video.record.settings()?.run.framing);
            // Latents still hold what has been cropped and trimmed from the video.
            let (size, framing) = match outcome.has_whole_latents {
                true => (outcome.size.map(|side| side.next_multiple_of(PATCH_PIXELS)), framing),
                false => (outcome.size, Framing::default()),
            };
            return Ok(upscaling_from(&file, size, framing, own)?);
        }
        _ => {}
    }
    Ok(own)
}

/// Makes `seconds` exact by trimming. For a continued video, this returns them as the frames to add.
fn meet_seconds(settings: &mut Settings, earlier_frames: Option<u32>) -> Answer<Option<u32>> {
    let (size, edit) = (&mut settings.shot.size, &settings.shot.edit);
    let Some(seconds) = size.seconds else { return Ok(None) };
    let Some(earlier) = &edit.r#continue else {
        settings.run.framing.trim = Some(seconds);
        return Ok(None);
    };
    // The latents of a trimmed video go on for up to 16 frames. Those come first, and the new shot makes the rest.
    let is_latents = earlier.extension().is_some_and(|ending| ending == "safetensors");
    let hidden_frames = earlier_frames.filter(|_| is_latents).map_or(0, |shown| round_frames(shown) - shown);
    let added_frames = frames_in(seconds);
    if added_frames <= hidden_frames {
        let problem = format!("that would show nothing new; give at least {}", seconds_text(hidden_frames + 1));
        return Err(Refusal::bad_field("seconds", problem));
    }
    (size.seconds, size.num_frames) = (None, Some(OVERLAP_FRAMES + added_frames - hidden_frames));
    Ok(Some(added_frames))
}
