//! Compiles families of kernels with NVRTC for the GPU at hand, side by side, and keeps them in the user's cache.

use super::driver::Gpu;
use super::family::{Family, HEADERS};
use super::nvrtc::{self, Image};
use super::{arguments, layout, params};
use crate::error::{Error, Result};
use crate::runtime::cache;
use h3run_plan::Program;
use rayon::prelude::*;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

/// The memory that one thread takes to compile the largest family.
const THREAD_BYTES: u64 = 256 << 20;

/// The families that some programs need on one GPU.
pub struct Families {
    set: BTreeSet<Family>,
    uses_wgmma: bool,
}

impl Families {
    /// Only the families that the back end's warm-up needs.
    pub fn for_gpu(gpu: &Gpu) -> Self {
        Self { set: [Family::Elementwise].into(), uses_wgmma: gpu.uses_wgmma }
    }

    /// Every family that this GPU has.
    pub fn all(gpu: &Gpu) -> Self {
        let all = params::all_kernels().into_iter().map(|(family, _)| family);
        Self { set: all.filter(|family| gpu.uses_wgmma || !family.needs_wgmma()).collect(), uses_wgmma: gpu.uses_wgmma }
    }

    pub fn add(&mut self, program: &Program) {
        self.set.extend(Family::of_program(program, self.uses_wgmma));
    }
}

/// Compiled families, which are not loaded yet.
#[derive(Default)]
pub struct Images {
    pub(super) of_family: BTreeMap<Family, Vec<u8>>,
    /// How many compilers may run at once. Loading PTX runs the driver's.
    pub(super) threads: usize,
}

/// Families that are being compiled while the caller does other work.
pub struct Compilation {
    thread: Option<JoinHandle<Result<Images>>>,
    is_abandoned: Arc<AtomicBool>,
}

impl Compilation {
    /// Starts compiling in the background. The compilers together take no more than `memory_bytes`.
    pub fn start(gpu: &Gpu, families: Families, memory_bytes: u64) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads = ((memory_bytes / THREAD_BYTES) as usize).clamp(1, cores);
        let (compiler, is_abandoned) = (Compiler::for_gpu(gpu)?, Arc::new(AtomicBool::new(false)));
        let stop = is_abandoned.clone();
        let thread = thread::Builder::new().spawn(move || compiler.images(families.set, threads, &stop));
        Ok(Self { thread: Some(thread.map_err(Error::no_thread)?), is_abandoned })
    }

    pub fn finish(mut self) -> Result<Images> {
        let thread = self.thread.take().expect("only `finish` and `drop` take the thread");
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Compilation {
    /// Waits for the compilers. The process must not exit while a thread is inside NVRTC, whose destructors would then
    /// run under it.
    fn drop(&mut self) {
        self.is_abandoned.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

/// All that a compiled family depends on, besides its source.
#[derive(Debug)]
pub struct Compiler {
    architecture: String,
    image: Image,
    /// NVRTC's version, which counts only as a part of the key.
    _version: [u32; 3],
}

impl Compiler {
    pub fn for_gpu(gpu: &Gpu) -> Result<Self> {
        let version = nvrtc::version()?;
        // A driver refuses PTX from a compiler newer than itself, but runs that compiler's machine code.
        let image = if version > gpu.driver_version { Image::Cubin } else { Image::Ptx };
        // The suffix allows the instructions that only this very architecture has.
        let architecture = format!("{}{}", gpu.architecture, if gpu.uses_wgmma { "a" } else { "" });
        Ok(Self { architecture, image, _version: version })
    }

    /// A hash of all that the family's image depends on.
    pub fn key(&self, family: Family) -> String {
        let headers = String::from_iter(HEADERS.iter().map(|(_, text)| *text));
        let inputs = format!("{self:?} {headers} {}", source(family));
        hex::encode(&digest(&SHA256, inputs.as_bytes()).as_ref()[..12])
    }

    /// Compiles the families, or reads them from the cache. Once `stop` is set, no further family is begun.
    pub fn images(&self, families: BTreeSet<Family>, threads: usize, stop: &AtomicBool) -> Result<Images> {
        let of_family = side_by_side(families, threads, |family| {
            if stop.load(Relaxed) {
                return Err(Error::interrupted());
            }
            Ok((family, self.cached_or_compiled(family)?))
        })?;
        Ok(Images { of_family: BTreeMap::from_iter(of_family), threads })
    }

    fn cached_or_compiled(&self, family: Family) -> Result<Vec<u8>> {
        let path = cache::path(&format!("kernels-{}", self.key(family)));
        if let Some(image) = path.as_deref().and_then(read_cached) {
            return Ok(image);
        }
        let (image, _log) = nvrtc::compile(&source(family), HEADERS, &self.architecture, self.image)?;
        if let Some(path) = path {
            // If the cache cannot be written, the next run simply compiles again.
            _ = write_cached(&path, &image);
        }
        Ok(image)
    }
}

/// Runs a compiler on each item, on up to `threads` threads that take the items in order.
pub(super) fn side_by_side<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    threads: usize,
    compile: impl Fn(T) -> Result<R> + Send + Sync,
) -> Result<Vec<R>> {
    let items = Vec::from_iter(items);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.min(items.len()).max(1));
    // The compilers recurse deeply, so each gets the stack that a main thread has.
    let pool = pool.stack_size(8 << 20).build().map_err(Error::no_thread)?;
    let results = pool.install(|| items.into_iter().par_bridge().map(compile).collect());
    nvrtc::return_freed_memory();
    results
}

/// The family's file, followed by assertions that its kernels' parameters are laid out as the host's are.
pub fn source(family: Family) -> String {
    let layouts = Vec::from_iter(arguments::layouts().into_iter().chain(params::layouts()));
    let (name, text) = family.file();
    format!("#line 1 \"{name}\"\n{text}{}", layout::assertions(&layouts, family))
}

/// The text of every header and family.
pub fn all_sources() -> String {
    let families = BTreeSet::from_iter(params::all_kernels().into_iter().map(|(family, _)| family));
    HEADERS.iter().copied().chain(families.into_iter().map(Family::file)).map(|(_, text)| text).collect()
}

/// Reads an image from the cache, whose files hold a hash followed by the image.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (hash, image) = file.split_at_checked(SHA256_OUTPUT_LEN)?;
    (digest(&SHA256, image).as_ref() == hash).then(|| image.to_vec())
}

fn write_cached(path: &Path, image: &[u8]) -> io::Result<()> {
    cache::write(path, &[digest(&SHA256, image).as_ref(), image].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_file_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels");
        write_cached(&path, b"image").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"image");
        let file = std::fs::read(&path).unwrap();
        for length in [0, file.len() - 1] {
            std::fs::write(&path, &file[..length]).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
