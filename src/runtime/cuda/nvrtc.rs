//! NVRTC, NVIDIA's run-time compiler.

use super::loader::{self, CUDA_MAJOR, Loaded, Version, functions};
use crate::error::{Error, Result};
use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

const PACKAGE: &str = "cuda-nvrtc-13-0";

type Strings = *const *const c_char;

functions!(Nvrtc {
    fn nvrtcVersion(*mut c_int, *mut c_int) -> nvrtcResult;
    fn nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings) -> nvrtcResult;
    fn nvrtcDestroyProgram(*mut nvrtcProgram) -> nvrtcResult;
    fn nvrtcCompileProgram(nvrtcProgram, c_int, Strings) -> nvrtcResult;
    fn nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> nvrtcResult;
    fn nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetPTX(nvrtcProgram, *mut c_char) -> nvrtcResult;
    fn nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> nvrtcResult;
    fn nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> nvrtcResult;
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    Ptx,
    Cubin,
}

fn library() -> Result<&'static Loaded<Nvrtc>> {
    static LIBRARY: OnceLock<Option<Loaded<Nvrtc>>> = OnceLock::new();
    let version_of = |nvrtc: &Nvrtc| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: both pointers are to live integers.
        check(unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) }).ok()?;
        Some([major as u32, minor as u32, 0])
    };
    match LIBRARY.get_or_init(|| loader::load("nvrtc", version_of)) {
        None => Err(loader::unusable("NVRTC (libnvrtc.so.13) is not installed", PACKAGE)),
        Some(Loaded { version: [major, minor, _], .. }) if *major < CUDA_MAJOR => Err(loader::unusable(
            &format!("NVRTC is {major}.{minor}, and h3run needs {CUDA_MAJOR}.0 or later"),
            PACKAGE,
        )),
        Some(loaded) => Ok(loaded),
    }
}

/// Fails if NVRTC is missing or too old.
pub fn version() -> Result<Version> {
    Ok(library()?.version)
}

fn check(result: nvrtcResult) -> Result {
    result.result().map_err(|error| Error::failed(format!("NVRTC failed with {:?}", error.0)))
}

/// Returns the image and the compiler's log. A cubin's log gives each kernel's registers and spills.
/// Each of `headers` is a name that `source` may include, and its text.
pub fn compile(source: &str, headers: &[(&str, &str)], architecture: &str, image: Image) -> Result<(Vec<u8>, String)> {
    let c_string = |text: &str| CString::new(text).map_err(|error| Error::failed(error.to_string()));
    let (source, nvrtc) = (c_string(source)?, &library()?.functions);
    let mut program = Program { nvrtc, handle: null_mut() };
    let (mut names, mut texts) = (Vec::new(), Vec::new());
    for (name, text) in headers {
        names.push(c_string(name)?);
        texts.push(c_string(text)?);
    }
    let [name_list, text_list] = [&names, &texts].map(|strings| Vec::from_iter(strings.iter().map(|s| s.as_ptr())));
    // SAFETY: every string outlives the call, and both lists have an entry for each header.
    check(unsafe {
        (nvrtc.nvrtcCreateProgram)(
            &mut program.handle,
            source.as_ptr(),
            c"h3run.cu".as_ptr(),
            headers.len() as c_int,
            text_list.as_ptr(),
            name_list.as_ptr(),
        )
    })?;

    let prefix = if image == Image::Ptx { "compute" } else { "sm" };
    let target = c_string(&format!("--gpu-architecture={prefix}_{architecture}"))?;
    let options = [&target, c"--std=c++17", c"--ptxas-options=-v"].map(CStr::as_ptr);
    // SAFETY: the program is live, and the options outlive the call.
    let compiled = unsafe { (nvrtc.nvrtcCompileProgram)(program.handle, options.len() as c_int, options.as_ptr()) };
    let log = program.read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
    let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into();
    check(compiled).map_err(|_| Error::failed(format!("NVRTC cannot compile for sm_{architecture}:\n{log}")))?;
    let bytes = match image {
        Image::Ptx => program.read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
        Image::Cubin => program.read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
    };
    Ok((bytes?, log))
}

/// Hands the memory that compilers have freed to the system, for the arena. glibc would keep it for their threads.
pub fn return_freed_memory() {
    // SAFETY: this is glibc's own declaration, and the function may be called at any time.
    #[cfg(target_env = "gnu")]
    unsafe extern "C" {
        safe fn malloc_trim(kept_bytes: usize) -> c_int;
    }
    #[cfg(target_env = "gnu")]
    malloc_trim(0);
}

struct Program {
    nvrtc: &'static Nvrtc,
    handle: nvrtcProgram,
}

impl Program {
    /// Reads one of the program's outputs through NVRTC's pair of functions for it.
    fn read(
        &self,
        get_size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        get_bytes: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live.
        check(unsafe { get_size(self.handle, &mut size) })?;
        let mut bytes = vec![0u8; size];
        // SAFETY: the buffer has the size that NVRTC asked for.
        check(unsafe { get_bytes(self.handle, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. If it is null, NVRTC only returns an error.
        unsafe { (self.nvrtc.nvrtcDestroyProgram)(&mut self.handle) };
    }
}
