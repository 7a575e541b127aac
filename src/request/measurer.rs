//! Lays a take's shots out in time, and measures every file that they use. None of this needs the weights.

use super::edit::{Edit, Givens, Past, Recording, SoundtrackPart, SourceStart};
use super::format::samples_in;
use super::like::{shots_before, shots_of};
use super::measure::{self, Defaults};
use super::settings::ShotSettings;
use super::shot::Setup;
use super::shot_prompts::with_one_prompt;
use super::sound_choice::place_in_soundtrack;
use super::specs::{ShotSpec, TakeSpec};
use super::splicing::splice_of;
use super::timeline::{Music, Scene, Timeline};
use super::windows::{Windows, windows_of};
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::media::footage::Sound;
use crate::media::{Fit, InputFile, MaskFile, Soundtrack};
use h3run_plan::{
    AUDIO_HOP_SAMPLES, CHUNK_FRAMES, FILM_FRAMES_MAX, FRAMES_MAX, Modality, OVERLAP_FRAMES, Request, audio_latents_in,
};
use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Measures lines. Measuring a clip or a sound runs ffmpeg, so lines that name the same one share the result.
pub struct Measurer {
    defaults: Defaults,
    recordings: HashMap<(PathBuf, u32), Recording>,
    soundtracks: HashMap<(PathBuf, u32), Soundtrack>,
    inputs: Vec<MeasuredInputs>,
}

struct MeasuredInputs {
    spec: Rc<ShotSpec>,
    size: ([u32; 2], u32),
    fit: Fit,
    files: Rc<[InputFile]>,
}

/// A shot whose place is known, but not yet the length of the whole.
struct PlacedShot {
    size: Request,
    source: Option<Recording>,
    past: Option<Past>,
    fit: Fit,
    enlarged_from: Option<[u32; 2]>,
    start_sample: u64,
}

/// What all the shots of a take are given.
struct Shared {
    /// The take's soundtrack, and the sample of it at which the video begins.
    soundtrack: Option<(Soundtrack, u64)>,
    /// The mask of an edit that has windows.
    mask: Option<Rc<MaskFile>>,
}

impl Measurer {
    pub fn new(defaults: Defaults) -> Self {
        Self { defaults, recordings: HashMap::new(), soundtracks: HashMap::new(), inputs: Vec::new() }
    }

    /// A line's timeline, checked as far as that can be done without a checkpoint.
    pub fn timeline(&mut self, spec: &TakeSpec) -> Result<Timeline> {
        let (first, blame) = (&spec.shots[0], |flag: &str, error: Error| error.at(flag).on_line(&spec.place));
        let earlier = match &first.settings.edit.r#continue {
            Some(path) => Some(self.earlier(path).map_err(|error| blame("--continue", error))?),
            None => None,
        };
        let canvas = self.canvas(spec, earlier.as_ref()).map_err(|error| error.on_line(&first.place))?;
        let (source, on_line) = (self.source(first, spec)?, |error: Error| error.on_line(&first.place));
        let film = source.as_ref().filter(|_| !spec.is_film).map(shots_of).unwrap_or_default();
        let windows = match &source {
            Some(source) if has_windows(spec) => {
                let is_enlarged = self.defaults.has_upscaler && source.enlarging(canvas, fit_of(spec, 0))?.0.is_some();
                windows_of(first, source, film.clone(), canvas, is_enlarged).map_err(on_line)?
            }
            _ => None,
        };
        let shots = match &windows {
            Some(windows) => windows.shots.clone(),
            None if film.is_empty() => spec.shots.clone(),
            None => vec![with_one_prompt(first, &film).map_err(on_line)?.into()],
        };
        let spec = &TakeSpec { shots, ..spec.clone() };
        let (mut scenes, mut placed) = (Vec::new(), Vec::new());
        for (index, shot) in spec.shots.iter().enumerate() {
            let own = self.place(spec, index, canvas, earlier.as_ref(), &mut scenes);
            placed.push(own.map_err(|error| error.on_line(&shot.place))?);
        }
        let sampled = scenes[0].frames.start..scenes[scenes.len() - 1].frames.end;
        let frames = windows.as_ref().map_or(sampled.end, |windows| windows.frames);

