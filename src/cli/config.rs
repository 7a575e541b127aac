//! The user's saved defaults, in `$XDG_CONFIG_HOME/h3run/config.toml`.

use super::args::GenerateArgs;
use super::flags::{Fields, Flags};
use super::keys::{LOSSY_KEYS, MACHINE_KEYS, SHOT_KEYS, WEIGHT_KEYS};
use crate::error::{Error, Result};
use crate::weights::read_text;
use serde::Deserializer;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const FILE_BYTES_MAX: u64 = 2 << 20;
const FORMAT_VERSION: u64 = 1;

#[derive(Default)]
pub struct Config {
    pub path: PathBuf,
    pub flags: Flags,
}

impl Config {
    /// `None` if the user has no home folder.
    pub fn path() -> Option<PathBuf> {
        let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        Some(base.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("h3run/config.toml"))
    }

    /// It is empty if there is no such file.
    pub fn load() -> Result<Self> {
        let Some(path) = Self::path().filter(|path| path.symlink_metadata().is_ok()) else {
            return Ok(Self::default());
        };
        let text = read_text(&path, FILE_BYTES_MAX)?;
        let flags = parse(&text).map_err(|error| error.at(path.display()))?;
        Ok(Self { path, flags })
    }
}

fn parse(text: &str) -> Result<Flags> {
    let fields = toml::Deserializer::parse(text).and_then(|table| table.deserialize_map(Fields));
    let mut fields = fields
        .map_err(|error| Error::bad_input(error.to_string().trim_end()).remedy("mend it, or give --no-config"))?;
    let version = fields.extract_if(.., |(key, _)| key == "version").last().map(|(_, version)| version);
    if let Some(version) = version.filter(|version| *version != FORMAT_VERSION) {
        let is_later = version.as_u64().is_some_and(|version| version > FORMAT_VERSION);
        let error = Error::bad_input(format!("this h3run reads `version = {FORMAT_VERSION}`, not {version}"));
        return Err(error.remedy(if is_later { "upgrade it" } else { "write that, without quotes" }));
    }
    let keys = [SHOT_KEYS, WEIGHT_KEYS, LOSSY_KEYS, MACHINE_KEYS, &["quality"]].concat();
    let flags = Flags::from_fields(fields, &keys)?.try_map(|name, value| Ok(with_home(name, value)))?;
    flags.parse::<GenerateArgs>().map(|_| flags)
}

/// No shell has seen these values, so `~/` is expanded here.
fn with_home(name: &str, value: OsString) -> OsString {
    let rest = Path::new(&value).strip_prefix("~").ok().filter(|_| name != "prompt");
    rest.zip(std::env::home_dir()).map_or_else(|| value.clone(), |(rest, home)| home.join(rest).into())
}
