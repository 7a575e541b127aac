//! The only two ways in which h3run prints.

use crate::error::{Error, Result};
use std::fmt::Display;
use std::io::{self, Write};

/// A line on standard error. A closed terminal must not end an hour's run, so failure is ignored.
pub fn say(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

/// A line on standard output. A reader that has gone away, as `head` does, is no failure.
pub fn print(text: impl Display) -> Result {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(Error::failed(error).at("standard output")),
        _ => Ok(()),
    }
}
