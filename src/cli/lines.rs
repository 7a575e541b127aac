//! `--batch` and `--film`: files in which each line holds the flags of a shot, as a JSON object.

use super::flags::{Fields, Flags};
use super::keys::SHOT_KEYS;
use super::named_files;
use crate::error::{Error, Result};
use crate::pipeline::NamedFile;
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
    /// For messages.
    pub place: Option<String>,
    /// In its file, or else 1.
    pub number: usize,
    pub flags: Flags,
}

impl Line {
    pub fn blame(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::at)
    }
}

impl LineFile {
    /// Each line that is not blank, or what is wrong with it. Adds the files that the lines name to `inputs`.
    pub fn read(self, path: &Path, inputs: &mut Vec<NamedFile>) -> Result<Vec<Result<Line>>> {
        let (flag, what, own_key) = match self {
            Self::Batch => ("--batch", "takes", "output"),
            Self::Film => ("--film", "shots", "cut"),
        };
        let (text, keys) = (read_lines(path, FILE_BYTES_MAX)?, [SHOT_KEYS, &[own_key]].concat());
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
            let flags = parse(text).and_then(|fields| {
                inputs.extend(named_files::in_fields(&fields, &format!("line {number}")));
                Flags::from_fields(fields, &keys)
            });
            Ok(Line { place: Some(place(number)), number, flags: flags.map_err(|error| error.at(place(number)))? })
        });
        Ok(lines.collect())
    }
}

/// A text file, with every kind of line ending turned into a newline.
pub fn read_lines(path: &Path, bytes_max: u64) -> Result<String> {
    Ok(read_text(path, bytes_max)?.replace("\r\n", "\n").replace('\r', "\n"))
}

fn parse(text: &str) -> Result<Vec<(String, Value)>> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.deserialize_map(Fields).and_then(|fields| json.end().map(|()| fields)).map_err(|error| {
        let cause = error.to_string().replace("at line 1 column", "at column");
        Error::bad_input(cause).remedy(r#"each line must be one JSON object, such as {"prompt": "A fox.", "seed": 1}"#)
    })
}
