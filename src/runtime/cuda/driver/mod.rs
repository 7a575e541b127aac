//! Safe wrappers around the CUDA driver API.

mod gpu;
mod memory;
mod module;
mod tensor_map;

pub use gpu::{Gpu, NoGpu};
pub use memory::{DeviceMemory, DeviceSpan, PinnedMemory};
pub use module::Module;
pub use tensor_map::{Boxes, TensorMap};

use crate::error::Error;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaEvent, DriverError, result};
use std::ffi::CStr;

/// Whether the work before `event` has finished. Unlike cudarc's own question, this tells a fault from "not yet".
pub fn has_happened(event: &CudaEvent) -> Result<bool, DriverError> {
    // SAFETY: the event is live for as long as it is borrowed.
    match unsafe { result::event::query(event.cu_event()) } {
        Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
        other => other.map(|()| true),
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let cause = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        let message = format!("CUDA failed with {:?}: {cause}", error.0);
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Self::does_not_fit(message) } else { Self::failed(message) }
    }
}
