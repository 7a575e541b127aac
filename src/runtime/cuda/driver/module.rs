//! Loads compiled kernels, and launches them without allocating.

use crate::error::{Error, Result};
use crate::runtime::cuda::layout::Params;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use std::ffi::CString;
use std::sync::Arc;

pub struct Module {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
    functions: Vec<(&'static str, sys::CUfunction)>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}

impl Module {
    /// `image` is a cubin, or PTX that ends in a zero byte.
    pub fn load(context: &Arc<CudaContext>, image: &[u8], names: &[&'static str]) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: the image is whole: it is NVRTC's output, or a copy whose hash was checked.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) }?;
        let mut module = Self { context: context.clone(), handle, functions: Vec::new() };
        for &name in names {
            let symbol = CString::new(name).expect("a kernel's name is an identifier");
            // SAFETY: the module is loaded.
            module.functions.push((name, unsafe { result::module::get_function(handle, symbol) }?));
        }
        Ok(module)
    }

    /// Refuses a kernel that does not take a `P`.
    pub fn launch<P: Params>(
        &self,
        stream: &CudaStream,
        name: &str,
        grid: [u32; 3],
        threads: u32,
        params: &P,
    ) -> Result {
        let Some(&(_, function)) = self.functions.iter().find(|(known, _)| *known == name) else {
            return Err(Error::failed(format!("no CUDA kernel is named {name:?}")));
        };
        if !P::KERNELS.contains(&name) {
            return Err(Error::failed(format!("the CUDA kernel {name:?} does not take {}", P::NAME)));
        }
        let mut addresses = [std::ptr::from_ref(params).cast_mut().cast()];
        self.context.bind_to_thread()?;
        // SAFETY: the kernel's only parameter has the layout of `P`, or the module would not have compiled. The driver
        // copies it during the call, and the kernel touches only device memory.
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
