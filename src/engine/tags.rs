//! What a take's MP4 and its latents say about how they were made. It is enough to make them again.

use super::states::States;
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::job::first_frame_segment;
use crate::request::like::FilmShot;
use crate::request::settings::{Layer, SizeSettings};
use crate::request::{Setup, Shot, Take, shot_record};
use crate::store::files::last_name;
use crate::store::fingerprint::FileRecord;
use crate::store::latents::{About, SavedSoundtrack, SourceShot};
use h3run_plan::{Numerics, Request};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;
use std::path::PathBuf;

/// The metadata of a finished take. A film's gives its first shot's settings, and then each shot's in `shots`.
pub fn about_take(states: &States, take: &Take, tags_each_shot: bool) -> Result<About> {
    let (Some(last), timeline) = (take.shots.last(), &take.timeline) else { return about_decoding(states, take) };
    let (mut settings, mut shots) = (settings(states, take, &take.shots[0])?, Vec::new());
    if tags_each_shot {
        for (index, shot) in take.shots.iter().enumerate() {
            let mut own = shot_settings(states, shot, true)?;
            own.insert("first_new_frame".into(), timeline.new_frames_of(index).start.into());
            shots.push(own);
        }
    }
    settings.extend(given_fields(json!({
        "num_frames": timeline.frames(),
        "continue": timeline.earlier.as_ref().map(|earlier| last_name(earlier.path())),
        "shots": shots,
        "windows": last.setup.spec.window.as_ref().map(|_| take.shots.len()),
        "has_prompts_of_source": timeline.has_prompts_of_source().then_some(true),
        "source_shots": tagged(&timeline.source_shots),
        "earlier_shots": tagged(&timeline.earlier_shots),
        "weights": states.weights_of(&take.shots),
    })));
    let (settings, soundtrack) = (Value::Object(settings).to_string(), saved_soundtrack(states, take, 0)?);
    let of_last = about_shot(states, take, take.shots.len() - 1, last.passes())?;
    Ok(About { prompt: take.prompt(), settings, soundtrack, ..of_last })
}

fn tagged(shots: &[FilmShot]) -> Vec<SourceShot> {
    let tag = |shot: &FilmShot| SourceShot {
        end_frame: shot.frames.end,
        is_cut: shot.is_cut,
        prompt: shot.prompt.clone(),
        has_references: shot.has_references,
    };
    shots.iter().map(tag).collect()
}

/// Adds any music to the metadata of an MP4. That of latents has none, since they do not hold it.
pub fn with_music(mut about: About, states: &States, take: &Take) -> Result<About> {
    if let Some(music) = &take.timeline.music {
        let mut settings = about.parsed_settings();
        settings
            .insert("music".into(), json!({ "file": states.stamps.record(&music.track.path)?, "gain": music.gain }));
        about.set_settings(settings);
    }
    Ok(about)
}

/// The metadata of one shot's state.
pub fn about_shot(states: &States, take: &Take, index: usize, passes_done: u32) -> Result<About> {
    let (shot, submission) = (&take.shots[index], &states.resolved.submission);
    let mut about = About {
        fingerprint: states.of(take)[index].fingerprint.clone(),
        passes_done,
        passes: shot.passes(),
        prompt: shot.setup.spec.prompt.clone().unwrap_or_default(),
        settings: Value::Object(settings(states, take, shot)?).to_string(),
        soundtrack: saved_soundtrack(states, take, take.timeline.first_frame_of(index))?,
        no_metadata: submission.settings.run.preferences.no_metadata,
        ..About::default()
    };
    let weights = &submission.weights;
    about.set_decoders(&[&weights.model_path, &weights.vae, &weights.audio_vae].map(remembered));
    Ok(about)
}

/// A path of weights as latents remember it. A local one is made absolute, and a Hub id stays as it is.
fn remembered(path: &Option<PathBuf>) -> Option<PathBuf> {
    path.as_ref().and_then(|path| if path.exists() { std::path::absolute(path).ok() } else { Some(path.clone()) })
}

fn saved_soundtrack(states: &States, take: &Take, first_frame: u32) -> Result<Option<SavedSoundtrack>> {
    let Some(soundtrack) = &take.timeline.soundtrack else { return Ok(None) };
    let path = std::path::absolute(&soundtrack.path).ok().filter(|path| path.to_str().is_some());
    let first_frame = take.timeline.soundtrack_first_frame + first_frame;
    Ok(Some(SavedSoundtrack { file: states.stamps.record(&soundtrack.path)?, path, first_frame }))
}

/// Warns of each part of the weights that is not what the video of `--like` was made with.
pub fn compare_weights(states: &States) {
    let used = states.weights_of(states.resolved.shots());
    for (flag, expected) in &states.resolved.submission.expected_weights {
        let Some(used) = used.get(flag) else { continue };
        if let Some(file) = expected.iter().find(|file| !used.iter().any(|own| own.matches(file))) {
            emit(JobEvent::WeightsDiffer { flag, name: &file.name });
        }
    }
}

/// The metadata of the latents that are decoded, amended for the decoder and the soundtrack that are used now.
fn about_decoding(states: &States, Take { timeline, .. }: &Take) -> Result<About> {
    let (planners, file) = (&states.resolved.planners, timeline.earlier_latents());
    let mut about = file.map(|file| file.about.clone()).unwrap_or_default();
    let needs = first_frame_segment(planners, timeline.canvas, timeline.frames()).needs();
    let tags = Numerics::of_decoder(&planners.model().variant, &needs.outline).tags();
    about.set_decoder_tags(tags, states.resolved.checkpoints.first.weights.decoder_flag());
    if let Some(soundtrack) = &timeline.soundtrack {
        note_new_soundtrack(&mut about, states.stamps.record(&soundtrack.path)?);
    }
    Ok(about)
}

