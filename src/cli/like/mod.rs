//! `--like VIDEO.mp4`: the flags that made a video, from its tags.
//!
//! The tags may come from anyone. They can give only flags that describe a video, and only the last name of a file.

mod first_release;

use super::flags::Flags;
use super::keys::{INPUT_KEYS, LOSSY_KEYS, PART_KEYS, SHOT_KEYS, WEIGHT_KEYS};
use super::options::split_lora_text;
use super::record::{is_on_hub, join_file, split_file};
use super::terminal::say;
use crate::error::{Error, Result};
use crate::media::mp4::Tags;
use crate::pipeline::{FileRecord, Stamps, WeightRecords};
use crate::weights::files_named;
use serde::Deserialize;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

const FORMAT_VERSION: u32 = 1;

#[derive(Deserialize)]
struct Settings {
    version: u32,
    #[serde(default)]
    device: String,
    #[serde(default)]
    run_flags: Vec<String>,
    #[serde(default)]
    weights: WeightRecords,
    #[serde(flatten)]
    first_shot: ShotSettings,
    /// Only a film has these.
    #[serde(default)]
    shots: Vec<ShotSettings>,
    /// A sound that `h3run decode` was given, and that the picture was not made to fit.
    decoded_with_soundtrack: Option<FileRecord>,
}

#[derive(Deserialize)]
struct ShotSettings {
    /// The first release wrote none.
    flags: Option<Vec<String>>,
    #[serde(default)]
    files: Vec<FileRecord>,
}

/// What the tags give, apart from all that the typed flags hide. Every file in it has been found.
#[derive(Default)]
pub struct Like {
    pub flags: Flags,
    /// For a film, each shot's flags.
    pub shots: Vec<Flags>,
    pub weights: WeightRecords,
    /// The kind of device that made it.
    pub device: String,
}

impl Like {
    /// `config` only helps to find the weights.
    pub fn read(video: &Path, typed: &Flags, config: &Flags) -> Result<Self> {
        let Tags { prompt, settings_json, .. } = Tags::read(video)?;
        let unreadable = |problem: &str| {
            Error::bad_file(video, problem).remedy("give an MP4 that h3run made, without --no-metadata")
        };
        let settings: Settings =
            serde_json::from_str(&settings_json).map_err(|_| unreadable("its tags hold no settings"))?;
        if settings.version != FORMAT_VERSION {
            return Err(Error::bad_file(video, "a later h3run made it").remedy("upgrade this one"));
        }
        let (run_flags, first_flags) = match &settings.first_shot.flags {
            Some(flags) => (settings.run_flags.clone(), flags.clone()),
            None => {
                first_release::flags(&settings_json, typed).ok_or_else(|| unreadable("its tags hold no request"))?
            }
        };
        if let Some(sound) = &settings.decoded_with_soundtrack {
            say(format_args!(
                "warning: {} got the sound of {} only when it was decoded, so this video will not have it; \
                 add --save-latents, and then use `h3run decode --soundtrack`",
                video.display(),
                sound.name.escape_debug()
            ));
        }
        let finder = Finder { folder: video.parent().unwrap_or(video), typed, config, stamps: Stamps::default() };
        let run_keys = [WEIGHT_KEYS, LOSSY_KEYS, &["quality"]].concat();
        let mut flags = finder.weights(&typed.leaves_of(&Flags::from_words(&run_flags, &run_keys)?))?;
        let shot_keys = Vec::from_iter(SHOT_KEYS.iter().copied().filter(|key| *key != "prompt-file").chain(["cut"]));
        let shot =
            |words: &[String], files| finder.inputs(&typed.leaves_of(&Flags::from_words(words, &shot_keys)?), files);
        let shots = settings.shots.iter().filter(|_| !typed.has("batch") && !typed.has("film"));
        let shots =
            shots.map(|own| shot(own.flags.as_deref().unwrap_or_default(), &own.files)).collect::<Result<_>>()?;
        if settings.shots.is_empty() {
            let described = Vec::from_iter(Some(format!("--prompt={prompt}")).filter(|_| !prompt.is_empty()));
            flags = flags.and(shot(&first_flags, &settings.first_shot.files)?.over(&shot(&described, &[])?));
        }
        let weights = settings.weights.into_iter().filter(|(flag, _)| !typed.has(flag)).collect();
        Ok(Self { flags, shots, weights, device: settings.device })
    }
}

struct Finder<'a> {
    /// The video's.
    folder: &'a Path,
    typed: &'a Flags,
    config: &'a Flags,
    stamps: Stamps,
}

impl Finder<'_> {
    /// Beside the video, and then in the working folder.
    fn nearby(&self, name: &Path) -> Vec<PathBuf> {
        let paths = name.file_name().into_iter().flat_map(|name| [self.folder.join(name), name.into()]);
        paths.filter(|path| path.exists()).collect()
    }

    fn inputs(&self, flags: &Flags, records: &[FileRecord]) -> Result<Flags> {
        flags.clone().try_map(|flag, value| {
            if !INPUT_KEYS.contains(&flag) {
                return Ok(value);
            }
            let (prefix, name) = split_file(flag, &value);
            let (found, own) = (self.nearby(name), || records.iter().filter(|record| name == Path::new(&record.name)));
            // Two inputs of one name cannot both be the file that is found.
            let is_same = |path: &&PathBuf| {
                path.is_file() && self.stamps.record(path).is_ok_and(|found| own().all(|record| record.matches(&found)))
            };
            let path = found.iter().find(is_same).or_else(|| {
                found.first().inspect(|path| {
                    say(format_args!(
                        "warning: {} differs from the --{flag} that the video was made with",
                        path.display()
                    ))
                })
            });
            path.map(|path| join_file(prefix, path)).ok_or_else(|| not_found(flag, name))
        })
    }

    fn weights(&self, flags: &Flags) -> Result<Flags> {
        let saved_model = self.config.value("model-path").map(PathBuf::from);
        let model = flags.value("model-path").map(Path::new).map(|name| {
            self.anywhere("model-path", name, None).or(saved_model).ok_or_else(|| not_found("model-path", name))
        });
        let model = model.transpose()?.or(self.typed.value("model-path").map(Into::into));
        flags.clone().try_map(|flag, value| {
            let find = |name: &Path| self.anywhere(flag, name, model.as_deref()).ok_or_else(|| not_found(flag, name));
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

    /// On the Hub, nearby, among the saved defaults, or in the model's folder.
    fn anywhere(&self, flag: &str, name: &Path, model: Option<&Path>) -> Option<PathBuf> {
        if is_on_hub(name) {
            return Some(name.into());
        }
        let own_name = Path::new(name.file_name()?);
        let saved = self.config.values().filter(|saved| saved.0 == flag).map(|(_, value)| without_strength(value));
        let found = self.nearby(name).into_iter().chain(saved.filter(|path| path.ends_with(own_name))).next();
        found.or_else(|| {
            let within = model?.join(own_name);
            if within.exists() { Some(within) } else { files_named(model?, own_name).into_iter().next() }
        })
    }
}

fn without_strength(value: &OsStr) -> PathBuf {
    value.to_str().map_or(value, |text| OsStr::new(split_lora_text(text).0)).into()
}

fn not_found(flag: &str, name: &Path) -> Error {
    let problem =
        format!("it was made with --{flag} {}, which is neither beside it nor in this folder", name.display());
    Error::bad_input(problem).remedy(format!("put that there, or give --{flag}"))
}
