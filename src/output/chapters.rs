//! A film's chapters. They come from its metadata, so latents that hold a whole film give them too.

use crate::media::mp4::Chapter;
use crate::store::latents::{About, SourceShot};
use serde::Deserialize;

#[derive(Deserialize)]
struct Film {
    num_frames: u32,
    #[serde(default)]
    shots: Vec<Shot>,
    #[serde(default)]
    source_shots: Vec<SourceShot>,
}

#[derive(Deserialize)]
struct Shot {
    first_new_frame: u32,
    flags: Vec<String>,
}

/// A chapter for each shot, and one for the video of `--continue`. There are none unless `frames` is the whole film.
pub fn chapters_of(about: &About, frames: u32, with_prompts: bool) -> Vec<Chapter> {
    let Ok(Film { num_frames, mut shots, source_shots }) = serde_json::from_str(&about.settings) else {
        return Vec::new();
    };
    let mut first_new_frame = 0;
    for SourceShot { end_frame, prompt, .. } in source_shots {
        shots.push(Shot { first_new_frame, flags: vec![format!("--prompt={prompt}")] });
        first_new_frame = end_frame;
    }
    let starts = shots.iter().map(|shot| shot.first_new_frame).chain([frames]);
    if num_frames != frames || !starts.is_sorted_by(|earlier, later| earlier < later) {
        return Vec::new();
    }
    let mut chapters = Vec::new();
    if shots.first().is_some_and(|shot| shot.first_new_frame > 0) {
        chapters.push(Chapter { first_frame: 0, title: "Opening".into() });
    }
    for (number, shot) in (1..).zip(shots) {
        let mut title = format!("Shot {number}");
        if with_prompts && let Some(prompt) = shot.flags.iter().find_map(|flag| flag.strip_prefix("--prompt=")) {
            let words =
                prompt.split(|own: char| own.is_whitespace() || own.is_control()).filter(|word| !word.is_empty());
            title = format!("{title}: {}", Vec::from_iter(words).join(" "));
        }
        chapters.push(Chapter { first_frame: shot.first_new_frame, title });
    }
    chapters
}
