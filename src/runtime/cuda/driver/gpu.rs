//! Finds the GPU, and makes its context.

use crate::error::Result;
use crate::runtime::cuda::loader::{CUDA_MAJOR, Version};
use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::driver::{CudaContext, DriverError, result};
use std::sync::{Arc, OnceLock};

const ARCHITECTURE_MIN: u32 = 80;
/// The only architecture that has wgmma.
const HOPPER: u32 = 90;

#[derive(Debug)]
pub struct Gpu {
    pub name: String,
    /// The compute capability: 121 for sm_121.
    pub architecture: u32,
    /// Whether the hot kernels are those on wgmma. The doctor can turn this off, to time those that a Spark runs.
    pub uses_wgmma: bool,
    pub multiprocessors: u32,
    /// Whether it shares the host's memory, as on a Spark.
    pub is_unified: bool,
    /// The CUDA release that the driver supports.
    pub driver_version: Version,
    /// Identifies it to other processes, whatever their `CUDA_VISIBLE_DEVICES`.
    pub uuid: String,
    /// Its number among the visible GPUs.
    pub ordinal: u32,
    context: OnceLock<Arc<CudaContext>>,
}

/// Why there is no usable GPU.
#[derive(Debug, thiserror::Error)]
pub enum NoGpu {
    #[error("{0}")]
    Absent(String),
    /// The driver or the GPU is too old.
    #[error("{0}")]
    TooOld(String),
}

impl Gpu {
    /// Ranks take the visible GPUs in turn, so those on one machine get different ones. One rank alone takes the first.
    pub fn find(local_rank: u32) -> Result<Self, NoGpu> {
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
        let gpu = Self::query(version, local_rank).map_err(no_gpu)?;
        if gpu.architecture < ARCHITECTURE_MIN {
            return Err(NoGpu::TooOld(format!(
                "the {} is sm_{}, and h3run needs sm_{ARCHITECTURE_MIN} or later",
                gpu.name, gpu.architecture
            )));
        }
        Ok(gpu)
    }

    fn query(driver_version: Version, local_rank: u32) -> Result<Self, DriverError> {
        use CUdevice_attribute::*;
        result::init()?;
        let ordinal = local_rank % result::device::get_count()?.max(1) as u32;
        let device = result::device::get(ordinal as i32)?;
        // SAFETY: the device came from the driver.
        let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let architecture = (10 * major + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?) as u32;
        Ok(Self {
            name: result::device::get_name(device)?,
            architecture,
            uses_wgmma: architecture == HOPPER,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            is_unified: attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            driver_version,
            uuid: hex::encode(bytemuck::bytes_of(&result::device::get_uuid(device)?.bytes)),
            ordinal,
            context: OnceLock::new(),
        })
    }

    /// The GPU's context. It is made on first use, since that is slow and planning on a Spark does not need it.
    pub(in crate::runtime::cuda) fn context(&self) -> Result<Arc<CudaContext>> {
        if let Some(context) = self.context.get() {
            return Ok(context.clone());
        }
        let context = CudaContext::new(self.ordinal as usize)?;
        // By default a thread spins while it waits for a copy. On a Spark, a busy core takes power from the GPU.
        context.set_blocking_synchronize()?;
        Ok(self.context.get_or_init(|| context).clone())
    }

    /// The GPU's free memory. It is meaningless on unified memory, where the driver counts the page cache as used.
    pub fn free_bytes(&self) -> Result<u64> {
        Ok(self.context()?.mem_get_info()?.0 as u64)
    }
}

/// The CUDA release that the driver supports. Every driver can be asked, even before `cuInit`.
fn driver_version() -> Result<Version, DriverError> {
    let mut number = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result()?;
    Ok([number / 1000, number % 1000 / 10, 0].map(|part| part as u32))
}
