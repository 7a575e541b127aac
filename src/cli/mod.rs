//! The command line: flags and files of flags come in, and messages, progress and an exit status go out.

mod args;
mod batch;
mod commands;
mod doctor;
mod lossy;
mod messages;
mod options;
mod plan;
mod terminal;
mod tune;

use crate::error::{Error, Result};
use args::{Cli, Command};
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, Parser};
use std::process::ExitCode;
use terminal::{print, say};

/// Runs `h3run` with this process's arguments.
pub fn main() -> ExitCode {
    crate::events::listen(messages::tell);
    let result = parse().and_then(|cli| match cli.command {
        None => commands::generate(&cli.generate),
        Some(Command::Plan(args)) => plan::plan(&args),
        Some(Command::Pull(args)) => commands::pull(&args),
        Some(Command::Demo(args)) => commands::demo(args),
        Some(Command::Decode(args)) => commands::decode(&args),
        Some(Command::Doctor(args)) => doctor::doctor(&args),
        Some(Command::Tune(args)) => tune::tune(&args),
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
        Error::bad_input(format!("{flag} tunes PyTorch, which h3run does not use")).remedy("leave it out")
    })
}

fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "h3run", &mut script);
    print(String::from_utf8_lossy(&script))
}
