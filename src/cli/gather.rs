//! Puts a command's settings together: those that were typed, over those of `--like` or of a source, over the
//! saved defaults.

use super::config;
use super::messages::set_is_fresh;
use super::stdin::replace_dash;
use super::terminal::{self, say};
use crate::error::Result;
use crate::request::Submission;
use crate::request::like::Like;
use crate::request::settings::{Layer, Settings, SizeSettings, TextFormat};
use crate::store::destinations::NamedFile;
use tempfile::TempDir;

pub struct Gathered {
    pub settings: Settings,
    /// What `--like` gives. Its own settings have moved into `settings`.
    pub like: Like,
    /// The files that the settings come from.
    pub sources: Vec<NamedFile>,
    /// A copy of standard input, which must last as long as the settings are used.
    pub stdin_copy: Option<TempDir>,
}

/// Merges the three layers. `select` picks those of the saved defaults that the command has a use for.
pub fn gather(mut typed: Settings, select: impl FnOnce(Settings) -> Settings) -> Result<Gathered> {
    set_style(&typed);
    // A shell leaves the `~` of `--image=~/a.png` and of `--guide 3:~/a.png` alone.
    typed.expand_home();
    let stdin_copy = replace_dash(&mut typed)?;
    let (config_path, all_saved) =
        (config::path().unwrap_or_default(), if typed.run.no_config { Settings::default() } else { config::load()? });
    let saved = applicable(select(all_saved.clone()), &typed);
    set_style(&typed.clone().over(&saved));
    let of_source = Like::of_source(&typed, &all_saved)?;
    let saved = saved.left_by(&of_source);
    if saved.is_given() {
        say(format_args!("From {}: {saved}", config_path.display()));
    }
    let mut like = Like::default();
    if let Some(video) = &typed.takes.like {
        like = Like::read(video, &typed, &all_saved).map_err(|error| error.at("--like"))?;
        let film = if like.shots.is_empty() { String::new() } else { format!("a film of {} shots ", like.shots.len()) };
        say(format!("From {}: {film}{}", video.display(), like.settings).trim_end());
    }
    // Each of the lower layers has already given way to the typed one.
    let mut settings = typed;
    settings.fill_from(&std::mem::take(&mut like.settings));
    settings.fill_from(&of_source);
    settings.fill_from(&saved);
    set_is_fresh(settings.takes.fresh);
    let mut sources = vec![NamedFile { source: "the saved defaults".into(), path: config_path }];
    if stdin_copy.is_some() {
        // The shell may have connected it to a file.
        sources.push(NamedFile { source: "given as -".into(), path: "/dev/stdin".into() });
    }
    Ok(Gathered { settings, like, sources, stdin_copy })
}

/// The submission of a command that makes no video. It refuses a bad line even with `--keep-going`.
pub fn submission(typed: Settings) -> Result<(Submission, Option<TempDir>)> {
    let Gathered { mut settings, like, sources, stdin_copy } = gather(typed, |saved| saved)?;
    settings.sampling.keep_going = false;
    Ok((Submission::new(settings, like, sources)?, stdin_copy))
}

/// What the typed settings leave of the saved ones.
fn applicable(saved: Settings, typed: &Settings) -> Settings {
    let mut left = saved.left_by(typed);
    // A saved default must not change the video that --like makes again.
    if typed.takes.like.is_some() {
        let mut harmless = Settings { sampling: left.sampling, ..Settings::default() };
        harmless.run.preferences = left.run.preferences;
        return harmless;
    }
    // A recording gives the default canvas, and a source the length too.
    let SizeSettings { num_frames, seconds, .. } = left.shot.size;
    if typed.shot.edit.source.is_some() {
        left.shot.size = SizeSettings::default();
    } else if typed.shot.edit.r#continue.is_some() {
        left.shot.size = SizeSettings { num_frames, seconds, ..SizeSettings::default() };
    }
    left
}

pub fn set_style(settings: &Settings) {
    let preferences = &settings.run.preferences;
    terminal::set_style(preferences.progress == Some(TextFormat::Json), preferences.quiet, preferences.verbose);
}
