//! The command line: flags and files of flags come in, and messages, progress and an exit status go out.

mod allocator;
mod args;
mod commands;
mod config;
mod demo;
mod doctor;
mod gather;
mod info;
mod messages;
mod plan;
mod prompt;
mod serve;
mod signals;
mod stdin;
mod terminal;
mod tune;

pub use allocator::ExitingAllocator;

use crate::error::{Error, Result};
use crate::events::EventSink;
use crate::request::settings::Settings;
use crate::request::settings::parse::refusal_of;
use crate::request::upscale::upscaling;
use args::{Cli, Command, ServeArgs};
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use std::process::ExitCode;
use terminal::{print, say};

/// Runs `h3run` with this process's arguments.
pub fn main() -> ExitCode {
    allocator::exit_if_a_thread_cannot_start();
    let _attached = EventSink::new(messages::tell).attach();
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            say(format_args!("error: {error}"));
            ExitCode::from(error.kind().exit_status())
        }
    }
}

fn run() -> Result {
    let matches = Cli::command().try_get_matches().map_err(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        match refusal_of(flag.trim_start_matches('-')) {
            Some(refusal) if error.kind() == ErrorKind::UnknownArgument => refusal,
            _ if is_bare_prompt(&error) => Error::bad_input("a prompt cannot stand alone, and this is no command")
                .remedy(r#"use -p, as in h3run -p "A fox in the snow.""#),
            _ => error.exit(),
        }
    })?;
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let typed = |settings| with_last_timesteps(settings, matches.subcommand().map_or(&matches, |(_, own)| own));
    match cli.command {
        None => commands::generate(typed(cli.settings)),
        Some(Command::Plan(args)) => plan::plan(args.format, typed(args.settings)),
        Some(Command::Prompt(settings)) => prompt::prompt(typed(*settings)),
        Some(Command::Pull(args)) => commands::pull(args.refresh, typed(args.settings)),
        Some(Command::Demo(args)) => demo::demo(*args),
        Some(Command::Upscale(args)) => commands::generate(upscaling(&args.file, typed(args.settings))?),
        Some(Command::Serve(args)) => serve::serve(ServeArgs { settings: typed(args.settings), ..*args }),
        Some(Command::Decode(args)) => commands::decode(*args),
        Some(Command::Info(args)) => info::info(&args),
        Some(Command::Doctor(args)) => doctor::doctor(&args),
        Some(Command::Tune(settings)) => tune::tune(typed(*settings)),
        Some(Command::Completions { shell }) => completions(shell),
    }
}

/// Whether the parser stopped at words without a flag, which are not a mistyped command either.
fn is_bare_prompt(error: &clap::Error) -> bool {
    let word = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        _ => error.get(ContextKind::InvalidSubcommand),
    };
    let Some(word) = word.map(ToString::to_string).filter(|word| !word.starts_with('-')) else { return false };
    let cli = Cli::command();
    let command = std::env::args_os().nth(1).and_then(|name| cli.find_subcommand(name)).unwrap_or(&cli);
    let has_prompt = std::env::args_os().any(|word| word == "-p" || word.as_encoded_bytes().starts_with(b"--prompt"));
    let is_like_command = cli.find_subcommand(&word).is_some() || error.get(ContextKind::SuggestedSubcommand).is_some();
    let takes_prompt = command.get_arguments().any(|arg| arg.get_id() == "prompt");
    takes_prompt && !has_prompt && (word.contains(' ') || !is_like_command)
}

/// A repeated `--timesteps` adds to the list if it goes on falling. Otherwise it replaces the list, as most flags do.
fn with_last_timesteps(mut settings: Settings, matches: &ArgMatches) -> Settings {
    let timesteps = &mut settings.shot.schedule.timesteps;
    timesteps.clear();
    for occurrence in matches.get_occurrences::<f64>("timesteps").into_iter().flatten() {
        let values = Vec::from_iter(occurrence.copied());
        if timesteps.last().is_some_and(|&last| values[0] >= last) {
            timesteps.clear();
        }
        timesteps.extend(values);
    }
    settings
}

fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "h3run", &mut script);
    print(String::from_utf8_lossy(&script))
}
