//! `h3run info`: what a file says about how it was made.

use super::args::InfoArgs;
use super::config;
use super::terminal::print;
use crate::error::{Error, Result};
use crate::request::like::Recorded;
use crate::request::settings::{Flag, Layer, Settings, TextFormat};
use serde_json::{Map, Value, json};

const FORMAT_VERSION: u32 = 1;
/// The flags whose values are text, even where they read as a number.
const TEXT_FLAGS: [&str; 2] = ["prompt", "timesteps"];

pub fn info(InfoArgs { file, format }: &InfoArgs) -> Result {
    // The saved defaults only say where ComfyUI's files may be, so a fault in them does no harm here.
    let recorded = Recorded::read(file, &Settings::default(), &config::load().unwrap_or_default())?;
    let (settings, shots) = recorded.settings();
    let command = command_of(&settings, &shots);
    if *format == TextFormat::Text {
        return print(command);
    }
    let mut all = json!({
        "version": FORMAT_VERSION, "made_by": recorded.maker(), "command": command, "settings": fields_of(&settings),
    });
    if !shots.is_empty() {
        all["shots"] = shots.iter().map(fields_of).collect();
    }
    print(serde_json::to_string_pretty(&all).map_err(Error::failed)?)
}

/// A command for a POSIX shell. A film's lines follow it, as its standard input.
fn command_of(settings: &Settings, shots: &[Settings]) -> String {
    let mut parts = vec!["h3run".to_string()];
    for Flag { name, value } in settings.flags() {
        parts.push(match value {
            None => format!("--{name}"),
            Some(value) if value.starts_with('-') => format!("--{name}={}", quoted(&value)),
            Some(value) => format!("--{name} {}", quoted(&value)),
        });
    }
    if !shots.is_empty() {
        // Each line begins with a brace and has no newline in it, so none can end the document.
        let lines = String::from_iter(shots.iter().map(|shot| line_of(shot) + "\n"));
        parts.push(format!("--film - <<'END'\n{lines}END"));
    }
    parts.join(" \\\n  ")
}

fn quoted(word: &str) -> String {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-+.,:/".contains(character);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

/// A shot as a line of a film. A repeated flag is a repeated key, which keeps the order of references.
fn line_of(shot: &Settings) -> String {
    let fields = shot.flags().into_iter().map(field_of).map(|(key, value)| format!("{}: {value}", Value::from(key)));
    format!("{{{}}}", Vec::from_iter(fields).join(", "))
}

/// Settings under the keys of a batch. A repeated flag is a list.
fn fields_of(settings: &Settings) -> Value {
    let mut fields = Map::new();
    for (key, value) in settings.flags().into_iter().map(field_of) {
        match fields.get_mut(&key) {
            Some(Value::Array(list)) => list.push(value),
            Some(first) => *first = json!([first.take(), value]),
            None => _ = fields.insert(key, value),
        }
    }
    fields.into()
}

fn field_of(Flag { name, value }: Flag) -> (String, Value) {
    let value = match value {
        None => true.into(),
        Some(text) => match serde_json::from_str(&text) {
            Ok(plain @ (Value::Number(_) | Value::Bool(_))) if !TEXT_FLAGS.contains(&name.as_str()) => plain,
            _ => text.into(),
        },
    };
    (name.replace('-', "_"), value)
}
