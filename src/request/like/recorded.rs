//! What a file says about how it was made.

use super::comfy;
use super::first_release;
use super::shape::Shape;
use super::tags::{MusicTags, ShotTags, VideoTags, take_soundtrack_of_film};
use crate::error::{Error, Result};
use crate::media::footage::{png_text, read_start};
use crate::media::mp4::Tags;
use crate::request::edit::is_safetensors;
use crate::request::lines::LineFile;
use crate::request::settings::{Framing, Layer, LossySettings, Settings, WeightSettings, keys_of, parse};
use crate::store::latents::{About, LatentFile};
use crate::weights::read_text;
use h3run_plan::OVERLAP_FRAMES;
use std::path::Path;

const FORMAT_VERSION: u32 = 1;
const WORKFLOW_BYTES_MAX: u64 = 16 << 20;
const REMEDY: &str = "give a file that h3run made without --no-metadata, or one that ComfyUI saved with its graph";

pub enum Recorded {
    Own(Box<OwnRecord>),
    /// The settings of a graph, with the paths of those of its files that were found.
    ComfyUi(Box<Settings>),
}

/// h3run's own tags. Their settings name files without folders.
pub struct OwnRecord {
    pub tags: VideoTags,
    pub shape: Shape,
    /// The settings of the weights, the arithmetic, the quality and the framing.
    pub run: Settings,
    pub first_shot: Settings,
    /// The settings of each shot, if the video is a film.
    pub shots: Vec<Settings>,
    /// The frame of the video at which the file begins. That is unknown for a scene whose tags do not give it.
    pub first_frame: Option<u32>,
}

impl Recorded {
    /// Reads a file of any kind. The `typed` and the `saved` settings help to find the files of a graph.
    pub fn read(path: &Path, typed: &Settings, saved: &Settings) -> Result<Self> {
        let own = |prompt, settings_json: &str| Ok(Self::Own(OwnRecord::parse(path, prompt, settings_json)?.into()));
        let of_graph = |json: &str| Ok(Self::ComfyUi(comfy::settings_of(json, path, typed, saved)?.into()));
        let start = read_start(path, 64)?;
        if is_safetensors(path) {
            let about = LatentFile::open(path)?.about;
            return own(about.prompt, &about.settings);
        }
        if start.starts_with(b"\x89PNG") {
            let graph = png_text(path, "prompt")?;
            return of_graph(&graph.ok_or_else(|| Error::bad_file(path, "it holds no graph").remedy(REMEDY))?);
        }
        let is_json = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start().starts_with(b"{");
        if is_json || path.extension().is_some_and(|ending| ending == "json") {
            return of_graph(&read_text(path, WORKFLOW_BYTES_MAX)?);
        }
        let (Tags { prompt, settings_json, .. }, graph) = (Tags::read(path)?, Tags::read_named(path, "prompt")?);
        let is_own = serde_json::from_str::<VideoTags>(&settings_json).is_ok();
        if !is_own && !graph.is_empty() {
            of_graph(&graph)
        } else if !is_own && settings_json.contains("class_type") {
            // VideoHelperSuite puts the graph in the comment.
            of_graph(&settings_json)
        } else {
            own(prompt, &settings_json)
        }
    }

    pub fn maker(&self) -> &'static str {
        if let Self::Own(_) = self { "h3run" } else { "ComfyUI" }
    }

    /// The settings of a command that would make it again, and those of each line if it is a film.
    pub fn settings(&self) -> (Settings, Vec<Settings>) {
        let own = match self {
            Self::ComfyUi(settings) => return (Settings::clone(settings), Vec::new()),
            Self::Own(own) => own,
        };
        let with_implied = |settings: &Settings, tags: &ShotTags| {
            tags.with_implied(settings.clone(), own.run.run.lossy.preset(), &Settings::default())
        };
        let mut settings = own.run.clone();
        if own.shots.is_empty() {
            settings.fill_from(&with_implied(&own.first_shot, &own.tags.first_shot));
        }
        let mut shots =
            Vec::from_iter(own.shots.iter().zip(&own.tags.shots).map(|(shot, tags)| with_implied(shot, tags)));
        if let Some(path) = take_soundtrack_of_film(&mut shots, &own.tags.shots) {
            settings.shot.edit.soundtrack = Some(path);
        }
        settings.takes.music = own.tags.music.as_ref().map(MusicTags::choice);
        (settings, shots)
    }
}

impl OwnRecord {
    /// Reads the record of a video or of latents. There is none if h3run did not make the file, or left its tags out.
    pub fn of_file(path: &Path) -> Option<Self> {
        let Some(about) = path.is_file().then(|| About::of_file(path))? else {
            let tags = Tags::read(path).ok()?;
            return Self::parse(path, tags.prompt, &tags.settings_json).ok();
        };
        let mut record = Self::parse(path, about.prompt, &about.settings).ok()?;
        if about.no_metadata {
            record.forget_prompts();
        }
        let is_untagged_film = !record.shots.is_empty() && record.tags.first_frame.is_none();
        if is_untagged_film && LatentFile::shape_of(path)?.frames != record.tags.num_frames {
            record.first_frame = None;
        }
        Some(record)
    }

    /// Keeps the prompts of latents that were made with `--no-metadata` out of the videos that follow from them.
    fn forget_prompts(&mut self) {
        self.tags.source_shots.clear();
        self.tags.earlier_shots.clear();
        for own in self.shots.iter_mut().chain([&mut self.first_shot]) {
            own.shot.prompt = None;
        }
    }

    fn parse(path: &Path, prompt: String, settings_json: &str) -> Result<Self> {
        let unreadable = |problem: &str| Error::bad_file(path, problem).remedy(REMEDY);
        let mut tags: VideoTags =
            serde_json::from_str(settings_json).map_err(|_| unreadable("its tags hold no settings"))?;
        if tags.version != FORMAT_VERSION {
            return Err(Error::bad_file(path, "a later h3run made it").remedy("upgrade this one"));
        }
        let (run_flags, first_flags) = match &tags.first_shot.flags {
            Some(flags) => (tags.run_flags.clone(), flags.clone()),
            None => first_release::flags(settings_json).ok_or_else(|| unreadable("its tags hold no request"))?,
        };
        let run_keys =
            [keys_of::<WeightSettings>(), keys_of::<LossySettings>(), keys_of::<Framing>(), vec!["quality".into()]]
                .concat();
        let mut shot_keys = LineFile::Film.keys();
        shot_keys.retain(|key| key != "prompt-file");
        let (run, mut first_shot) =
            (parse::from_words(&run_flags, &run_keys)?, parse::from_words(&first_flags, &shot_keys)?);
        if first_shot.shot.prompt.is_none() && !prompt.is_empty() && !tags.has_prompts_of_source {
            first_shot.shot.prompt = Some(prompt);
        }
        let shots =
            tags.shots.iter().map(|own| parse::from_words(own.flags.as_deref().unwrap_or_default(), &shot_keys));
        let (shots, shape) = (shots.collect::<Result<_>>()?, serde_json::from_str(settings_json).unwrap_or_default());
        let first_frame = tags.first_frame.unwrap_or(0);
        // Latents that follow a clip hold only the frames that they share with it, and one prompt made them all.
        let old_part_frames = tags.earlier_shots.last().map_or(0, |last| last.end_frame);
        if first_frame > 0 && old_part_frames <= first_frame.saturating_add(OVERLAP_FRAMES) {
            tags.earlier_shots.clear();
        }
        Ok(Self { first_frame: Some(first_frame), tags, shape, run, first_shot, shots })
    }
}
