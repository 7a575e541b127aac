//! From the weights that a program names to ranges of files. Only these need to exist.

use super::{Header, Store, folder_of, single_file_of};
use crate::error::{Error, Result};
use crate::reader::{Conversion, piece_elements_max};
use h3run_plan::{Component, DType, Group, Part};
use safetensors::Dtype;
use serde::Deserialize;
use std::collections::btree_map::{BTreeMap, Entry};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

/// One read.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// An index into [`Weights::files`].
    pub file: usize,
    pub offset_bytes: u64,
    pub bytes: usize,
    pub conversion: Conversion,
    /// Within the group.
    pub target_offset_bytes: u64,
}

impl Piece {
    /// A run of elements in pieces that fit the reader's staging memory. `self` gives where the run starts.
    pub fn split(self, elements: u64) -> impl Iterator<Item = Self> {
        let (Conversion { from, to }, step) = (self.conversion, piece_elements_max(self.conversion));
        (0..elements).step_by(step as usize).map(move |first| Self {
            offset_bytes: self.offset_bytes + first * from.bytes(),
            bytes: (step.min(elements - first) * from.bytes()) as usize,
            target_offset_bytes: self.target_offset_bytes + first * to.bytes(),
            ..self
        })
    }
}

#[derive(Debug)]
pub struct Weights {
    pub files: Vec<PathBuf>,
    /// For each of the program's groups.
    pub groups: Vec<Vec<Piece>>,
}

impl Weights {
    /// Fetches the shards that `groups` need, and checks every tensor's name, shape and type.
    pub fn locate(store: &Store, groups: &[Group], token_ids: &[u32], stop: &AtomicBool) -> Result<Self> {
        let (mut indexes, mut files, mut file_of_part) = (BTreeMap::new(), Vec::new(), Vec::new());
        for group in groups {
            let index = match indexes.entry(group.component) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(Index::read(store, group.component)?),
            };
            for part in &group.parts {
                let file = shard_of(store, index.as_ref(), group.component, &part.name)?;
                file_of_part.push(files.iter().position(|known| *known == file).unwrap_or_else(|| {
                    files.push(file);
                    files.len() - 1
                }));
            }
        }
        store.fetch(&files, stop)?;

        let files: Vec<PathBuf> = files.iter().map(|file| store.path(file)).collect();
        let headers = files.iter().map(|path| Header::read(path)).collect::<Result<Vec<_>>>()?;
        let mut file_of_part = file_of_part.into_iter();
        let groups = groups.iter().map(|group| {
            let mut pieces = Vec::new();
            for (part, file) in group.parts.iter().zip(&mut file_of_part) {
                let start =
                    check(&headers[file], file, part).map_err(|problem| Error::bad_file(&files[file], problem))?;
                add_pieces(&mut pieces, start, part, token_ids);
            }
            Ok(pieces)
        });
        Ok(Self { groups: groups.collect::<Result<_>>()?, files })
    }
}

fn add_pieces(pieces: &mut Vec<Piece>, start: Piece, part: &Part, token_ids: &[u32]) {
    if part.rows_of_prompt.is_none() {
        return pieces.extend(start.split(part.elements));
    }
    let (width, Conversion { from, to }) = (u64::from(part.shape[1]), start.conversion);
    for (position, &id) in (0..).zip(token_ids) {
        let offset_bytes = start.offset_bytes + u64::from(id) * width * from.bytes();
        let target_offset_bytes = start.target_offset_bytes + position * width * to.bytes();
        pieces.extend(Piece { offset_bytes, target_offset_bytes, ..start }.split(width));
    }
}

/// Where the tensor starts, if it is what the model expects.
fn check(header: &Header, file: usize, part: &Part) -> Result<Piece, String> {
    let Part { name, shape, dtype: to, .. } = part;
    let remedy = "the weights and config.json must come from the same H3 checkpoint";
    let (info, offset_bytes) = header.find(name).ok_or_else(|| format!("it has no tensor `{name}`; {remedy}"))?;
    if !info.shape.iter().copied().eq(shape.iter().map(|&size| size as usize)) {
        return Err(format!("`{name}` has the shape {:?}, and the model needs {shape:?}; {remedy}", info.shape));
    }
    // Rounding to bf16 would change the model without a word. The f16 of the video decoder is the reference's own.
    let from = match (info.dtype, to) {
        (Dtype::BF16, _) => DType::Bf16,
        (Dtype::F32, DType::F32 | DType::F16) => DType::F32,
        (Dtype::F16, DType::F32 | DType::F16) => DType::F16,
        (stored, _) => {
            let accepted = if *to == DType::Bf16 { "BF16" } else { "F32, BF16 or F16" };
            return Err(format!("`{name}` is stored as {stored:?}, and must be {accepted}; use the official release"));
        }
    };
    Ok(Piece {
        file,
        offset_bytes,
        bytes: 0,
        conversion: Conversion { from, to: *to },
        target_offset_bytes: part.offset_bytes,
    })
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
    #[serde(default)]
    metadata: serde_json::Value,
}

fn index_file_of(component: Component) -> String {
    format!("{}.index.json", single_file_of(component))
}

impl Index {
    /// `None` for a component in one file. That file is looked for first, so that a cached model needs no network.
    fn read(store: &Store, component: Component) -> Result<Option<Self>> {
        let file = index_file_of(component);
        let is_single = !store.path(&file).exists() && store.path(&single_file_of(component)).exists();
        if is_single || !store.has(&file)? { Ok(None) } else { store.json(&file).map(Some) }
    }
}

fn shard_of(store: &Store, index: Option<&Index>, component: Component, tensor: &str) -> Result<String> {
    let Some(index) = index else { return Ok(single_file_of(component)) };
    match index.weight_map.get(tensor) {
        Some(shard) => Ok(format!("{}/{shard}", folder_of(component))),
        None => Err(store.damaged(&index_file_of(component), format!("it lists no tensor `{tensor}`"))),
    }
}

/// The size of all of a component's weights, where that can be told without fetching any.
pub fn stored_bytes(store: &Store, component: Component) -> Option<u64> {
    match Index::read(store, component).ok()? {
        Some(index) => index.metadata.get("total_size")?.as_u64(),
        None => Some(store.path(&single_file_of(component)).metadata().ok()?.len()),
    }
}
