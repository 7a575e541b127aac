//! Lays a take's shots out in time, and measures every file that they use. None of this needs the weights.

use super::edit::{Edit, Givens, Past, Recording, SoundtrackPart};
use super::measure::{self, Defaults};
use super::options::{RunOptions, ShotOptions, TakeOptions};
use super::output::{Destinations, Numbers};
use super::segments::samples_in;
use super::shot::Shot;
use super::take::{Scene, Take};
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use crate::media::footage::Sound;
use crate::media::{Fit, InputFile, Soundtrack};
use h3run_plan::{
    AUDIO_HOP_SAMPLES, CHUNK_FRAMES, FILM_FRAMES_MAX, FRAMES_MAX, OVERLAP_FRAMES, Request, Role, audio_latents_in,
};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// Measuring a clip or a sound runs ffmpeg, so lines that name the same ones share the results.
pub struct Measurer {
    defaults: Defaults,
    recordings: HashMap<(PathBuf, u32), Recording>,
    soundtracks: HashMap<(PathBuf, u32), Soundtrack>,
    inputs: Vec<MeasuredInputs>,
}

struct MeasuredInputs {
    options: Rc<ShotOptions>,
    size: ([u32; 2], u32),
    fit: Fit,
    files: Rc<[InputFile]>,
}

/// A shot whose place is known, but not yet the length of the whole.
struct PlacedShot {
    request: Request,
    source: Option<Recording>,
    past: Option<Past>,
    fit: Fit,
    start_sample: u64,
}

impl Measurer {
    pub fn new(defaults: Defaults) -> Self {
        Self { defaults, recordings: HashMap::new(), soundtracks: HashMap::new(), inputs: Vec::new() }
    }

    /// The take of the first seed, checked as far as that can be done without a checkpoint.
    pub fn take(&mut self, options: &TakeOptions, run: &RunOptions) -> Result<Take> {
        let earlier = options.continues.as_ref().map(|path| self.earlier(path).map_err(|error| error.at("--continue")));
        let mut take = Take {
            place: options.place.clone(),
            earlier: earlier.transpose().map_err(|error| options.blame(error))?,
            fit: fit_of(options, 0),
            is_film: options.is_film,
            ..Take::new(self.defaults.canvas, Destinations::new(run, options.output.as_deref(), Numbers::ALONE))
        };
        let mut placed = Vec::new();
        for (index, shot) in options.shots.iter().enumerate() {
            placed.push(self.place(&mut take, index, options).map_err(|error| shot.blame(error))?);
        }
        let soundtrack = options.soundtrack.as_ref().map(|path| self.soundtrack(path, take.frames()));
        take.soundtrack = soundtrack.transpose().map_err(|error| options.blame(error.at("--soundtrack")))?;
        let heard = heard_by_shots(&take).map_err(|error| options.blame(error.at("--soundtrack")))?;
        for (shot, placed) in options.shots.iter().zip(placed) {
            take.shots.push(self.shot(heard.clone(), shot, placed).map_err(|error| shot.blame(error))?);
        }
        check_outputs(&take).map_err(|error| options.blame(error))?;
        Ok(take)
    }

    fn recording(&mut self, path: &Path, frames_max: u32) -> Result<Recording> {
        let key = (path.to_owned(), frames_max);
        let recording = self.recordings.remove(&key).map_or_else(|| Recording::open(path, frames_max), Ok)?;
        Ok(self.recordings.entry(key).or_insert(recording).clone())
    }

