//! The memory that CUDA itself takes, against what every forecast allows for it.

use super::Findings;
use crate::error::Result;
use crate::job::planner::CUDA_BYTES;
use crate::memory::system::HostMemory;
use crate::runtime::cuda::context::{overhead_bytes, used_bytes};
use crate::runtime::cuda::{Gpu, Images};
use h3run_plan::Bytes;
use serde::Serialize;
use std::fmt;

#[derive(Serialize)]
pub struct Context {
    measured_bytes: u64,
    allowance_bytes: u64,
    /// The memory that was in use beforehand, on a GPU with memory of its own. Its free memory cannot be read without a
    /// context, so the bare context is in this figure, together with other programs. A run's budget is read likewise,
    /// and so leaves both out.
    used_before_bytes: Option<u64>,
}

/// Measures what CUDA takes. This must run before anything else makes the context.
pub fn measure(gpu: &Gpu, images: &Images) -> Result<Context> {
    let used_before_bytes = if gpu.is_unified { None } else { Some(used_bytes(gpu)?) };
    let free_bytes = || if gpu.is_unified { Ok(HostMemory::read()?.available_bytes) } else { gpu.free_bytes() };
    let measured_bytes = overhead_bytes(gpu, images, free_bytes)?;
    Ok(Context { measured_bytes, allowance_bytes: CUDA_BYTES, used_before_bytes })
}

impl Findings for Context {
    /// Warns of an excess over the allowance. That is no failure, because any program that allocates at the same time
    /// moves the figure.
    fn warning(&self) -> Option<String> {
        let excess = Bytes(self.measured_bytes.checked_sub(self.allowance_bytes).filter(|&bytes| bytes > 0)?);
        Some(format!(
            "that is {excess} over the allowance, so a run may take that much more than its forecast; if an idle \
             machine gives the same, lower --memory by as much, and report it as a bug"
        ))
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (measured, allowance) = (Bytes(self.measured_bytes), Bytes(self.allowance_bytes));
        let (what, source) = match self.used_before_bytes {
            None => ("the context, the kernels and cuBLASLt", "MemAvailable"),
            Some(_) => ("the kernels and cuBLASLt", "cuMemGetInfo"),
        };
        writeln!(f, "{what} take {measured} by {source}, and the allowance is {allowance}")?;
        if let Some(bytes) = self.used_before_bytes {
            writeln!(f, "the bare context and other programs take {}, which no budget includes", Bytes(bytes))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_context_over_the_allowance_is_warned_of() {
        let context =
            |mib: u64| Context { measured_bytes: mib << 20, allowance_bytes: CUDA_BYTES, used_before_bytes: None };
        assert_eq!([300, 512].map(|mib| context(mib).warning()), [None, None]);
        assert!(context(700).warning().unwrap().contains(&format!("{} over the allowance", Bytes(188 << 20))));
    }
}
