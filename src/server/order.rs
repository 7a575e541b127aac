//! Turns a request's fields into the settings of a video.
//!
//! The keys are OpenAI's, and those of a batch's line. No text of a client's becomes a path: a file is an upload or one
//! of the server's videos, and a LoRA is a name from the server's list.

use super::defaults::Defaults;
use super::folder::JobFolder;
use super::form::{Field, Form};
use super::queue::Queue;
use super::refusal::{Answer, Refusal};
use super::video::Video;
use crate::media::footage::check_self_contained;
use crate::request::lines::LineFile;
use crate::request::settings::values::{Dimensions, dimensions, frames_in};
use crate::request::settings::{Layer, Settings, SizeSettings, parse, split_lora_text};
use crate::request::upscale::upscaling_from;
use axum::http::StatusCode;
use h3run_plan::{OVERLAP_FRAMES, PATCH_PIXELS};
use serde_json::Value;
use std::path::{Path, PathBuf};

/// How far an edit noises its source, if nothing says what to keep of it.
const EDIT_STRENGTH: f64 = 0.25;

pub enum Kind {
    Create,
    /// The same request as this video's, apart from the fields that are given.
    Remix(Video),
    Edit,
    Extend,
    Upscale(Video),
}

pub struct Order {
    pub settings: Settings,
    /// For an extension by `seconds`: the frames to add, and the frames of the original unless that is an upload.
    pub extension: Option<(u32, Option<u32>)>,
    pub remixed_from: Option<String>,
}

struct Reader<'a> {
    folder: &'a JobFolder,
    queue: &'a Queue,
    defaults: &'a Defaults,
    keys: Vec<String>,
    /// The fields so far, in the form that a batch's line has.
    fields: Vec<(String, Value)>,
    size: Option<[u32; 2]>,
    /// The video of the server's that is edited or continued.
    original: Option<Video>,
}

impl Order {
    pub fn new(kind: Kind, form: Form, folder: &JobFolder, queue: &Queue, defaults: &Defaults) -> Answer<Self> {
        let mut keys = LineFile::Batch.keys();
        keys.retain(|key| !["output", "prompt-file"].contains(&key.as_str()));
        keys.push("music".into());
        let mut reader = Reader { folder, queue, defaults, keys, fields: Vec::new(), size: None, original: None };
        for (key, field) in form {
            let (name, detail) =
                key.split_once('[').map_or((&key[..], ""), |(name, rest)| (name, rest.trim_end_matches(']')));
            let name = match (name, &kind) {
                ("input_reference", _) => "image",
                ("video", Kind::Edit) => "source",
                ("video", Kind::Extend) => "continue",
                (name, _) => name,
            };
            reader.add(name, detail, field)?;
        }
        if let Kind::Upscale(video) = &kind {
            // Latents would bring back what has been cropped.
            let takes_latents = video.record.outcome.has_whole_latents && video.record.value_of("crop").is_none();
            reader.add_video("source", video.clone(), takes_latents)?;
        }
        let (mut own, has_lora) =
            (parse::from_fields(&reader.fields, &reader.keys)?, reader.fields.iter().any(|(key, _)| key == "lora"));
        match (&kind, &own.shot.edit) {
            (Kind::Edit, edit) if edit.source.is_none() => {
                return Err(Refusal::bad_field("video", "give a video's id, or upload one"));
            }
            (Kind::Extend, edit) if edit.r#continue.is_none() => {
                return Err(Refusal::bad_field("video", "give a video's id, or upload one"));
            }
            (Kind::Edit, edit)
                if !(edit.strength.is_given()
                    || edit.redo.is_given()
                    || edit.mask.is_given()
                    || edit.keep.is_given()) =>
            {
                own.shot.edit.strength = Some(EDIT_STRENGTH);
            }
            _ => {}
        }
        if let Some(size) = reader.size {
            set_size(&mut own, size)?;
        }

        if let Kind::Upscale(video) = &kind
            && let Some(source) = own.shot.edit.source.take()
        {
            own = upscaling_from(&source, video.record.outcome.size, own)?;
            if source.extension() == video.folder.latents().extension() {
                own.run.framing.trim = video.record.settings()?.run.framing.trim;
            }
        }

        let mut extension = None;
        if let Some(seconds) = own.shot.size.seconds.filter(|_| own.shot.edit.source.is_none()) {
            if matches!(kind, Kind::Extend) {
                extension =
                    Some((frames_in(seconds), reader.original.as_ref().map(|video| video.record.outcome.frames)));
                (own.shot.size.seconds, own.shot.size.num_frames) = (None, Some(OVERLAP_FRAMES + frames_in(seconds)));
            } else if own.shot.edit.r#continue.is_none() {
                own.run.framing.trim = Some(seconds);
            }
        }
        let mut below = reader.below(&kind, &own)?;
        if has_lora {
            below.weights.lora.clear();
        }
        let remixed_from = if let Kind::Remix(video) = kind { Some(video.folder.id.clone()) } else { None };
        Ok(Self { settings: own.over(&below), extension, remixed_from })
    }
}

