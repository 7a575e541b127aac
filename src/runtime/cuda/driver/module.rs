//! Loads compiled kernels, and launches them without allocating.

use crate::error::{Error, Result};
use crate::runtime::cuda::layout::Params;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaContext, CudaStream, DriverError, result, sys};
use std::ffi::CString;
use std::sync::Arc;

pub struct Module {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
    functions: Vec<Function>,
}

#[derive(Clone, Copy)]
struct Function {
    name: &'static str,
    handle: sys::CUfunction,
    dynamic_shared_bytes: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}

impl Module {
    /// Loads a module. `image` is a cubin, or PTX that ends in a zero byte. Each of `kernels` is a name and the dynamic
    /// shared memory of its launches, which may be more than the usual 48 KiB.
    pub fn load(
        context: &Arc<CudaContext>,
        image: &[u8],
        kernels: impl Iterator<Item = (&'static str, u32)>,
    ) -> Result<Self, DriverError> {
        context.bind_to_thread()?;
        // SAFETY: the image is whole: it is NVRTC's output, or a copy whose hash was checked.
        let handle = unsafe { result::module::load_data(image.as_ptr().cast()) }?;
        let mut module = Self { context: context.clone(), handle, functions: Vec::new() };
        for (name, dynamic_shared_bytes) in kernels {
            let symbol = CString::new(name).expect("a kernel's name is an identifier");
            // SAFETY: the module is loaded.
            let handle = unsafe { result::module::get_function(handle, symbol) }?;
            if dynamic_shared_bytes > 0 {
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                // SAFETY: the function belongs to this module, which is loaded.
                unsafe { result::function::set_function_attribute(handle, limit, dynamic_shared_bytes as i32) }?;
            }
            module.functions.push(Function { name, handle, dynamic_shared_bytes });
        }
        Ok(module)
    }

    pub fn launch<P: Params>(
        &self,
        stream: &CudaStream,
        name: &str,
        grid: [u32; 3],
        threads: u32,
        params: &P,
    ) -> Result {
        let takes_params = P::KERNELS.iter().any(|(_, own)| *own == name);
        let function = self.functions.iter().find(|function| function.name == name && takes_params);
        let &Function { handle, dynamic_shared_bytes, .. } = function
            .ok_or_else(|| Error::failed(format!("the module has no kernel {name:?} that takes {}", P::NAME)))?;
        let mut addresses = [std::ptr::from_ref(params).cast_mut().cast()];
        self.context.bind_to_thread()?;
        // SAFETY: the kernel's only parameter has the layout of `P`, or the module would not have compiled. The driver
        // copies it during the call, and the kernel touches only device memory.
        Ok(unsafe {
            result::launch_kernel(
                handle,
                grid.into(),
                (threads, 1, 1),
                dynamic_shared_bytes,
                stream.cu_stream(),
                &mut addresses,
            )
        }?)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the handle is this module's, and is not used again.
        _ = self.context.bind_to_thread().and_then(|()| unsafe { result::module::unload(self.handle) });
    }
}
