//! Which prompt each part of an edit takes, when its source has several shots.

use super::like::FilmShot;
use super::specs::ShotSpec;
use crate::error::{Error, Result};
use h3run_plan::FRAMES_PER_SECOND;
use std::ops::Range;

/// Gives the edit's prompt, if it has one, to the shots that it redoes. A later edit of them then takes that.
pub fn note_new_prompt(film: &mut [FilmShot], edit: &ShotSpec, frames: u32) {
    let Some(prompt) = &edit.prompt else { return };
    let (ranges, middle_of) = (redone_frames(edit, frames), |range: &Range<u32>| range.start.midpoint(range.end));
    for shot in film {
        // A range that only reaches a little into a shot leaves its prompt alone.
        let redoes_it =
            |range: &Range<u32>| range.contains(&middle_of(&shot.frames)) || shot.frames.contains(&middle_of(range));
        let is_redone = ranges.iter().any(redoes_it);
        if is_redone {
            shot.prompt = prompt.clone();
        }
        shot.has_references = is_redone && !edit.settings.inputs.references.0.is_empty();
    }
}

/// Gives a part of an edit that has no prompt that of the shot at this frame, and no references that are another's.
pub fn take_prompt_at(frame: u32, film: &[FilmShot], part: &mut ShotSpec) {
    let Some(shot) = film.iter().rfind(|shot| shot.frames.start <= frame).filter(|_| part.prompt.is_none()) else {
        return;
    };
    part.prompt = Some(shot.prompt.clone());
    if !shot.has_references && film.iter().any(|other| other.has_references) {
        part.settings.inputs.references.0.clear();
    }
}

/// An edit that is sampled as one shot, with a prompt from `film` if it has none. One must describe all that is redone.
pub fn with_one_prompt(edit: &ShotSpec, film: &[FilmShot]) -> Result<ShotSpec> {
    let mut edit = edit.clone();
    let ranges = redone_frames(&edit, edit.settings.size.frames().unwrap_or(u32::MAX));
    let is_touched =
        |shot: &&FilmShot| ranges.iter().any(|range| range.start < shot.frames.end && shot.frames.start < range.end);
    let touched = Vec::from_iter(film.iter().filter(is_touched));
    if edit.prompt.is_none() && touched.iter().any(|shot| shot.prompt != touched[0].prompt) {
        let error = Error::bad_input("its shots have different prompts, and this edit redoes them as one shot");
        return Err(error.at("--source").remedy("give --prompt, or edit its MP4, which goes shot by shot"));
    }
    take_prompt_at(touched.first().map_or(0, |shot| shot.frames.start), film, &mut edit);
    Ok(edit)
}

/// The ranges of `--redo` among a source's first `frames`, or else all of those.
fn redone_frames(edit: &ShotSpec, frames: u32) -> Vec<Range<u32>> {
    let frame_at = |seconds: f64| ((seconds * f64::from(FRAMES_PER_SECOND)).round() as u32).min(frames);
    let redo = &edit.settings.edit.redo[..];
    let ranges = if redo.is_empty() { &[[0.0, f64::MAX]] } else { redo };
    let ranges = ranges.iter().map(|&[start, end]| frame_at(start)..frame_at(end));
    ranges.filter(|range| !range.is_empty()).collect()
}
