//! Whether NVIDIA's libraries are installed, and which ones this process finds.

use super::blas::{self, Blas};
use super::driver::{DeviceSpan, Gpu};
use super::loader::Version;
use crate::error::Result;

/// The first cuBLASLt with kernels that are tuned for GB10.
const TUNED_CUBLASLT: Version = [13, 1, 0];

pub struct Library {
    pub version: String,
    pub path: Option<String>,
}

pub fn driver(gpu: &Gpu) -> Library {
    let path = loaded("libcuda.so");
    let release = path.as_deref().and_then(version_in).map(|release| format!("{release}, ")).unwrap_or_default();
    Library { version: format!("{release}for CUDA {}", dotted(gpu.driver_version)), path }
}

pub fn nvrtc() -> Result<Library> {
    Ok(Library { version: dotted(super::nvrtc::version()?), path: loaded("libnvrtc.so") })
}

/// With a GPU, this also checks that the library starts. Without one, it can only be loaded.
pub fn cublaslt(gpu: Option<&Gpu>) -> Result<Library> {
    let [major, minor, patch] = blas::version()?;
    gpu.map(Gpu::context).transpose()?;
    let (started, path) = (Blas::new(DeviceSpan { address: 0, bytes: 0 }), loaded("libcublasLt.so"));
    gpu.and(Some(started)).transpose()?;
    Ok(Library { version: format!("{major}.{minor}.{patch}"), path })
}

/// Only a run on several ranks asks for it, so no other loads it.
pub fn nccl() -> Result<Library> {
    let [major, minor, patch] = super::nccl::version()?;
    Ok(Library { version: format!("{major}.{minor}.{patch}"), path: loaded("libnccl.so") })
}

/// The text of all the kernels, which tells apart builds that have one version number.
pub fn kernel_source() -> String {
    super::compile::all_sources()
}

/// What to tell the user if cuBLASLt works, but is slower than it could be.
pub fn cublaslt_warning() -> Option<String> {
    let version = blas::version().ok().filter(|version| *version < TUNED_CUBLASLT)?;
    Some(format!(
        "cuBLASLt is {}, which lacks the best kernels for GB10; install {} or later (libcublas-13-1) for full speed",
        dotted(version),
        dotted(TUNED_CUBLASLT)
    ))
}

fn dotted([major, minor, _]: Version) -> String {
    format!("{major}.{minor}")
}

/// The path of a library that this process has loaded. Symbolic links are resolved, so it ends in the full version.
fn loaded(stem: &str) -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with(stem))).map(Into::into)
}

fn version_in(path: &str) -> Option<&str> {
    Some(path.rsplit_once(".so.")?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loaded_library_is_found_with_the_version_in_its_name() {
        assert!(version_in(&loaded("libc.so").unwrap()).is_some_and(|version| version.starts_with('6')));
        assert_eq!(loaded("libabsent.so"), None);
        assert_eq!(version_in("/usr/lib/aarch64-linux-gnu/libcuda.so.580.95.05"), Some("580.95.05"));
    }
}
