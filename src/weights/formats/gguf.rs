//! The header of a GGUF file: its metadata, and its list of tensors.
//!
//! The list is read here, field by field, because the library refuses the long names and the five axes that files of
//! diffusion models may have.

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{GGUFHeader, GGUFTensorType, Metadata, MetadataValue};
use h3run_plan::BlockType;
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use std::collections::HashMap;
use std::io::{self, Read};

pub const MAGIC: &[u8] = b"GGUF";
/// The limit for a header, and for its metadata once decoded. A language model's, with its vocabulary, takes a third.
const HEADER_BYTES_MAX: usize = 64 << 20;
const TENSORS_MAX: u64 = 65_536;
const NAME_BYTES_MAX: u64 = 1024;
const AXES_MAX: u32 = 8;
/// How the keys begin under which ComfyUI's converter keeps the true shape of a tensor that it has reshaped.
const TRUE_SHAPE_KEY: &str = "comfy.gguf.orig_shape.";

pub struct Listing {
    pub tensors: HashMap<String, GgufTensor>,
    /// Where the tensors' data begins.
    pub data_offset_bytes: u64,
}

pub struct GgufTensor {
    /// Its true shape, with the rows first. A tensor in blocks has the type `I8` here, whatever its blocks hold.
    pub info: TensorInfo,
    pub block_type: Option<BlockType>,
}

/// Why a header cannot be used. Each text is a whole statement about the file.
pub enum Refusal {
    Damaged(String),
    Unsupported { problem: String, remedy: String },
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::Damaged(match error.kind() {
            io::ErrorKind::UnexpectedEof => "it is cut short within its GGUF header".into(),
            _ => error.to_string(),
        })
    }
}

impl From<GGUFError> for Refusal {
    fn from(error: GGUFError) -> Self {
        match error {
            GGUFError::Io(error) => error.into(),
            GGUFError::UnsupportedVersion(version) => Self::Unsupported {
                problem: format!("it is GGUF of version {version}"),
                remedy: "use a little-endian file of version 3".into(),
            },
            other => Self::Damaged(format!("its GGUF header is damaged ({other})")),
        }
    }
}

impl Listing {
    /// Reads a file from its start.
    pub fn read(file: impl Read) -> Result<Self, Refusal> {
        let mut reader = file.take(HEADER_BYTES_MAX as u64);
        let header = GGUFHeader::read_from(&mut reader)?;
        let metadata =
            Metadata::read_from_with_limits(&mut reader, header.metadata_kv_count, HEADER_BYTES_MAX, HEADER_BYTES_MAX)?;
        if let Some(parts @ 2..) = metadata.get_u64("split.count") {
            let (problem, remedy) =
                (format!("it is one of {parts} parts"), "join them with `llama-gguf-split --merge`");
            return Err(Refusal::Unsupported { problem, remedy: remedy.into() });
        }
        if header.tensor_count > TENSORS_MAX {
            return Err(Refusal::Damaged(format!("its GGUF header lists {} tensors", header.tensor_count)));
        }
        let mut tensors = HashMap::new();
        for _ in 0..header.tensor_count {
            let name = read_name(&mut reader)?;
            let tensor = read_tensor(&mut reader, &name, &metadata)?;
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(Refusal::Damaged(format!("it lists `{name}` twice")));
            }
        }
        let header_bytes = HEADER_BYTES_MAX as u64 - reader.limit();
        let this =
            Self { tensors, data_offset_bytes: header_bytes.next_multiple_of(metadata.tensor_alignment()? as u64) };
        this.check_overlaps()?;
        Ok(this)
    }

    /// The tensors' names, in the order of their data.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.tensors.keys().cloned());
        names.sort_by_cached_key(|name| (self.tensors[name].info.data_offsets, name.clone()));
        names
    }

    pub fn data_bytes(&self) -> u64 {
        self.tensors.values().map(|tensor| tensor.info.data_offsets.1 as u64).max().unwrap_or(0)
    }

    /// A tensor that is listed with a wider type than it has runs into the next one.
    fn check_overlaps(&self) -> Result<(), Refusal> {
        for pair in self.names().windows(2) {
            let [first, next] = [&pair[0], &pair[1]].map(|name| self.tensors[name].info.data_offsets);
            if first.1 > next.0 {
                return Err(Refusal::Damaged(format!("by its type and shape, `{}` runs into `{}`", pair[0], pair[1])));
            }
        }
        Ok(())
    }
}

