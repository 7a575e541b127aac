//! Cuts an edit into *windows*: shots that cover what is redone, with some context on each side.
//!
//! Ranges that lie close together make one scene. A scene that is longer than a shot has several windows, each of which
//! continues the one before. Windows begin at whole chunks, so a window of latents is a slice of the file.

use super::edit::{Recording, Span, redo_past_the_end};
use super::like::FilmShot;
use super::measure::{Defaults, TRAINED_FRAMES};
use super::settings::ShotSettings;
use super::shot_prompts::{note_new_prompt, take_prompt_at};
use super::specs::{SHOTS_MAX, ShotSpec, Window};
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use h3run_plan::{CHUNK_FRAMES, FRAMES_PER_SECOND, OVERLAP_FRAMES, TAIL_FRAMES, round_frames};
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

/// The fewest frames that the model sees before and after a range, where the source has that much.
const CONTEXT_FRAMES: u32 = FRAMES_PER_SECOND;
/// The longest gap between two ranges of one scene. Any window adds more than this, so each has something to redo.
const GAP_FRAMES_MAX: u32 = 3 * CHUNK_FRAMES;
const USUAL_CHUNKS: u32 = chunks_in(Defaults::USUAL.frames);
const OVERLAP_CHUNKS: u32 = chunks_in(OVERLAP_FRAMES);

pub struct Windows {
    pub shots: Vec<Rc<ShotSpec>>,
    pub spans: Vec<Span>,
    /// The length of the result, at 24 frames a second.
    pub frames: u32,
    /// The shots of the source, if it has several. Without a prompt, the windows take theirs.
    pub film: Vec<FilmShot>,
}

/// The chunks that cover so many frames.
const fn chunks_in(frames: u32) -> u32 {
    frames.saturating_sub(TAIL_FRAMES).div_ceil(CHUNK_FRAMES)
}

fn frames_of(chunks: &Range<u32>) -> Range<u32> {
    chunks.start * CHUNK_FRAMES..chunks.end * CHUNK_FRAMES + TAIL_FRAMES
}

/// The windows of an edit, or `None` if the whole source is sampled as one shot and nothing is spliced. `film` has the
/// source's shots, if it has several. `is_enlarged` says that the upscaler takes the source to `canvas`.
pub fn windows_of(
    spec: &Rc<ShotSpec>,
    source: &Recording,
    mut film: Vec<FilmShot>,
    canvas: [u32; 2],
    is_enlarged: bool,
) -> Result<Option<Windows>> {
    let is_redone_whole = spec.settings.edit.redo.is_empty();
    let asked_frames = spec.settings.size.frames().map(round_frames);
    let frames = asked_frames.map_or(source.frames(), |asked| asked.min(source.frames()));
    note_new_prompt(&mut film, spec, frames);
    let chunks = chunks_in(frames).max(1);
    let mut seconds = f64::from(frames) / f64::from(FRAMES_PER_SECOND);
    match source {
        Recording::Clip(_) if frames == 1 => return Ok(None),
        Recording::Clip(clip) if frames == clip.picture.frames => seconds = clip.picture.seconds(),
        Recording::Clip(_) => {}
        Recording::Latents(file) => {
            // The prompt of a single shot describes all of it, so such latents are redone in one piece.
            let whole_max = if is_redone_whole { *TRAINED_FRAMES.end() } else { Defaults::USUAL.frames };
            let has_windows = file.shape.canvas == canvas || (is_enlarged && is_redone_whole);
            let has_one_prompt = film.is_empty() || (is_redone_whole && spec.prompt.is_some());
            if asked_frames.is_some() || (frames <= whole_max && has_one_prompt) || !has_windows {
                return Ok(None);
            }
        }
    }

    let (spans, scenes) = if !film.is_empty() && is_redone_whole && asked_frames.is_none() {
        scenes_along(&film)
    } else {
        let is_one_shot = asked_frames.is_some() || chunks <= USUAL_CHUNKS;
        scenes_around(merged(&spec.settings.edit.redo, seconds)?, frames, is_one_shot)
    };
    let mut shots = Vec::new();
    for (index, windows) in scenes.into_iter().enumerate() {
        for (number, window) in windows.into_iter().enumerate() {
            let own_spans = spans.iter().filter(|span| span.scene == index && !is_redone_whole);
            shots.push((window.start, settings_of(&spec.settings, window, number == 0, own_spans)));
        }
    }
    if shots.len() > SHOTS_MAX {
        let error = Error::bad_input(format!("the edit needs {} shots, and the limit is {SHOTS_MAX}", shots.len()));
        return Err(error.at("--source").remedy("edit it in parts, with --redo"));
    }
    if asked_frames.is_some() {
        shots[0].1.size = spec.settings.size;
    } else {
        place_keyframes_and_guides(&spec.settings, frames, &mut shots);
    }
    let shots = shots.into_iter().map(|(first_frame, settings)| {
        let window = Some(Window { first_frame, whole: spec.clone() });
        let middle = first_frame + middle_of_redone(&settings);
        let mut shot = ShotSpec { settings, window, ..ShotSpec::clone(spec) };
        take_prompt_at(middle, &film, &mut shot);
        Rc::new(shot)
    });
    Ok(Some(Windows { shots: shots.collect(), spans, frames, film }))
}

