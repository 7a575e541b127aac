//! The header of a safetensors file, checked against the file's length.

use crate::error::{Error, Result};
use h3run_plan::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Seventy times the largest real one.
const HEADER_BYTES_MAX: u64 = 16 << 20;
const LENGTH_BYTES: u64 = 8;

pub struct Header {
    metadata: Metadata,
    data_offset_bytes: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        let problem = match File::open(path) {
            Ok(file) => match Self::parse(&file) {
                Ok(header) => return Ok(header),
                Err(error) => format!("{error}; download it again"),
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => "it is missing; download it".into(),
            Err(error) => format!("cannot read it: {error}"),
        };
        Err(Error::bad_file(path, problem))
    }

    fn parse(mut file: &File) -> io::Result<Self> {
        let file_bytes = file.metadata()?.len();
        let at_least = |needed_bytes: u64| match needed_bytes.saturating_sub(file_bytes) {
            0 => Ok(()),
            missing => Err(io::Error::other(format!("it is cut short by {missing} bytes"))),
        };
        // Reading ahead would bring weights into the page cache. Advice may be refused.
        _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
        at_least(LENGTH_BYTES)?;
        let mut length = [0; LENGTH_BYTES as usize];
        file.read_exact(&mut length)?;
        let header_bytes = u64::from_le_bytes(length);
        if header_bytes > HEADER_BYTES_MAX {
            return Err(io::Error::other(match &length {
                b"version " => "it is a Git LFS pointer, which `git lfs pull` replaces with the weights".into(),
                [b'<', ..] if length.is_ascii() && !length.contains(&0) => "it is a web page and not weights".into(),
                _ => format!("it is not safetensors, or its header is past the limit of {}", Bytes(HEADER_BYTES_MAX)),
            }));
        }
        let data_offset_bytes = LENGTH_BYTES + header_bytes;
        at_least(data_offset_bytes)?;
        let mut text = vec![0; header_bytes as usize];
        file.read_exact(&mut text)?;
        let metadata: Metadata = serde_json::from_slice(&text)
            .map_err(|error| io::Error::other(format!("its header is damaged ({error})")))?;
        // Trailing bytes are harmless, and some published files have them.
        at_least(data_offset_bytes.saturating_add(metadata.data_len() as u64))?;
        Ok(Self { metadata, data_offset_bytes })
    }

    /// A tensor's description, and its offset in the file.
    pub fn find(&self, name: &str) -> Option<(&TensorInfo, u64)> {
        self.metadata.info(name).map(|info| (info, self.data_offset_bytes + info.data_offsets.0 as u64))
    }
}