fn read_array<const BYTES: usize>(reader: &mut impl Read) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    reader.read_exact(&mut bytes)?;
    Ok(bytes)
}

fn read_name(reader: &mut impl Read) -> Result<String, Refusal> {
    let damaged = || Refusal::Damaged("its GGUF header is damaged, in the name of a tensor".into());
    let length = u64::from_le_bytes(read_array(reader)?);
    if length > NAME_BYTES_MAX {
        return Err(damaged());
    }
    let mut bytes = vec![0; length as usize];
    reader.read_exact(&mut bytes)?;
    String::from_utf8(bytes).map_err(|_| damaged())
}

fn read_tensor(reader: &mut impl Read, name: &str, metadata: &Metadata) -> Result<GgufTensor, Refusal> {
    let axes = u32::from_le_bytes(read_array(reader)?);
    if axes > AXES_MAX {
        return Err(Refusal::Damaged(format!("`{name}` is listed with {axes} axes")));
    }
    let mut listed = Vec::new();
    for _ in 0..axes {
        // The file lists the columns first.
        listed.insert(0, u64::from_le_bytes(read_array(reader)?) as usize);
    }
    let (dtype, block_type) = type_of(name, u32::from_le_bytes(read_array(reader)?))?;
    let start = u64::from_le_bytes(read_array(reader)?);

    let bytes = elements(&listed).and_then(|count| match block_type {
        Some(block_type) => block_type.bytes_of(count),
        None => count.checked_mul(dtype.bitsize() as u64 / 8),
    });
    let Some(end) = bytes.and_then(|bytes| start.checked_add(bytes)) else {
        return Err(Refusal::Damaged(format!("`{name}` has the shape {listed:?}, which its type cannot have")));
    };
    let info =
        TensorInfo { dtype, shape: true_shape(name, listed, metadata)?, data_offsets: (start as usize, end as usize) };
    Ok(GgufTensor { info, block_type })
}

fn elements(shape: &[usize]) -> Option<u64> {
    shape.iter().try_fold(1, |count: u64, &size| count.checked_mul(size as u64).filter(|&count| count > 0))
}

fn type_of(name: &str, number: u32) -> Result<(Dtype, Option<BlockType>), Refusal> {
    if let Some(block_type) = BlockType::ALL.into_iter().find(|&known| known as u32 == number) {
        return Ok((Dtype::I8, Some(block_type)));
    }
    let described = match GGUFTensorType::from_u32(number) {
        Ok(GGUFTensorType::F32) => return Ok((Dtype::F32, None)),
        Ok(GGUFTensorType::F16) => return Ok((Dtype::F16, None)),
        Ok(GGUFTensorType::BF16) => return Ok((Dtype::BF16, None)),
        Ok(other) => other.name().into(),
        Err(_) => format!("number {number}"),
    };
    Err(Refusal::Unsupported {
        problem: format!("`{name}` has GGUF's type {described}, which h3run does not read"),
        remedy: format!("use a file whose types are among {}", BlockType::ALL.map(BlockType::name).join(", ")),
    })
}

/// Undoes what converters do to fit a tensor into whole blocks, or into four axes.
fn true_shape(name: &str, listed: Vec<usize>, metadata: &Metadata) -> Result<Vec<usize>, Refusal> {
    let Some(value) = metadata.get(&format!("{TRUE_SHAPE_KEY}{name}")) else {
        return Ok(match listed[..] {
            // The vision tower's first layer has its outputs and its three colours on one axis.
            [folded, time, height, width] if name.ends_with("patch_embed.proj.weight") && folded.is_multiple_of(3) => {
                vec![folded / 3, 3, time, height, width]
            }
            _ => listed,
        });
    };
    let size_of = |size: &MetadataValue| size.as_u64().or(size.as_i64().and_then(|size| size.try_into().ok()));
    let shape: Option<Vec<usize>> = match value {
        MetadataValue::Array(sizes) => sizes.iter().map(|size| Some(size_of(size)? as usize)).collect(),
        _ => None,
    };
    shape.filter(|shape| elements(shape) == elements(&listed)).ok_or_else(|| {
        Refusal::Damaged(format!("`{name}` is listed as {listed:?}, which its `{TRUE_SHAPE_KEY}*` cannot stand for"))
    })
}
