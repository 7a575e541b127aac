//! Flags as the MP4's tags give them. A video gets passed around, so they name files without the user's folders.

use super::args::WeightArgs;
use super::flags::Flags;
use super::keys::{INPUT_KEYS, LOSSY_KEYS, PART_KEYS};
use crate::pipeline::last_name;
use crate::weights::{Store, WeightOptions};
use serde_json::{Map, Value, json};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The pipeline adds these as it has resolved them.
const RESOLVED_KEYS: &[&str] =
    &["prompt", "prompt-file", "seed", "width", "height", "aspect", "num-frames", "seconds", "output"];

/// A flag's value as the text before its file, and the file. Only a guide has such text.
pub fn split_file<'a>(name: &str, value: &'a OsStr) -> (&'a OsStr, &'a Path) {
    let colon = value.as_bytes().iter().position(|&byte| byte == b':').filter(|_| name == "guide");
    let (prefix, path) = value.as_bytes().split_at(colon.map_or(0, |colon| colon + 1));
    (OsStr::from_bytes(prefix), Path::new(OsStr::from_bytes(path)))
}

pub fn join_file(prefix: &OsStr, path: &Path) -> OsString {
    [prefix, path.as_os_str()].join(OsStr::new(""))
}

/// One shot's flags, and the files that they name.
pub fn of_shot(flags: &Flags) -> (Vec<String>, Vec<PathBuf>) {
    let (mut words, mut paths) = (Vec::new(), Vec::new());
    for (name, value) in flags.without(RESOLVED_KEYS).sorted().values() {
        let (prefix, path) = split_file(name, value);
        let is_file = INPUT_KEYS.contains(&name);
        words.push(format!(
            "--{name}={}{}",
            prefix.display(),
            if is_file { last_name(path) } else { path.display().to_string() }
        ));
        paths.extend(is_file.then(|| path.into()));
    }
    (words, paths)
}

/// The tags about the weights, the arithmetic and the MP4's quality.
pub fn of_run(flags: &Flags, args: &WeightArgs, weights: &WeightOptions) -> Map<String, Value> {
    let keys = [&["model-path", "qkv-layout", "vsa-sparsity", "quality"], PART_KEYS, LOSSY_KEYS].concat();
    let own = flags.only(&keys).sorted();
    let words = own.values().map(|(name, value)| {
        let is_path = matches!(name, "model-path" | "decoder") || PART_KEYS.contains(&name);
        format!("--{name}={}", if is_path { public_name(Path::new(value)) } else { value.display().to_string() })
    });
    let loras = weights.loras.iter().map(|lora| {
        let order = lora.qkv_layout.map_or(String::new(), |layout| format!(":{}", layout.tag()));
        format!("--lora={}:{}{order}", public_name(&lora.path), lora.strength)
    });
    let name = |path: &Option<PathBuf>| path.as_deref().map(last_name);
    let tags = json!({
        "model": name(&args.model_path), "transformer": name(&args.transformer),
        "text_encoder": name(&args.text_encoder), "vae": name(&args.vae), "audio_vae": name(&args.audio_vae),
        "loras": Vec::from_iter(args.lora.iter().map(|path| last_name(path))), "lora_strengths": args.lora_strength,
        "run_flags": Vec::from_iter(words.chain(loras)),
    });
    tags.as_object().cloned().unwrap_or_default()
}

pub fn is_on_hub(path: &Path) -> bool {
    Store::is_hub_id(path) || Store::split_hub_file(path).is_some()
}

/// What is on the Hub is named in full. `.` is named as the folder that it is.
fn public_name(path: &Path) -> String {
    match path.file_name() {
        _ if is_on_hub(path) => path.display().to_string(),
        Some(_) => last_name(path),
        None => last_name(&path.canonicalize().unwrap_or_default()),
    }
}
