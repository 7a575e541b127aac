//! Latents in a file: what `--save-latents` writes, and what a run leaves after each pass to be resumed from.
//!
//! A film's may be larger than the memory, so they are checked, read and written in parts.

use super::latent_shape::LatentShape;
use super::pending::PendingFile;
use super::preamble::preamble;
use crate::error::{Error, Result};
use crate::pipeline::resume::FileRecord;
use crate::runtime::reader::{Conversion, FileIdentity};
use crate::weights::{Header, dtype_of};
use h3run_plan::{DType, Modality, Numerics, SamplerState};
use ring::digest::{Context, SHA256};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const FORMAT: &str = "h3run-latents";
/// Version 2 adds the sampler's history. A file without one is written as version 1, which every release can read.
const FORMAT_VERSIONS: [&str; 2] = ["1", "2"];
const BLOCK_ELEMENTS: usize = 1 << 20;
const REMEDY: &str = "sample it again with --save-latents";

/// Where latents come from.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct About {
    /// A hash of all that they depend on.
    pub fingerprint: String,
    pub passes_done: u32,
    pub passes: u32,
    /// These two become the MP4's tags.
    pub prompt: String,
    pub settings: String,
    /// `--model-path`, `--vae` and `--audio-vae`, where they were given.
    pub decoders: [Option<PathBuf>; 3],
    /// The bytes of any of those that is not UTF-8, which JSON cannot hold as text.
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

/// Whether a file of latents names the checkpoint that sampled it. Only its header is read.
pub fn remembers_model(path: &Path) -> bool {
    About::of_file(path).is_some_and(|about| about.decoders()[0].is_some())
}

impl About {
    /// `None` unless the file holds latents that h3run saved. Only its header is read.
    pub fn of_file(path: &Path) -> Option<Self> {
        serde_json::from_str(Header::read(path).ok()?.metadata("about")?).ok()
    }

    /// Whether both describe the latents of one take. A film's fingerprint covers only its last scene.
    pub fn is_like(&self, other: &Self) -> bool {
        (&self.fingerprint, &self.settings) == (&other.fingerprint, &other.settings)
    }

