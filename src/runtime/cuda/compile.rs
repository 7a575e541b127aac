//! Compiles the embedded kernels with NVRTC for the GPU at hand, and keeps the result in the user's cache.

use super::driver::{Gpu, Module};
use super::int8_method::{FINISH, FUSED};
use super::nvrtc::{self, Image};
use super::{arguments, layout, params};
use crate::error::Result;
use crate::runtime::cache;
use cudarc::driver::CudaContext;
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use std::io;
use std::path::Path;
use std::sync::Arc;

/// The text of some files of `kernels/`, marked so that the compiler names them in its errors.
macro_rules! sources {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../../../kernels/", $file))),*)
    };
}

const KERNELS: &str = sources!(
    "common.cuh",
    "quantise.cu",
    "transformer.cu",
    "elementwise.cu",
    "video.cu",
    "audio.cu",
    "encoders.cu",
    "attention.cu",
    "attention_tiles.cu",
    "attention_sol.cu",
    "attention_sparse.cu",
    "attention_8bit.cu",
    "matmul_int8.cu",
    "convolution.cu"
);

/// The kernels, followed by assertions that their parameters are laid out as the host's are.
pub fn source() -> String {
    let layouts = Vec::from_iter(arguments::layouts().into_iter().chain(params::layouts()));
    format!("{KERNELS}{}", layout::assertions(&layouts))
}

/// A driver refuses PTX from a compiler newer than itself, but runs that compiler's machine code.
fn image_kind(gpu: &Gpu) -> Result<Image> {
    Ok(if nvrtc::version()? > gpu.driver_version { Image::Cubin } else { Image::Ptx })
}

/// A hash of all that the compiled kernels depend on.
pub fn key(gpu: &Gpu) -> Result<String> {
    let inputs = format!("{:?} {:?} {} {}", nvrtc::version()?, image_kind(gpu)?, gpu.architecture, source());
    Ok(hex::encode(&digest(&SHA256, inputs.as_bytes()).as_ref()[..12]))
}

pub fn load_kernels(gpu: &Gpu, context: &Arc<CudaContext>) -> Result<Module> {
    let path = cache::path(&format!("kernels-{}", key(gpu)?));
    let image = match path.as_deref().and_then(read_cached) {
        Some(image) => image,
        None => {
            let (image, _log) = nvrtc::compile(&source(), gpu.architecture, image_kind(gpu)?)?;
            // If the cache cannot be written, the next run simply compiles again.
            _ = path.map(|path| write_cached(&path, &image));
            image
        }
    };
    let mut module = Module::load(context, &image, &params::kernel_names())?;
    FUSED.iter().chain([&FINISH]).try_for_each(|tile| module.give_shared_memory(tile.kernel, tile.shared_bytes))?;
    Ok(module)
}

/// A cached file holds the image's hash, followed by the image.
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
