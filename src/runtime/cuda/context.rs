//! What the CUDA context costs in memory, and whether it still works.

use super::{Gpu, Images, open};
use crate::error::Result;
use crate::runtime::reader;
use h3run_plan::{Device, Target};

/// Room for the operands of the back end's warm-up. It is one whole page of the GPU's allocator.
const OPERAND_BYTES: u64 = 2 << 20;

/// How far `free_bytes` falls when the back end opens, less the arena and the staging memory, which a plan counts
/// separately. Opening makes the context if there is none, loads the kernels, starts cuBLASLt and runs a matmul.
pub fn overhead_bytes(gpu: &Gpu, images: &Images, mut free_bytes: impl FnMut() -> Result<u64>) -> Result<u64> {
    let workspace_bytes = Target::new(Device::Cuda).workspace_bytes();
    let arena_bytes = workspace_bytes + OPERAND_BYTES;
    // Staging is host memory, so a GPU with memory of its own does not see it.
    let staging_bytes = if gpu.is_unified { (reader::THREADS * reader::THREAD_STAGING_BYTES) as u64 } else { 0 };
    let before_bytes = free_bytes()?;
    let _opened = open(gpu, images, arena_bytes, 0..workspace_bytes)?;
    Ok(before_bytes.saturating_sub(free_bytes()? + arena_bytes + staging_bytes))
}

/// How much of the GPU's own memory is in use, by this process's context and by every other program.
pub fn used_bytes(gpu: &Gpu) -> Result<u64> {
    let (free_bytes, total_bytes) = gpu.context()?.mem_get_info()?;
    Ok(total_bytes.saturating_sub(free_bytes) as u64)
}

/// Whether CUDA still works. Once a kernel has faulted, it returns that error from every call.
pub fn is_usable(gpu: &Gpu) -> bool {
    gpu.context().is_ok_and(|context| context.synchronize().is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::testing::gpu;

    #[test]
    fn cuda_the_overhead_is_the_fall_in_free_memory_less_what_a_plan_counts() {
        let Some(gpu) = gpu() else { return };
        let overhead_bytes =
            |mut readings: Vec<u64>| overhead_bytes(&gpu, &Images::default(), || Ok(readings.remove(0))).unwrap();
        let planned_bytes = (34 << 20) + if gpu.is_unified { (64 << 20) + 32 * 1024 } else { 0 };
        assert_eq!(overhead_bytes(vec![8 << 30, 7 << 30]), (1 << 30) - planned_bytes);
        // Another program may free memory meanwhile.
        assert_eq!(overhead_bytes(vec![7 << 30, 8 << 30]), 0);
        assert!(is_usable(&gpu));
    }
}
