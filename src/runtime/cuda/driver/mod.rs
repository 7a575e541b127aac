//! Safe wrappers around the CUDA driver API.

mod gpu;
mod memory;
mod module;

pub use gpu::{Gpu, NoGpu};
pub use memory::{DeviceMemory, DeviceSpan, PinnedMemory};
pub use module::Module;

use crate::error::Error;
use cudarc::driver::DriverError;
use cudarc::driver::sys::CUresult;
use std::ffi::CStr;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        let cause = error.error_string().map(CStr::to_string_lossy).unwrap_or_default();
        let message = format!("CUDA failed with {:?}: {cause}", error.0);
        if error.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Self::does_not_fit(message) } else { Self::failed(message) }
    }
}
