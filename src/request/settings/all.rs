//! All the settings together, and how those of one source override those of another.

use super::layer::{Flag, Layer, group};
use super::run::{RunSettings, SamplingPreferences, TakeSettings};
use super::shot::ShotSettings;
use super::weights::WeightSettings;
use crate::store::destinations::NamedFile;
use clap::Args;
use std::fmt;
use std::path::Path;

const PROMPT_CHARACTERS_SHOWN: usize = 60;

#[derive(Args, Clone, Default)]
#[command(allow_negative_numbers = true)]
pub struct Settings {
    #[command(flatten)]
    pub shot: ShotSettings,
    #[command(flatten)]
    pub takes: TakeSettings,
    #[command(flatten)]
    pub sampling: SamplingPreferences,
    #[command(flatten)]
    pub weights: WeightSettings,
    #[command(flatten)]
    pub run: RunSettings,
}

group!(Settings: shot takes sampling weights run);

impl Settings {
    /// These settings, and all of `below` that they do not override.
    pub fn over(mut self, below: &Self) -> Self {
        self.fill_from(&below.clone().left_by(&self));
        self
    }

    /// What is left of these settings when `above` overrides them.
    pub fn left_by(mut self, above: &Self) -> Self {
        self.give_way_to(above);
        if above.shot.seed.is_some() || above.takes.seeds.is_given() {
            (self.shot.seed, self.takes.seeds) = (None, Vec::new());
        }
        let (own, above) = (&mut self.shot.size, above.shot.size);
        if above.short_edge.is_some() || above.aspect.is_some() {
            (own.width, own.height) = (None, None);
        }
        if above.width.is_some() || above.height.is_some() {
            own.aspect = None;
        }
        self
    }

    /// Expands `~` at the start of each path, as a shell would, unless there is a folder of that very name.
    pub fn expand_home(&mut self) {
        let Some(home) = std::env::home_dir().filter(|_| !Path::new("~").exists()) else { return };
        for (_, path) in self.paths_mut() {
            if let Ok(rest) = path.strip_prefix("~") {
                *path = home.join(rest);
            }
        }
    }

    /// Each file or folder that is named to be written, with the name of its flag.
    pub fn outputs(&self) -> Vec<(&'static str, &Path)> {
        let all = [
            ("output", &self.run.preferences.output),
            ("save-latents", &self.takes.save_latents),
            ("save-frames", &self.run.save_frames),
            ("dump", &self.run.dump),
            ("report", &self.run.report),
            ("sheet", &self.takes.sheet),
            ("preview", &self.sampling.preview),
        ];
        all.into_iter().filter_map(|(name, path)| Some((name, path.as_deref()?))).collect()
    }

    /// Every other path that is given. These are only read, and no output may replace one.
    pub fn inputs(&self) -> Vec<NamedFile> {
        let outputs = self.outputs();
        let inputs = self.paths().into_iter().filter(|(name, _)| outputs.iter().all(|output| output.0 != name));
        inputs.map(|(name, path)| NamedFile { source: format!("--{name}"), path }).collect()
    }
}

/// The settings as flags, to show the user what a source has given. A long prompt is cut short.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.flags().into_iter().map(|Flag { name, value }| match value {
            None => format!("--{name}"),
            Some(value) if name == "prompt" && value.chars().count() > PROMPT_CHARACTERS_SHOWN => {
                format!("--{name} {:?}", String::from_iter(value.chars().take(PROMPT_CHARACTERS_SHOWN)) + "...")
            }
            Some(value) if value.contains(|c: char| c.is_whitespace() || c.is_control()) => {
                format!("--{name} {value:?}")
            }
            Some(value) => format!("--{name} {value}"),
        });
        f.write_str(&Vec::from_iter(words).join(" "))
    }
}
