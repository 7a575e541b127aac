//! Latents in a file: what `--save-latents` writes, and what a run leaves after each pass to be resumed from.

use super::pending::PendingFile;
use super::preamble::preamble;
use crate::error::{Error, Result};
use crate::pipeline::inputs::LatentLayout;
use crate::runtime::inputs::Inputs;
use crate::weights::Header;
use h3run_plan::{
    AUDIO_CHANNELS, CHUNK_FRAMES, CHUNK_LATENTS, Input, LATENT_PIXELS, Model, Request, SamplerState, Schedule,
    TAIL_FRAMES, TAIL_LATENTS,
};
use ring::digest::{Context, SHA256};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::io::Write;
use std::path::{Path, PathBuf};

const FORMAT: &str = "h3run-latents";
const FORMAT_VERSION: &str = "1";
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

#[derive(Clone)]
pub struct Latents {
    pub about: About,
    layout: LatentLayout,
    /// The number of latents in one stereo channel, and the width of each.
    audio_size: [usize; 2],
    /// The video's and the audio's, as the arena has them.
    pub rows: [Vec<u8>; 2],
}

impl Latents {
    /// With no rows yet.
    pub fn new(model: &Model, request: &Request, about: About) -> Self {
        Self::of_channels([model.vae.latent_channels, model.audio_vae.latent_channels], request, about)
    }

    fn of_channels([video, audio]: [u32; 2], request: &Request, about: About) -> Self {
        let audio_size = [request.audio_latents(), audio].map(|size| size as usize);
        Self { about, layout: LatentLayout::new(video, request), audio_size, rows: Default::default() }
    }

    /// In files, channels come first.
    pub fn shapes(&self) -> [Vec<u32>; 2] {
        let [length, channels] = self.audio_size.map(|size| size as u32);
        [self.layout.shape.map(|size| size as u32).into(), vec![AUDIO_CHANNELS, channels, length]]
    }

    pub fn sizes_bytes(&self) -> [usize; 2] {
        self.shapes().map(|shape| 4 * shape.iter().map(|&size| size as usize).product::<usize>())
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
        let inputs = SamplerState::LATENTS.map(Input::State).into_iter().zip(self.rows.clone());
        inputs.filter(|(_, rows)| !rows.is_empty()).collect()
    }

    pub fn write(&self, file: PendingFile) -> Result {
        let (data, [video, audio]) = (self.to_bytes(), self.shapes());
        let about = serde_json::to_string(&self.about).map_err(|error| Error::failed(error.to_string()))?;
        let metadata =
            json!({ "format": FORMAT, "version": FORMAT_VERSION, "sha256": checksum(&about, [&data]), "about": about });
        let (preamble, _) = preamble(metadata, [(TENSORS[0], Dtype::F32, &video), (TENSORS[1], Dtype::F32, &audio)]);
        file.attempt(|mut file| file.write_all(&preamble).and_then(|()| file.write_all(&data)))?;
        file.commit().map(drop)
    }

    /// Also returns a request of the size that they decode to. A dump has the same two tensors, and can be read too.
    pub fn read(path: &Path) -> Result<(Self, Request)> {
        let remedy = "sample it again with --save-latents";
        let (header, refuse) =
            (Header::read_or(path, remedy)?, |problem: &str| Error::bad_file(path, problem).remedy(remedy));
        let is_own = header.metadata("format") == Some(FORMAT);
        if is_own && header.metadata("version") != Some(FORMAT_VERSION) {
            return Err(Error::bad_file(path, format!("this h3run reads latents of version {FORMAT_VERSION}"))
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
            let about = header.metadata("about").unwrap_or_default();
            let is_whole = header.metadata("sha256") == Some(&checksum(about, &data));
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
