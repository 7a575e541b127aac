//! The metadata of a file of latents.

use crate::store::fingerprint::FileRecord;
use crate::weights::Header;
use h3run_plan::Numerics;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Where latents come from.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct About {
    /// A hash of all that they depend on.
    pub fingerprint: String,
    pub passes_done: u32,
    pub passes: u32,
    /// The prompt and the settings become the MP4's tags.
    pub prompt: String,
    pub settings: String,
    /// `--model-path`, `--vae` and `--audio-vae`, where they were given.
    pub decoders: [Option<PathBuf>; 3],
    /// The bytes of `decoders`, if one of those paths is not UTF-8, which JSON cannot hold as text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decoder_bytes: Option<[Option<Vec<u8>>; 3]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soundtrack: Option<SavedSoundtrack>,
    /// Whether sampling was given `--no-metadata`, which then holds for decoding too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_metadata: bool,
}

/// The `--soundtrack` that latents were made to fit. They hold only the model's version of it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SavedSoundtrack {
    pub file: FileRecord,
    /// Where it was. A dump leaves this out, and so do latents if it is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<PathBuf>,
    /// How far into it the latents begin.
    pub first_frame: u32,
}

/// A shot of the video that another edits or continues, as the settings `source_shots` and `earlier_shots` list them.
#[derive(Clone, Deserialize, Serialize)]
pub struct SourceShot {
    /// The frame after its last.
    pub end_frame: u32,
    pub is_cut: bool,
    pub prompt: String,
    /// Whether the references among the video's flags are for this shot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_references: bool,
}

impl About {
    /// Reads only the header of a file. Returns `None` unless it holds latents that h3run saved.
    pub fn of_file(path: &Path) -> Option<Self> {
        serde_json::from_str(Header::read(path).ok()?.metadata("about")?).ok()
    }

    /// Whether both describe the latents of one take. A film's fingerprint covers only its last scene.
    pub fn is_like(&self, other: &Self) -> bool {
        let [own_settings, other_settings] = [self, other].map(|about| {
            let mut settings = about.parsed_settings();
            settings.remove("first_frame");
            settings
        });
        self.fingerprint == other.fingerprint && own_settings == other_settings
    }

    /// The metadata of the latents for these `frames` of a video that has `video_frames`.
    pub fn of_part(&self, frames: &Range<u32>, video_frames: u32) -> Self {
        let mut part = self.clone();
        if let Some(soundtrack) = &mut part.soundtrack {
            soundtrack.first_frame += frames.start;
        }
        if frames.start > 0 || frames.end < video_frames {
            let mut settings = self.parsed_settings();
            settings.insert("first_frame".into(), frames.start.into());
            part.set_settings(settings);
        }
        part
    }

    pub fn decoders(&self) -> [Option<PathBuf>; 3] {
        let of_bytes = |index: usize| Some(OsStr::from_bytes(self.decoder_bytes.as_ref()?[index].as_ref()?).into());
        std::array::from_fn(|index| self.decoders[index].clone().or_else(|| of_bytes(index)))
    }

    pub fn set_decoders(&mut self, paths: &[Option<PathBuf>; 3]) {
        self.decoders = paths.clone().map(|path| path.filter(|path| path.to_str().is_some()));
        let bytes = paths.each_ref().map(|path| Some(path.as_ref()?.as_os_str().as_bytes().into()));
        self.decoder_bytes = (self.decoders != *paths).then_some(bytes);
    }

    /// Makes the tags describe the decoder that is used now, which need not be the one that sampling was given.
    pub fn set_decoder_tags(&mut self, tags: Vec<String>, decoder_flag: String) {
        let mut settings = self.parsed_settings();
        let mut lossy: Vec<String> =
            settings.remove("lossy").and_then(|all| serde_json::from_value(all).ok()).unwrap_or_default();
        if !lossy.iter().filter(|tag| Numerics::is_decoder_tag(tag)).eq(&tags) {
            lossy.retain(|tag| !Numerics::is_decoder_tag(tag));
            if let Some(Value::Array(flags)) = settings.get_mut("run_flags") {
                flags.retain(|flag| !flag.as_str().is_some_and(|flag| flag.starts_with("--decoder")));
                let matmuls = if tags.iter().any(|tag| tag.starts_with("int8")) { "int8" } else { "auto" };
                flags.extend([decoder_flag, format!("--decoder-linear={matmuls}")].map(Value::from));
            }
            if let Some(Value::Object(weights)) = settings.get_mut("weights") {
                weights.retain(|flag, _| !matches!(flag.as_str(), "vae" | "decoder"));
            }
            lossy.extend(tags);
            if !lossy.is_empty() {
                settings.insert("lossy".into(), lossy.into());
            }
            self.set_settings(settings);
        }
    }

    pub fn parsed_settings(&self) -> Map<String, Value> {
        serde_json::from_str(&self.settings).unwrap_or_default()
    }

    pub fn set_settings(&mut self, mut settings: Map<String, Value>) {
        // A dump brings no settings, and so no version either.
        settings.entry("version").or_insert(1.into());
        self.settings = Value::Object(settings).to_string();
    }
}
