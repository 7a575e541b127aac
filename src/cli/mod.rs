//! The command line.

mod args;
mod batch;
mod decode;
mod demo;
mod generate;
mod messages;
mod plan;
mod progress;
mod pull;
mod report;
mod runner;
mod setup;
mod takes;
mod weights;
mod work;

use crate::error::{Error, Result};
use args::{Cli, Command};
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Runs `h3run` with this process's arguments.
pub fn main() -> ExitCode {
    crate::events::listen(messages::tell);
    let result = parse().and_then(|cli| match cli.command {
        None => generate::generate(&cli.generate),
        Some(Command::Plan(args)) => plan::plan(&args),
        Some(Command::Pull(args)) => pull::pull(&args),
        Some(Command::Demo(args)) => demo::demo(args),
        Some(Command::Decode(args)) => decode::decode(&args),
        Some(Command::Doctor(args)) => crate::doctor::run(&args),
        Some(Command::Completions { shell }) => completions(shell),
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("error: {error}"));
            ExitCode::from(error.kind().exit_status())
        }
    }
}

fn parse() -> Result<Cli> {
    Cli::try_parse().map_err(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let tunes_pytorch = ["compile", "offload", "fsdp", "pin-cpu"].iter().any(|word| flag.contains(word));
        if error.kind() != ErrorKind::UnknownArgument || !tunes_pytorch {
            error.exit()
        }
        Error::bad_input(format!("{flag} tunes PyTorch, which h3run does not use; leave it out"))
    })
}

fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "h3run", &mut script);
    print(String::from_utf8_lossy(&script))
}

/// A line on standard error. A closed terminal must not end an hour's run, so failure is ignored.
pub fn say(line: impl Display) {
    _ = writeln!(io::stderr(), "{line}");
}

pub fn print(text: impl Display) -> Result {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("standard output: {error}")))
        }
        _ => Ok(()),
    }
}