        let (mut soundtrack, mut soundtrack_first_frame, mut shared) =
            (None, 0, Shared { soundtrack: None, mask: None });
        let of_whole = spec.shots.iter().find(|shot| !shot.has_own_soundtrack);
        if let Some(path) = of_whole.and_then(|shot| shot.settings.edit.soundtrack.as_ref()) {
            let latents = earlier.as_ref().or(source.as_ref().filter(|_| !spec.is_film)).and_then(Recording::latents);
            let place = latents.and_then(|file| place_in_soundtrack(file, path));
            soundtrack_first_frame = place.unwrap_or(0);
            let both = self.soundtracks(path, soundtrack_first_frame + frames, spec.is_film);
            let [whole, heard] = both.map_err(|error| blame("--soundtrack", error))?;
            // Latents that were made to fit this sound already hold it.
            if place.is_none() || earlier.is_some() || first.settings.edit.kept_modality() != Some(Modality::Audio) {
                shared.soundtrack = Some((heard, samples_in(soundtrack_first_frame)));
            }
            soundtrack = Some(whole);
        }
        let mut music = None;
        if let Some(choice) = &spec.music {
            let [track, _] = self.soundtracks(&choice.path, frames, false).map_err(|error| blame("--music", error))?;
            music = Some(Music { track, gain: choice.gain });
        }
        if windows.is_some() {
            shared.mask = open_mask(&first.settings, &placed[0], sampled).map_err(on_line)?;
        }
        let mut setups = Vec::new();
        for (shot, placed) in spec.shots.iter().zip(placed) {
            setups.push(Rc::new(self.setup(&shared, shot, placed).map_err(|error| error.on_line(&shot.place))?));
        }
        let (mut splice, mut source_shots) = (None, Vec::new());
        if let Some(Windows { spans, frames, film, .. }) = windows {
            (splice, source_shots) = (splice_of(spans, frames, &setups[0]).map_err(on_line)?, film);
        }
        let earlier_shots = earlier.as_ref().map(|own| shots_before(own, first.prompt.as_deref())).unwrap_or_default();
        let (fit, is_film) = (fit_of(spec, 0), spec.is_film);
        let timeline = Timeline {
            canvas,
            earlier,
            fit,
            setups,
            scenes,
            soundtrack,
            soundtrack_first_frame,
            music,
            splice,
            source_shots,
            earlier_shots,
            is_film,
        };
        check_outputs(&timeline, spec).map_err(|error| error.on_line(&spec.place))?;
        Ok(timeline)
    }

    /// The canvas of the whole take, which its first shot settles.
    fn canvas(&mut self, spec: &TakeSpec, earlier: Option<&Recording>) -> Result<[u32; 2]> {
        let first = &spec.shots[0].settings;
        let canvas = measure::canvas(first, earlier, self.source(&spec.shots[0], spec)?.as_ref(), self.defaults)?;
        if let Some(earlier) = earlier {
            earlier.announce_fit(canvas, fit_of(spec, 0));
        }
        Ok(canvas)
    }

    fn source(&mut self, shot: &ShotSpec, take: &TakeSpec) -> Result<Option<Recording>> {
        let settings = shot.given_settings();
        let Some(path) = &settings.edit.source else { return Ok(None) };
        let frames_max =
            if has_windows(take) && settings.size.frames().is_none() { FILM_FRAMES_MAX } else { FRAMES_MAX };
        self.recording(path, frames_max).map(Some).map_err(|error| error.at("--source"))
    }

    fn recording(&mut self, path: &Path, frames_max: u32) -> Result<Recording> {
        let key = (path.to_owned(), frames_max);
        let recording = self.recordings.remove(&key).map_or_else(|| Recording::open(path, frames_max), Ok)?;
        Ok(self.recordings.entry(key).or_insert(recording).clone())
    }

    /// The soundtrack as the MP4 gets it, and as the shots hear it. A film's shots hear a little past its end.
    fn soundtracks(&mut self, path: &Path, frames: u32, is_film: bool) -> Result<[Soundtrack; 2]> {
        let key = (path.to_owned(), frames);
        let soundtrack = self.soundtracks.remove(&key).map_or_else(|| Soundtrack::probe(path, frames), Ok)?;
        let mut heard = self.soundtracks.entry(key).or_insert(soundtrack.clone()).clone();
        if is_film {
            heard.sound = Sound::probe(path, frames + SoundtrackPart::LOOK_AHEAD_FRAMES)?;
        }
        Ok([soundtrack, heard])
    }

    fn earlier(&mut self, path: &Path) -> Result<Recording> {
        let recording = self.recording(path, FILM_FRAMES_MAX)?;
        if recording.frames() < OVERLAP_FRAMES {
            let frames = recording.frames();
            let problem = format!("it has only {frames} of the {OVERLAP_FRAMES} frames that a new shot starts from");
            return Err(Error::bad_file(path, problem).remedy("give a longer one, or its last frame as --image"));
        }
        Ok(recording)
    }

    /// Settles a shot's length, and adds it to the last of `scenes` or to a new one.
    fn place(
        &mut self,
        spec: &TakeSpec,
        index: usize,
        canvas: [u32; 2],
        earlier: Option<&Recording>,
        scenes: &mut Vec<Scene>,
    ) -> Result<PlacedShot> {
        let (settings, is_cut, fit) = (&spec.shots[index].settings, spec.shots[index].is_cut(), fit_of(spec, index));
        let (source, window) = (self.source(&spec.shots[index], spec)?, &spec.shots[index].window);
        measure::check_same_canvas(&settings.size, &spec.shots[0].settings.size, canvas)?;
        let (mut fit, mut enlarged_from) = (fit, None);
        if let Some(source) = &source {
            if self.defaults.has_upscaler {
                (enlarged_from, fit) = source.enlarging(canvas, fit)?;
            }
            // A clip that is spliced may get its own size back.
            if window.is_none() || enlarged_from.is_some() {
                source.announce_fit(canvas, fit);
            }
        }
        // Windows cover their source exactly, unless a flag gives the length.
        let cut_source =
            source.as_ref().filter(|_| window.as_ref().is_none_or(|own| own.whole.settings.size.frames().is_some()));
        let size = Request::of_size(canvas, measure::length(settings, canvas, cut_source, self.defaults)?);

        let past = match (index, earlier) {
            (0, Some(_)) if is_cut => {
                return Err(Error::bad_input("the first shot has a cut").at("--continue").remedy("leave one out"));
            }
            (0, earlier) => earlier.cloned().map(Past::Recording),
            _ if is_cut => None,
            _ => Some(Past::Shots),
        };
        if index == 0 || is_cut {
            let end = scenes.last().map_or(0, |scene| scene.frames.end);
            let start = window.as_ref().map_or(end, |window| window.first_frame);
            let frames = match &past {
                Some(Past::Recording(Recording::Clip(clip))) => {
                    clip.picture.frames - OVERLAP_FRAMES..clip.picture.frames
                }
                Some(Past::Recording(latents)) => 0..latents.frames(),
                _ => start..start,
            };
            scenes.push(Scene { shots: index..index, frames });
        }
        let scene = scenes.last_mut().expect("the first shot begins a scene");
        let overlap = if past.is_some() { check_continuing(settings, &size, scene)? } else { 0 };
        // The sound lies on the grid of the scene's audio latents, so no rounding adds up from shot to shot.
        let latents_before = audio_latents_in(scene.frames.len() as u32) - audio_latents_in(overlap);
        let start_sample = samples_in(scene.frames.start) + u64::from(latents_before) * u64::from(AUDIO_HOP_SAMPLES);
        (scene.shots.end, scene.frames.end) = (index + 1, scene.frames.end + size.frames - overlap);
        if scene.frames.end > FILM_FRAMES_MAX {
            return Err(Error::bad_input("the video would last more than a day").remedy("make it in parts"));
        }
        Ok(PlacedShot { size, source, past, fit, enlarged_from, start_sample })
    }

    fn setup(&mut self, shared: &Shared, spec: &Rc<ShotSpec>, placed: PlacedShot) -> Result<Setup> {
        let mask = match spec.window {
            Some(_) => shared.mask.clone(),
            None => open_mask(&spec.settings, &placed, 0..placed.size.frames)?,
        };
        let PlacedShot { mut size, source, past, fit, enlarged_from, start_sample } = placed;
        let soundtrack = match (&spec.settings.edit.soundtrack, &shared.soundtrack) {
            // A shot's own soundtrack begins with the first frame that the shot adds.
            (Some(path), _) if spec.has_own_soundtrack => {
                let overlap = if past.is_some() { OVERLAP_FRAMES } else { 0 };
                let [track, _] = self.soundtracks(path, size.frames - overlap, false)?;
                Some(SoundtrackPart::new(track, 0, audio_latents_in(overlap)..size.audio_latents()))
            }
            (_, Some((track, first))) => {
                Some(SoundtrackPart::new(track.clone(), first + start_sample, 0..size.audio_latents()))
            }
            (_, None) => None,
        };
        let window = spec.window.as_ref().map(|window| SourceStart { frame: window.first_frame, sample: start_sample });
        let givens = Givens { source, window, mask, past, soundtrack, fit, enlarged_from, past_canvas: None };
        let edit = Edit::new(givens, &spec.settings.edit, &size)?;
        let files = self.files(spec, &size, fit)?;
        size.conditions.items = files.iter().map(|file| file.condition).collect();
        size.conditions.keeps_rows = edit.as_ref().map(|edit| edit.keeps_rows(&size)).unwrap_or_default();
        Ok(Setup { spec: spec.clone(), size, files, fit, edit })
    }

    fn files(&mut self, spec: &Rc<ShotSpec>, request: &Request, fit: Fit) -> Result<Rc<[InputFile]>> {
        let (size, own) = ((request.canvas(), request.frames), &spec.settings);
        for known in &self.inputs {
            let other = &known.spec.settings;
            if (known.size, known.fit) == (size, fit) && (other.size, &other.inputs) == (own.size, &own.inputs) {
                return Ok(known.files.clone());
            }
        }
        let files: Rc<[InputFile]> = measure::input_files(own, request, fit)?.into();
        self.inputs.push(MeasuredInputs { spec: spec.clone(), size, fit, files: files.clone() });
        Ok(files)
    }
}

