//! Turns a request's fields into settings.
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
use crate::request::settings::values::{Dimensions, dimensions};
use crate::request::settings::{Layer, Settings, parse, split_lora_text};
use axum::http::StatusCode;
use h3run_plan::PATCH_PIXELS;
use serde_json::Value;
use std::path::{Path, PathBuf};

/// What a request's path asks for.
pub enum Kind {
    Create,
    /// The same request as this video's, apart from the fields that are given.
    Remix(Video),
    Edit,
    Extend,
    Upscale(Video),
}

/// What a request says itself.
pub struct Fields {
    pub own: Settings,
    /// The flags that it gives as an empty list. They take no default.
    pub cleared: Vec<String>,
    /// The video of the server's that is edited or continued.
    pub original: Option<Video>,
}

struct Reader<'a> {
    folder: &'a JobFolder,
    queue: &'a Queue,
    defaults: &'a Defaults,
    keys: Vec<String>,
    /// The fields so far, in the form that a batch's line has.
    fields: Vec<(String, Value)>,
    size: Option<[u32; 2]>,
    original: Option<Video>,
}

impl Fields {
    pub fn read(kind: &Kind, form: Form, folder: &JobFolder, queue: &Queue, defaults: &Defaults) -> Answer<Self> {
        let mut keys = LineFile::Batch.keys();
        keys.retain(|key| !["output", "prompt-file", "no-soundtrack"].contains(&key.as_str()));
        keys.push("music".into());
        let mut reader = Reader { folder, queue, defaults, keys, fields: Vec::new(), size: None, original: None };
        for (key, field) in form {
            let (name, detail) =
                key.split_once('[').map_or((&key[..], ""), |(name, rest)| (name, rest.trim_end_matches(']')));
            let name = match (name, kind) {
                ("input_reference", _) => "image",
                ("video", Kind::Edit) => "source",
                ("video", Kind::Extend) => "continue",
                ("size" | "source", Kind::Upscale(_)) => {
                    return Err(Refusal::bad_field(name, "upscaling has no use for it; give short_edge"));
                }
                (name, _) => name,
            };
            reader.add(name, detail, field)?;
        }
        if let Kind::Upscale(video) = kind {
            reader.add_video("source", video.clone(), video.record.outcome.has_whole_latents)?;
        }
        let mut own = parse::from_fields(&reader.fields, &reader.keys)?;
        if let Some(size) = reader.size {
            set_size(&mut own, size)?;
        }
        let cleared = reader.fields.iter().filter(|(_, value)| value.is_null()).map(|(key, _)| key.replace('_', "-"));
        Ok(Self { own, cleared: cleared.collect(), original: reader.original })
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
}

/// Asks for the smallest canvas that covers `size`, and crops the video to that.
pub fn set_size(settings: &mut Settings, size: [u32; 2]) -> Answer<()> {
    if settings.shot.size.has_shape() {
        return Err(Refusal::bad_field("size", "width, height or aspect gives the shape too; leave one out"));
    }
    let canvas = size.map(|side| side.next_multiple_of(PATCH_PIXELS));
    (settings.shot.size.width, settings.shot.size.height) = (Some(canvas[0]), Some(canvas[1]));
    settings.run.framing.crop = (canvas != size).then_some(Dimensions(size));
    Ok(())
}
