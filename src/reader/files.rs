//! The ways of reading a weight file. None leaves weights in this process's memory.

use super::ALIGNMENT_BYTES;
use crate::error::{Error, Result};
use memmap2::{MmapMut, MmapOptions};
use rustix::fs::{Advice, OFlags, fadvise};
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// Past the page cache, which on unified memory competes with the GPU.
    Direct,
    /// Through the page cache, which then serves later passes and later runs.
    Mapped,
}

pub trait Source: Sync {
    /// Like `pread`. Unless an earlier read was short, the buffer and the offset are aligned for a direct read.
    fn read_at(&self, file: usize, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Method {
    Direct,
    /// For a file system that refuses direct reads: through the page cache, and then out of it.
    Evicting,
    Mapped,
}

pub struct Files(Vec<(File, Method)>);

impl Files {
    pub fn open(paths: &[PathBuf], io: Io) -> Result<Self> {
        let open = |path: &Path| match io {
            Io::Mapped => Ok((File::open(path)?, Method::Mapped)),
            Io::Direct => open_direct(path).or_else(|_| open_evicting(path)),
        };
        let files = paths.iter().map(|path| open(path).map_err(|error| Error::bad_file(path, error)));
        files.collect::<Result<_>>().map(Self)
    }

    #[cfg(test)]
    pub fn as_if_direct_reads_were_refused(paths: &[PathBuf]) -> Self {
        Self(paths.iter().map(|path| open_evicting(path).unwrap()).collect())
    }
}

/// Some file systems accept the flag and then refuse the read, so this tries one.
fn open_direct(path: &Path) -> io::Result<(File, Method)> {
    let file = File::options().read(true).custom_flags(OFlags::DIRECT.bits() as i32).open(path)?;
    file.read_at(&mut MmapMut::map_anon(ALIGNMENT_BYTES)?, ALIGNMENT_BYTES as u64)?;
    Ok((file, Method::Direct))
}

fn open_evicting(path: &Path) -> io::Result<(File, Method)> {
    let file = File::open(path)?;
    // What the kernel read ahead would stay in the cache. Advice may be refused.
    _ = fadvise(&file, 0, None, Advice::Random);
    Ok((file, Method::Evicting))
}

impl Source for Files {
    fn read_at(&self, file: usize, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let (file, method) = &self.0[file];
        let remaining_bytes = || io::Result::Ok(file.metadata()?.len().saturating_sub(offset_bytes) as usize);
        match method {
            // At the end of a file, an unaligned offset may be refused where a plain read would give nothing.
            Method::Direct => file
                .read_at(buffer, offset_bytes)
                .or_else(|error| if remaining_bytes()? == 0 { Ok(0) } else { Err(error) }),
            Method::Evicting => {
                let count = file.read_at(buffer, offset_bytes)?;
                _ = fadvise(file, offset_bytes, NonZeroU64::new(buffer.len() as u64), Advice::DontNeed);
                Ok(count)
            }
            Method::Mapped => {
                let count = buffer.len().min(remaining_bytes()?);
                if count > 0 {
                    // Only this piece is mapped, so neither its pages nor their page tables stay with the process.
                    // SAFETY: the mapping is read once, as bytes, within the length that the file had a moment ago.
                    let map = unsafe { MmapOptions::new().offset(offset_bytes).len(count).populate().map(file) }?;
                    buffer[..count].copy_from_slice(&map);
                }
                Ok(count)
            }
        }
    }
}
