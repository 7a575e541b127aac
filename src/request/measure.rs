//! Works out a shot's canvas, length and schedule, and measures its input files. None of this needs the weights.

use super::edit::Recording;
use super::format::format_of;
use super::head_schedule;
use super::settings::{ScheduleSettings, ShotSettings, SizeSettings};
use crate::error::{Error, Result};
use crate::events::{CutReason, JobEvent, MediaEvent, emit};
use crate::media::footage::Picture;
use crate::media::{self, Fit, InputFile, Sizing};
use crate::weights::Recipe;
use h3run_plan::{PATCH_PIXELS, Preset, Request, Schedule, canvas_for, floor_frames, round_frames};
use std::ops::RangeInclusive;

const DEFAULT_SHORT_EDGE: u32 = 768;
const DEFAULT_REFERENCE_SHORT_EDGE: u32 = 2048;
/// A clip that is larger than this is scaled down, unless flags give the canvas.
const OWN_CANVAS_PIXELS_MAX: u32 = 1920 * 1088;
/// 4 to 15 seconds, rounded as requests are.
pub const TRAINED_FRAMES: RangeInclusive<u32> = 107..=362;

/// What stands in for settings that are left out.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub canvas: [u32; 2],
    pub frames: u32,
    pub passes: u32,
    /// The prompt's length, for a plan that has none.
    pub tokens: u32,
    pub preset: Preset,
    /// Whether there is an upscaler. Before the weights are opened, that is whether `--upscaler` names one.
    pub has_upscaler: bool,
}

impl Defaults {
    pub const USUAL: Self =
        Self { canvas: [1344, 768], frames: 124, passes: 49, tokens: 512, preset: Preset::Exact, has_upscaler: false };
}

/// A shot's canvas. A side that is not given follows what is continued, the source, the first keyframe or 16:9.
pub fn canvas(
    ShotSettings { size, inputs, .. }: &ShotSettings,
    earlier: Option<&Recording>,
    source: Option<&Recording>,
    defaults: Defaults,
) -> Result<[u32; 2]> {
    const REMEDY: &str = "crop it, or give --height and --width";
    media::check_counts(!inputs.keyframes().is_empty(), &inputs.references.0)?;
    let SizeSettings { width, height, short_edge, aspect, .. } = *size;
    let default = match (earlier.or(source), inputs.keyframes().first()) {
        _ if aspect.is_some() => canvas_of_aspect(size)?,
        _ if width.is_some() && height.is_some() => defaults.canvas,
        (Some(recording), _) if short_edge.is_none() && suits_as_canvas(recording) => recording.size(),
        (Some(recording), _) => {
            let own_edge = recording.size().into_iter().fold(DEFAULT_SHORT_EDGE, u32::min);
            canvas_for(media::aspect_ratio(recording.path(), recording.size(), REMEDY)?, short_edge.unwrap_or(own_edge))
        }
        (None, Some((_, path))) => {
            let ratio = media::aspect_ratio(path, Picture::size_of(path)?, REMEDY)?;
            canvas_for(ratio, short_edge.unwrap_or(DEFAULT_SHORT_EDGE))
        }
        (None, None) => short_edge.map_or(defaults.canvas, |edge| canvas_for(16.0 / 9.0, edge)),
    };
    let canvas @ [width, height] = [width.unwrap_or(default[0]), height.unwrap_or(default[1])];
    let Some(file) = earlier.and_then(Recording::latents) else { return format_of(canvas).check().map(|()| canvas) };
    let own @ [own_width, own_height] = file.shape.canvas;
    // Flags such as --short-edge 480 give the canvas that they gave before, though its ratio has been rounded since.
    if canvas == own || agrees_with(size, own) {
        return format_of(own).check().map(|()| own);
    }
    let problem = format!("these latents are {own_width}x{own_height}, and cannot go on at {width}x{height}");
    Err(Error::bad_file(&file.path, problem).at("--continue").remedy("leave the size out, or continue their MP4"))
}

