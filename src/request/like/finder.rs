//! Finds the inputs and the weights that a video's tags name without their folders.

use super::tags::ShotTags;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::record::{is_on_hub, shot_record};
use crate::request::settings::{Layer, Settings, split_lora_text};
use crate::store::fingerprint::{FileRecord, Stamps, WeightRecords};
use crate::store::places::noted;
use crate::store::search::paths_named;
use crate::weights::files_named;
use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

pub struct Finder<'a> {
    /// The video's folder, and the working folder.
    folders: [&'a Path; 2],
    typed: &'a Settings,
    saved: &'a Settings,
    weights: &'a WeightRecords,
    stamps: Stamps,
}

impl<'a> Finder<'a> {
    pub fn new(video: &'a Path, typed: &'a Settings, saved: &'a Settings, weights: &'a WeightRecords) -> Self {
        let folders = [video.parent().unwrap_or(video), Path::new("")];
        Self { folders, typed, saved, weights, stamps: Stamps::default() }
    }

    /// The files of this name in the two folders, without searching below them.
    fn nearby(&self, name: &Path) -> Vec<PathBuf> {
        let paths = name.file_name().into_iter().flat_map(|name| self.folders.map(|folder| folder.join(name)));
        paths.filter(|path| path.exists()).collect()
    }

    /// The `tagged` settings that no typed one overrides, with each input's path in place of its name.
    pub fn with_inputs(&self, tagged: Settings, tags: &ShotTags) -> Result<Settings> {
        let mut in_order = BTreeMap::<String, VecDeque<&FileRecord>>::new();
        for ((flag, _), record) in shot_record(&tagged.shot).1.into_iter().zip(&tags.files_in_order) {
            in_order.entry(flag).or_default().push_back(record);
        }
        let mut settings = tagged.left_by(self.typed);
        for (flag, path) in settings.paths_mut() {
            let records = match in_order.get_mut(&flag).and_then(VecDeque::pop_front) {
                Some(record) => vec![record],
                None => tags.files.iter().filter(|record| path == Path::new(&record.name)).collect(),
            };
            *path = self.input(&flag, path, &records)?;
        }
        Ok(settings)
    }

    /// Finds an input by its contents, below the two folders or where it was. Failing that, it takes a nearby file of
    /// that name.
    pub fn input(&self, flag: &str, name: &Path, records: &[&FileRecord]) -> Result<PathBuf> {
        if records.len() > 1 {
            let problem = format!("it was made with two files named {name:?}, and its tags do not say which is which");
            return Err(Error::bad_input(problem).remedy(format!("give --{flag}")));
        }
        if let Some(path) = records.first().and_then(|record| record.find(&self.folders, &self.stamps)) {
            return Ok(path);
        }
        let is_same = |path: &PathBuf| records.first().is_some_and(|record| record.is_at(path, &self.stamps));
        if let Some(path) = noted(self.folders[0], name.as_os_str()).into_iter().find(is_same) {
            return Ok(path);
        }
        let path = self.nearby(name).into_iter().next().ok_or_else(|| not_found(flag, name))?;
        if !records.is_empty() {
            emit(JobEvent::InputDiffers { flag, path: &path });
        }
        Ok(path)
    }

    /// Replaces the name of each file of weights with its path.
    pub fn with_weights(&self, mut settings: Settings) -> Result<Settings> {
        let own_model = match settings.weights.model_path.take() {
            Some(name) => {
                let found = self.weight("model-path", &name, None).or(self.saved.weights.model_path.clone());
                Some(found.ok_or_else(|| not_found("model-path", &name))?)
            }
            None => None,
        };
        let model = own_model.as_deref().or(self.typed.weights.model_path.as_deref());
        for (flag, path) in settings.paths_mut() {
            let (name, strength) = if flag == "lora" { split_strength(path) } else { (&**path, "") };
            let mut found = self.weight(&flag, name, model).ok_or_else(|| not_found(&flag, name))?;
            found.as_mut_os_string().push(strength);
            *path = found;
        }
        settings.weights.model_path = own_model;
        Ok(settings)
    }

    /// Finds weights on the Hub, nearby, in the saved defaults, in the model's folder, or below the two folders. A file
    /// that matches the tags comes before one that only has the name.
    fn weight(&self, flag: &str, name: &Path, model: Option<&Path>) -> Option<PathBuf> {
        if is_on_hub(name) {
            return Some(name.into());
        }
        let own_name = Path::new(name.file_name()?);
        let saved = self.saved.paths().into_iter().filter(|saved| saved.0 == flag);
        let saved = saved.map(|(_, path)| split_strength(&path).0.to_owned());
        let mut usual = self.nearby(name);
        usual.extend(saved.filter(|path| path.ends_with(own_name)));
        if let Some(model) = model {
            usual.extend(Some(model.join(own_name)).filter(|path| path.exists()));
            usual.extend(files_named(model, own_name));
        }
        let below = || {
            noted(self.folders[0], own_name.as_os_str())
                .into_iter()
                .chain(paths_named(own_name.as_os_str(), &self.folders))
        };
        // The tags describe no tokenizer, so its name is all that there is to go by.
        if flag == "tokenizer" {
            return usual.into_iter().chain(below()).next();
        }
        let same = usual.iter().cloned().chain(below()).find(|path| self.has_tagged_weights(flag, path));
        same.or(usual.into_iter().next())
    }

    /// Whether `path` is one of the files that the tags give for this flag, or a folder that holds one.
    fn has_tagged_weights(&self, flag: &str, path: &Path) -> bool {
        let parts = self.weights.iter().filter(|(own, _)| flag == "model-path" || *own == flag);
        parts.flat_map(|(_, records)| records).any(|record| {
            let paths = if path.is_dir() { files_named(path, Path::new(&record.name)) } else { vec![path.into()] };
            paths.iter().any(|path| record.is_at(path, &self.stamps))
        })
    }
}

/// The file of a `--lora`, and any text after it.
fn split_strength(given: &Path) -> (&Path, &str) {
    match given.to_str().map(split_lora_text) {
        Some((name, rest)) => (Path::new(name), rest),
        None => (given, ""),
    }
}

fn not_found(flag: &str, name: &Path) -> Error {
    let name = name.to_string_lossy();
    let problem = format!(
        "it was made with --{flag} {}, which is neither in its folder nor in this one, nor below them",
        name.escape_debug()
    );
    Error::bad_input(problem).remedy(format!("put that there, or give --{flag}"))
}
