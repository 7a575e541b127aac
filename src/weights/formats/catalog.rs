//! One component's tensors under their diffusers names, wherever and however they are stored.
//!
//! A header is read only when it is needed, so that only the shards which a request uses have to exist.

use super::header::{Header, dtype_of};
use super::tensor_names::{QkvLayout, RowSelection, translate, unfuse};
use crate::error::{Error, Result};
use crate::runtime::gguf_blocks;
use crate::runtime::quantise::decode;
use crate::runtime::reader::Conversion;
use crate::weights::sources::store::Store;
use h3run_plan::{BlockType, Component, DType};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

pub type TensorEntries = BTreeMap<String, TensorEntry>;

/// Which file holds a tensor, under what name, and in which rows.
#[derive(Clone, Debug)]
pub struct TensorEntry {
    /// An index into the catalog's files.
    pub file: usize,
    pub stored_name: String,
    pub rows: RowSelection,
}

pub struct Catalog {
    pub store: Rc<Store>,
    component: Component,
    pub qkv_layout: QkvLayout,
    /// Whether its NVFP4 layers are in ModelOpt's form.
    pub is_modelopt: bool,
    files: Vec<(String, OnceCell<Header>)>,
    /// For a sharded component: the name of the index file, and the total size that the index states.
    index: Option<(String, Option<u64>)>,
    entries: OnceCell<TensorEntries>,
}

/// A tensor of the model, as it is stored. It may be only some rows of the stored tensor.
pub struct StoredTensor<'a> {
    pub header: &'a Header,
    pub name: &'a str,
    pub info: &'a TensorInfo,
    /// For a quantised tensor of a GGUF file. Its `info` then has the shape of the values.
    pub block_type: Option<BlockType>,
    pub offset_bytes: u64,
    pub rows: &'a RowSelection,
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
    #[serde(default)]
    metadata: serde_json::Value,
}

impl Catalog {
    pub fn of_file(store: Rc<Store>, file: String, component: Component, qkv_layout: QkvLayout) -> Self {
        let files = vec![(file, OnceCell::new())];
        Self { store, component, qkv_layout, is_modelopt: false, files, index: None, entries: OnceCell::new() }
    }

    /// The catalog of `file`, or of the shards that its index names. The file is looked for first, so that a cached
    /// model needs no network.
    pub fn of_shards(store: Rc<Store>, file: String, component: Component, qkv_layout: QkvLayout) -> Result<Self> {
        let index_file = format!("{file}.index.json");
        if (!store.path(&index_file).exists() && store.path(&file).exists()) || !store.has(&index_file)? {
            return Ok(Self::of_file(store, file, component, qkv_layout));
        }
        let ShardIndex { weight_map, metadata } = store.json(&index_file)?;
        let mut shards = Vec::from_iter(weight_map.values());
        shards.sort_unstable();
        shards.dedup();
        let folder = file.rsplit_once('/').map_or(".", |(folder, _)| folder);
        let files = shards.iter().map(|shard| (format!("{folder}/{shard}"), OnceCell::new())).collect();
        let index = Some((index_file, metadata["total_size"].as_u64()));
        let catalog = Self { store, component, qkv_layout, is_modelopt: false, files, index, entries: OnceCell::new() };
        let listed =
            weight_map.iter().map(|(name, shard)| (name.clone(), shards.partition_point(|other| *other < shard)));
        catalog.entries.get_or_init(|| catalog.translated(listed));
        Ok(catalog)
    }

    /// Adds the tensors of a file that the shards' index leaves out. A file on the Hub is fetched.
    pub fn add_file(&mut self, file: String) -> Result {
        let index = self.files.len();
        self.files.push((file, OnceCell::new()));
        let mut entries = self.entries()?.clone();
        entries.extend(self.translated(self.header(index)?.names().into_iter().map(|name| (name, index))));
        self.entries = entries.into();
        Ok(())
    }

    pub fn is_sharded(&self) -> bool {
        self.index.is_some()
    }

    /// Uses entries that the caller has translated, as a LoRA's reader does.
    pub fn with_entries(self, entries: TensorEntries) -> Self {
        Self { entries: entries.into(), ..self }
    }

    /// The names under which a stored tensor is listed. A fused qkv tensor has three.
    pub fn names_of(&self, stored_name: &str) -> impl Iterator<Item = String> + use<> {
        self.translated(std::iter::once((stored_name.into(), 0))).into_keys()
    }

    fn translated(&self, names: impl Iterator<Item = (String, usize)>) -> TensorEntries {
        let entries = names.flat_map(|(stored_name, file)| {
            let tensors = unfuse(translate(self.component, &stored_name, self.qkv_layout)).into_iter();
            tensors.map(move |(name, rows)| (name, TensorEntry { file, stored_name: stored_name.clone(), rows }))
        });
        entries.collect()
    }

    /// Whether the tensors' names are known without a download.
    pub fn is_listed(&self) -> bool {
        self.index.is_some() || self.store.path(&self.files[0].0).exists()
    }

    /// Whether any weight file is on this machine. A damaged file or a dangling link counts too.
    pub fn has_any_file(&self) -> bool {
        self.files.iter().any(|(file, _)| self.store.path(file).symlink_metadata().is_ok())
    }

    /// Whether a tensor is listed, and its file is on this machine. Nothing is fetched.
    pub fn has_at_hand(&self, name: &str) -> bool {
        self.is_listed() && self.entry(name).is_ok_and(|entry| self.store.path(&self.files[entry.file].0).exists())
    }

