//! The user's saved defaults, in `$XDG_CONFIG_HOME/h3run/config.toml`.

use crate::error::{Error, Result};
use crate::request::settings::parse::{self, Fields};
use crate::request::settings::{
    LossySettings, Preferences, SamplingPreferences, Settings, ShotSettings, WeightSettings, keys_of,
};
use crate::weights::read_text;
use serde::Deserializer;
use std::path::PathBuf;

const FILE_BYTES_MAX: u64 = 2 << 20;
const FORMAT_VERSION: u64 = 1;

/// Where the file would be. There is no such place if the user has no home folder.
pub fn path() -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".config")))?.join("h3run/config.toml"))
}

/// The saved defaults, which are empty if there is no such file.
pub fn load() -> Result<Settings> {
    let Some(path) = path().filter(|path| path.symlink_metadata().is_ok()) else { return Ok(Settings::default()) };
    parse(&read_text(&path, FILE_BYTES_MAX)?).map_err(|error| error.at(path.display()))
}

fn parse(text: &str) -> Result<Settings> {
    let fields = toml::Deserializer::parse(text).and_then(|table| table.deserialize_map(Fields));
    let mut fields = fields
        .map_err(|error| Error::bad_input(error.to_string().trim_end()).remedy("mend it, or give --no-config"))?;
    let version = fields.extract_if(.., |(key, _)| key == "version").last().map(|(_, version)| version);
    if let Some(version) = version.filter(|version| *version != FORMAT_VERSION) {
        let is_later = version.as_u64().is_some_and(|version| version > FORMAT_VERSION);
        let error = Error::bad_input(format!("this h3run reads `version = {FORMAT_VERSION}`, not {version}"));
        return Err(error.remedy(if is_later { "upgrade it" } else { "write that, without quotes" }));
    }
    let of_video = [keys_of::<ShotSettings>(), keys_of::<WeightSettings>(), keys_of::<LossySettings>()].concat();
    let keys = [of_video, keys_of::<Preferences>(), keys_of::<SamplingPreferences>(), vec!["quality".into()]].concat();
    let mut settings = parse::from_fields(&fields, &keys)?;
    settings.expand_home();
    Ok(settings)
}
