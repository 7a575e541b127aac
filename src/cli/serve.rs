//! `h3run serve`.

use super::args::ServeArgs;
use super::demo::use_tiny_model;
use super::gather::{Gathered, gather};
use super::messages::tell;
use super::signals::Signals;
use super::terminal::{lines_said_by, print, say};
use crate::error::{Error, Result};
use crate::request::USUAL_OUTPUT;
use crate::request::settings::Settings;
use crate::server::{Console, Server};

pub fn serve(ServeArgs { demo, options, settings: mut typed }: ServeArgs) -> Result {
    let signals = Signals::handle()?;
    if demo && typed.weights.model_path.is_some() {
        return Err(Error::bad_input("--demo has a model of its own").at("--model-path").remedy("leave one out"));
    }
    typed.run.no_config |= demo;
    let Gathered { mut settings, stdin_copy, .. } = gather(typed, for_server)?;
    if stdin_copy.is_some() {
        return Err(Error::bad_input("a server cannot keep standard input for its jobs").remedy("name a file"));
    }
    let server = Server::open(options, settings.run.preferences.output.as_deref().unwrap_or(USUAL_OUTPUT.as_ref()))?;
    if demo {
        settings = use_tiny_model(&server.own_folder().join("demo-model"), settings)?;
    }
    let defaults = server.check(&settings, signals.control())?;
    signals.stop_cleanly_from_now();
    print(format_args!("Serving at {}", server.link()))?;
    let console = Console { words: |event| lines_said_by(|| tell(event)), log: |line| say(line) };
    server.run(defaults, console, &signals.control())
}

/// The saved defaults, apart from those that name a file to write for each run.
fn for_server(mut saved: Settings) -> Settings {
    saved.sampling.preview = None;
    saved.run.preferences.output.take_if(|path| path.extension().is_some_and(|end| end.eq_ignore_ascii_case("mp4")));
    saved
}
