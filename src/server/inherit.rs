//! The defaults for what a request leaves out: those of the video that it starts from, or else the server's.

use super::defaults::Defaults;
use super::fields::{Fields, Kind, set_size};
use super::folder::JobFolder;
use super::record::{flags_of, settings_of};
use super::refusal::Answer;
use super::video::Video;
use crate::request::like::{Like, seed_for_redoing};
use crate::request::settings::{Settings, SizeSettings};
use std::path::PathBuf;

/// The defaults of a request. The files that it inherits are copied into its `folder`.
pub fn defaults_for(kind: &Kind, fields: &Fields, folder: &JobFolder, defaults: &Defaults) -> Answer<Settings> {
    let Fields { own, cleared, original } = fields;
    let (below, donor) = match (kind, original) {
        (Kind::Remix(video), _) => (of_remix(video, own)?, Some(video)),
        (_, Some(video)) => (of_original(video, kind, own, folder, of_server(defaults, own))?, Some(video)),
        (_, None) => (of_server(defaults, own), None),
    };
    let mut flags = flags_of(&below.left_by(own));
    flags.retain(|flag| !cleared.iter().any(|name| flag.starts_with(&format!("--{name}="))));
    let below = settings_of(&flags)?;
    match donor {
        Some(video) => folder.adopt(below, &video.folder),
        None => Ok(below),
    }
}

/// The server's defaults. A source or a continued video gives the canvas, and a source the length too.
fn of_server(defaults: &Defaults, own: &Settings) -> Settings {
    let mut below = defaults.of_video.clone();
    let SizeSettings { num_frames, seconds, .. } = below.shot.size;
    if own.shot.edit.source.is_some() {
        (below.shot.size, below.shot.schedule.draft_passes) = (SizeSettings::default(), None);
    } else if own.shot.edit.r#continue.is_some() {
        below.shot.size = SizeSettings { num_frames, seconds, ..SizeSettings::default() };
    }
    below
}

fn of_remix(video: &Video, own: &Settings) -> Answer<Settings> {
    let (mut earlier, size) = (video.record.settings()?, own.shot.size);
    if size.frames().is_some() {
        earlier.run.framing.trim = None;
    }
    if size.has_shape() || size.short_edge.is_some() {
        earlier.run.framing.crop = None;
    }
    // A short edge replaces the width and the height, and must not change the shape that they gave.
    if size.short_edge.is_some() && earlier.shot.size.width.or(earlier.shot.size.height).is_some() {
        let [width, height] = video.record.outcome.size.map(f64::from);
        earlier.shot.size.aspect = Some((width / height).clamp(0.25, 4.0));
    }
    Ok(earlier)
}

/// What an edit or an extension takes from its original, over the defaults `below`. It follows `--source`.
fn of_original(
    video: &Video,
    kind: &Kind,
    own: &Settings,
    folder: &JobFolder,
    mut below: Settings,
) -> Answer<Settings> {
    let (mut earlier, edit) = (video.record.settings()?, &own.shot.edit);
    let is_edit = edit.source.is_some();
    let is_upscale = matches!(kind, Kind::Upscale(_));
    earlier.shot.prompt = video.record.prompt().map(String::from);
    let has_prompts = |file: &PathBuf| Like::gives_prompts_of_shots(&folder.path.join(file), &edit.redo);
    if own.shot.prompt.is_none() && edit.source.as_ref().is_some_and(has_prompts) {
        (earlier.shot.prompt, earlier.shot.inputs.image, earlier.shot.inputs.last_image) = (None, None, None);
    }
    // The prompt names the keyframes and the references by their labels, so they go where it goes.
    let has_same_prompt = own.shot.prompt.is_none() || own.shot.prompt == earlier.shot.prompt;
    if has_same_prompt && !is_upscale {
        let (inputs, from) = (&mut below.shot.inputs, earlier.shot.inputs);
        (inputs.references, inputs.reference_image_short_edge) = (from.references, from.reference_image_short_edge);
        if is_edit {
            (inputs.image, inputs.last_image) = (from.image, from.last_image);
        }
    }
    (below.shot.prompt, below.shot.prompt_file, below.run.quality) = (earlier.shot.prompt, None, earlier.run.quality);

    // An upscaled video's schedule and LoRAs were for refining, and would make nothing from noise.
    if earlier.weights.upscaler.is_none() || is_upscale {
        (below.shot.schedule, below.weights.lora) = (earlier.shot.schedule, earlier.weights.lora);
    }
    if is_edit {
        // A draft is often the source of the final video, so an edit takes nothing lossy from it.
        below.shot.schedule = below.shot.schedule.without_lossy_passes();
        below.shot.seed = below.shot.seed.or(seed_for_redoing(earlier.shot.seed, own));
    } else {
        below.run.lossy = earlier.run.lossy;
        if !own.shot.size.has_shape() && own.shot.size.short_edge.is_none() {
            set_size(&mut below, video.record.outcome.size)?;
        }
    }
    Ok(below)
}
