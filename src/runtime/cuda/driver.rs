//! The CUDA driver: finding the GPU, its memory, and launches that do not allocate.

use super::loader::{CUDA_MAJOR, Version};
use crate::error::{Error, Result};
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use h3run_plan::Bytes;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const ARCHITECTURE_MIN: u32 = 80;
const ARGUMENTS_MAX: usize = 12;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let cause = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        let message = format!("CUDA failed with {:?}: {cause}", error.0);
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Self::does_not_fit(message) } else { Self::failed(message) }
    }
}

/// The first visible GPU.
#[derive(Debug)]
pub struct Gpu {
    pub name: String,
    /// The compute capability: 121 for sm_121.
    pub architecture: u32,
    /// Its memory is the host's.
    pub is_unified: bool,
    /// The CUDA release that the driver supports.
    pub driver_version: Version,
    /// Identifies it to other processes, whatever their `CUDA_VISIBLE_DEVICES`.
    pub uuid: String,
    context: OnceLock<Arc<CudaContext>>,
}

/// Why there is no usable GPU.
#[derive(Debug, thiserror::Error)]
pub enum NoGpu {
    #[error("{0}")]
    Absent(String),
    /// The driver or the GPU itself.
    #[error("{0}")]
    TooOld(String),
}

impl Gpu {
    pub fn find() -> Result<Self, NoGpu> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(NoGpu::Absent("the NVIDIA driver (libcuda.so.1) is not installed".into()));
        }
        let no_gpu = |error: DriverError| NoGpu::Absent(format!("the NVIDIA driver finds no GPU ({:?})", error.0));
        // cudarc panics at a function that the driver lacks, so this must be the first call.
        let version @ [major, minor, _] = driver_version().map_err(no_gpu)?;
        if major < CUDA_MAJOR {
            return Err(NoGpu::TooOld(format!(
                "the NVIDIA driver is for CUDA {major}.{minor}, and h3run needs driver 580 (CUDA 13) or later"
            )));
        }
        let gpu = Self::query(version).map_err(no_gpu)?;
        if gpu.architecture < ARCHITECTURE_MIN {
            return Err(NoGpu::TooOld(format!(
                "the {} is sm_{}, and h3run needs sm_{ARCHITECTURE_MIN} or later",
                gpu.name, gpu.architecture
            )));
        }
        Ok(gpu)
    }

    fn query(driver_version: Version) -> Result<Self, DriverError> {
        use CUdevice_attribute::*;
        result::init()?;
        let device = result::device::get(0)?;
        // SAFETY: the device came from the driver.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(Self {
            name: result::device::get_name(device)?,
            architecture: (10 * major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32,
            is_unified: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            driver_version,
            uuid: hex::encode(bytemuck::bytes_of(&result::device::get_uuid(device)?.bytes)),
            context: OnceLock::new(),
        })
    }

    /// Made on first use, since that is slow and planning on a Spark does not need it.
    pub(super) fn context(&self) -> Result<Arc<CudaContext>> {
        if let Some(context) = self.context.get() {
            return Ok(context.clone());
        }
        let context = CudaContext::new(0)?;
        Ok(self.context.get_or_init(|| context).clone())
    }

    /// Meaningless on unified memory, where it counts the page cache as used.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.context()?.mem_get_info()?.0 as u64)
    }
}

/// Every driver has this function, and it works before `cuInit`.
fn driver_version() -> Result<Version, DriverError> {
    let mut number = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result()?;
    Ok([number / 1000, number % 1000 / 10, 0].map(|part| part as u32))
}

fn allocation_error(error: DriverError, bytes: u64, kind: &str) -> Error {
    if error.0 != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return error.into();
    }
    Error::does_not_fit(format!(
        "CUDA could not allocate {} of {kind} memory; close other programs or lower --memory. On a Spark, a full page \
         cache can cause this: `sync; echo 3 | sudo tee /proc/sys/vm/drop_caches` empties it",
        Bytes(bytes)
    ))
}

pub struct DeviceMemory {
    context: Arc<CudaContext>,
    whole: Span,
}

