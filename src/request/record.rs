//! Settings as the MP4's tags give them. A video gets passed around, so they name files without the user's folders.

use super::settings::{Flag, Layer, Settings, ShotSettings, SizeSettings};
use crate::media::ReferenceKind;
use crate::store::files::last_name;
use crate::weights::{LoraChoice, Store};
use std::path::{Path, PathBuf};

/// A shot's flags, and the files that they name, in the same order. The prompt, the seed and the size are left out,
/// since the tags give those as they were resolved.
pub fn shot_record(settings: &ShotSettings) -> (Vec<String>, Vec<(String, PathBuf)>) {
    let size = SizeSettings { short_edge: settings.size.short_edge, ..SizeSettings::default() };
    let mut own = ShotSettings { prompt: None, prompt_file: None, seed: None, size, ..settings.clone() };
    // `--like` inherits no soundtrack, so it need not be told to leave one out.
    own.edit.no_soundtrack = false;
    let mut files = own.paths();
    files.sort_by_cached_key(|(name, _)| sort_key(name));
    for (_, path) in own.paths_mut() {
        *path = last_name(path).into();
    }
    (words(own.flags()), files)
}

/// The flags about the weights, the arithmetic, and the MP4's quality and framing.
pub fn run_flags(settings: &Settings, loras: &[LoraChoice]) -> Vec<String> {
    let mut own = Settings { weights: settings.weights.clone(), ..Settings::default() };
    (own.weights.lora, own.weights.lora_strength, own.weights.no_lora) = (Vec::new(), Vec::new(), false);
    (own.run.lossy, own.run.quality) = (settings.run.lossy.clone(), settings.run.quality);
    own.run.framing = settings.run.framing;
    for (_, path) in own.paths_mut() {
        *path = public_name(path).into();
    }
    let mut words = words(own.flags());
    for lora in loras {
        let order = lora.qkv_layout.map_or(String::new(), |layout| format!(":{}", layout.tag()));
        words.push(format!("--lora={}:{}{order}", public_name(&lora.path), lora.strength));
    }
    words
}

fn words(mut flags: Vec<Flag>) -> Vec<String> {
    flags.sort_by_cached_key(|flag| sort_key(&flag.name));
    flags.into_iter().map(|Flag { name, value }| format!("--{name}={}", value.unwrap_or_default())).collect()
}

/// Flags are sorted by name, except that references keep their order, which counts.
fn sort_key(name: &str) -> String {
    if ReferenceKind::ALL.iter().any(|kind| kind.flag() == name) { "reference".into() } else { name.into() }
}

pub fn is_on_hub(path: &Path) -> bool {
    Store::is_hub_id(path) || Store::split_hub_file(path).is_some()
}

/// The name of weights in the tags. What is on the Hub is named in full, and `.` as the folder that it is.
fn public_name(path: &Path) -> String {
    match path.file_name() {
        _ if is_on_hub(path) => path.display().to_string(),
        Some(_) => last_name(path),
        None => last_name(&path.canonicalize().unwrap_or_default()),
    }
}
