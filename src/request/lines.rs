//! `--batch` and `--film`: files in which each line holds the settings of a shot, as a JSON object.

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
        let own_key = if let Self::Batch = self { "output" } else { "cut" };
        [keys_of::<ShotSettings>(), vec![own_key.into()]].concat()
    }

    /// Each line that is not blank, or what is wrong with it. Adds the files that the lines name to `inputs`.
    pub fn read(self, path: &Path, inputs: &mut Vec<NamedFile>) -> Result<Vec<Result<Line>>> {
        let (flag, what) = match self {
            Self::Batch => ("--batch", "takes"),
            Self::Film => ("--film", "shots"),
        };
        let (text, keys) = (read_lines(path, FILE_BYTES_MAX)?, self.keys());
        let lines =
            Vec::from_iter((1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()).take(LINES_MAX + 1));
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
            let (settings, files) = parse_line(text, &keys);
            for NamedFile { source, path } in files {
                inputs.push(NamedFile { source: format!("{source} on line {number}"), path });
            }
            let settings = settings.map_err(|error| error.at(place(number)))?;
            Ok(Line { place: Some(place(number)), number, settings })
        });
        Ok(lines.collect())
    }
}

/// A line's settings, and the files that it names to be read. Even a bad line's files must not be replaced.
pub fn parse_line(text: &str, keys: &[String]) -> (Result<Settings>, Vec<NamedFile>) {
    let fields = match fields_of(text) {
        Ok(fields) => fields,
        Err(error) => return (Err(error), Vec::new()),
    };
    let settings = parse::from_fields(&fields, keys);
    let files = match &settings {
        Ok(settings) => settings.inputs(),
        Err(_) => {
            fields.chunks(1).flat_map(|field| parse::from_fields(field, keys)).flat_map(|one| one.inputs()).collect()
        }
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