impl DeviceMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: u64) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the host never dereferences the address.
        let address =
            unsafe { result::malloc_sync(bytes as usize) }.map_err(|e| allocation_error(e, bytes, "device"))?;
        Ok(Self { context: context.clone(), whole: Span { address, bytes } })
    }

    pub fn span(&self, range: Range<u64>) -> Span {
        assert!(range.start <= range.end && range.end <= self.whole.bytes, "{range:?} is outside the allocation");
        Span { address: self.whole.address + range.start, bytes: range.end - range.start }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the address is this allocation's, and the driver waits for queued work before it frees.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_sync(self.whole.address) });
    }
}

/// Bytes of device memory. The host cannot reach them, so a stale span is a CUDA error and not undefined behaviour.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub address: u64,
    pub bytes: u64,
}

impl Span {
    /// This and `read` wait for the stream, so the host's bytes are not used after they return.
    pub fn write(self, stream: &CudaStream, bytes: &[u8]) -> Result {
        assert_eq!(bytes.len() as u64, self.bytes);
        stream.context().bind_to_thread()?;
        // SAFETY: the lengths agree, and the copy ends before the borrow does.
        unsafe { result::memcpy_htod_async(self.address, bytes, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    pub fn read(self, stream: &CudaStream, bytes: &mut [u8]) -> Result {
        assert_eq!(bytes.len() as u64, self.bytes);
        stream.context().bind_to_thread()?;
        // SAFETY: the lengths agree, and the copy ends before the borrow does.
        unsafe { result::memcpy_dtoh_async(bytes, self.address, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    pub fn fill(self, stream: &CudaStream, byte: u8) -> Result {
        stream.context().bind_to_thread()?;
        // SAFETY: only device memory is written.
        Ok(unsafe { result::memset_d8_async(self.address, byte, self.bytes as usize, stream.cu_stream()) }?)
    }
}

/// Page-locked host memory, which both the disk and the GPU can reach directly.
pub struct PinnedMemory {
    context: Arc<CudaContext>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns its bytes, as a `Vec` does.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // No flags: write-combined memory would be slow for the conversions to read.
        // SAFETY: the bytes are initialised before they are lent.
        let start =
            unsafe { result::malloc_host(bytes, 0) }.map_err(|e| allocation_error(e, bytes as u64, "pinned"))?;
        // SAFETY: the allocation has this length.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), start: start.cast(), bytes })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is initialised and is borrowed through `&mut self`.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // SAFETY: the pointer is this allocation's, and every copy from it has been waited for.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_host(self.start.cast()) });
    }
}

/// A kernel's argument, which is passed by its address.
pub trait Argument {}
impl<T: Copy> Argument for T {}

pub struct Module {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
    functions: Vec<(&'static CStr, sys::CUfunction)>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}

impl Module {
    /// `image` is a cubin, or PTX that ends in a zero byte.
    pub fn load(context: &Arc<CudaContext>, image: &[u8], names: &[&'static CStr]) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: the image is whole: it is NVRTC's output, or a copy whose hash was checked.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) }?;
        let mut module = Self { context: context.clone(), handle, functions: Vec::new() };
        for &name in names {
            // SAFETY: the module is loaded.
            module.functions.push((name, unsafe { result::module::get_function(handle, name.into()) }?));
        }
        Ok(module)
    }

    /// `arguments` must be those that the kernel declares. The tests launch every kernel.
    pub fn launch(
        &self,
        stream: &CudaStream,
        name: &CStr,
        grid: [u32; 3],
        threads: u32,
        arguments: &[&dyn Argument],
    ) -> Result {
        let Some(&(_, function)) = self.functions.iter().find(|(known, _)| *known == name) else {
            return Err(Error::failed(format!("no CUDA kernel is named {name:?}")));
        };
        let mut addresses: heapless::Vec<*mut c_void, ARGUMENTS_MAX> =
            arguments.iter().map(|&argument| std::ptr::from_ref(argument).cast_mut().cast()).collect();
        self.context.bind_to_thread()?;
        // SAFETY: the driver copies each argument during the call, and the kernel touches only device memory.
        Ok(unsafe {
            result::launch_kernel(function, grid.into(), (threads, 1, 1), 0, stream.cu_stream(), &mut addresses)
        }?)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is this module's, and is not used again.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::module::unload(self.handle) });
    }
}
