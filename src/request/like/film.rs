//! The shots of a film that h3run made, for an edit that follows them.

use super::recorded::OwnRecord;
use crate::request::edit::Recording;
use h3run_plan::OVERLAP_FRAMES;
use std::ops::Range;

pub struct FilmShot {
    /// The frames that it adds to the source.
    pub frames: Range<u32>,
    pub is_cut: bool,
    pub prompt: String,
}

/// The shots that cover all of a source. There are none unless its tags say that it is a film.
pub fn shots_of(source: &Recording) -> Vec<FilmShot> {
    let Some(mut shots) = OwnRecord::of_file(source.path()).and_then(laid_out) else { return Vec::new() };
    if source.latents().is_some() {
        // Latents hold one scene, and the tags of the whole film. Only their length tells which scene that is.
        let scenes = shots.chunk_by(|_, next| !next.is_cut);
        let frames_of = |scene: &[FilmShot]| scene[0].frames.start..scene[scene.len() - 1].frames.end;
        let fitting = Vec::from_iter(scenes.map(frames_of).filter(|frames| frames.len() as u32 == source.frames()));
        let [scene] = &fitting[..] else { return Vec::new() };
        shots.retain(|shot| scene.contains(&shot.frames.start));
        for shot in &mut shots {
            shot.frames = shot.frames.start - scene.start..shot.frames.end - scene.start;
        }
    }
    // The video may have been trimmed.
    shots.retain(|shot| shot.frames.start < source.frames());
    if let Some(last) = shots.last_mut() {
        last.frames.end = source.frames();
    }
    shots
}

/// Places the shots one after another. The video of the film's `--continue` counts as a part of the first.
fn laid_out(record: OwnRecord) -> Option<Vec<FilmShot>> {
    let mut shots = Vec::<FilmShot>::new();
    if record.shots.is_empty() {
        let mut start = 0;
        for tagged in record.tags.source_shots {
            let frames = Some(start..tagged.end_frame).filter(|frames| !frames.is_empty())?;
            start = frames.end;
            shots.push(FilmShot { frames, is_cut: tagged.is_cut, prompt: tagged.prompt });
        }
    }
    for (own, tags) in record.shots.into_iter().zip(record.tags.shots) {
        let (start, is_cut) = (shots.last().map_or(0, |last| last.frames.end), own.shot.cut == Some(true));
        let first_new = if shots.is_empty() { tags.first_new_frame.unwrap_or(0) } else { start };
        let overlap = if first_new == 0 || is_cut { 0 } else { OVERLAP_FRAMES };
        let new_frames = own.shot.size.num_frames?.checked_sub(overlap).filter(|&count| count > 0)?;
        shots.push(FilmShot { frames: start..first_new.checked_add(new_frames)?, is_cut, prompt: own.shot.prompt? });
    }
    Some(shots)
}
