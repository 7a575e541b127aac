//! The file in which a clip's samples wait until its index has been written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Where something lies in the scratch file.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    pub offset_bytes: u64,
    pub size_bytes: u32,
}

/// The file in which encoded samples wait for the index. Several threads may append at once.
pub struct Scratch {
    file: File,
    end_bytes: AtomicU64,
}

impl Scratch {
    pub fn new(file: File) -> Self {
        Self { file, end_bytes: AtomicU64::new(0) }
    }

    pub fn append(&self, bytes: &[u8]) -> io::Result<Extent> {
        let size_bytes = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let offset_bytes = self.end_bytes.fetch_add(size_bytes.into(), Ordering::Relaxed);
        self.file.write_all_at(bytes, offset_bytes)?;
        Ok(Extent { offset_bytes, size_bytes })
    }

    pub fn read(&self, extent: Extent) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; extent.size_bytes as usize];
        self.file.read_exact_at(&mut bytes, extent.offset_bytes)?;
        Ok(bytes)
    }
}
