//! `-` in place of a file. Inputs are read more than once, so standard input is first copied to a temporary file.

use super::flags::Flags;
use super::keys::{INPUT_KEYS, OUTPUT_KEYS};
use super::record::{join_file, split_file};
use super::terminal::STDIN_COPY;
use crate::error::{Error, Result};
use h3run_plan::Bytes;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use tempfile::TempDir;

/// The temporary folder may be in memory.
const BYTES_MAX: u64 = 1 << 30;
const TEXT_KEYS: [&str; 4] = ["prompt-file", "batch", "film", "like"];

/// The folder must be kept for as long as the flags are used.
pub fn replace_dash(flags: Flags) -> Result<(Flags, Option<TempDir>)> {
    // A prompt of just a dash would be of no use.
    let is_piped = flags.value("prompt").is_some_and(|prompt| prompt == "-") && !io::stdin().is_terminal();
    let mut flags = if is_piped { flags.without(&["prompt"]) } else { flags };
    is_piped.then(|| flags.push("prompt-file", "-"));
    let mut copy: Option<(String, TempDir)> = None;
    let flags = flags.try_map(|name, value| {
        let (prefix, path) = split_file(name, &value);
        if path != Path::new("-") {
            return Ok(value);
        }
        refuse_as_output(name)?;
        if !(TEXT_KEYS.contains(&name) || INPUT_KEYS.contains(&name)) || (path.is_file() && !is_piped) {
            return Ok(value);
        }
        if let Some((first, _)) = &copy {
            let error = Error::bad_input(format!("--{first} already reads standard input")).at(format!("--{name} -"));
            return Err(error.remedy("give one of them a file"));
        }
        let folder = copy_stdin().map_err(|error| error.at(format!("--{name} -")))?;
        let path = copy.insert((name.into(), folder)).1.path().join("stdin");
        STDIN_COPY.get_or_init(|| path.display().to_string());
        Ok(join_file(prefix, &path))
    })?;
    Ok((flags, copy.map(|(_, folder)| folder)))
}

/// For a flag whose value is `-`.
pub fn refuse_as_output(name: &str) -> Result {
    if !OUTPUT_KEYS.contains(&name) {
        return Ok(());
    }
    let error =
        Error::bad_input("outputs cannot go to standard output, since each gets its name only when it is whole");
    Err(error.at(format!("--{name} -")).remedy("give a file or a folder; ./- is one of that name"))
}

fn copy_stdin() -> Result<TempDir> {
    let failed = |error| Error::failed("standard input cannot be copied to a temporary file").caused_by(error);
    let folder = tempfile::Builder::new().prefix("h3run-").tempdir().map_err(failed)?;
    let mut file = File::create(folder.path().join("stdin")).map_err(failed)?;
    if io::copy(&mut io::stdin().take(BYTES_MAX + 1), &mut file).map_err(failed)? > BYTES_MAX {
        return Err(Error::bad_input(format!("it is past the limit of {}", Bytes(BYTES_MAX))).remedy("give a file"));
    }
    Ok(folder)
}
