//! A job as clients see it: OpenAI's video object, with some fields of our own.

use super::folder::JobFolder;
use super::record::JobRecord;
use crate::events::StageProgress;
use crate::request::settings::split_lora_text;
use crate::store::files::last_name;
use axum::body::Bytes;
use h3run_plan::FRAMES_PER_SECOND;
use serde_json::{Map, Value, json};
use std::path::Path;
use std::sync::Arc;

pub const MODEL: &str = "minimax-h3";

#[derive(Clone)]
pub struct Video {
    pub folder: Arc<JobFolder>,
    pub record: Arc<JobRecord>,
    /// How far it has got, while it runs.
    pub running: Option<Running>,
}

#[derive(Clone, Default)]
pub struct Running {
    pub percent: u32,
    pub stage: Option<StageProgress>,
    /// The latest preview: how many passes were done, and the JPEG.
    pub preview: Option<(u32, Bytes)>,
}

impl Video {
    pub fn is_completed(&self) -> bool {
        !self.record.is_unfinished() && self.record.failure.is_none()
    }

    /// The video object of the API. `pace` is the ratio of real time to planned time, if that is known.
    pub fn to_json(&self, pace: Option<f64>) -> Value {
        let (record, outcome) = (&self.record, &self.record.outcome);
        let (status, percent) = match &self.running {
            _ if record.failure.is_some() => ("failed", 0),
            _ if self.is_completed() => ("completed", 100),
            Some(running) => ("in_progress", running.percent),
            None => ("queued", 0),
        };
        let (stage, preview) = self.running.as_ref().map_or((None, None), |own| (own.stage, own.preview.as_ref()));
        let passes = stage.filter(|stage| stage.passes > 0);
        json!({
            "id": self.folder.id, "object": "video", "model": MODEL, "status": status, "progress": percent,
            "created_at": record.created_at, "completed_at": record.completed_at, "expires_at": null,
            "prompt": record.prompt(), "remixed_from_video_id": record.remixed_from, "error": record.failure,
            "size": size_text(outcome.size), "seconds": seconds_text(outcome.frames),

            "number": record.number, "seed": record.value_of("seed").and_then(|seed| seed.parse::<u64>().ok()),
            "settings": public_settings(&record.flags), "warnings": outcome.warnings,
            "estimated_seconds": pace.map(|pace| pace * outcome.planned_seconds),
            "stage": stage.map(|stage| stage.stage), "seconds_left": stage.map(|stage| stage.take_left.as_secs_f64()),
            "passes_done": passes.map(|stage| stage.passes_done), "passes": passes.map(|stage| stage.passes),
            "preview_pass": preview.map(|(pass, _)| pass),
        })
    }
}

pub fn size_text([width, height]: [u32; 2]) -> String {
    format!("{width}x{height}")
}

pub fn seconds_text(frames: u32) -> String {
    ((f64::from(frames) / f64::from(FRAMES_PER_SECOND) * 1000.0).round() / 1000.0).to_string()
}

/// The flags under the keys of a request, each with a list of its values. Files lose their folders.
pub fn public_settings(flags: &[String]) -> Map<String, Value> {
    let mut settings = Map::new();
    for flag in flags.iter().filter_map(|flag| flag.strip_prefix("--")) {
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        let (file, rest) = if name == "lora" { split_lora_text(value) } else { (value, "") };
        // A guide has its frame in front.
        let (start, file) =
            if name == "guide" { file.split_at(file.find(':').map_or(0, |at| at + 1)) } else { ("", file) };
        if name != "prompt"
            && let Value::Array(values) = settings.entry(name.replace('-', "_")).or_insert(json!([]))
        {
            values.push(format!("{start}{}{rest}", last_name(Path::new(file))).into());
        }
    }
    settings
}
