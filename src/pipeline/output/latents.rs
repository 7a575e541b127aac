//! Latents in a file: what `--save-latents` writes, and what a run leaves after each pass to be resumed from.

use super::pending::PendingFile;
use super::preamble::preamble;
use crate::error::{Error, Result};
use crate::pipeline::inputs::LatentLayout;
use crate::runtime::inputs::Inputs;
use crate::weights::Header;
use h3run_plan::{
    AUDIO_CHANNELS, CHUNK_FRAMES, CHUNK_LATENTS, Input, LATENT_PIXELS, Model, Numerics, Request, SamplerState,
    Schedule, TAIL_FRAMES, TAIL_LATENTS,
};
use ring::digest::{Context, SHA256};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

const FORMAT: &str = "h3run-latents";
/// Version 2 adds the sampler's history. A file without one is written as version 1, which every release can read.
const FORMAT_VERSIONS: [&str; 2] = ["1", "2"];
const TENSORS: [&str; 2] = [SamplerState::LATENTS[0].name(), SamplerState::LATENTS[1].name()];
const CHANNELS_MAX: u32 = 256;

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
}

impl About {
    /// Makes the tags describe the decoder that is used now, which need not be the one that sampling was given.
    pub fn set_decoder_tags(&mut self, tags: Vec<String>) {
        let mut settings: Map<String, Value> = serde_json::from_str(&self.settings).unwrap_or_default();
        let mut lossy: Vec<String> =
            settings.remove("lossy").and_then(|all| serde_json::from_value(all).ok()).unwrap_or_default();
        if !lossy.iter().filter(|tag| Numerics::is_decoder_tag(tag)).eq(&tags) {
            lossy.retain(|tag| !Numerics::is_decoder_tag(tag));
            lossy.extend(tags);
            settings.extend((!lossy.is_empty()).then(|| ("lossy".into(), lossy.into())));
            // A dump brings no settings, and so no version either.
            settings.entry("version").or_insert(1.into());
            self.settings = Value::Object(settings).to_string();
        }
    }
}

#[derive(Clone)]
pub struct Latents {
    pub about: About,
    layout: LatentLayout,
    /// The number of latents in one stereo channel, and the width of each.
    audio_size: [usize; 2],
    /// The video's and the audio's, as the arena has them.
    rows: [Vec<u8>; 2],
    /// What else the sampler needs to go on. Files hold these in the arena's order too.
    history: BTreeMap<SamplerState, Vec<u8>>,
}

impl Latents {
    /// With no rows yet.
    pub fn new(model: &Model, request: &Request, about: About) -> Self {
        Self::of_channels([model.vae.latent_channels, model.audio_vae.latent_channels], request, about)
    }

    fn of_channels([video, audio]: [u32; 2], request: &Request, about: About) -> Self {
        let audio_size = [request.audio_latents(), audio].map(|size| size as usize);
        Self {
            about,
            layout: LatentLayout::new(video, request),
            audio_size,
            rows: Default::default(),
            history: BTreeMap::new(),
        }
    }

    /// In files, channels come first.
    pub fn shapes(&self) -> [Vec<u32>; 2] {
        let [length, channels] = self.audio_size.map(|size| size as u32);
        [self.layout.shape.map(|size| size as u32).into(), vec![AUDIO_CHANNELS, channels, length]]
    }

    fn sizes_bytes(&self) -> [usize; 2] {
        self.shapes().map(|shape| 4 * shape.iter().map(|&size| size as usize).product::<usize>())
    }

    /// Adds the next bytes of one tensor. Returns whether that tensor is now whole.
    pub fn append(&mut self, state: SamplerState, bytes: &[u8]) -> bool {
        let size_bytes = self.sizes_bytes()[state.modality() as usize];
        let rows = match state {
            SamplerState::Latents(modality) => &mut self.rows[modality as usize],
            _ => self.history.entry(state).or_default(),
        };
        // The tensor of the pass before stays until this pass's begins to arrive.
        if rows.len() == size_bytes {
            rows.clear();
        }
        rows.reserve_exact(size_bytes - rows.len());
        rows.extend_from_slice(bytes);
        rows.len() == size_bytes
    }

    pub fn take_tensors_of(&mut self, other: Self) {
        (self.rows, self.history) = (other.rows, other.history);
    }

    /// For each element in the order of files, its index in the rows.
    fn row_indices(&self) -> [Box<dyn Iterator<Item = usize>>; 2] {
        let [length, width] = self.audio_size;
        let planes = 0..AUDIO_CHANNELS as usize * width;
        let audio = planes
            .flat_map(move |plane| (0..length).map(move |t| (plane / width * length + t) * width + plane % width));
        [Box::new(self.layout.row_indices()), Box::new(audio)]
    }

