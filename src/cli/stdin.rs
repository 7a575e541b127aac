//! `-` in place of a file. Inputs are read more than once, so standard input is first copied to a temporary file.

use super::terminal::STDIN_COPY;
use crate::error::{Error, Result};
use crate::request::refuse_standard_output;
use crate::request::settings::{Layer, Settings};
use h3run_plan::Bytes;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use tempfile::TempDir;

/// The most that is copied, since the temporary folder may be in memory.
const BYTES_MAX: u64 = 1 << 30;

/// Puts the path of a copy in place of a `-`. Returns the copy's folder, which must outlast the settings.
pub fn replace_dash(settings: &mut Settings) -> Result<Option<TempDir>> {
    refuse_standard_output(settings)?;
    // `--prompt -` reads a pipe, since a prompt of just a dash would be of no use.
    let is_piped = settings.shot.prompt.as_deref() == Some("-") && !io::stdin().is_terminal();
    if is_piped {
        (settings.shot.prompt, settings.shot.prompt_file) = (None, Some("-".into()));
    }
    let mut dashes = settings.shot.paths_mut();
    dashes.extend(settings.takes.paths_mut());
    dashes.retain(|(_, path)| *path == Path::new("-") && (is_piped || !path.is_file()));
    match &mut dashes[..] {
        [] => Ok(None),
        [(name, path)] => {
            let folder = copy_stdin().map_err(|error| error.at(format!("--{name} -")))?;
            **path = folder.path().join("stdin");
            STDIN_COPY.get_or_init(|| path.display().to_string());
            Ok(Some(folder))
        }
        [(first, _), (second, _), ..] => {
            let error = Error::bad_input(format!("--{first} already reads standard input")).at(format!("--{second} -"));
            Err(error.remedy("give one of them a file"))
        }
    }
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