/// The settings of the device, the weights, the arithmetic and one shot.
fn settings(states: &States, take: &Take, shot: &Shot) -> Result<Map<String, Value>> {
    let resolved = states.resolved;
    let (mut run_flags, weights) = (resolved.submission.run_flags(), &resolved.checkpoint(&shot.request).weights);
    // `--like` must not bring back a decoder that the preset had to leave out.
    if *weights.decoder() != resolved.submission.weights.decoder {
        run_flags.push(weights.decoder_flag());
    }
    let of_run = json!({
        "version": 1, "h3run": env!("CARGO_PKG_VERSION"), "device": resolved.machine.tag(),
        "lossy": resolved.planners.numerics(shot).tags(), "weights": states.weights_of([shot]),
        "run_flags": run_flags,
        "soundtrack": take.timeline.soundtrack.as_ref().map(|soundtrack| last_name(&soundtrack.path)),
    });
    // The MP4's description cannot hold a NUL, so a prompt that has one is also stored among the flags.
    let has_nul = shot.setup.spec.prompt.as_ref().is_some_and(|prompt| prompt.contains('\0'));
    let has_nul = has_nul && !take.timeline.has_prompts_of_source();
    Ok(given_fields(of_run).chain(shot_settings(states, shot, has_nul)?).collect())
}

/// The settings of one shot. Its flags are those that were given, and then the seed and the size as they were resolved.
fn shot_settings(states: &States, shot: &Shot, with_prompt: bool) -> Result<Map<String, Value>> {
    let (Shot { setup, seed, shifts, .. }, Request { width, height, frames, schedule, .. }) = (shot, &shot.request);
    let (size, (mut flags, paths)) = (setup.spec.given_settings().size, shot_record(setup.spec.given_settings()));
    flags.push(format!("--seed={seed}"));
    // The size of a window is not that of the video, which follows from the source and from these flags.
    let resolved =
        SizeSettings { width: Some(*width), height: Some(*height), num_frames: Some(*frames), ..Default::default() };
    let mut of_size =
        if setup.spec.window.is_some() { SizeSettings { short_edge: None, ..size } } else { resolved }.flags();
    of_size.sort_by_key(|flag| flag.name != "width");
    flags.extend(of_size.into_iter().map(|flag| format!("--{}={}", flag.name, flag.value.unwrap_or_default())));
    if with_prompt && let Some(prompt) = &setup.spec.prompt {
        flags.push(format!("--prompt={prompt}"));
    }
    let files = paths.iter().map(|(_, path)| states.stamps.record(path)).collect::<Result<Vec<_>>>()?;
    // The flags give only a file's last name, so two files of one name can be told apart only by their order.
    let has_namesakes = files.iter().any(|file| files.iter().any(|other| other.name == file.name && other != file));
    let rounded = |sigmas: &[f32]| Vec::from_iter(sigmas.iter().map(|&sigma| (f64::from(sigma) * 1e6).round() / 1e6));
    let mut settings = Map::from_iter(given_fields(json!({
        "seed": seed, "width": width, "height": height, "num_frames": frames, "passes": schedule.passes(),
        "video_sigmas": rounded(schedule.video_sigmas()), "audio_sigmas": rounded(schedule.audio_sigmas()),
        "video_shift": shifts[0], "audio_shift": shifts[1], "sampler": schedule.method().tag(),
        "draft_passes": Some(schedule.draft_passes()).filter(|&count| count > 0),
        "flags": flags, "files": BTreeSet::from_iter(&files), "files_in_order": has_namesakes.then_some(&files),
        "aspect": size.aspect, "is_shape_default": (!size.has_shape()).then_some(true),
        "has_own_soundtrack": setup.spec.has_own_soundtrack.then_some(true),
        "fit": uses_fit(setup).then_some(setup.fit.name()),
    })));
    settings.insert("inputs".into(), setup.files.iter().map(|file| last_name(&file.path)).collect());
    Ok(settings)
}

/// Whether the shot has a keyframe or a source, or continues a file.
fn uses_fit(Setup { spec, edit, .. }: &Setup) -> bool {
    let has_past = edit.as_ref().is_some_and(|edit| edit.past_recording().is_some());
    has_past || spec.settings.edit.source.is_some() || !spec.settings.inputs.keyframes().is_empty()
}

/// Notes a sound that decoding is given, unless the latents were sampled to it.
fn note_new_soundtrack(about: &mut About, sound: FileRecord) {
    let mut settings = about.parsed_settings();
    let files = settings.get("files").and_then(|files| Vec::<FileRecord>::deserialize(files).ok()).unwrap_or_default();
    if !(settings.contains_key("soundtrack") && files.iter().any(|file| file.matches(&sound))) {
        settings.extend(given_fields(json!({ "soundtrack": sound.name, "decoded_with_soundtrack": sound })));
        about.set_settings(settings);
    }
}

/// An object's fields, without those that are null or empty.
fn given_fields(object: Value) -> impl Iterator<Item = (String, Value)> {
    let fields = if let Value::Object(fields) = object { fields } else { Map::new() };
    fields.into_iter().filter(|(_, value)| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()))
}
