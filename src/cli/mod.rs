//! The command line: flags and files of flags come in, and messages, progress and an exit status go out.

mod allocator;
mod args;
mod commands;
mod config;
mod doctor;
mod flags;
mod keys;
mod like;
mod lines;
mod lossy;
mod messages;
mod named_files;
mod options;
mod plan;
mod prompt;
mod ranks;
mod record;
mod settings;
mod stdin;
mod takes;
mod terminal;
mod tune;
mod values;

pub use allocator::ExitingAllocator;

use crate::error::Result;
use args::{Cli, Command};
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches};
use flags::{Flags, refusal_of};
use std::process::ExitCode;
use terminal::{print, say};

/// Runs `h3run` with this process's arguments.
pub fn main() -> ExitCode {
    allocator::exit_if_a_thread_cannot_start();
    crate::events::listen(messages::tell);
    let result = parse().and_then(|(cli, flags)| match cli.command {
        None => commands::generate(flags),
        Some(Command::Plan(args)) => plan::plan(args.format, flags.without(&["format"])),
        Some(Command::Prompt(_)) => prompt::prompt(flags),
        Some(Command::Pull(args)) => commands::pull(args.refresh, flags.without(&["refresh"])),
        Some(Command::Demo(args)) => commands::demo(args, flags.without(&["keep-model"])),
        Some(Command::Decode(args)) => commands::decode(&args.latents, flags),
        Some(Command::Doctor(args)) => doctor::doctor(&args),
        Some(Command::Tune(_)) => tune::tune(flags),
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

/// Also returns the flags of the command or subcommand as a list.
fn parse() -> Result<(Cli, Flags)> {
    let command = Cli::command();
    let parsed = command.clone().try_get_matches().and_then(|matches| {
        let own = matches.subcommand().and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
        let (own_command, own_matches) = own.unwrap_or((&command, &matches));
        Ok((Cli::from_arg_matches(&matches)?, Flags::typed(own_command, own_matches)))
    });
    parsed.map_err(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let refusal = refusal_of(flag.trim_start_matches('-')).filter(|_| error.kind() == ErrorKind::UnknownArgument);
        refusal.unwrap_or_else(|| error.exit())
    })
}

fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "h3run", &mut script);
    print(String::from_utf8_lossy(&script))
}
