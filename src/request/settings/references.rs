//! `--reference-image`, `--reference-video` and `--reference-audio`.

use super::layer::{Flag, Layer, Value};
use crate::media::ReferenceKind;
use clap::{Arg, ArgAction, ArgMatches, Args, FromArgMatches, value_parser};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// Three flags that make one list, since their order counts.
#[derive(Clone, Default, PartialEq)]
pub struct References(pub Vec<(ReferenceKind, PathBuf)>);

impl Args for References {
    fn augment_args(command: clap::Command) -> clap::Command {
        let helps = [
            "A picture to refer to, as <Picture 1> and so on. Repeatable; the order of all references counts",
            "A clip to refer to, as <Video 1>, with its soundtrack as <Audio 1>. Needs ffmpeg",
            "A sound to refer to, as <Audio 1>. Needs ffmpeg",
        ];
        command.args(ReferenceKind::ALL.into_iter().zip(helps).map(|(kind, help)| {
            let arg = Arg::new(kind.flag()).long(kind.flag()).value_name("FILE").help(help);
            arg.action(ArgAction::Append).allow_hyphen_values(true).value_parser(value_parser!(PathBuf))
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for References {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = ReferenceKind::ALL.into_iter().flat_map(|kind| {
            let paths = matches.get_many::<PathBuf>(kind.flag()).into_iter().flatten();
            matches.indices_of(kind.flag()).into_iter().flatten().zip(paths.map(move |path| (kind, path.clone())))
        });
        Ok(Self(BTreeMap::from_iter(given).into_values().collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|references| *self = references)
    }
}

impl Layer for References {
    fn is_given(&self) -> bool {
        !self.0.is_empty()
    }

    fn list_flags(&self, _: &str, flags: &mut Vec<Flag>) {
        flags.extend(self.0.iter().map(|(kind, path)| Flag { name: kind.flag().into(), value: Some(path.text()) }));
    }

    fn list_paths<'a>(&'a mut self, _: &str, paths: &mut Vec<(String, &'a mut PathBuf)>) {
        paths.extend(self.0.iter_mut().map(|(kind, path)| (kind.flag().into(), path)));
    }
}
