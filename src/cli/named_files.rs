//! The files that flags give to be read, which no output may replace.

use super::args::GenerateArgs;
use super::flags::Flags;
use super::keys::{INPUT_KEYS, OUTPUT_KEYS, SHOT_KEYS};
use super::record::split_file;
use crate::pipeline::{FileId, NamedFile, real_path};
use clap::{Arg, Args, Command};
use serde_json::Value;
use std::any::TypeId;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// Every flag that takes a path and is no output. They come from the parser, so that a new one is covered at once.
static READ_KEYS: LazyLock<BTreeSet<String>> = LazyLock::new(|| {
    let command = GenerateArgs::augment_args(Command::new("h3run"));
    let names = command.get_arguments().filter(|arg| takes_path(arg)).filter_map(Arg::get_long);
    names.chain(INPUT_KEYS.iter().copied()).filter(|name| !OUTPUT_KEYS.contains(name)).map(String::from).collect()
});

fn takes_path(arg: &Arg) -> bool {
    arg.get_value_parser().type_id() == TypeId::of::<PathBuf>()
}

pub fn in_flags(flags: &Flags) -> Vec<NamedFile> {
    let read = flags.values().filter(|(name, _)| READ_KEYS.contains(*name));
    read.map(|(name, value)| NamedFile { source: format!("--{name}"), path: split_file(name, value).1.into() })
        .collect()
}

/// For a line of a batch or a film. Each field is taken alone, so that a bad one does not hide the others' files.
pub fn in_fields(fields: &[(String, Value)], line: &str) -> Vec<NamedFile> {
    let flags = fields.iter().filter_map(|field| Flags::from_fields(vec![field.clone()], SHOT_KEYS).ok());
    let files = flags.flat_map(|flags| in_flags(&flags));
    files.map(|file| NamedFile { source: format!("{} on {line}", file.source), ..file }).collect()
}

/// Whether `path` is a file that the flags read or write, or lies in their folder of frames.
pub fn is_among(path: &Path, flags: &Flags) -> bool {
    let (real, id) = (real_path(path), FileId::of(path));
    let written = flags.values().filter(|(name, _)| OUTPUT_KEYS.contains(name)).map(|(_, value)| value.into());
    let mut all = in_flags(flags).into_iter().map(|input| input.path).chain(written);
    all.any(|other| real_path(&other) == real || (id.is_some() && FileId::of(&other) == id))
        || flags.value("save-frames").is_some_and(|frames| real.starts_with(real_path(frames.as_ref())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::args::Cli;
    use clap::CommandFactory;

    /// tests/cli/clashes.rs finds the flags that it tries by these words.
    #[test]
    fn the_help_of_every_flag_that_takes_a_path_says_so() {
        let (cli, mut count) = (Cli::command(), 0);
        for command in cli.get_subcommands().chain([&cli]) {
            for arg in command.get_arguments().filter(|arg| takes_path(arg) && !arg.is_positional()) {
                let value_name = arg.get_value_names().unwrap()[0].as_str();
                let words = ["FILE", "FOLDER", "PATH", "PICTURE", "VIDEO"];
                assert!(words.iter().any(|word| value_name.contains(word)), "{}", arg.get_id());
                count += 1;
            }
        }
        assert!(count > 25);
    }
}
