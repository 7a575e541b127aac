//! The ways of reading a weight file. None leaves weights in this process's memory.

use super::ALIGNMENT_BYTES;
use crate::error::{Error, Result};
use memmap2::MmapMut;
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
    Cached,
}

pub struct Files(Vec<(File, Method)>);

impl Files {
    pub fn open(paths: &[PathBuf], io: Io) -> Result<Self> {
        let open = |path: &Path| match io {
            Io::Mapped => Ok((File::open(path)?, Method::Cached)),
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
        match method {
            // At the end of a file, an unaligned offset may be refused where a plain read would give nothing.
            Method::Direct => file
                .read_at(buffer, offset_bytes)
                .or_else(|error| if file.metadata()?.len() <= offset_bytes { Ok(0) } else { Err(error) }),
            Method::Evicting => {
                let count = file.read_at(buffer, offset_bytes)?;
                _ = fadvise(file, offset_bytes, NonZeroU64::new(buffer.len() as u64), Advice::DontNeed);
                Ok(count)
            }
            // Not a mapping, which raises SIGBUS if the file shrinks or the disk fails during the copy.
            Method::Cached => file.read_at(buffer, offset_bytes),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::Barrier;
    use std::thread;

    /// The reader turns a read of no bytes into its error for a file that has become shorter.
    #[test]
    fn a_file_that_shrinks_during_a_cached_read_just_ends() {
        const FILE_BYTES: usize = 4 << 20;
        let shard = tempfile::NamedTempFile::new().unwrap();
        let files = Files::open(&[shard.path().into()], Io::Mapped).unwrap();
        let mut buffer = vec![0; FILE_BYTES];
        // Reads follow one another without a pause, so most rounds cut the file in the middle of one.
        for round in 1..=50 {
            shard.as_file().write_all_at(&vec![round; FILE_BYTES], 0).unwrap();
            assert_eq!(files.read_at(0, &mut buffer, 0).unwrap(), FILE_BYTES);
            assert!(buffer == vec![round; FILE_BYTES]);
            let started = Barrier::new(2);
            thread::scope(|scope| {
                scope.spawn(|| {
                    started.wait();
                    while files.read_at(0, &mut buffer, 0).unwrap() > 0 {}
                });
                started.wait();
                thread::sleep(std::time::Duration::from_micros(20 * u64::from(round)));
                shard.as_file().set_len(0).unwrap();
            });
            assert_eq!(files.read_at(0, &mut buffer, ALIGNMENT_BYTES as u64).unwrap(), 0);
        }
    }
}