    /// Both tensors, one after the other, in the order of files.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.sizes_bytes().iter().sum());
        for (rows, indices) in self.rows.iter().zip(self.row_indices()) {
            indices.for_each(|index| bytes.extend(rows.as_chunks::<4>().0[index]));
        }
        bytes
    }

    /// What a program starts from in place of noise. It is empty if there are no rows yet.
    pub fn to_inputs(&self) -> Inputs {
        let all = SamplerState::LATENTS.into_iter().zip(self.rows.clone()).chain(self.history.clone());
        all.filter(|(_, rows)| !rows.is_empty()).map(|(state, rows)| (Input::State(state), rows)).collect()
    }

    pub fn write(&self, file: PendingFile) -> Result {
        let (latents, [video, audio]) = (self.to_bytes(), self.shapes());
        let is_unfinished = self.about.passes_done < self.about.passes;
        let history = Vec::from_iter(self.history.iter().filter(|_| is_unfinished));
        let data = Vec::from_iter([&latents].into_iter().chain(history.iter().map(|(_, rows)| *rows)));
        let lengths = self.sizes_bytes().map(|bytes| [bytes as u32 / 4]);
        let mut tensors = vec![(TENSORS[0], Dtype::F32, &video[..]), (TENSORS[1], Dtype::F32, &audio)];
        tensors.extend(
            history.iter().map(|(state, _)| (state.name(), Dtype::F32, &lengths[state.modality() as usize][..])),
        );

        let about = serde_json::to_string(&self.about).map_err(|error| Error::failed(error.to_string()))?;
        let (version, sha256) = (FORMAT_VERSIONS[usize::from(!history.is_empty())], checksum(&about, data.clone()));
        let (preamble, _) =
            preamble(json!({ "format": FORMAT, "version": version, "sha256": sha256, "about": about }), &tensors);
        file.attempt(|mut file| [&preamble].iter().chain(&data).try_for_each(|bytes| file.write_all(bytes)))?;
        file.commit().map(drop)
    }

    /// Also returns a request of the size that they decode to. A dump has the same two tensors, and can be read too.
    pub fn read(path: &Path) -> Result<(Self, Request)> {
        let remedy = "sample it again with --save-latents";
        let (header, refuse) =
            (Header::read_or(path, remedy)?, |problem: &str| Error::bad_file(path, problem).remedy(remedy));
        let is_own = header.metadata("format") == Some(FORMAT);
        if is_own && !FORMAT_VERSIONS.map(Some).contains(&header.metadata("version")) {
            return Err(Error::bad_file(
                path,
                format!("this h3run reads latents of version {}", FORMAT_VERSIONS.join(" or ")),
            )
            .remedy("upgrade it"));
        }
        let shapes = TENSORS.map(|name| match header.find(name) {
            Some((info, _)) if info.dtype == Dtype::F32 => {
                info.shape.iter().map(|&size| size.try_into().unwrap_or(0)).collect()
            }
            _ => Vec::new(),
        });
        let not_latents = || refuse("it has no F32 `latents` and `audio_latents` in the shapes of one clip");
        let (channels, request) = clip_of(&shapes).ok_or_else(not_latents)?;
        let mut latents = Self::of_channels(channels, &request, About::default());
        if latents.shapes() != shapes {
            return Err(not_latents());
        }

        let data = [header.large_bytes(TENSORS[0])?, header.large_bytes(TENSORS[1])?];
        if is_own {
            for state in SamplerState::HISTORY.into_iter().filter(|state| header.find(state.name()).is_some()) {
                let (bytes, size_bytes) =
                    (header.large_bytes(state.name())?, latents.sizes_bytes()[state.modality() as usize]);
                latents.history.extend((bytes.len() == size_bytes).then_some((state, bytes)));
            }
            let about = header.metadata("about").unwrap_or_default();
            let is_whole =
                header.metadata("sha256") == Some(&checksum(about, data.iter().chain(latents.history.values())));
            latents.about = serde_json::from_str(about)
                .ok()
                .filter(|_| is_whole)
                .ok_or_else(|| refuse("it does not match its checksum"))?;
        }
        if !data.iter().flat_map(|data| data.as_chunks().0).all(|&value| f32::from_le_bytes(value).is_finite()) {
            return Err(refuse("its latents are not finite"));
        }
        let indices = latents.row_indices();
        for ((rows, data), indices) in latents.rows.iter_mut().zip(data).zip(indices) {
            rows.resize(data.len(), 0);
            indices.zip(data.as_chunks::<4>().0).for_each(|(index, value)| rows.as_chunks_mut().0[index] = *value);
        }
        Ok((latents, request))
    }
}

/// The channels of the video and of the audio, and a request of that size, if it is within the limits.
fn clip_of([video, audio]: &[Vec<u32>; 2]) -> Option<([u32; 2], Request)> {
    let (&[video_channels, latent_frames, height, width], &[_, audio_channels, _]) = (&video[..], &audio[..]) else {
        return None;
    };
    let request = Request {
        width: width.checked_mul(LATENT_PIXELS)?,
        height: height.checked_mul(LATENT_PIXELS)?,
        frames: (latent_frames.checked_sub(TAIL_LATENTS)? / CHUNK_LATENTS)
            .checked_mul(CHUNK_FRAMES)?
            .checked_add(TAIL_FRAMES)?,
        tokens: 1,
        schedule: Schedule::even(1, [1.0; 2]).ok()?,
        conditions: Default::default(),
    };
    let channels = [video_channels, audio_channels];
    (request.check().is_ok() && channels.iter().all(|count| (1..=CHANNELS_MAX).contains(count)))
        .then_some((channels, request))
}

fn checksum<'a>(about: &str, data: impl IntoIterator<Item = &'a Vec<u8>>) -> String {
    let mut context = Context::new(&SHA256);
    context.update(about.as_bytes());
    data.into_iter().for_each(|data| context.update(data));
    hex::encode(context.finish())
}
