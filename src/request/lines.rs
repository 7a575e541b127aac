//! `--batch` and `--film`: files in which each line holds the settings of a shot, as a JSON object, or just
//! its prompt.

use super::settings::parse::{self, Fields};
use super::settings::{Settings, ShotSettings, keys_of};
use crate::error::{Error, Result};
use crate::store::destinations::NamedFile;
use crate::weights::read_text;
use serde::de::Deserializer;
use serde_json::Value;
use std::path::Path;

const FILE_BYTES_MAX: u64 = 64 << 20;
const LINES_MAX: usize = 1000;

#[derive(Clone, Copy)]
pub enum LineFile {
    Batch,
    Film,
}

pub struct Line {
    /// Its flag, file and number, for messages. The command line itself counts as a line without a place.
    pub place: Option<String>,
    pub number: usize,
    pub settings: Settings,
}

impl LineFile {
    /// The settings that a line may give.
    pub fn keys(self) -> Vec<String> {
        let own_keys = match self {
            Self::Batch => &["output", "seeds", "lora", "preset", "quality"][..],
            Self::Film => &["cut"],
        };
        keys_of::<ShotSettings>().into_iter().chain(own_keys.iter().map(|&key| key.into())).collect()
    }

    /// Each line that is neither blank nor a comment, or what is wrong with it. Adds the files that the lines name to `inputs`.
    pub fn read(self, path: &Path, inputs: &mut Vec<NamedFile>) -> Result<Vec<Result<Line>>> {
        let (flag, what) = match self {
            Self::Batch => ("--batch", "takes"),
            Self::Film => ("--film", "shots"),
        };
        let (text, keys) = (read_lines(path, FILE_BYTES_MAX)?, self.keys());
        let lines = (1..).zip(text.lines().map(str::trim));
        let lines = lines.filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
        let lines = Vec::from_iter(lines.take(LINES_MAX + 1));
        let is_all_json = is_named_as_json(path) || lines.first().is_some_and(|(_, text)| looks_like_json(text));
        let place = |number: usize| format!("{flag} {}, line {number}", path.display());
        if lines.is_empty() {
            let error = Error::bad_file(path, format!("it has no {what}"));
            return Err(error.remedy(r#"write a line such as {"prompt": "A fox."} for each"#));
        }
        if let Some(&(number, _)) = lines.get(LINES_MAX) {
            let error = Error::bad_input(format!("one command makes at most {LINES_MAX} {what}"));
            return Err(error.at(place(number)).remedy("split it"));
        }
        let lines = lines.into_iter().map(|(number, text)| {
            let (settings, files) = if is_all_json || looks_like_json(text) {
                parse_line(text, &keys)
            } else {
                (parse::from_fields(&[("prompt".into(), text.into())], &keys), Vec::new())
            };
            for NamedFile { source, path } in files {
                inputs.push(NamedFile { source: format!("{source} on line {number}"), path });
            }
            let settings = settings.map_err(|error| error.at(place(number)))?;
            Ok(Line { place: Some(place(number)), number, settings })
        });
        Ok(lines.collect())
    }
}

fn is_named_as_json(path: &Path) -> bool {
    let ending = path.extension().unwrap_or_default();
    ["json", "jsonl", "ndjson"].iter().any(|own| ending.eq_ignore_ascii_case(own))
}

/// Whether a line is meant as JSON, even if it is broken. Taking it for a prompt would waste a take.
fn looks_like_json(text: &str) -> bool {
    let within_list = text.trim_start_matches('[').trim_start();
    within_list.is_empty() || within_list.starts_with('{') || text.contains("\"prompt\":")
}

/// A line's settings, and the files that it names to be read. Even a bad line's files must not be replaced.
pub fn parse_line(text: &str, keys: &[String]) -> (Result<Settings>, Vec<NamedFile>) {
    let fields = match fields_of(text) {
        Ok(fields) => fields,
        Err(error) => return (Err(error), Vec::new()),
    };
    let settings_of = |fields: &[(String, Value)]| {
        let mut settings = parse::from_fields(fields, keys)?;
        settings.expand_home();
        Ok(settings)
    };
    let settings: Result<Settings> = settings_of(&fields);
    let files = match &settings {
        Ok(settings) => settings.inputs(),
        Err(_) => fields.chunks(1).flat_map(settings_of).flat_map(|one| one.inputs()).collect(),
    };
    (settings, files)
}

/// A text file, with every kind of line ending turned into a newline.
pub fn read_lines(path: &Path, bytes_max: u64) -> Result<String> {
    Ok(read_text(path, bytes_max)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn fields_of(text: &str) -> Result<Vec<(String, Value)>> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.deserialize_map(Fields).and_then(|fields| json.end().map(|()| fields)).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        Error::bad_input(cause).remedy(r#"each line must be one JSON object, such as {"prompt": "A fox.", "seed": 1}"#)
    })
}
