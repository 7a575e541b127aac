//! Latents in a file: what `--save-latents` writes, and what a run leaves after each pass to be resumed from.
//!
//! A film's may be larger than the memory, so they are checked, read and written in parts.

use super::about::About;
use super::preamble::preamble;
use super::shape::LatentShape;
use crate::error::{Error, Result};
use crate::runtime::reader::{Conversion, FileIdentity};
use crate::store::files::PendingFile;
use crate::weights::{Header, dtype_of};
use h3run_plan::{DType, Modality, SamplerState};
use ring::digest::{Context, SHA256};
use safetensors::Dtype;
use serde_json::json;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const FORMAT: &str = "h3run-latents";
/// The version that is written. Version 2 adds the sampler's history.
const FORMAT_VERSION: &str = "2";
const READABLE_VERSIONS: [&str; 2] = ["1", FORMAT_VERSION];
const BLOCK_ELEMENTS: usize = 1 << 20;
const REMEDY: &str = "sample it again with --save-latents";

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

/// The dimensions of a tensor of floats, with its type and its offset in the file.
fn floats_in(header: &Header, state: SamplerState) -> Option<(&[usize], (DType, u64))> {
    let (info, offset_bytes) = header.find(state.name())?;
    let dtype = dtype_of(info.dtype).filter(|dtype| matches!(dtype, DType::F32 | DType::F16 | DType::Bf16))?;
    Some((&info.shape[..], (dtype, offset_bytes)))
}

fn shape_in(header: &Header) -> Option<LatentShape> {
    // PyTorch code often leaves a batch of one in front.
    let dims = SamplerState::LATENTS.map(|state| {
        let dims = floats_in(header, state).map_or(&[][..], |(dims, _)| dims.strip_prefix(&[1]).unwrap_or(dims));
        dims.iter().map(|&size| size.try_into().unwrap_or(0)).collect()
    });
    LatentShape::of_dims(&dims)
}

impl LatentFile {
    /// Checks all of a file. Any safetensors file with `latents` and `audio_latents` will do, such as a dump.
    pub fn open(path: &Path) -> Result<Self> {
        let header = Header::read_or(path, REMEDY)?;
        let refuse = |problem: &str| Error::bad_file(path, problem).remedy(REMEDY);
        let is_own = header.metadata("format") == Some(FORMAT);
        if is_own && !READABLE_VERSIONS.map(Some).contains(&header.metadata("version")) {
            let problem = format!("this h3run reads latents of version {}", READABLE_VERSIONS.join(" or "));
            return Err(Error::bad_file(path, problem).remedy("upgrade it"));
        }
        let shape = shape_in(&header).ok_or_else(|| {
            refuse(
                "it has no `latents` and `audio_latents` in the shapes of one clip, which are floats of \
                 [24, 5n + 2, height / 16, width / 16] and [2, 32, 40 for each second]",
            )
        })?;
        let history: &[SamplerState] = if is_own { &SamplerState::HISTORY } else { &[] };
        let tensors = BTreeMap::from_iter(SamplerState::LATENTS.iter().chain(history).filter_map(|&state| {
            let (dims, place) = floats_in(&header, state)?;
            (dims.iter().product::<usize>() == shape.elements(state.modality())).then_some((state, place))
        }));
        let identity = header.identity.clone();
        let (about, values_sha256) = (About::default(), String::new());
        let unchecked = Self { path: path.into(), about, shape, values_sha256, identity, tensors };

        let about_json = header.metadata("about").unwrap_or_default();
        let (checksum, values_sha256, is_finite) = unchecked.scan(about_json)?;
        let about = if is_own {
            match serde_json::from_str(about_json) {
                Ok(about) if header.metadata("sha256") == Some(&checksum) => about,
                _ => return Err(refuse("it does not match its checksum")),
            }
        } else {
            let soundtrack = header.metadata("soundtrack").and_then(|json| serde_json::from_str(json).ok());
            About { soundtrack, ..About::default() }
        };
        if is_finite {
            Ok(Self { about, values_sha256, ..unchecked })
        } else {
            Err(refuse("its latents are not finite"))
        }
    }

    /// Reads only the header of a file, and so checks none of its values.
    pub fn shape_of(path: &Path) -> Option<LatentShape> {
        shape_in(&Header::read(path).ok()?)
    }

    /// Reads every value. Returns the file's checksum, a hash of the values alone, and whether all were finite.
    fn scan(&self, about: &str) -> Result<(String, String, bool)> {
        let (mut checksum, mut values, mut is_finite) = (Context::new(&SHA256), Context::new(&SHA256), true);
        checksum.update(about.as_bytes());
        values.update(bytemuck::cast_slice(&self.shape.dims().concat()));
        let file = self.reopen()?;
        for &state in self.tensors.keys() {
            let count = self.shape.elements(state.modality());
            for start in (0..count).step_by(BLOCK_ELEMENTS) {
                let block = self.elements(&file, state, start..count.min(start + BLOCK_ELEMENTS))?;
                is_finite &= block.iter().all(|value| value.is_finite());
                checksum.update(bytemuck::cast_slice(&block));
                values.update(bytemuck::cast_slice(&block));
            }
        }
        Ok((hex::encode(checksum.finish()), hex::encode(values.finish()), is_finite))
    }

    /// Reads a range of latents in time from each of `planes`, which [`LatentShape::planes`] describes.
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
        File::open(&self.path).map_err(|error| Error::unreadable(&self.path, error))
    }

    fn elements(&self, file: &File, state: SamplerState, range: Range<usize>) -> Result<Vec<f32>> {
        let (from, offset_bytes) = self.tensors[&state];
        let mut bytes = vec![0; range.len() * from.bytes() as usize];
        let read = file.read_exact_at(&mut bytes, offset_bytes + from.bytes_of(range.start as u64));
        self.identity.check()?;
        read.map_err(|error| Error::unreadable(&self.path, error))?;
        Ok(bytemuck::pod_collect_to_vec(&Conversion { from, to: DType::F32 }.to_vec(&bytes)))
    }

    /// Writes a file. `data` gives the video's latents and the audio's in file order, and then those of `history`.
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
        let sha256 = hex::encode(checksum.finish());
        let (preamble, _) = preamble(
            json!({ "format": FORMAT, "version": FORMAT_VERSION, "sha256": sha256, "about": about }),
            &Vec::from_iter(tensors.map(|(state, dims)| (state.name(), Dtype::F32, dims))),
        );
        let mut append = |bytes: &[u8]| file.attempt(|mut file| file.write_all(bytes));
        append(&preamble)?;
        data(&mut append)?;
        file.commit().map(drop)
    }
}