/// The frame of a window that lies in the middle of what it redoes.
fn middle_of_redone(window: &ShotSettings) -> u32 {
    let first = if window.cut == Some(true) { 0 } else { OVERLAP_FRAMES };
    let end = window.size.frames().unwrap_or(0).max(first);
    let in_frames =
        |range: &[f64; 2]| range.map(|seconds| ((seconds * f64::from(FRAMES_PER_SECOND)) as u32).clamp(first, end));
    let [start, stop] =
        window.edit.redo.iter().map(in_frames).max_by_key(|[start, stop]| stop - start).unwrap_or([first, end]);
    (start + stop) / 2
}

/// The frames of each window of a scene.
type SceneWindows = Vec<Range<u32>>;

/// Groups `ranges`, in seconds, into scenes. Returns a span for each range, and each scene's windows.
fn scenes_around(ranges: Vec<[f64; 2]>, frames: u32, is_one_shot: bool) -> (Vec<Span>, Vec<SceneWindows>) {
    let (mut spans, mut scenes, chunks) = (Vec::new(), Vec::<Range<u32>>::new(), chunks_in(frames).max(1));
    for range in ranges {
        let [start, end] = range.map(|seconds| (seconds * f64::from(FRAMES_PER_SECOND)).min(frames.into()));
        match scenes.last_mut() {
            Some(scene) if is_one_shot || start as u32 <= scene.end + GAP_FRAMES_MAX => scene.end = end.ceil() as u32,
            _ => scenes.push(start as u32..end.ceil() as u32),
        }
        spans.push(Span { scene: scenes.len() - 1, seconds: range });
    }
    let windows_of = |redone: &Range<u32>| {
        let windows = if is_one_shot { Vec::from_iter(Some(0..chunks)) } else { split(with_context(redone, chunks)) };
        windows.iter().map(frames_of).collect()
    };
    (spans, scenes.iter().map(windows_of).collect())
}

/// The scenes that redo a whole film. They have its cuts, and each of its shots is a window, or several if it is long.
fn scenes_along(film: &[FilmShot]) -> (Vec<Span>, Vec<SceneWindows>) {
    let (mut spans, mut scenes) = (Vec::<Span>::new(), Vec::new());
    for shots in film.chunk_by(|_, next| !next.is_cut) {
        let (first_frame, mut windows) = (shots[0].frames.start, Vec::<Range<u32>>::new());
        for shot in shots {
            let (done, end) =
                (windows.last().map_or(0, |last| last.end), chunks_in(shot.frames.end - first_frame).max(1));
            if end > done {
                // A window that is too short to be continued becomes a part of the next.
                if done < OVERLAP_CHUNKS {
                    windows.clear();
                }
                windows.extend(split(done.saturating_sub(OVERLAP_CHUNKS)..end));
            }
        }
        let start_seconds = f64::from(first_frame) / f64::from(FRAMES_PER_SECOND);
        if let Some(before) = spans.last_mut() {
            before.seconds[1] = start_seconds;
        }
        spans.push(Span { scene: scenes.len(), seconds: [start_seconds, f64::MAX] });
        scenes.push(windows.iter().map(frames_of).map(|own| first_frame + own.start..first_frame + own.end).collect());
    }
    (spans, scenes)
}

/// The ranges of `--redo` in order, with those that overlap joined. With none, all of the source is one.
fn merged(redo: &[[f64; 2]], source_seconds: f64) -> Result<Vec<[f64; 2]>> {
    let (mut sorted, mut all) = (redo.to_vec(), Vec::<[f64; 2]>::new());
    sorted.sort_by(|one, other| one[0].total_cmp(&other[0]));
    for [start, end] in sorted {
        if start >= source_seconds {
            return Err(redo_past_the_end());
        }
        let end = if end >= source_seconds { f64::MAX } else { end };
        match all.last_mut() {
            Some(last) if start <= last[1] => last[1] = last[1].max(end),
            _ => all.push([start, end]),
        }
    }
    Ok(if all.is_empty() { vec![[0.0, f64::MAX]] } else { all })
}

