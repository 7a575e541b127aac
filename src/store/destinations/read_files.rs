//! All the files that a command reads, so that no output replaces one.

use crate::error::Result;
use crate::runtime::cache;
use crate::store::files::{FileId, OutputName, folder_of};
use crate::weights::{DecoderChoice, Header, UpscalerChoice, WeightOptions, hub, read_text};
use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// The deepest that a model's file lies: in subfolders of ComfyUI's `models/`, or in a snapshot of the Hub's cache.
const DEPTH_MAX: usize = 6;
const WEIGHT_ENDINGS: [&str; 2] = [".safetensors", ".sft"];
const CONFIG_ENDINGS: [&str; 4] = ["config.json", "index.json", "tokenizer.json", "inference.json"];
const REPORT_BYTES_MAX: u64 = 64 << 20;

#[derive(Clone)]
pub struct NamedFile {
    /// What names it, such as `--image`, for messages.
    pub source: String,
    pub path: PathBuf,
}

#[derive(Default)]
pub struct ReadFiles {
    named: HashMap<FileId, NamedFile>,
    /// The files and folders in which the weights are looked for.
    models: Vec<NamedFile>,
    /// The files in `models`, which are listed only once an output is about to replace something.
    model_files: OnceCell<HashMap<FileId, NamedFile>>,
}

impl ReadFiles {
    pub fn new(named: &[NamedFile], weights: &WeightOptions) -> Self {
        let models = places_of(weights);
        let named = by_id(named.iter().chain(&models).cloned());
        Self { named, models, model_files: OnceCell::new() }
    }

    /// The input that `path` leads to, if it leads to one.
    fn find(&self, path: &Path) -> Option<&NamedFile> {
        let id = FileId::of(path)?;
        // The id of an input that has been deleted since may have gone to another file.
        let is_still_there = |input: &&NamedFile| FileId::of(&input.path) == Some(id);
        if let Some(input) = self.named.get(&id).filter(is_still_there) {
            return Some(input);
        }
        let model_files = self.model_files.get_or_init(|| by_id(self.models.iter().flat_map(files_of_model)));
        model_files.get(&id).filter(is_still_there).filter(|input| !is_own_output(&input.path))
    }

    /// The input that would be lost if `path` were replaced: that file, or one in that folder.
    pub fn lost_with(&self, path: &Path) -> Option<&NamedFile> {
        let within = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        [path.to_owned()].into_iter().chain(within).find_map(|path| self.find(&path))
    }

    /// Refuses an output that is an input, or a folder of frames that holds one.
    pub fn check_spared_by(&self, output: &OutputName) -> Result {
        let Some(target) = output.real_path() else { return Ok(()) };
        let Some(NamedFile { source, path }) = self.lost_with(&target) else { return Ok(()) };
        let problem = format!("this command reads {} ({source}), and would also replace it", path.display());
        Err(if target.is_dir() {
            output.refusal(format!("something else is there: {problem}")).remedy("name a new or an empty folder")
        } else {
            output.refusal(problem).remedy("give the output another name")
        })
    }
}

fn by_id(files: impl Iterator<Item = NamedFile>) -> HashMap<FileId, NamedFile> {
    let mut by_id = HashMap::new();
    for file in files {
        if let Some(id) = FileId::of(&file.path) {
            by_id.entry(id).or_insert(file);
        }
    }
    by_id
}

fn places_of(weights: &WeightOptions) -> Vec<NamedFile> {
    let decoder = if let DecoderChoice::File(path) = &weights.decoder { Some(path.clone()) } else { None };
    let upscaler = if let UpscalerChoice::File(path) = &weights.upscaler { Some(path.clone()) } else { None };
    let parts = [
        ("--model-path", weights.model_path.clone()),
        ("--transformer", weights.transformer.clone()),
        ("--text-encoder", weights.text_encoder.clone()),
        ("--vae", weights.vae.clone()),
        ("--audio-vae", weights.audio_vae.clone()),
        ("--tokenizer", weights.tokenizer.clone()),
        ("--decoder", decoder),
        ("--upscaler", upscaler),
        ("the Hub's cache", hub::Settings::from_env().ok().map(|settings| settings.cache)),
        ("h3run's cache", cache::path("")),
    ];
    let loras = weights.loras.iter().map(|lora| ("--lora", Some(lora.path.clone())));
    let all = parts.into_iter().chain(loras);
    all.filter_map(|(source, path)| Some(NamedFile { source: source.into(), path: path? })).collect()
}

/// The weights and configs that may be read for one flag. They include those that this request has no use for.
fn files_of_model(NamedFile { source, path }: &NamedFile) -> Vec<NamedFile> {
    if !path.exists() {
        return Vec::new();
    }
    // A file may stand for all the shards beside it, and a LoRA's scale may lie beside it too.
    let (folder, depth) = if path.is_dir() { (&**path, DEPTH_MAX) } else { (folder_of(path), 0) };
    let mut paths = model_files_in(folder, depth);
    // The schedulers' configs lie in folders next to a component's.
    if folder.join("config.json").exists() || folder.join("../config.json").exists() {
        paths.extend(model_files_in(&folder.join(".."), 1));
    }
    paths.into_iter().map(|path| NamedFile { source: source.clone(), path }).collect()
}

fn model_files_in(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if WEIGHT_ENDINGS.iter().chain(&CONFIG_ENDINGS).any(|ending| name.ends_with(ending)) {
            paths.push(entry.path());
        } else if depth > 0 && !name.starts_with('.') && entry.file_type().is_ok_and(|kind| !kind.is_file()) {
            paths.extend(model_files_in(&entry.path(), depth - 1));
        }
    }
    paths
}

/// Whether a file is saved latents, a dump or a report. Those may lie among a model's files, and be named like them.
fn is_own_output(path: &Path) -> bool {
    Header::read(path).is_ok_and(|header| header.find("audio_latents").is_some()) || is_report(path)
}

/// Whether `--report` wrote this file.
pub fn is_report(path: &Path) -> bool {
    let is_own_json = |text: String| text.starts_with('{') && text.contains("\"planned_bytes\"");
    path.is_file() && read_text(path, REPORT_BYTES_MAX).is_ok_and(is_own_json)
}