    /// For the latents of a part of the video, which begins at this frame.
    pub fn starting_at(&self, frame: u32) -> Self {
        let moved = |whole: SavedSoundtrack| SavedSoundtrack { first_frame: whole.first_frame + frame, ..whole };
        Self { soundtrack: self.soundtrack.clone().map(moved), ..self.clone() }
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
    pub fn set_decoder_tags(&mut self, tags: Vec<String>) {
        let mut settings = self.parsed_settings();
        let mut lossy: Vec<String> =
            settings.remove("lossy").and_then(|all| serde_json::from_value(all).ok()).unwrap_or_default();
        if !lossy.iter().filter(|tag| Numerics::is_decoder_tag(tag)).eq(&tags) {
            lossy.retain(|tag| !Numerics::is_decoder_tag(tag));
            if let Some(Value::Array(flags)) = settings.get_mut("run_flags") {
                flags.retain(|flag| !flag.as_str().is_some_and(|flag| flag.starts_with("--decoder")));
                flags.extend(decoder_flags(&tags).map(Value::from));
            }
            if let Some(Value::Object(weights)) = settings.get_mut("weights") {
                weights.retain(|flag, _| !matches!(flag.as_str(), "vae" | "decoder"));
            }
            lossy.extend(tags);
            settings.extend((!lossy.is_empty()).then(|| ("lossy".into(), lossy.into())));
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

/// A file that has been checked whole. It is not kept open, since a film may have a thousand.
pub struct LatentFile {
    pub path: PathBuf,
    pub about: About,
    pub shape: LatentShape,
    pub values_sha256: String,
    identity: FileIdentity,
    /// The latents and then any history, each with its type and its offset in the file.
    tensors: BTreeMap<SamplerState, (DType, u64)>,
}

/// Gives all of a file's data, a part at a time, to the function that it is given. It is called twice.
pub type Data<'a> = &'a dyn Fn(&mut dyn FnMut(&[u8]) -> Result) -> Result;

impl LatentFile {
    /// Any safetensors file with the two tensors will do, such as a dump.
    pub fn open(path: &Path) -> Result<Self> {
        let header = Header::read_or(path, REMEDY)?;
        let refuse = |problem: &str| Error::bad_file(path, problem).remedy(REMEDY);
        let is_own = header.metadata("format") == Some(FORMAT);
        if is_own && !FORMAT_VERSIONS.map(Some).contains(&header.metadata("version")) {
            let problem = format!("this h3run reads latents of version {}", FORMAT_VERSIONS.join(" or "));
            return Err(Error::bad_file(path, problem).remedy("upgrade it"));
        }
        let floats = |state: SamplerState| {
            let (info, offset_bytes) = header.find(state.name())?;
            let dtype = dtype_of(info.dtype).filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::Bf16))?;
            Some((&info.shape[..], (dtype, offset_bytes)))
        };
        // PyTorch code often leaves a batch of one in front.
        let dims = SamplerState::LATENTS.map(|state| {
            let dims = floats(state).map_or(&[][..], |(dims, _)| dims.strip_prefix(&[1]).unwrap_or(dims));
            dims.iter().map(|&size| size.try_into().unwrap_or(0)).collect()
        });
        let shape = LatentShape::of_dims(&dims).ok_or_else(|| {
            refuse(
                "it has no `latents` and `audio_latents` in the shapes of one clip, which are floats of \
                 [24, 5n + 2, height / 16, width / 16] and [2, 32, 40 for each second]",
            )
        })?;
        let states = SamplerState::LATENTS.into_iter().chain(SamplerState::HISTORY.into_iter().filter(|_| is_own));
        let tensors = BTreeMap::from_iter(states.filter_map(|state| {
            let (dims, place) = floats(state)?;
            (dims.iter().product::<usize>() == shape.elements(state.modality())).then_some((state, place))
        }));
        let identity = header.identity.clone();
        let (about, values_sha256) = Default::default();
        let mut file = Self { path: path.into(), about, shape, values_sha256, identity, tensors };

        let about = header.metadata("about").unwrap_or_default();
        let (checksum, is_finite) = file.scan(about)?;
        if is_own {
            let about = serde_json::from_str(about).ok().filter(|_| header.metadata("sha256") == Some(&checksum));
            file.about = about.ok_or_else(|| refuse("it does not match its checksum"))?;
        } else if let Some(soundtrack) = header.metadata("soundtrack") {
            file.about.soundtrack = serde_json::from_str(soundtrack).ok();
        }
        if is_finite { Ok(file) } else { Err(refuse("its latents are not finite")) }
    }

    /// Reads every value. Returns the checksum, and whether all were finite.
    fn scan(&mut self, about: &str) -> Result<(String, bool)> {
        let (mut checksum, mut values, mut is_finite) = (Context::new(&SHA256), Context::new(&SHA256), true);
        checksum.update(about.as_bytes());
        values.update(bytemuck::cast_slice(&self.shape.dims().concat()));
        let file = self.reopen()?;
        for &state in self.tensors.keys() {
            let count = self.shape.elements(state.modality());
            for start in (0..count).step_by(BLOCK_ELEMENTS) {
                let block = self.elements(&file, state, start..count.min(start + BLOCK_ELEMENTS))?;
                is_finite &= block.iter().all(|value| value.is_finite());
                [&mut checksum, &mut values].into_iter().for_each(|hash| hash.update(bytemuck::cast_slice(&block)));
            }
        }
        self.values_sha256 = hex::encode(values.finish());
        Ok((hex::encode(checksum.finish()), is_finite))
    }

    /// Some steps in time of each of `planes`, which [`LatentShape::planes`] describes.
    pub fn read(&self, modality: Modality, planes: Range<u32>, latents: Range<u32>) -> Result<Vec<Vec<f32>>> {
        let (file, step, length) = (self.reopen()?, self.shape.planes(modality).1, self.shape.latents(modality));
        let index = |plane: u32, latent: u32| (plane as usize * length as usize + latent as usize) * step;
        let state = SamplerState::Latents(modality);
        planes
            .map(|plane| self.elements(&file, state, index(plane, latents.start)..index(plane, latents.end)))
            .collect()
    }

    /// What else the sampler needs to go on. Files hold these in the arena's order.
    pub fn history(&self) -> Result<Vec<(SamplerState, Vec<f32>)>> {
        let (file, states) = (self.reopen()?, self.tensors.keys().skip(SamplerState::LATENTS.len()));
        states
            .map(|&state| Ok((state, self.elements(&file, state, 0..self.shape.elements(state.modality()))?)))
            .collect()
    }

    fn reopen(&self) -> Result<File> {
        self.identity.check()?;
        File::open(&self.path).map_err(|error| unreadable(&self.path, error))
    }

    fn elements(&self, file: &File, state: SamplerState, range: Range<usize>) -> Result<Vec<f32>> {
        let (from, offset_bytes) = self.tensors[&state];
        let mut bytes = vec![0; range.len() * from.bytes() as usize];
        let read = file.read_exact_at(&mut bytes, offset_bytes + from.bytes_of(range.start as u64));
        self.identity.check()?;
        read.map_err(|error| unreadable(&self.path, error))?;
        Ok(bytemuck::pod_collect_to_vec(&Conversion { from, to: DType::F32 }.to_vec(&bytes)))
    }

    /// `data` is the video's latents and the audio's, in the order of files, and then each tensor of `history`.
    pub fn write(file: PendingFile, about: &About, shape: LatentShape, history: &[SamplerState], data: Data) -> Result {
        let about = serde_json::to_string(about).map_err(Error::failed)?;
        let mut checksum = Context::new(&SHA256);
        checksum.update(about.as_bytes());
        data(&mut |bytes| {
            checksum.update(bytes);
            Ok(())
        })?;
        let (dims, lengths) = (shape.dims(), Modality::BOTH.map(|modality| [shape.elements(modality) as u32]));
        let latents = SamplerState::LATENTS.iter().map(|state| (state, &dims[state.modality() as usize][..]));
        let tensors = latents.chain(history.iter().map(|state| (state, &lengths[state.modality() as usize][..])));
        let (version, sha256) = (FORMAT_VERSIONS[usize::from(!history.is_empty())], hex::encode(checksum.finish()));
        let (preamble, _) = preamble(
            json!({ "format": FORMAT, "version": version, "sha256": sha256, "about": about }),
            &Vec::from_iter(tensors.map(|(state, dims)| (state.name(), Dtype::F32, dims))),
        );
        let mut append = |bytes: &[u8]| file.attempt(|mut file| file.write_all(bytes));
        append(&preamble).and_then(|()| data(&mut append))?;
        file.commit().map(drop)
    }
}

/// The flags with which `--like` would choose the decoder that these tags describe.
fn decoder_flags(tags: &[String]) -> [&'static str; 2] {
    match tags.first() {
        None => ["--decoder=full", "--decoder-linear=auto"],
        Some(tag) if tag.starts_with("int8") => ["--decoder=full", "--decoder-linear=int8"],
        Some(_) => ["--decoder=light", "--decoder-linear=auto"],
    }
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    Error::bad_file(path, "it cannot be read").caused_by(error).remedy("check the path and permissions")
}
