//! The shots of a film or of a continued video that h3run made, for an edit that follows them.

use super::read::Like;
use super::recorded::OwnRecord;
use crate::request::edit::Recording;
use crate::store::latents::SourceShot;
use h3run_plan::OVERLAP_FRAMES;
use std::ops::Range;

#[derive(Clone)]
pub struct FilmShot {
    /// The frames that it adds to the source.
    pub frames: Range<u32>,
    pub is_cut: bool,
    pub prompt: String,
    /// Whether the source's references are for this shot. If no shot says so, they are for all.
    pub has_references: bool,
}

/// The shots that cover all of a source. There are none unless its tags say that it was made of several.
pub fn shots_of(source: &Recording) -> Vec<FilmShot> {
    let Some(record) = OwnRecord::of_file(source.path()) else { return Vec::new() };
    let (Some(first_frame), Some(mut shots)) = (record.first_frame, laid_out(record)) else { return Vec::new() };
    // The source may hold only a scene of the video, or may have been trimmed.
    for FilmShot { frames, .. } in &mut shots {
        *frames = frames.start.saturating_sub(first_frame)..frames.end.saturating_sub(first_frame).min(source.frames());
    }
    shots.retain(|shot| !shot.frames.is_empty());
    if let Some(last) = shots.last_mut() {
        last.frames.end = source.frames();
    }
    shots
}

/// The shots of a file that is continued with `prompt`. There are none if that prompt and one scene describe it all.
pub fn shots_before(earlier: &Recording, prompt: Option<&str>) -> Vec<FilmShot> {
    let mut shots = shots_of(earlier);
    if shots.is_empty()
        && let Some(prompt) = Like::only_prompt_of(earlier.path())
    {
        shots.push(FilmShot { frames: 0..earlier.frames(), is_cut: false, prompt, has_references: false });
    }
    for shot in &mut shots {
        // The new video's flags name only its own references.
        shot.has_references = false;
    }
    if shots.iter().all(|shot| !shot.is_cut && Some(&shot.prompt[..]) == prompt) {
        shots.clear();
    }
    shots
}

/// Places the shots one after another. An old part whose shots are unknown counts as a part of the first new one.
fn laid_out(record: OwnRecord) -> Option<Vec<FilmShot>> {
    let (mut shots, is_continued) = (Vec::<FilmShot>::new(), !record.tags.earlier_shots.is_empty());
    let end_of = |shots: &[FilmShot]| shots.last().map_or(0, |last| last.frames.end);
    // A video has only one of these lists.
    for tagged in record.tags.source_shots.into_iter().chain(record.tags.earlier_shots) {
        let frames = Some(end_of(&shots)..tagged.end_frame).filter(|frames| !frames.is_empty())?;
        let SourceShot { is_cut, prompt, has_references, .. } = tagged;
        shots.push(FilmShot { frames, is_cut, prompt, has_references });
    }
    if is_continued && record.shots.is_empty() {
        let (frames, prompt) = (end_of(&shots)..record.tags.num_frames, record.first_shot.shot.prompt?);
        let has_references = !record.first_shot.shot.inputs.references.0.is_empty();
        shots.push(FilmShot { frames, is_cut: false, prompt, has_references });
    }
    for (own, tags) in record.shots.into_iter().zip(record.tags.shots) {
        let (start, is_cut) = (end_of(&shots), own.shot.cut == Some(true));
        let first_new = if shots.is_empty() { tags.first_new_frame.unwrap_or(0) } else { start };
        let overlap = if first_new == 0 || is_cut { 0 } else { OVERLAP_FRAMES };
        let new_frames = own.shot.size.num_frames?.checked_sub(overlap).filter(|&count| count > 0)?;
        let frames = start..first_new.checked_add(new_frames)?;
        shots.push(FilmShot { frames, is_cut, prompt: own.shot.prompt?, has_references: false });
    }
    Some(shots)
}
