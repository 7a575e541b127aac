//! The header of a safetensors or GGUF file, checked against the file's length.

use super::gguf::{self, Listing, Refusal};
use crate::error::{Error, Result};
use crate::runtime::gguf_blocks;
use crate::runtime::reader::{Conversion, FileIdentity};
use crate::weights::sources::local_files::{missing_file, unreadable_file};
use h3run_plan::{BlockType, Bytes, DType};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::{self, BufReader};
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The limit for a header: seventy times the size of the largest real one.
pub const HEADER_BYTES_MAX: u64 = 16 << 20;
pub const LENGTH_BYTES: u64 = 8;
/// A GGUF header does not state its length, so it is read this much at a time.
const GGUF_READ_BYTES: usize = 256 << 10;

/// The limit for a tensor that is read before the run: a format tag, a scale or a vector.
const SMALL_BYTES_MAX: usize = 16 << 20;

pub struct Header {
    pub path: PathBuf,
    pub identity: FileIdentity,
    file: File,
    contents: Contents,
    data_offset_bytes: u64,
}

enum Contents {
    Safetensors(Metadata),
    Gguf(Listing),
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::read_or(path, "download it again")
    }

    /// Like [`Self::read`], with the caller's own remedy for a damaged file.
    pub fn read_or(path: &Path, remedy: &str) -> Result<Self> {
        // Opening a pipe would wait for ever.
        let is_odd = path.metadata().is_ok_and(|found| !found.is_file());
        let opened = if is_odd { Err(io::Error::other("it is not an ordinary file")) } else { File::open(path) };
        let file = opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => missing_file(path),
            _ => unreadable_file(path, error),
        })?;
        let identity = FileIdentity::of(&file, path).map_err(|error| unreadable_file(path, error))?;
        let (contents, data_offset_bytes) = Self::parse(&file, path, remedy)?;
        Ok(Self { path: path.into(), identity, file, contents, data_offset_bytes })
    }

    /// Returns the header, and the offset at which the tensors' data begins.
    fn parse(file: &File, path: &Path, remedy: &str) -> Result<(Contents, u64)> {
        let damaged = |problem: String| Error::bad_file(path, problem).remedy(remedy);
        let read_failed = |error: io::Error| damaged(error.to_string());
        let file_bytes = file.metadata().map_err(read_failed)?.len();
        let at_least = |needed_bytes: u64| match needed_bytes.saturating_sub(file_bytes) {
            0 => Ok(()),
            missing => Err(damaged(format!("it is cut short by {missing} bytes"))),
        };
        // Read-ahead would bring weights into the page cache. It does no harm if the file system refuses the advice.
        _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
        at_least(LENGTH_BYTES)?;
        let mut length = [0; LENGTH_BYTES as usize];
        read_uncached(file, &mut length, 0).map_err(read_failed)?;
        let header_bytes = u64::from_le_bytes(length);
        if length.starts_with(gguf::MAGIC) {
            let listing =
                Listing::read(BufReader::with_capacity(GGUF_READ_BYTES, file)).map_err(|refusal| match refusal {
                    Refusal::Damaged(problem) => damaged(problem),
                    Refusal::Unsupported { problem, remedy } => Error::bad_file(path, problem).remedy(remedy),
                })?;
            let data_offset_bytes = listing.data_offset_bytes;
            drop_pages(file, 0, data_offset_bytes + GGUF_READ_BYTES as u64);
            at_least(data_offset_bytes.saturating_add(listing.data_bytes()))?;
            return Ok((Contents::Gguf(listing), data_offset_bytes));
        }
        if length.starts_with(b"PK\x03\x04") {
            let problem = "it is a PyTorch or zip archive, which h3run does not read";
            return Err(Error::bad_file(path, problem).remedy("use the model's .safetensors files"));
        }
        if header_bytes > HEADER_BYTES_MAX {
            return Err(damaged(match &length {
                b"version " => "it is a Git LFS pointer, which `git lfs pull` replaces with the weights".into(),
                _ if length.trim_ascii_start().starts_with(b"<") || length.starts_with(b"\xef\xbb\xbf<") => {
                    "it is a web page and not weights".into()
                }
                _ => format!("it is not safetensors, or its header is past the limit of {}", Bytes(HEADER_BYTES_MAX)),
            }));
        }
        let data_offset_bytes = LENGTH_BYTES + header_bytes;
        at_least(data_offset_bytes)?;
        let mut text = vec![0; header_bytes as usize];
        read_uncached(file, &mut text, LENGTH_BYTES).map_err(read_failed)?;
        let metadata: Metadata =
            serde_json::from_slice(&text).map_err(|error| damaged("its header is damaged".into()).caused_by(error))?;
        // Trailing bytes are harmless, and some published files have them.
        at_least(data_offset_bytes.saturating_add(metadata.data_len() as u64))?;
        Ok((Contents::Safetensors(metadata), data_offset_bytes))
    }

    /// A tensor's description, and its offset in the file.
    pub fn find(&self, name: &str) -> Option<(&TensorInfo, u64)> {
        let info = match &self.contents {
            Contents::Safetensors(metadata) => metadata.info(name)?,
            Contents::Gguf(listing) => &listing.tensors.get(name)?.info,
        };
        Some((info, self.data_offset_bytes + info.data_offsets.0 as u64))
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.contents, Contents::Gguf(_))
    }

    /// The type of a tensor that a GGUF file has quantised.
    pub fn block_type(&self, name: &str) -> Option<BlockType> {
        let Contents::Gguf(listing) = &self.contents else { return None };
        listing.tensors.get(name)?.block_type
    }

    /// The tensors' names, in the order of their data in the file.
    pub fn names(&self) -> Vec<String> {
        match &self.contents {
            Contents::Safetensors(metadata) => metadata.offset_keys(),
            Contents::Gguf(listing) => listing.names(),
        }
    }

    pub fn metadata(&self, key: &str) -> Option<&str> {
        let Contents::Safetensors(metadata) = &self.contents else { return None };
        Some(metadata.metadata().as_ref()?.get(key)?)
    }

    /// Reads a small tensor.
    pub fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.bytes_within(name, SMALL_BYTES_MAX)
    }

    /// Reads a tensor of any size. The caller must have checked its shape.
    pub fn large_bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.bytes_within(name, usize::MAX)
    }

    fn bytes_within(&self, name: &str, bytes_max: usize) -> Result<Vec<u8>> {
        let found =
            self.find(name).map(|(info, offset_bytes)| (info.data_offsets.1 - info.data_offsets.0, offset_bytes));
        let Some((count, offset_bytes)) = found.filter(|(count, _)| *count <= bytes_max) else {
            return Err(self.mismatch(format!("`{name}` is missing or far too large")));
        };
        self.bytes_at(offset_bytes, count)
    }

    /// Reads a part of a tensor. The offset is from the start of the file.
    pub fn bytes_at(&self, offset_bytes: u64, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        read_uncached(&self.file, &mut bytes, offset_bytes).map_err(|error| unreadable_file(&self.path, error))?;
        Ok(bytes)
    }

    /// Reads a small tensor as floats. Integers are accepted too, because some trainers save alpha as one.
    pub fn floats(&self, name: &str) -> Result<Vec<f32>> {
        let (bytes, dtype) = (self.bytes(name)?, self.find(name).map(|(info, _)| info.dtype));
        if let Some(block_type) = self.block_type(name) {
            return Ok(gguf_blocks::decode_all(block_type, &bytes));
        }
        Ok(match (dtype, dtype.and_then(dtype_of)) {
            (_, Some(from @ (DType::F32 | DType::F16 | DType::Bf16))) => {
                bytemuck::pod_collect_to_vec(&Conversion { from, to: DType::F32 }.to_vec(&bytes))
            }
            (Some(Dtype::F64), _) => bytes.as_chunks().0.iter().map(|&word| f64::from_le_bytes(word) as f32).collect(),
            (Some(Dtype::I64), _) => bytes.as_chunks().0.iter().map(|&word| i64::from_le_bytes(word) as f32).collect(),
            (Some(Dtype::I32), _) => bytes.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word) as f32).collect(),
            _ => return Err(self.mismatch(format!("`{name}` is not stored as floats"))),
        })
    }

    /// The error for a tensor that is not what the model needs.
    pub fn mismatch(&self, problem: String) -> Error {
        Error::bad_file(&self.path, problem).remedy("the weights and any config.json must come from one H3 checkpoint")
    }
}

/// Reads, and then drops the pages from the page cache. Otherwise every tag or scale of a few bytes would keep a whole
/// page there.
fn read_uncached(file: &File, buffer: &mut [u8], offset_bytes: u64) -> io::Result<()> {
    file.read_exact_at(buffer, offset_bytes)?;
    drop_pages(file, offset_bytes, buffer.len() as u64);
    Ok(())
}

fn drop_pages(file: &File, offset_bytes: u64, bytes: u64) {
    // The kernel drops only the pages that the range covers whole.
    let page_bytes = rustix::param::page_size() as u64;
    let start_bytes = offset_bytes - offset_bytes % page_bytes;
    let end_bytes = (offset_bytes + bytes).next_multiple_of(page_bytes);
    // A length of `None` would drop the rest of the file.
    if let length @ Some(_) = NonZeroU64::new(end_bytes - start_bytes) {
        _ = rustix::fs::fadvise(file, start_bytes, length, rustix::fs::Advice::DontNeed);
    }
}

pub fn dtype_of(stored: Dtype) -> Option<DType> {
    Some(match stored {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::Bf16,
        Dtype::I8 => DType::I8,
        Dtype::F8_E4M3 => DType::F8,
        Dtype::U8 => DType::U8,
        _ => return None,
    })
}
