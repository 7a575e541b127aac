//! Finds the inputs and the weights that a video's tags name without their folders.

use super::ShotSettings;
use crate::cli::flags::Flags;
use crate::cli::keys::{INPUT_KEYS, PART_KEYS};
use crate::cli::options::split_lora_text;
use crate::cli::record::{is_on_hub, join_file, split_file};
use crate::cli::terminal::say;
use crate::error::{Error, Result};
use crate::pipeline::{FileRecord, Stamps, WeightRecords, paths_named};
use crate::weights::files_named;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub struct Finder<'a> {
    /// The video's folder, and the working folder.
    folders: [&'a Path; 2],
    typed: &'a Flags,
    config: &'a Flags,
    weights: &'a WeightRecords,
    stamps: Stamps,
}

impl<'a> Finder<'a> {
    pub fn new(video: &'a Path, typed: &'a Flags, config: &'a Flags, weights: &'a WeightRecords) -> Self {
        let folders = [video.parent().unwrap_or(video), Path::new("")];
        Self { folders, typed, config, weights, stamps: Stamps::default() }
    }

    /// What has this name in either of the two folders themselves.
    fn nearby(&self, name: &Path) -> Vec<PathBuf> {
        let paths = name.file_name().into_iter().flat_map(|name| self.folders.map(|folder| folder.join(name)));
        paths.filter(|path| path.exists()).collect()
    }

    /// A shot's flags, without those that the typed ones hide, and with each file's path in place of its name.
    pub fn inputs(&self, tagged: &Flags, shot: &ShotSettings) -> Result<Flags> {
        let mut in_order = BTreeMap::<&str, VecDeque<&FileRecord>>::new();
        let input_flags = tagged.values().map(|(flag, _)| flag).filter(|flag| INPUT_KEYS.contains(flag));
        for (flag, record) in input_flags.zip(&shot.files_in_order) {
            in_order.entry(flag).or_default().push_back(record);
        }
        self.typed.leaves_of(tagged).try_map(|flag, value| {
            if !INPUT_KEYS.contains(&flag) {
                return Ok(value);
            }
            let (prefix, name) = split_file(flag, &value);
            let records = match in_order.get_mut(flag).and_then(VecDeque::pop_front) {
                Some(record) => vec![record],
                None => shot.files.iter().filter(|record| name == Path::new(&record.name)).collect(),
            };
            Ok(join_file(prefix, &self.input(flag, name, &records)?))
        })
    }

    /// The file itself, wherever it is below the two folders. Failing that, one of its name in the folders themselves.
    fn input(&self, flag: &str, name: &Path, records: &[&FileRecord]) -> Result<PathBuf> {
        if records.len() > 1 {
            let problem = format!("it was made with two files named {name:?}, and its tags do not say which is which");
            return Err(Error::bad_input(problem).remedy(format!("give --{flag}")));
        }
        if let Some(path) = records.first().and_then(|record| record.find(&self.folders, &self.stamps)) {
            return Ok(path);
        }
        let path = self.nearby(name).into_iter().next().ok_or_else(|| not_found(flag, name))?;
        if !records.is_empty() {
            say(format_args!("warning: {} differs from the --{flag} that the video was made with", path.display()));
        }
        Ok(path)
    }

    pub fn weights(&self, flags: &Flags) -> Result<Flags> {
        let saved_model = self.config.value("model-path").map(PathBuf::from);
        let model = flags.value("model-path").map(Path::new).map(|name| {
            self.weight("model-path", name, None).or(saved_model).ok_or_else(|| not_found("model-path", name))
        });
        let model = model.transpose()?.or(self.typed.value("model-path").map(Into::into));
        flags.clone().try_map(|flag, value| {
            let find = |name: &Path| self.weight(flag, name, model.as_deref()).ok_or_else(|| not_found(flag, name));
            Ok(match (flag, value.to_str().unwrap_or_default()) {
                ("model-path", _) => model.clone().unwrap_or_default().into(),
                ("decoder", "full" | "light") => value,
                ("lora", text) => {
                    let (name, rest) = split_lora_text(text);
                    [find(Path::new(name))?.as_os_str(), OsStr::new(rest)].join(OsStr::new(""))
                }
                (_, name) if flag == "decoder" || PART_KEYS.contains(&flag) => find(Path::new(name))?.into(),
                _ => value,
            })
        })
    }

    /// On the Hub, nearby, among the saved defaults, in the model's folder, or below the two folders. One that has the
    /// video's own weights comes before any that only has their name.
    fn weight(&self, flag: &str, name: &Path, model: Option<&Path>) -> Option<PathBuf> {
        if is_on_hub(name) {
            return Some(name.into());
        }
        let own_name = Path::new(name.file_name()?);
        let saved = self.config.values().filter(|saved| saved.0 == flag).map(|(_, value)| without_strength(value));
        let mut usual = self.nearby(name);
        usual.extend(saved.filter(|path| path.ends_with(own_name)));
        if let Some(model) = model {
            usual.extend(Some(model.join(own_name)).filter(|path| path.exists()));
            usual.extend(files_named(model, own_name));
        }
        let below = || paths_named(own_name.as_os_str(), &self.folders);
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

fn without_strength(value: &OsStr) -> PathBuf {
    value.to_str().map_or(value, |text| OsStr::new(split_lora_text(text).0)).into()
}

fn not_found(flag: &str, name: &Path) -> Error {
    let name = name.to_string_lossy();
    let problem = format!(
        "it was made with --{flag} {}, which is neither in its folder nor in this one, nor below them",
        name.escape_debug()
    );
    Error::bad_input(problem).remedy(format!("put that there, or give --{flag}"))
}