impl Reader<'_> {
    /// Takes one field. `detail` is what its key has in brackets.
    fn add(&mut self, key: &str, detail: &str, field: Field) -> Answer<()> {
        let text = if let Field::Plain(Value::String(text)) = &field { Some(text.as_str()) } else { None };
        match (key, detail, &field) {
            // There is only one model, and the reply names it.
            ("model", "", Field::Plain(_)) => {}
            ("size", "", Field::Plain(_)) => {
                self.size =
                    Some(dimensions(text.unwrap_or_default()).map_err(|problem| Refusal::bad_field(key, problem))?.0);
            }
            ("lora", "", Field::Plain(value)) if value.is_null() || text == Some("") => {
                self.fields.push((key.into(), Value::Null))
            }
            ("lora", ..) => self.add_lora(text.unwrap_or_default())?,
            (_, "id", Field::Plain(_)) => {
                let video = self.queue.find(text.unwrap_or_default())?;
                let takes_latents = key == "continue" && video.record.outcome.has_whole_latents;
                self.add_video(key, video, takes_latents)?;
            }
            (_, _, Field::File(path)) => {
                let checked = check_self_contained(&self.folder.path.join(path));
                checked
                    .map_err(|error| Refusal::from(error).with_message(|text| self.folder.with_plain_names(text)))?;
                self.add_file(key, detail, path)?;
            }
            (_, "", Field::Plain(value)) => {
                let field = (key.to_string(), value.clone());
                if !parse::from_fields(std::slice::from_ref(&field), &self.keys)?.paths().is_empty() {
                    return Err(Refusal::bad_field(key, "a client cannot name a path or a URL; upload the file"));
                }
                self.fields.push(field);
            }
            _ => return Err(Refusal::bad_field(key, format!("the server has no use for {detail:?}; upload the file"))),
        }
        Ok(())
    }

    fn add_lora(&mut self, text: &str) -> Answer<()> {
        let ((name, strength), loras) = (split_lora_text(text), self.defaults.loras());
        let Some(path) = loras.get(name).or(loras.get(&format!("{name}.safetensors"))) else {
            return Err(Refusal::bad_field("lora", format!("{name:?} is not in the list that /v1/server gives")));
        };
        self.fields.push(("lora".into(), format!("{}{strength}", path.display()).into()));
        Ok(())
    }

    /// Adds a file of the job's folder. A guide has its frame as the `detail`, and music its gain.
    fn add_file(&mut self, key: &str, detail: &str, path: &Path) -> Answer<()> {
        let text = match (key, path.display()) {
            (_, path) if detail.is_empty() => path.to_string(),
            ("guide", path) => format!("{detail}:{path}"),
            (_, path) => format!("{path}:{detail}"),
        };
        let field = (key.to_string(), Value::from(text));
        let paths = parse::from_fields(std::slice::from_ref(&field), &self.keys)?.paths();
        if !matches!(&paths[..], [(_, only)] if only == path) {
            return Err(Refusal::bad_field(key, "it takes no file in this form"));
        }
        self.fields.push(field);
        Ok(())
    }

    fn add_video(&mut self, key: &str, video: Video, takes_latents: bool) -> Answer<()> {
        if !video.is_completed() {
            let message = format!("{key}: the video {} is not completed", video.folder.id);
            return Err(Refusal::new(StatusCode::CONFLICT, "not_completed", message));
        }
        let file: PathBuf = if takes_latents { video.folder.latents() } else { self.queue.video_file(&video) };
        self.add_file(key, "", &self.folder.copy_in(&file)?)?;
        if ["source", "continue"].contains(&key) {
            self.original = Some(video);
        }
        Ok(())
    }

    /// The defaults for what the request leaves out: those of the video that it starts from, or else the server's.
    fn below(&self, kind: &Kind, own: &Settings) -> Answer<Settings> {
        if let Kind::Remix(video) = kind {
            let mut earlier = video.record.settings()?.left_by(own);
            if own.shot.size.frames().is_some() {
                earlier.run.framing.trim = None;
            }
            if own.shot.size.has_shape() || own.shot.size.short_edge.is_some() {
                earlier.run.framing.crop = None;
            }
            return self.folder.adopt(earlier, &video.folder);
        }
        let (mut below, edit) = (self.defaults.of_video.clone(), &own.shot.edit);
        let mut shown_size = None;
        if let Some(video) = &self.original {
            let earlier = video.record.settings()?;
            (below.shot.prompt, below.shot.prompt_file, shown_size) =
                (earlier.shot.prompt, None, Some(video.record.outcome.size));
            below.run.quality = earlier.run.quality;
            // An upscaled video's schedule and LoRAs were for refining, and would make nothing from noise.
            if earlier.weights.upscaler.is_none() {
                (below.shot.schedule, below.weights.lora, below.run.lossy) =
                    (earlier.shot.schedule, earlier.weights.lora, earlier.run.lossy);
            }
        }
        // The server's default size must not override the video's own, nor its default length that of a source.
        let SizeSettings { num_frames, seconds, .. } = below.shot.size;
        if edit.source.is_some() {
            (below.shot.size, below.shot.schedule.draft_passes) = (SizeSettings::default(), None);
        } else if edit.r#continue.is_some() {
            below.shot.size = SizeSettings { num_frames, seconds, ..SizeSettings::default() };
            if let Some(size) = shown_size.filter(|_| !own.shot.size.has_shape() && own.shot.size.short_edge.is_none())
            {
                set_size(&mut below, size)?;
            }
        }
        Ok(below)
    }
}

/// Asks for the smallest canvas that covers `size`, and crops the video to that.
fn set_size(settings: &mut Settings, size: [u32; 2]) -> Answer<()> {
    if settings.shot.size.has_shape() {
        return Err(Refusal::bad_field("size", "width, height or aspect gives the shape too; leave one out"));
    }
    let canvas = size.map(|side| side.next_multiple_of(PATCH_PIXELS));
    (settings.shot.size.width, settings.shot.size.height) = (Some(canvas[0]), Some(canvas[1]));
    settings.run.framing.crop = (canvas != size).then_some(Dimensions(size));
    Ok(())
}