    /// Takes the fused qkv tensors to be in another order from now on.
    pub fn set_qkv_layout(&mut self, new_layout: QkvLayout) {
        self.qkv_layout = new_layout;
        for entry in self.entries.get_mut().into_iter().flat_map(BTreeMap::values_mut) {
            if let RowSelection::Qkv { layout, .. } = &mut entry.rows {
                *layout = new_layout;
            }
        }
    }

    pub fn entries(&self) -> Result<&TensorEntries> {
        if let Some(entries) = self.entries.get() {
            return Ok(entries);
        }
        let names = self.header(0)?.names().into_iter().map(|name| (name, 0));
        Ok(self.entries.get_or_init(|| self.translated(names)))
    }

    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.entries()?.contains_key(name))
    }

    /// The header of one of the catalog's files. A file on the Hub is fetched first.
    pub fn header(&self, file: usize) -> Result<&Header> {
        let (file, cell) = &self.files[file];
        if let Some(header) = cell.get() {
            return Ok(header);
        }
        self.store.fetch(std::slice::from_ref(file), &AtomicBool::new(false))?;
        let header = Header::read(&self.store.path(file))?;
        Ok(cell.get_or_init(|| header))
    }

    /// The header, if the component is a single file and that file is on this machine.
    pub fn sole_header(&self) -> Result<Option<&Header>> {
        if self.index.is_none() && self.is_listed() { self.header(0).map(Some) } else { Ok(None) }
    }

    /// The file that must be fetched for a tensor.
    pub fn file_of(&self, name: &str) -> Result<&str> {
        Ok(&self.files[if self.index.is_some() { self.entry(name)?.file } else { 0 }].0)
    }

    fn entry(&self, name: &str) -> Result<&TensorEntry> {
        self.entries()?.get(name).ok_or_else(|| self.damaged(format!("it lists no tensor `{name}`")))
    }

    pub fn find(&self, name: &str) -> Result<StoredTensor<'_>> {
        let TensorEntry { file, stored_name, rows } = self.entry(name)?;
        let header = self.header(*file)?;
        let missing = || header.mismatch(format!("it has no tensor `{stored_name}`"));
        let (info, offset_bytes) = header.find(stored_name).ok_or_else(missing)?;
        Ok(StoredTensor {
            header,
            name: stored_name,
            info,
            block_type: header.block_type(stored_name),
            offset_bytes,
            rows,
        })
    }

    /// The path of the shard index, or of the single file.
    pub fn path(&self) -> PathBuf {
        self.store.path(self.listing())
    }

    pub fn damaged(&self, problem: impl std::fmt::Display) -> Error {
        self.store.damaged(self.listing(), problem)
    }

    fn listing(&self) -> &str {
        self.index.as_ref().map_or_else(|| &self.files[0].0, |(file, _)| file)
    }

    /// The size of all the component's weights, if that is known without fetching any.
    pub fn stored_bytes(&self) -> Option<u64> {
        match self.index {
            Some((_, total_bytes)) => total_bytes,
            None => Some(self.path().metadata().ok()?.len()),
        }
    }
}

impl StoredTensor<'_> {
    /// The shape of the selected rows. For NVFP4 the last dimension counts bytes, each of which holds two values.
    pub fn shape(&self) -> Vec<u64> {
        let mut shape = Vec::from_iter(self.info.shape.iter().map(|&size| size as u64));
        if let Some(rows) = shape.first_mut() {
            *rows = self.rows.count(*rows);
        }
        shape
    }

    /// The number of rows, and of values in each row. A `U8` tensor is NVFP4, with two values to a byte.
    pub fn matrix_size(&self) -> [u64; 2] {
        let shape = self.shape();
        let cols = shape.iter().skip(1).fold(1, |cols: u64, &size| cols.saturating_mul(size));
        [shape.first().copied().unwrap_or(1), cols.saturating_mul(if self.info.dtype == Dtype::U8 { 2 } else { 1 })]
    }

    /// Reads a small tensor as floats, with its rows in their stored order.
    pub fn floats(&self) -> Result<Vec<f32>> {
        self.header.floats(self.name)
    }

    /// Reads a range of its values, counted in their stored order, without any scales that lie in other tensors.
    /// `None` if the range lies outside it, or they are not numbers of one to four bytes.
    pub fn values(&self, range: Range<usize>) -> Option<Vec<f32>> {
        let dtype = dtype_of(self.info.dtype).filter(|&dtype| dtype != DType::U8)?;
        if range.end > self.info.shape.iter().product() {
            return None;
        }
        // A value that is in no block counts as a block of its own.
        let (block_values, block_bytes) = match self.block_type {
            Some(block_type) => (block_type.values() as usize, block_type.bytes() as usize),
            None => (1, dtype.bytes() as usize),
        };
        let blocks = range.start / block_values..range.end.div_ceil(block_values);
        let bytes = self
            .header
            .bytes_at(self.offset_bytes + (blocks.start * block_bytes) as u64, blocks.len() * block_bytes)
            .ok()?;
        Some(match (self.block_type, dtype) {
            (Some(block_type), _) => {
                gguf_blocks::decode_all(block_type, &bytes)[range.start % block_values..][..range.len()].into()
            }
            (None, DType::I8 | DType::F8) => bytes.iter().map(|&byte| decode(dtype, byte)).collect(),
            (None, from) => bytemuck::pod_collect_to_vec(&Conversion { from, to: DType::F32 }.to_vec(&bytes)),
        })
    }

    /// Whether [`Self::values`] are the weights themselves, with no scales left to apply.
    pub fn has_plain_values(&self) -> bool {
        self.block_type.is_some() || matches!(self.info.dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
    }
}