/// Whether a source would be edited in windows. In a film, or after `--continue`, it is only what one shot starts from.
fn has_windows(spec: &TakeSpec) -> bool {
    !spec.is_film && spec.shots[0].settings.edit.r#continue.is_none()
}

/// Reads a shot's mask for these frames of its source, if it has both.
fn open_mask(settings: &ShotSettings, shot: &PlacedShot, frames: Range<u32>) -> Result<Option<Rc<MaskFile>>> {
    let (Some(path), Some(_)) = (&settings.edit.mask, &shot.source) else { return Ok(None) };
    let mask = MaskFile::open(path, shot.size.canvas(), shot.fit, frames).map_err(|error| error.at("--mask"))?;
    Ok(Some(mask.into()))
}

/// How a shot's inputs meet the canvas. That depends on whether the first shot took the canvas from an input.
fn fit_of(spec: &TakeSpec, index: usize) -> Fit {
    let fit = spec.shots[index].settings.inputs.fit.unwrap_or_default();
    if measure::follows_input(&spec.shots[0].settings) { fit.following() } else { fit }
}

/// Checks that a shot can continue its scene, and returns the number of frames that they share.
fn check_continuing(settings: &ShotSettings, request: &Request, scene: &Scene) -> Result<u32> {
    if scene.frames.len() < OVERLAP_FRAMES as usize {
        let problem = format!("the shot before has fewer than the {OVERLAP_FRAMES} frames that this one starts from");
        return Err(Error::bad_input(problem).remedy(r#"make that one longer, or give this one "cut": true"#));
    }
    if request.frames <= OVERLAP_FRAMES {
        let problem = format!(
            "the length counts the {OVERLAP_FRAMES} frames that are continued, so {} would add nothing",
            request.frames
        );
        let remedy = format!("give at least {}", OVERLAP_FRAMES + CHUNK_FRAMES);
        return Err(Error::bad_input(problem).at("--num-frames").remedy(remedy));
    }
    if settings.inputs.image.is_some() {
        let error = Error::bad_input("a shot that continues another already has its first frame").at("--image");
        return Err(error.remedy(r#"give the picture as a --guide, or in a film add "cut": true"#));
    }
    Ok(OVERLAP_FRAMES)
}

fn check_outputs(timeline: &Timeline, spec: &TakeSpec) -> Result {
    if spec.outputs.dump.is_some() && timeline.reels().len() > 1 {
        let error =
            Error::bad_input("a dump holds one run of latents, and this video has cuts or distant edits").at("--dump");
        return Err(error.remedy("use --save-latents, which writes a file for each scene"));
    }
    if spec.outputs.latents.is_some() {
        let clip = timeline.earlier_clip().or(timeline.clip_splice().map(|splice| &splice.clip)).map(|clip| &clip.path);
        let tracks = timeline.soundtrack.iter().chain(timeline.soundtracks_of_shots().map(|(_, track)| track));
        for path in clip.into_iter().chain(tracks.map(|track| &track.path)) {
            emit(JobEvent::NotInLatents { path });
        }
    }
    Ok(())
}
