//! How much memory a run may take.

use super::claims::{Claim, Claims};
use super::system::HostMemory;
use crate::error::{Error, Result};
use crate::runtime::cuda::Gpu;
use h3run_plan::Bytes;
use std::fmt;

/// The most host memory that is kept back. A Spark can freeze when it runs out, and its driver fails well before.
const RESERVE_BYTES_MAX: u64 = 8 << 30;
/// The reserve on a GPU with memory of its own, where running out is only an error.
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

    /// What this machine has now, less what other runs have claimed.
    pub fn available(gpu: Option<&Gpu>) -> Result<Self> {
        let now = Self::measure(gpu)?;
        Ok(now.less_claims(&Claims::lock(pool_of(gpu), None)))
    }

    /// Claims up to `wanted_bytes`, so that runs which start later leave them alone. Also returns the budget from which
    /// they were taken, which is smaller than before if another run has made its claim in the meantime. The new claim
    /// takes the place of this run's `earlier` one.
    pub fn claim(gpu: Option<&Gpu>, wanted_bytes: u64, earlier: Option<Claim>) -> Result<(Claim, Self)> {
        let now = Self::measure(gpu)?;
        let (claims, available_bytes) = (Claims::lock(pool_of(gpu), earlier), now.available_bytes);
        let budget = now.less_claims(&claims);
        Ok((claims.add(wanted_bytes.min(budget.bytes), available_bytes), budget))
    }

    /// What this machine has now, whoever has claimed it.
    pub fn measure(gpu: Option<&Gpu>) -> Result<Self> {
        match gpu {
            Some(gpu) if !gpu.is_unified => {
                Ok(Self::less_reserve(gpu.free_bytes()?, DISCRETE_RESERVE_BYTES, "free on the GPU"))
            }
            _ => Self::of_host_now(gpu.is_some()),
        }
    }

    /// The host's budget now. CUDA's own figure for unified memory counts the page cache as used, so it is not asked. A
    /// GPU's budget ignores the cgroup's limit, since the cgroup is not charged for what a GPU allocates.
    fn of_host_now(is_for_gpu: bool) -> Result<Self> {
        let host = HostMemory::read()?;
        let usable = if is_for_gpu { host } else { HostMemory::for_this_process()? };
        let is_limited = usable.total_bytes != host.total_bytes;
        Ok(Self::of_host(usable, if is_limited { "left under the cgroup's limit" } else { "available" }))
    }

    fn less_claims(self, claims: &Claims) -> Self {
        match self.available_bytes - claims.unclaimed_bytes(self.available_bytes) {
            0 => self,
            claimed_bytes => Self {
                bytes: self.bytes.saturating_sub(claimed_bytes),
                source: format!("{}, and {} that other runs have claimed", self.source, Bytes(claimed_bytes)),
                ..self
            },
        }
    }

    /// Whether `needed_bytes`, which were planned a while ago, are still there. The reserve absorbs small changes.
    pub fn still_has(&self, needed_bytes: u64) -> bool {
        needed_bytes <= self.bytes + self.reserve_bytes / 2
    }

    /// Refuses if what is about to be allocated is no longer there.
    pub fn confirm_available(gpu: Option<&Gpu>, needed_bytes: u64) -> Result {
        let now = Self::measure(gpu)?;
        if !now.still_has(needed_bytes) {
            let needed = Bytes(needed_bytes);
            return Err(Error::does_not_fit(format!("the arena needs {needed}, and there is now only {now}"))
                .remedy("run the command again"));
        }
        Ok(())
    }

    /// A check for the watchdog: it says why a run must stop, once the host's memory has fallen to half the reserve.
    /// A GPU with memory of its own cannot freeze the machine, so for such a GPU the check never fires.
    pub fn shortage_check(gpu: Option<&Gpu>) -> impl Fn() -> Option<Error> + use<> {
        let (is_for_gpu, shares_memory) = (gpu.is_some(), gpu.is_none_or(|gpu| gpu.is_unified));
        move || if shares_memory { Self::of_host_now(is_for_gpu).ok()?.as_shortage() } else { None }
    }

    fn as_shortage(&self) -> Option<Error> {
        (self.available_bytes < self.reserve_bytes / 2).then(|| {
            Error::does_not_fit(format!(
                "stopped before the machine could freeze: available memory has fallen to {}, and the reserve is {}",
                Bytes(self.available_bytes),
                Bytes(self.reserve_bytes)
            ))
            .remedy("close other programs, or lower --memory")
        })
    }

    /// Lowers the budget to `--memory`, which cannot raise it.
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

/// The memory that a run's arena comes out of.
fn pool_of(gpu: Option<&Gpu>) -> &str {
    gpu.filter(|gpu| !gpu.is_unified).map_or("host", |gpu| &gpu.uuid)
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
        assert!(error.kind().exit_status() == 3 && error.to_string().contains("fallen to 3.00 GiB"), "{error}");
    }
}
