//! The ways of reading a weight file. None leaves weights in this process's memory.

use crate::error::{Error, Result};
use rustix::fs::{Advice, OFlags, fadvise, fcntl_setfl};
use rustix::io::Errno;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The page cache holds a file in units of up to this size, and drops only those that a request covers whole.
const FOLIO_BYTES_MAX: u64 = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// Bypasses the page cache, which on unified memory competes with the GPU.
    Direct,
    /// Copies from the page cache with `pread`, and leaves the pages there for later passes and later runs. Despite the
    /// name, nothing is mapped: a mapping raises SIGBUS if the file shrinks or the disk fails during the copy.
    Mapped,
}

pub trait ByteSource: Sync {
    /// Like `pread`. Unless an earlier read was short, the buffer and the offset are aligned for a direct read.
    fn read_at(&self, file: usize, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize>;
}

pub struct Files {
    files: Vec<File>,
    io: Io,
}

impl Files {
    pub fn open(paths: &[PathBuf], io: Io) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::open(path)?;
            if io == Io::Direct {
                // A file system may refuse the flag. Reads then go through the cache, so read-ahead is turned off:
                // nothing would evict the extra pages.
                _ = fcntl_setfl(&file, OFlags::DIRECT);
                _ = fadvise(&file, 0, None, Advice::Random);
            }
            Ok(file)
        };
        let files = paths.iter().map(|path| open(path).map_err(|error: io::Error| Error::bad_file(path, error)));
        Ok(Self { files: files.collect::<Result<_>>()?, io })
    }

    #[cfg(test)]
    pub fn as_if_direct_reads_were_refused(paths: &[PathBuf]) -> Self {
        let this = Self::open(paths, Io::Direct).unwrap();
        this.files.iter().for_each(|file| fcntl_setfl(file, OFlags::empty()).unwrap());
        this
    }
}

impl ByteSource for Files {
    fn read_at(&self, file: usize, buffer: &mut [u8], offset_bytes: u64) -> io::Result<usize> {
        let file = &self.files[file];
        if self.io == Io::Mapped {
            return file.read_at(buffer, offset_bytes);
        }
        // Whether a direct read works depends on the file system and on the memory that it lands in, which on CUDA is
        // the driver's. So the only sound probe is the real read. After a refusal, this file is read through the cache.
        let count = file.read_at(buffer, offset_bytes).or_else(|error| match Errno::from_io_error(&error) {
            Some(Errno::INVAL | Errno::FAULT | Errno::NOMEM | Errno::OPNOTSUPP) => {
                fcntl_setfl(file, OFlags::empty())?;
                file.read_at(buffer, offset_bytes)
            }
            _ => Err(error),
        })?;
        // Compressed btrfs and ext4 with data=journal accept a direct read, and then silently buffer it. So the
        // pages are always evicted.
        let start_bytes = offset_bytes / FOLIO_BYTES_MAX * FOLIO_BYTES_MAX;
        let end_bytes = (offset_bytes + count as u64).next_multiple_of(FOLIO_BYTES_MAX);
        _ = fadvise(file, start_bytes, NonZeroU64::new(end_bytes - start_bytes), Advice::DontNeed);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::reader::ALIGNMENT_BYTES;
    use std::sync::Barrier;
    use std::thread;

    /// A misaligned buffer stands in for pinned memory that the kernel cannot read into directly.
    #[test]
    fn memory_that_direct_reads_refuse_is_filled_through_the_cache() {
        let shard = tempfile::NamedTempFile::new_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let bytes = Vec::from_iter((0..2 * ALIGNMENT_BYTES).map(|index| (index % 251) as u8));
        shard.as_file().write_all_at(&bytes, 0).unwrap();
        let mut pages = memmap2::MmapMut::map_anon(3 * ALIGNMENT_BYTES).unwrap();
        let (files, buffer) = (Files::open(&[shard.path().into()], Io::Direct).unwrap(), &mut pages[1..=bytes.len()]);
        assert_eq!(files.read_at(0, buffer, 0).unwrap(), bytes.len());
        assert!(*buffer == bytes);
    }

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
