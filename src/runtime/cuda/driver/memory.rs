//! Device memory, pinned host memory, and copies between the host and the device.

use crate::error::{Error, Result};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use h3run_plan::Bytes;
use std::ops::Range;
use std::sync::Arc;

fn allocation_error(error: DriverError, bytes: u64, kind: &str) -> Error {
    if error.0 != CUresult::CUDA_ERROR_OUT_OF_MEMORY {
        return error.into();
    }
    Error::does_not_fit(format!("CUDA could not allocate {} of {kind} memory", Bytes(bytes))).remedy(
        "close other programs or lower --memory. On a Spark, a full page cache can cause this: \
         `sync; echo 3 | sudo tee /proc/sys/vm/drop_caches` empties it",
    )
}

pub struct DeviceMemory {
    context: Arc<CudaContext>,
    whole: DeviceSpan,
}

impl DeviceMemory {
    pub fn new(context: &Arc<CudaContext>, bytes: u64) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the host never dereferences the address.
        let address =
            unsafe { result::malloc_sync(bytes as usize) }.map_err(|e| allocation_error(e, bytes, "device"))?;
        Ok(Self { context: context.clone(), whole: DeviceSpan { address, bytes } })
    }

    pub fn span(&self, range: Range<u64>) -> DeviceSpan {
        assert!(range.start <= range.end && range.end <= self.whole.bytes, "{range:?} is outside the allocation");
        DeviceSpan { address: self.whole.address + range.start, bytes: range.end - range.start }
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: the address is this allocation's, and the driver waits for queued work before it frees.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::free_sync(self.whole.address) });
    }
}

/// A range of device memory. The host never dereferences it, so using one after its memory is freed is a CUDA error and
/// not undefined behaviour.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSpan {
    pub address: u64,
    pub bytes: u64,
}

impl DeviceSpan {
    /// Copies to the device. This and `read` wait for the stream, so the host's bytes are not used after they return.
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
        // The memory is not write-combined, because the reader converts weights in it and such memory is slow to read.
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