/// Whether [`canvas`] takes the shape of an input.
pub fn follows_input(ShotSettings { size, inputs, edit, .. }: &ShotSettings) -> bool {
    !size.has_shape() && (edit.r#continue.is_some() || edit.source.is_some() || !inputs.keyframes().is_empty())
}

fn suits_as_canvas(recording: &Recording) -> bool {
    let [width, height] = recording.size();
    let is_aligned = width.is_multiple_of(PATCH_PIXELS) && height.is_multiple_of(PATCH_PIXELS);
    recording.latents().is_some() || (is_aligned && width * height <= OWN_CANVAS_PIXELS_MAX)
}

/// The canvas of `--aspect`. With one side given, the other follows from it.
fn canvas_of_aspect(size: &SizeSettings) -> Result<[u32; 2]> {
    let ratio = size.aspect.unwrap_or(1.0);
    let side = |pixels: f64| ((pixels / f64::from(PATCH_PIXELS)).round() as u32).max(1).saturating_mul(PATCH_PIXELS);
    match (size.width, size.height) {
        (None, None) => Ok(canvas_for(ratio, size.short_edge.unwrap_or(DEFAULT_SHORT_EDGE))),
        (Some(width), None) => Ok([width, side(f64::from(width) / ratio)]),
        (None, Some(height)) => Ok([side(f64::from(height) * ratio), height]),
        _ => {
            Err(Error::bad_input("--width and --height already give the ratio").at("--aspect").remedy("leave one out"))
        }
    }
}

/// Whether the canvas is one that these settings could have given, at some aspect ratio near its own.
fn agrees_with(size: &SizeSettings, canvas @ [width, height]: [u32; 2]) -> bool {
    let near = [-1.0, -0.5, 0.0, 0.5, 1.0].map(|step| f64::from(PATCH_PIXELS) * step / 2.0);
    let mut ratios = near.iter().map(|step| (f64::from(width) + step) / (f64::from(height) - step));
    if size.aspect.is_some() {
        return canvas_of_aspect(size).is_ok_and(|own| own == canvas);
    }
    let has_both = size.width.is_some() && size.height.is_some();
    size.width.is_none_or(|own| own == width)
        && size.height.is_none_or(|own| own == height)
        && (has_both || size.short_edge.is_none_or(|edge| ratios.any(|ratio| canvas_for(ratio, edge) == canvas)))
}

/// A film has one canvas, which its first shot settles.
pub fn check_same_canvas(own: &SizeSettings, first: &SizeSettings, canvas @ [width, height]: [u32; 2]) -> Result {
    if (SizeSettings { num_frames: first.num_frames, seconds: first.seconds, ..*own }) == *first
        || agrees_with(own, canvas)
    {
        return Ok(());
    }
    let error = Error::bad_input(format!("the film is {width}x{height}, and this shot asks for another canvas"));
    Err(error.remedy("give the size once, on the command line"))
}

/// A shot's length in frames. This also refuses a size or a schedule that no checkpoint could make.
pub fn length(
    settings: &ShotSettings,
    canvas: [u32; 2],
    source: Option<&Recording>,
    defaults: Defaults,
) -> Result<u32> {
    let of_source = source.map(|source| floor_frames(source.frames().max(round_frames(1))));
    let asked = settings.size.frames().or(of_source).unwrap_or(defaults.frames);
    let (frames, schedule) = (round_frames(asked), schedule(settings, &Recipe::default(), defaults)?);
    Request { schedule, ..Request::of_size(canvas, frames) }.check().map_err(Error::bad_input)?;
    if frames != asked {
        emit(JobEvent::FramesRoundedUp { asked, frames });
    }
    if let Some(source) = source {
        check_source_length(source, frames, settings.size.frames().is_some())?;
    }
    if !TRAINED_FRAMES.contains(&frames) {
        emit(JobEvent::UntrainedLength { frames });
    }
    Ok(frames)
}

/// Refuses a source that is shorter than the shot, by more than rounding its own length adds.
fn check_source_length(source: &Recording, frames: u32, is_asked: bool) -> Result {
    let (path, own) = (source.path(), source.frames());
    if own == 1 || frames > round_frames(own) {
        let error = Error::bad_file(path, format!("it has only {own} of the video's {frames} frames")).at("--source");
        return Err(error.remedy(match own {
            1 => "give a clip, or give the picture as --image",
            _ => "leave the length out, or extend it with --continue",
        }));
    }
    if own < frames {
        emit(MediaEvent::LastFrameHeld { path, frames: frames - own });
    } else if own > frames || source.clip().is_some_and(|clip| clip.picture.is_cut) {
        let reason = if is_asked { CutReason::VideoEnds } else { CutReason::WholeChunks };
        emit(MediaEvent::ClipCut { path, frames, reason });
    }
    Ok(())
}

/// Measures a shot's files, in the order of their rows and their noise: keyframes, references, and then guides.
pub fn input_files(settings: &ShotSettings, request: &Request, fit: Fit) -> Result<Vec<InputFile>> {
    let ShotSettings { size, inputs, .. } = settings;
    media::check_counts(!inputs.keyframes().is_empty(), &inputs.references.0)?;
    let mut files = Vec::new();
    // As in diffusers, a second keyframe is cropped to follow the first.
    for ((role, path), fit) in inputs.keyframes().iter().zip([fit, Fit::Crop]) {
        files.push(InputFile::keyframe(path, *role, request.canvas(), fit)?);
    }
    let sizing = Sizing {
        image_short_edge: inputs.reference_image_short_edge.unwrap_or(DEFAULT_REFERENCE_SHORT_EDGE),
        clip_short_edge: size.short_edge.unwrap_or(DEFAULT_SHORT_EDGE),
        frames_max: request.frames,
    };
    for (kind, path) in &inputs.references.0 {
        files.push(InputFile::reference(*kind, path, &sizing)?);
    }
    for (frame, path) in &inputs.guide {
        files.push(InputFile::guide(*frame, path, request).map_err(|error| error.at(format!("--guide {frame}")))?);
    }
    Ok(files)
}

/// The shifts of the video and of the audio.
pub fn shifts(settings: &ScheduleSettings, recipe: &Recipe) -> [f64; 2] {
    [settings.video_shift.unwrap_or(recipe.shifts[0]), settings.audio_shift.unwrap_or(recipe.shifts[1])]
}

/// A shot's schedule, from its settings over the recipe. A few-step model keeps its timesteps at its own pass count.
pub fn schedule(settings: &ShotSettings, recipe: &Recipe, defaults: Defaults) -> Result<Schedule> {
    let ScheduleSettings { ref timesteps, full_every, exact_passes, .. } = settings.schedule;
    let (passes, method) = (settings.schedule.pass_count(), settings.schedule.method());
    let shifts = shifts(&settings.schedule, recipe);
    let follows_recipe = timesteps.is_empty() && passes.is_none_or(|passes| passes as usize == recipe.timesteps.len());
    let timesteps = if follows_recipe { &recipe.timesteps } else { timesteps };
    let (passes, strength) = (passes.or(recipe.passes).unwrap_or(defaults.passes), settings.edit.strength);
    let at = |positions: &mut dyn Iterator<Item = f64>| {
        Schedule::at(&Vec::from_iter(positions.map(|position| strength.unwrap_or(1.0) * position)), shifts)
    };
    let (schedule, flag) = match (&timesteps[..], strength) {
        ([], None) => (Schedule::even(passes, shifts), "--steps"),
        ([], Some(_)) => (at(&mut (0..passes).map(|pass| 1.0 - f64::from(pass) / f64::from(passes))), "--steps"),
        _ => (at(&mut timesteps.iter().map(|timestep| timestep / 1000.0)), "--timesteps"),
    };
    let schedule = schedule.map_err(|problem| Error::bad_input(problem).at(flag))?;
    let of_preset = if recipe.heads.is_some() { 1 } else { defaults.preset.full_every(schedule.passes()) };
    let draft_passes = draft_passes(settings, schedule.passes(), defaults)?;
    let schedule = schedule
        .with_top_sigma(recipe.top_sigma)
        .with_draft_passes(draft_passes)
        .with_shortcuts(full_every.unwrap_or(of_preset), exact_passes)
        .with_method(method.unwrap_or(recipe.method()));
    head_schedule::check(&schedule, settings, recipe)?;
    Ok(schedule)
}

/// Whether a preset gives this shot draft passes, if there is an upscaler. They would lose a source's detail.
pub fn preset_drafts(settings: &ShotSettings, preset: Preset) -> bool {
    preset.has_draft_passes() && settings.schedule.draft_passes.is_none() && settings.edit.source.is_none()
}

fn draft_passes(settings: &ShotSettings, passes: u32, defaults: Defaults) -> Result<u32> {
    let refuse = |problem: String, remedy: String| Err(Error::bad_input(problem).at("--draft-passes").remedy(remedy));
    match settings.schedule.draft_passes {
        None if defaults.has_upscaler && preset_drafts(settings, defaults.preset) => Ok(passes / 2),
        None | Some(0) => Ok(0),
        Some(_) if settings.edit.source.is_some() => {
            refuse("passes at half size would lose the detail of --source".into(), "leave the flag out".into())
        }
        Some(count) if count >= passes => refuse(
            format!("{count} of {passes} passes would leave none at the full size"),
            format!("give at most {}", passes - 1),
        ),
        Some(count) => Ok(count),
    }
}