    fn soundtrack(&mut self, path: &Path, frames: u32) -> Result<Soundtrack> {
        let key = (path.to_owned(), frames);
        let soundtrack = self.soundtracks.remove(&key).map_or_else(|| Soundtrack::probe(path, frames), Ok)?;
        Ok(self.soundtracks.entry(key).or_insert(soundtrack).clone())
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

    /// Settles a shot's size, and adds it to the take's last scene or to a new one.
    fn place(&mut self, take: &mut Take, index: usize, all: &TakeOptions) -> Result<PlacedShot> {
        let (options, fit) = (&all.shots[index], fit_of(all, index));
        let source = options.edit.source.as_ref().map(|path| self.recording(path, FRAMES_MAX));
        let source = source.transpose().map_err(|error| error.at("--source"))?;
        if index == 0 {
            take.canvas = measure::canvas(options, take.earlier.as_ref(), source.as_ref(), self.defaults)?;
            if let Some(earlier) = &take.earlier {
                earlier.announce_fit(take.canvas, fit);
            }
        } else {
            measure::check_same_canvas(&options.size, &all.shots[0].size, take.canvas)?;
        }
        if let Some(source) = &source {
            source.announce_fit(take.canvas, fit);
        }
        let request = measure::request(options, take.canvas, source.as_ref(), self.defaults)?;

        let past = match (index, &take.earlier) {
            (0, Some(_)) if options.is_cut => {
                return Err(Error::bad_input("the first shot has a cut").at("--continue").remedy("leave one out"));
            }
            (0, earlier) => earlier.clone().map(Past::Recording),
            _ => (!options.is_cut).then_some(Past::Shots),
        };
        if index == 0 || options.is_cut {
            let frames = match &past {
                Some(Past::Recording(Recording::Clip(clip))) => {
                    clip.picture.frames - OVERLAP_FRAMES..clip.picture.frames
                }
                Some(Past::Recording(latents)) => 0..latents.frames(),
                _ => take.frames()..take.frames(),
            };
            take.scenes.push(Scene { shots: index..index, frames });
        }
        let scene = take.scenes.last_mut().expect("the first shot begins a scene");
        let overlap = if past.is_some() { check_continuing(options, &request, scene)? } else { 0 };
        // The sound lies on the grid of the scene's audio latents, so no rounding adds up from shot to shot.
        let latents_before = audio_latents_in(scene.frames.len() as u32) - audio_latents_in(overlap);
        let start_sample = samples_in(scene.frames.start) + u64::from(latents_before) * u64::from(AUDIO_HOP_SAMPLES);
        (scene.shots.end, scene.frames.end) = (index + 1, scene.frames.end + request.frames - overlap);
        if scene.frames.end > FILM_FRAMES_MAX {
            return Err(Error::bad_input("the video would last more than a day").remedy("make it in parts"));
        }
        Ok(PlacedShot { request, source, past, fit, start_sample })
    }

    fn shot(&mut self, soundtrack: Option<Soundtrack>, options: &Rc<ShotOptions>, placed: PlacedShot) -> Result<Shot> {
        let PlacedShot { mut request, source, past, fit, start_sample } = placed;
        let soundtrack = soundtrack.map(|track| SoundtrackPart::new(track, start_sample, request.audio_latents()));
        let edit = Edit::new(Givens { source, past, soundtrack, fit }, &options.edit, &request)?;
        let files = self.files(options, &request, fit)?;
        request.conditions.items = files.iter().map(|file| file.condition).collect();
        request.conditions.keeps_rows = edit.as_ref().map(|edit| edit.keeps_rows(&request)).unwrap_or_default();
        Ok(Shot::new(options.clone(), request, files, fit, edit))
    }

    fn files(&mut self, options: &Rc<ShotOptions>, request: &Request, fit: Fit) -> Result<Rc<[InputFile]>> {
        let size = (request.canvas(), request.frames);
        let is_same = |known: &&MeasuredInputs| {
            (known.size, known.fit) == (size, fit)
                && (&known.options.size, &known.options.inputs) == (&options.size, &options.inputs)
        };
        if let Some(known) = self.inputs.iter().find(is_same) {
            return Ok(known.files.clone());
        }
        let files: Rc<[InputFile]> = measure::input_files(options, request, fit)?.into();
        self.inputs.push(MeasuredInputs { options: options.clone(), size, fit, files: files.clone() });
        Ok(files)
    }
}

/// A film's first shot settles the canvas, and so whether that follows an input.
fn fit_of(options: &TakeOptions, index: usize) -> Fit {
    let fit = options.shots[index].inputs.fit;
    if measure::follows_input(&options.shots[0], options.continues.is_some()) { fit.following() } else { fit }
}

/// The soundtrack as far as the take's shots are encoded from it, which in a film is past the end.
fn heard_by_shots(take: &Take) -> Result<Option<Soundtrack>> {
    let Some(soundtrack) = take.soundtrack.clone() else { return Ok(None) };
    if !take.is_film {
        return Ok(Some(soundtrack));
    }
    let sound = Sound::probe(&soundtrack.path, take.frames() + SoundtrackPart::LOOK_AHEAD_FRAMES)?;
    Ok(Some(Soundtrack { sound, ..soundtrack }))
}

/// Returns the frames that the shot shares with the scene so far.
fn check_continuing(options: &ShotOptions, request: &Request, scene: &Scene) -> Result<u32> {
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
    if options.inputs.keyframes.iter().any(|(role, _)| *role == Role::FirstFrame) {
        let error = Error::bad_input("a shot that continues another already has its first frame").at("--image");
        return Err(error.remedy(r#"give the picture as a --guide, or in a film add "cut": true"#));
    }
    Ok(OVERLAP_FRAMES)
}

fn check_outputs(take: &Take) -> Result {
    let Destinations { dump, latents, .. } = &take.destinations;
    if dump.is_some() && take.scenes.len() > 1 {
        let error = Error::bad_input("a dump holds one run of latents, and this film has cuts").at("--dump");
        return Err(error.remedy("use --save-latents, which writes a file for each scene"));
    }
    let clip = take.earlier.as_ref().and_then(Recording::clip).map(|clip| &clip.path);
    for path in clip.into_iter().chain(take.soundtrack.iter().map(|track| &track.path)).filter(|_| latents.is_some()) {
        emit(PipelineEvent::NotInLatents { path });
    }
    Ok(())
}
