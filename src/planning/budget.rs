//! How much memory a run may take.

use super::system::HostMemory;
use crate::cuda::Gpu;
use crate::error::{Error, Result};
use h3run_plan::Bytes;
use std::fmt;

/// A Spark can freeze when its memory runs out, and its driver fails well before that.
const RESERVE_BYTES_MAX: u64 = 8 << 30;
/// On a GPU with memory of its own, running out is only an error.
const DISCRETE_RESERVE_BYTES: u64 = 512 << 20;
/// An idle DGX Spark.
const SPARK: HostMemory = HostMemory { total_bytes: 121 << 30, available_bytes: 117 << 30 };

#[derive(Clone, Debug)]
pub struct Budget {
    pub bytes: u64,
    available_bytes: u64,
    reserve_bytes: u64,
    /// Where the figure comes from.
    source: String,
}

impl Budget {
    pub fn given(memory: Bytes) -> Self {
        Self { bytes: memory.0, available_bytes: memory.0, reserve_bytes: 0, source: "--memory".into() }
    }

    pub fn of_idle_spark() -> Self {
        Self::of_host(SPARK, "on an idle DGX Spark")
    }

    /// What this machine has now. On unified memory CUDA's own figure counts the page cache as used, so it is ignored.
    pub fn available(gpu: Option<&Gpu>) -> Result<Self> {
        match gpu {
            Some(gpu) if !gpu.is_unified => {
                Ok(Self::less_reserve(gpu.free_bytes()?, DISCRETE_RESERVE_BYTES, "free on the GPU"))
            }
            // A cgroup does not count what a GPU allocates.
            Some(_) => Ok(Self::of_host(HostMemory::read()?, "available")),
            None => {
                let host = HostMemory::read()?;
                let limited = HostMemory::of_cgroup().filter(|cgroup| cgroup.available_bytes < host.available_bytes);
                let of_host = Self::of_host(host, "available");
                Ok(limited.map_or(of_host, |cgroup| Self::of_host(cgroup, "left under the cgroup's limit")))
            }
        }
    }

    /// Refuses if what is about to be allocated is no longer there. Small changes are what the reserve is for.
    pub fn confirm_available(gpu: Option<&Gpu>, needed_bytes: u64) -> Result {
        let now = Self::available(gpu)?;
        if needed_bytes > now.bytes + now.reserve_bytes / 2 {
            let needed = Bytes(needed_bytes);
            return Err(Error::DoesNotFit(format!(
                "the arena needs {needed}, and there is now only {now}; run the command again"
            )));
        }
        Ok(())
    }

    /// Why a run must stop now, if the host's memory has fallen to half the reserve. A run may itself take all but the
    /// reserve, and a GPU with memory of its own cannot freeze the machine.
    pub fn shortage(gpu: Option<&Gpu>) -> Option<Error> {
        gpu.is_none_or(|gpu| gpu.is_unified).then(|| Self::available(gpu).ok()?.as_shortage())?
    }

    fn as_shortage(&self) -> Option<Error> {
        (self.available_bytes < self.reserve_bytes / 2).then(|| {
            Error::DoesNotFit(format!(
                "stopped before the machine could freeze: available memory has fallen to {}, and the reserve is {}; \
                 close other programs, or lower --memory",
                Bytes(self.available_bytes),
                Bytes(self.reserve_bytes)
            ))
        })
    }

    /// `--memory` can lower a budget, but cannot make memory that is not there.
    pub fn capped(self, memory: Option<Bytes>) -> Self {
        match memory {
            Some(memory) if memory.0 <= self.bytes => Self::given(memory),
            Some(memory) => Self { source: format!("{}, which is below --memory {memory}", self.source), ..self },
            None => self,
        }
    }

    fn of_host(memory: HostMemory, place: &str) -> Self {
        Self::less_reserve(memory.available_bytes, RESERVE_BYTES_MAX.min(memory.total_bytes / 8), place)
    }

    fn less_reserve(bytes: u64, reserve_bytes: u64, place: &str) -> Self {
        let source = format!("{} {place}, less a reserve of {}", Bytes(bytes), Bytes(reserve_bytes));
        Self { bytes: bytes.saturating_sub(reserve_bytes), available_bytes: bytes, reserve_bytes, source }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", Bytes(self.bytes), self.source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spark_keeps_8_gib_back_and_a_run_stops_at_half_of_that() {
        let with = |gib: u64| Budget::of_host(HostMemory { available_bytes: gib << 30, ..SPARK }, "available");
        assert_eq!((with(117).bytes, with(5).bytes), (109 << 30, 0));
        assert!(with(4).as_shortage().is_none());
        let error = with(3).as_shortage().unwrap();
        assert!(error.exit_status() == 3 && error.to_string().contains("fallen to 3.00 GiB"), "{error}");
    }
}
