//! Compiles the embedded kernels with NVRTC for the GPU at hand, and keeps the result in the user's cache.

use super::driver::{Gpu, Module};
use super::launch::kernel_names;
use crate::error::{Error, Result};
use cudarc::driver::CudaContext;
use cudarc::nvrtc::{result, sys};
use ring::digest::{SHA256, SHA256_OUTPUT_LEN, digest};
use std::ffi::{CStr, CString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The text of some files of `kernels/`, marked so that the compiler names them in its errors.
macro_rules! sources {
    ($($file:literal),*) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../../kernels/", $file))),*)
    };
}

const SOURCE: &str = sources!(
    "common.cuh",
    "coding.cu",
    "transformer.cu",
    "elementwise.cu",
    "video.cu",
    "audio.cu",
    "encoders.cu",
    "attention.cu",
    "attention_tiles.cu",
    "attention_sparse.cu",
    "attention_8bit.cu"
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    Ptx,
    Cubin,
}

pub fn load_kernels(gpu: &Gpu, context: &Arc<CudaContext>) -> Result<Module> {
    let version = nvrtc_version()?;
    // A driver refuses PTX from a compiler newer than itself, but runs that compiler's machine code.
    let kind = if version > gpu.driver_version { Image::Cubin } else { Image::Ptx };
    let key = digest(&SHA256, format!("{version} {kind:?} {} {SOURCE}", gpu.architecture).as_bytes());
    let path = cache_folder().map(|folder| folder.join(format!("kernels-{}", hex::encode(&key.as_ref()[..12]))));
    let image = match path.as_deref().and_then(read_cached) {
        Some(image) => image,
        None => {
            let (image, _log) = compile(gpu.architecture, kind)?;
            // Without a cache, the next run compiles again.
            _ = path.map(|path| write_cached(&path, &image));
            image
        }
    };
    Ok(Module::load(context, &image, &kernel_names())?)
}

fn cache_folder() -> Option<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(base.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("h3run"))
}

/// A cached file is the image's hash and then the image.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let file = std::fs::read(path).ok()?;
    let (hash, image) = file.split_at_checked(SHA256_OUTPUT_LEN)?;
    (digest(&SHA256, image).as_ref() == hash).then(|| image.to_vec())
}

fn write_cached(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[digest(&SHA256, image).as_ref(), image].concat())?;
    Ok(file.persist(path).map(drop)?)
}

/// In the driver's form: 13000 for 13.0.
pub fn nvrtc_version() -> Result<i32> {
    // SAFETY: loading NVIDIA's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(missing_library("NVRTC (libnvrtc.so.13)", "cuda-nvrtc-13-0"));
    }
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failed)?;
    Ok(1000 * major + 10 * minor)
}

pub fn missing_library(library: &str, package: &str) -> Error {
    Error::Failed(format!("{library} is not installed; install {package}, or add its folder to LD_LIBRARY_PATH"))
}

fn failed(error: result::NvrtcError) -> Error {
    Error::Failed(format!("NVRTC failed with {:?}", error.0))
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        _ = unsafe { result::destroy_program(self.0) };
    }
}

/// The image, and the compiler's log. That of a cubin gives each kernel's registers and spills.
pub fn compile(architecture: u32, kind: Image) -> Result<(Vec<u8>, String)> {
    let source = CString::new(SOURCE).map_err(|error| Error::Failed(error.to_string()))?;
    let program = Program(result::create_program(&source, Some(c"h3run.cu")).map_err(failed)?);
    let prefix = if kind == Image::Ptx { "compute" } else { "sm" };
    let options = [&format!("--gpu-architecture={prefix}_{architecture}"), "--std=c++17", "--ptxas-options=-v"];
    // SAFETY: the program is live throughout, and each buffer has the size that NVRTC asked for.
    unsafe {
        let compiled = result::compile_program(program.0, &options);
        let log = result::get_program_log(program.0).map_err(failed)?;
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy().into();
        if compiled.is_err() {
            return Err(Error::Failed(format!(
                "NVRTC cannot compile for sm_{architecture}; install CUDA 13 or later\n{log}"
            )));
        }
        if kind == Image::Ptx {
            return Ok((bytemuck::cast_vec(result::get_ptx(program.0).map_err(failed)?), log));
        }
        let mut size = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failed)?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failed)?;
        Ok((cubin, log))
    }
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