/// The chunks of a scene that redoes these frames. A scene shorter than a usual shot grows on both sides.
fn with_context(redone: &Range<u32>, source_chunks: u32) -> Range<u32> {
    let first = redone.start.saturating_sub(CONTEXT_FRAMES) / CHUNK_FRAMES;
    let end = chunks_in(redone.end + CONTEXT_FRAMES).min(source_chunks);
    let missing = USUAL_CHUNKS.saturating_sub(end - first);
    let end = (end + missing / 2).clamp(USUAL_CHUNKS, source_chunks);
    first.min(end - USUAL_CHUNKS)..end
}

/// Splits a scene into windows of about equal length, as near to the usual as can be: from 107 to 158 frames.
fn split(scene: Range<u32>) -> Vec<Range<u32>> {
    if scene.len() as u32 <= USUAL_CHUNKS {
        return vec![scene];
    }
    let (new_chunks, usual_new_chunks) = (scene.len() as u32 - OVERLAP_CHUNKS, USUAL_CHUNKS - OVERLAP_CHUNKS);
    let count = (new_chunks + usual_new_chunks / 2) / usual_new_chunks;
    let start_of = |index: u32| scene.start + (u64::from(new_chunks) * u64::from(index) / u64::from(count)) as u32;
    (0..count).map(|index| start_of(index)..start_of(index + 1) + OVERLAP_CHUNKS).collect()
}

/// The settings of the window that has these frames of the source. Its ranges count from its own start.
fn settings_of<'a>(
    whole: &ShotSettings,
    frames: Range<u32>,
    begins_scene: bool,
    spans: impl Iterator<Item = &'a Span>,
) -> ShotSettings {
    let (mut own, start_seconds) = (whole.clone(), f64::from(frames.start) / f64::from(FRAMES_PER_SECOND));
    (own.size.num_frames, own.size.seconds, own.cut) = (Some(frames.len() as u32), None, Some(begins_scene));
    let partial = spans.filter(|span| span.seconds != [0.0, f64::MAX]);
    own.edit.redo = partial.map(|span| span.seconds.map(|seconds| seconds - start_seconds)).collect();
    own
}

/// Gives each keyframe and guide to the first window that has its frame. A window is its first frame and its settings.
fn place_keyframes_and_guides(whole: &ShotSettings, frames: u32, windows: &mut [(u32, ShotSettings)]) {
    let window_of = |frame: i64, flag: &str, path: &Path| {
        let holds = |(first, own): &(u32, ShotSettings)| {
            (i64::from(*first)..i64::from(first + own.size.frames().unwrap_or(0))).contains(&frame)
        };
        let index = windows.iter().position(holds);
        // A frame that the source does not have is refused later, as for any shot.
        if index.is_none() && (0..frames.into()).contains(&frame) {
            emit(JobEvent::OutsideWindows { flag, path });
            return None;
        }
        index.or(Some(0))
    };
    let inputs = &whole.inputs;
    let of_image = inputs.image.as_ref().and_then(|path| window_of(0, "--image", path));
    let of_last = inputs.last_image.as_ref().and_then(|path| window_of(i64::from(frames) - 1, "--last-image", path));
    let mut guides = Vec::new();
    for (given, path) in &inputs.guide {
        let frame = if (-i64::from(frames)..0).contains(given) { given + i64::from(frames) } else { *given };
        guides.push((window_of(frame, "--guide", path), frame, path));
    }
    for (index, (first_frame, own)) in windows.iter_mut().enumerate() {
        own.inputs.image.take_if(|_| of_image != Some(index));
        own.inputs.last_image.take_if(|_| of_last != Some(index));
        let held = guides.iter().filter(|guide| guide.0 == Some(index));
        own.inputs.guide =
            held.map(|&(_, frame, path)| (frame.saturating_sub((*first_frame).into()), path.clone())).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_have_a_trained_length_continue_one_another_and_give_each_range_its_context() {
        for source_chunks in USUAL_CHUNKS + 1..40 {
            let total = frames_of(&(0..source_chunks)).end;
            for (start, length) in
                (0..total).step_by(7).flat_map(|start| [1, 24, 90, 300].map(|length| (start, length)))
            {
                let end = total.min(start + length);
                let windows = Vec::from_iter(split(with_context(&(start..end), source_chunks)).iter().map(frames_of));
                assert!(windows.iter().all(|window| (107..=158).contains(&window.len())), "{windows:?}");
                assert!(windows.windows(2).all(|pair| pair[0].end - pair[1].start == OVERLAP_FRAMES), "{windows:?}");
                let (first, last) = (windows[0].start, windows[windows.len() - 1].end);
                assert!(
                    first <= start.saturating_sub(24) && (total.min(end + 24)..=total).contains(&last),
                    "{windows:?}"
                );
                assert!(length > 24 || windows[0].len() == 124 && windows.len() == 1, "{windows:?}");
            }
        }
    }
}
