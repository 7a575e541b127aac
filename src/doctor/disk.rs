//! How fast the run's own reader gets bytes off the disk, past the page cache.

use super::files::Listing;
use super::staging::staging;
use super::{Findings, Outcome};
use crate::error::Result;
use crate::runtime::backend::Uploader;
use crate::runtime::random::Generator;
use crate::runtime::reader::{self, Conversion, Files, Io, Piece, Reader, WeightPieces};
use crate::weights::hub;
use h3run_plan::{Bytes, DType, Load, StageLoads};
use memmap2::MmapMut;
use rustix::fs::{Advice, fadvise};
use serde::Serialize;
use std::fmt;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

/// What a temporary file must leave free.
const MARGIN_BYTES: u64 = 1 << 30;
/// The temporary file is written this much at a time, and no more of it is ever in the page cache.
const BLOCK_BYTES: u64 = 32 << 20;
/// The time limit for writing the temporary file. On a slow disk, the file is left shorter.
const WRITING_MAX: Duration = Duration::from_secs(15);
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

#[derive(Serialize)]
pub struct Disk {
    folder: String,
    is_temporary: bool,
    read_bytes: u64,
    pub bytes_per_second: f64,
}

/// Reads the model's own files if they are large enough. Otherwise it writes a file where they are, or would be.
pub fn measure(model: Option<&Listing>, Bytes(wanted_bytes): Bytes) -> Result<Outcome<Disk>> {
    if wanted_bytes == 0 {
        return Ok(Outcome::Skipped("--read is zero".into()));
    }
    let found = |folder: &Path, is_temporary, spans: &[(PathBuf, u64)]| {
        let read_bytes = spans.iter().map(|(_, bytes)| bytes).sum();
        let (folder, bytes_per_second) = (folder.display().to_string(), read_bytes as f64 / time_reading(spans)?);
        Ok(Outcome::Found(Disk { folder, is_temporary, read_bytes, bytes_per_second }))
    };
    let folder = match model {
        Some(model) => match largest_files(&model.files, wanted_bytes) {
            Some(spans) => return found(&model.folder, false, &spans),
            None => model.folder.clone(),
        },
        None => {
            let cache = hub::Settings::from_env()?.cache;
            cache.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(".")).into()
        }
    };
    match write_temporary(&folder, wanted_bytes) {
        // The file has no name, so it goes with the process however that ends.
        Ok((file, bytes)) => found(&folder, true, &[(format!("/proc/self/fd/{}", file.as_raw_fd()).into(), bytes)]),
        Err(error) => Ok(Outcome::Skipped(format!("no file to read could be made in {}: {error}", folder.display()))),
    }
}

/// The files to read, each with how much of it. Holes are of no use, since they would be read without the disk.
fn largest_files(paths: &[PathBuf], mut wanted_bytes: u64) -> Option<Vec<(PathBuf, u64)>> {
    let mut sizes = Vec::from_iter(paths.iter().filter_map(|path| {
        let found = path.metadata().ok().filter(|found| found.is_file() && 512 * found.blocks() >= found.len())?;
        Some((found.len(), path))
    }));
    sizes.sort();
    let mut spans = Vec::new();
    while wanted_bytes > 0 {
        let (bytes, path) = sizes.pop()?;
        spans.push((path.clone(), bytes.min(wanted_bytes)));
        wanted_bytes = wanted_bytes.saturating_sub(bytes);
    }
    Some(spans)
}

fn write_temporary(folder: &Path, wanted_bytes: u64) -> io::Result<(File, u64)> {
    if rustix::fs::statfs(folder)?.f_type == TMPFS_MAGIC {
        return Err(io::Error::other("it is in memory, and not on a disk"));
    }
    let disk = rustix::fs::statvfs(folder)?;
    let (free, needed) = (disk.f_bavail.saturating_mul(disk.f_frsize), wanted_bytes.saturating_add(MARGIN_BYTES));
    if free < needed {
        let (free, needed) = (Bytes(free), Bytes(needed));
        return Err(io::Error::other(format!("it has {free} free, and needs {needed}; make room, or lower --read")));
    }
    // The bytes are random, since some disks compress.
    let mut generator = Generator::new(0);
    let block = Vec::from_iter((0..BLOCK_BYTES.min(wanted_bytes)).map(|_| (256.0 * generator.uniform()) as u8));
    let (mut file, mut written_bytes, began) = (tempfile::tempfile_in(folder)?, 0, Instant::now());
    while written_bytes < wanted_bytes && began.elapsed() < WRITING_MAX {
        let bytes = BLOCK_BYTES.min(wanted_bytes - written_bytes);
        file.write_all(&block[..bytes as usize])?;
        file.sync_data()?;
        // It does no harm if the file system refuses the advice.
        _ = fadvise(&file, 0, None, Advice::DontNeed);
        written_bytes += bytes;
    }
    Ok((file, written_bytes))
}

/// An uploader that discards what it is given.
struct Drain(MmapMut);

impl Uploader for Drain {
    fn staging(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn send(&mut self, _: Range<usize>, _: u64) -> Result {
        Ok(())
    }
}

/// The seconds that the reader takes to read `spans`.
fn time_reading(spans: &[(PathBuf, u64)]) -> Result<f64> {
    let copy = Conversion { from: DType::U8, to: DType::U8 };
    let pieces = spans.iter().enumerate().flat_map(|(file, span)| Piece::new(Some(file), 0, copy, 0).split(span.1));
    let files = spans.iter().map(|(path, _)| path.clone()).collect();
    let weights = WeightPieces { files, groups: vec![pieces.collect()], ..WeightPieces::default() };
    let loads = StageLoads { loads: vec![Load { group: 0, offset_bytes: 0, after_releases: 0 }], ..Default::default() };
    let drain = |_| Ok(Box::new(Drain(staging(reader::THREAD_STAGING_BYTES)?)) as Box<dyn Uploader>);
    let mut uploaders: Vec<_> = (0..reader::THREADS).map(drain).collect::<Result<_>>()?;
    let source = Files::open(&weights.files, Io::Direct)?;
    let (reader, began) = (Reader::new(&source, &weights, &[loads]), Instant::now());
    reader.advance((0, 0));
    reader.serve(&mut uploaders, || {
        reader.wait_for(0, 0, &AtomicBool::new(false)).map(|()| began.elapsed().as_secs_f64())
    })
}

impl Findings for Disk {}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, read) = (self.bytes_per_second / 1e9, Bytes(self.read_bytes));
        let source = if self.is_temporary { "a temporary file" } else { "the model's files" };
        writeln!(f, "{rate:.2} GB/s in direct reads, over {read} of {source} in {}", self.folder)
    }
}
