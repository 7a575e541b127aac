//! A temporary file for what is too large to hold in memory until it is used: AdaLN's table, a source's pixels, and the
//! tensors of a batch's takes between stages. A program's part of it is laid out before its first op.

use crate::error::{Error, Result};
use h3run_plan::{Bytes, Op, Program, Spooled};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A writer leaves the page cache after this many bytes.
const CACHED_BYTES_MAX: u64 = 32 << 20;

#[derive(Clone)]
pub struct Spool {
    file: Arc<File>,
    folder: PathBuf,
    places_bytes: BTreeMap<Spooled, Range<u64>>,
    end_bytes: u64,
}

/// Fills one item from its start.
pub struct SpoolWriter {
    spool: Spool,
    item: Spooled,
    written_bytes: u64,
}

impl SpoolWriter {
    pub fn write(&mut self, bytes: &[u8]) -> Result {
        let start_bytes = self.written_bytes;
        self.spool.write(self.item, start_bytes, bytes)?;
        self.written_bytes += bytes.len() as u64;
        let is_due = start_bytes / CACHED_BYTES_MAX < self.written_bytes / CACHED_BYTES_MAX;
        if is_due { self.spool.leave_page_cache() } else { Ok(()) }
    }
}

impl Spool {
    /// `folder` should be the output's, because /tmp may be in memory.
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|error| failure(folder, error))?.into();
        Ok(Self { file, folder: folder.into(), places_bytes: BTreeMap::new(), end_bytes: 0 })
    }

    /// Makes room for all that `program` saves and restores. An item keeps its place and its contents, unless it has to
    /// grow.
    pub fn make_room(&mut self, program: &Program) -> Result {
        let mut sizes_bytes = BTreeMap::new();
        for op in program.ops() {
            if let Op::Save(item, offset_bytes, tensor) | Op::Restore(item, offset_bytes, tensor) = op {
                let size_bytes = sizes_bytes.entry(*item).or_insert(0);
                *size_bytes = (offset_bytes + tensor.shape.extent_bytes()).max(*size_bytes);
            }
        }
        self.reserve(sizes_bytes)
    }

    /// The same for items of known sizes, whose program has yet to be traced.
    pub fn reserve(&mut self, sizes_bytes: impl IntoIterator<Item = (Spooled, u64)>) -> Result {
        let (mut places_bytes, mut end_bytes) = (Vec::new(), self.end_bytes);
        for (item, size_bytes) in sizes_bytes {
            if self.places_bytes.get(&item).is_none_or(|place| place.end - place.start < size_bytes) {
                places_bytes.push((item, end_bytes..end_bytes + size_bytes));
                end_bytes += size_bytes;
            }
        }
        // Reserving the room finds a full disk before any work is done. Not every file system can do it.
        let added_bytes = end_bytes - self.end_bytes;
        match (added_bytes > 0).then(|| fallocate(&self.file, FallocateFlags::empty(), self.end_bytes, added_bytes)) {
            None | Some(Ok(()) | Err(Errno::OPNOTSUPP)) => {}
            Some(Err(error)) => {
                return Err(failure(&self.folder, format!("{} of room is needed: {error}", Bytes(end_bytes))));
            }
        }
        self.places_bytes.extend(places_bytes);
        self.end_bytes = end_bytes;
        Ok(())
    }

    /// It can be used while another program runs. There must already be room for the item.
    pub fn writer(&self, item: Spooled) -> SpoolWriter {
        SpoolWriter { spool: self.clone(), item, written_bytes: 0 }
    }

    /// The room that an item has, which is the most that any program so far has asked for.
    pub fn size_bytes(&self, item: Spooled) -> u64 {
        self.places_bytes[&item].end - self.places_bytes[&item].start
    }

    pub fn write(&self, item: Spooled, offset_bytes: u64, bytes: &[u8]) -> Result {
        self.checked(self.file.write_all_at(bytes, self.locate(item, offset_bytes, bytes.len())))
    }

    pub fn read(&self, item: Spooled, offset_bytes: u64, bytes: &mut [u8]) -> Result {
        self.checked(self.file.read_exact_at(bytes, self.locate(item, offset_bytes, bytes.len())))
    }

    fn locate(&self, item: Spooled, offset_bytes: u64, length_bytes: usize) -> u64 {
        let Range { start, end } = self.places_bytes[&item];
        assert!(start + offset_bytes + length_bytes as u64 <= end, "{item:?} overflows its place");
        start + offset_bytes
    }

    /// On a Spark the page cache takes memory that no forecast counts. Only pages that have been written out can leave.
    pub fn leave_page_cache(&self) -> Result {
        self.checked(self.file.sync_data())?;
        // This is only advice, so a refusal does no harm to the run.
        _ = fadvise(&self.file, 0, None, Advice::DontNeed);
        Ok(())
    }

    fn checked(&self, result: io::Result<()>) -> Result {
        result.map_err(|error| failure(&self.folder, error))
    }
}

fn failure(folder: &Path, cause: impl std::fmt::Display) -> Error {
    let error = Error::failed(format!("a temporary file cannot be kept there ({cause})")).at(folder.display());
    error.remedy("free some space or choose another --output")
}
