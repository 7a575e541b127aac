//! Puts a command's flags together: those that were typed, over those of `--like`, over the saved defaults.

use super::config::Config;
use super::flags::Flags;
use super::keys::MACHINE_KEYS;
use super::like::Like;
use super::messages::set_is_fresh;
use super::named_files;
use super::ranks::RankArgs;
use super::stdin::replace_dash;
use super::terminal::{self, say};
use crate::error::{Error, Result};
use crate::pipeline::NamedFile;
use std::path::Path;
use tempfile::TempDir;

pub struct Settings {
    pub flags: Flags,
    /// Its own flags have moved into `flags`.
    pub like: Like,
    /// The files that these settings name or come from, and that are only to be read.
    pub inputs: Vec<NamedFile>,
    _stdin_copy: Option<TempDir>,
}

impl Settings {
    /// `saved_keys` limits what is taken from the saved defaults, for a command that has only some of the flags.
    pub fn gather(typed: Flags, saved_keys: Option<&[&str]>) -> Result<Self> {
        set_style(&typed);
        let (typed, _stdin_copy) = replace_dash(typed)?;
        let config = if typed.has("no-config") { Config::default() } else { Config::load()? };
        // A saved default must not change the video that --like makes again.
        let saved_keys = saved_keys.or(typed.has("like").then_some(MACHINE_KEYS));
        let saved = saved_keys.map_or_else(|| config.flags.clone(), |keys| config.flags.only(keys));
        let saved = typed.leaves_of(&saved).without(given_by_recordings(&typed));
        set_style(&saved.clone().and(typed.clone()));
        if !saved.is_empty() {
            say(format_args!("From {}: {saved}", config.path.display()));
        }
        let video = typed.value("like").map(Path::new);
        let like = video.map(|video| Like::read(video, &typed, &config.flags).map_err(|error| error.at("--like")));
        let mut like = like.transpose()?.unwrap_or_default();
        if let Some(video) = video {
            let shots =
                (!like.shots.is_empty()).then(|| format!("a film of {} shots {}", like.shots.len(), like.flags));
            say(format!("From {}: {}", video.display(), shots.unwrap_or_else(|| like.flags.to_string())).trim_end());
        }
        let flags = saved.and(std::mem::take(&mut like.flags)).and(typed);
        check_random_seed(&flags)?;
        set_is_fresh(flags.has("fresh"));
        let mut inputs = Vec::from_iter(like.shots.iter().chain([&flags]).flat_map(named_files::in_flags));
        inputs.push(NamedFile { source: "the saved defaults".into(), path: Config::path().unwrap_or_default() });
        if _stdin_copy.is_some() {
            // The shell may have connected it to a file.
            inputs.push(NamedFile { source: "given as -".into(), path: "/dev/stdin".into() });
        }
        Ok(Self { flags, like, inputs, _stdin_copy })
    }
}

pub fn set_style(flags: &Flags) {
    let is_json = flags.value("progress").is_some_and(|format| format == "json");
    terminal::set_style(is_json, flags.has("quiet"), flags.has("verbose"));
}

/// A recording gives the default size, which a saved one should not displace.
fn given_by_recordings(typed: &Flags) -> &'static [&'static str] {
    const SIZE_KEYS: &[&str] = &["width", "height", "short-edge", "aspect", "num-frames", "seconds"];
    &SIZE_KEYS[..if typed.has("source") {
        6
    } else if typed.has("continue") {
        4
    } else {
        0
    }]
}

fn check_random_seed(flags: &Flags) -> Result {
    if flags.value("seed").is_some_and(|seed| seed == "random") && RankArgs::among(flags)?.count > 1 {
        let error = Error::bad_input("with --num-gpus, each rank would draw another").at("--seed random");
        return Err(error.remedy("give a number"));
    }
    Ok(())
}
