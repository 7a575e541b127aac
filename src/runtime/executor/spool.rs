//! A temporary file that holds AdaLN's table, and the tensors of a batch's takes between stages. It is laid out before
//! the first op.

use crate::error::{Error, Result};
use h3run_plan::{Bytes, Op, Program, Spooled};
use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub struct Spool {
    file: File,
    folder: PathBuf,
    offsets_bytes: BTreeMap<Spooled, u64>,
}

impl Spool {
    /// Makes room for all that `program` saves and restores. `folder` should be the output's, because /tmp may be in
    /// memory.
    pub fn new(folder: &Path, program: &Program) -> Result<Self> {
        let (mut sizes_bytes, mut total_bytes) = (BTreeMap::new(), 0);
        for op in program.ops() {
            if let Op::Save(item, offset_bytes, tensor) | Op::Restore(item, offset_bytes, tensor) = op {
                let size_bytes = sizes_bytes.entry(*item).or_insert(0);
                *size_bytes = (offset_bytes + tensor.shape.extent_bytes()).max(*size_bytes);
            }
        }
        let offsets_bytes = BTreeMap::from_iter(sizes_bytes.into_iter().map(|(item, size_bytes)| {
            total_bytes += size_bytes;
            (item, total_bytes - size_bytes)
        }));
        // Reserving the room finds a full disk before any work is done. Not every file system can do it.
        let file = tempfile::tempfile_in(folder).and_then(|file| {
            match fallocate(&file, FallocateFlags::empty(), 0, total_bytes) {
                Ok(()) | Err(Errno::OPNOTSUPP) => Ok(file),
                Err(error) => Err(error.into()),
            }
        });
        let file =
            file.map_err(|error| failure(folder, format!("{} of room is needed: {error}", Bytes(total_bytes))))?;
        Ok(Self { file, folder: folder.into(), offsets_bytes })
    }

    /// `None` for a program that has no use for one.
    pub fn if_needed(folder: &Path, program: &Program) -> Result<Option<Self>> {
        program.ops().any(|op| matches!(op, Op::Save(..))).then(|| Self::new(folder, program)).transpose()
    }

    pub fn write(&self, item: Spooled, offset_bytes: u64, bytes: &[u8]) -> Result {
        self.checked(self.file.write_all_at(bytes, self.offsets_bytes[&item] + offset_bytes))
    }

    pub fn read(&self, item: Spooled, offset_bytes: u64, bytes: &mut [u8]) -> Result {
        self.checked(self.file.read_exact_at(bytes, self.offsets_bytes[&item] + offset_bytes))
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
