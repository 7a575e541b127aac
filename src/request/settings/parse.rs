//! Settings from the fields of JSON or TOML, and from the words in a video's tags.
//!
//! All of them go through the command line's parser, and so have the same names and limits as flags. Each function
//! takes the `keys` that its source may give.

use super::all::Settings;
use super::layer::flag_name;
use crate::error::{Error, Result};
use clap::builder::BoolishValueParser;
use clap::{Arg, Args, Command, FromArgMatches};
use serde::de::{MapAccess, Visitor};
use serde_json::Value;
use std::fmt;

/// Parses the fields of an object. Keys may have underscores for dashes, and a list stands for a repeated flag.
pub fn from_fields(fields: &[(String, Value)], keys: &[String]) -> Result<Settings> {
    let (parser, mut words) = (parser(), Vec::new());
    for (key, value) in fields {
        let name = flag_name(key);
        if !keys.contains(&name) {
            let error = Error::bad_input(format!("there is no key {key:?}"));
            let error = error.remedy(format!("the keys are {}", keys.join(", ").replace('-', "_")));
            return Err(refusal_of(&name).unwrap_or(error));
        }
        if name == "lora" && value.as_array().is_some_and(Vec::is_empty) {
            words.push("--no-lora".into());
        }
        let is_switch =
            parser.get_arguments().any(|arg| arg.get_long() == Some(&name) && !arg.get_action().takes_values());
        for value in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            match value {
                Value::Null => {}
                Value::Bool(false) if is_switch => {}
                Value::Bool(true) if is_switch => words.push(format!("--{name}")),
                _ if is_switch => return Err(Error::bad_input(format!("{key:?} must be true or false"))),
                Value::Bool(is_cut) if name == "cut" => words.push(format!("--cut={is_cut}")),
                Value::String(text) => words.push(format!("--{name}={text}")),
                // pandas writes a whole number as `5.0`.
                Value::Number(number) => words.push(format!("--{name}={}", number.to_string().trim_end_matches(".0"))),
                _ => return Err(Error::bad_input(format!("{key:?} must be a string or a number"))),
            }
        }
    }
    parse(parser, &words)
}

/// Parses words that are each a flag with its value, such as `--seed=7`.
pub fn from_words(words: &[String], keys: &[String]) -> Result<Settings> {
    for word in words {
        let name = word.strip_prefix("--").and_then(|word| word.split_once('=')).map(|flag| flag.0);
        if !keys.iter().any(|key| Some(key.as_str()) == name) {
            return Err(Error::bad_input(format!("this h3run does not know the setting {word:?}")).remedy("upgrade it"));
        }
    }
    parse(parser(), words)
}

fn parser() -> Command {
    let cut = Arg::new("cut").long("cut").value_name("CUT").value_parser(BoolishValueParser::new());
    Settings::augment_args(Command::new("h3run")).arg(cut).no_binary_name(true).disable_help_flag(true)
}

fn parse(parser: Command, words: &[String]) -> Result<Settings> {
    let refusal = |error: clap::Error| {
        // The first paragraph has the cause and the possible values. The rest is about the command line.
        let text = error.to_string();
        let cause = Vec::from_iter(text.lines().map(str::trim).take_while(|line| !line.is_empty())).join(" ");
        Error::bad_input(cause.trim_start_matches("error: "))
    };
    let matches = parser.try_get_matches_from(words).map_err(refusal)?;
    let mut settings = Settings::from_arg_matches(&matches).map_err(refusal)?;
    settings.shot.cut = matches.get_one("cut").copied();
    Ok(settings)
}

/// The error for another program's flag that cannot work here. `name` has no dashes in front.
pub fn refusal_of(name: &str) -> Option<Error> {
    let is_among = |words: &[&str]| words.iter().any(|word| flag_name(name).contains(word));
    const COMFYUI: &str = "docs/comfyui.md gives the flags for ComfyUI's words";
    if is_among(&["denoise"]) {
        let error = Error::bad_input(format!("--{name} is ComfyUI's word for --strength, which needs a --source"));
        return Some(error.remedy(COMFYUI));
    }
    if is_among(&["scheduler"]) {
        let problem =
            format!("h3run has no --{name}: its schedule is ComfyUI's `simple`, and --timesteps gives any other");
        return Some(Error::bad_input(problem).remedy(COMFYUI));
    }
    if is_among(&["negative", "guidance-scale", "cfg"]) {
        let error =
            Error::bad_input(format!("H3 was distilled to run without guidance, so it has no use for --{name}"));
        return Some(
            error.remedy(format!("describe what you want instead, since naming a thing tends to add it ({COMFYUI})")),
        );
    }
    if is_among(&["compile", "offload", "fsdp", "pin-cpu"]) {
        return Some(
            Error::bad_input(format!("--{name} tunes PyTorch, which h3run does not use")).remedy("leave it out"),
        );
    }
    None
}

/// Reads an object's fields as a list. A map would lose their order, which matters for references, and any repeats.
pub struct Fields;

impl<'de> Visitor<'de> for Fields {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
