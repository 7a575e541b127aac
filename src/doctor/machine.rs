//! The GPU, NVIDIA's libraries and the memory.

use super::Findings;
use crate::error::{Error, Result};
use crate::job::planner::Planner;
use crate::memory::Budget;
use crate::memory::system::HostMemory;
use crate::runtime::cuda::libraries::{self, Library};
use crate::runtime::cuda::{Gpu, NoGpu};
use h3run_plan::{Bytes, Device, Model, Request, Scope, Target};
use serde::Serialize;
use std::fmt;

const DRIVER_REMEDY: &str = "h3run needs an NVIDIA GPU and driver 580 or later (nvidia-driver-580-open)";

#[derive(Serialize)]
pub struct Software {
    h3run: &'static str,
    gpu: Option<Chip>,
    driver: Installed,
    nvrtc: Installed,
    cublaslt: Installed,
    #[serde(skip)]
    is_needed: bool,
}

#[derive(Serialize)]
struct Chip {
    name: String,
    architecture: u32,
    is_unified: bool,
}

#[derive(Default, Serialize)]
struct Installed {
    version: Option<String>,
    path: Option<String>,
    problem: Option<String>,
}

/// Finds the driver and the libraries. Without a GPU, what is missing is named but is no failure: small models run on
/// the CPU.
pub fn software(found: &Result<Gpu, NoGpu>, requires_gpu: bool) -> Software {
    let gpu = found.as_ref().ok();
    let driver = found.as_ref().map_err(|reason| Error::failed(reason).remedy(DRIVER_REMEDY));
    let [driver, nvrtc, cublaslt] =
        [driver.map(libraries::driver), libraries::nvrtc(), libraries::cublaslt(gpu)].map(|library| match library {
            Ok(Library { version, path }) => Installed { version: Some(version), path, problem: None },
            Err(error) => Installed { problem: Some(error.to_string()), ..Installed::default() },
        });
    Software {
        h3run: env!("CARGO_PKG_VERSION"),
        gpu: gpu.map(|gpu| Chip { name: gpu.name.clone(), architecture: gpu.architecture, is_unified: gpu.is_unified }),
        driver,
        nvrtc,
        cublaslt,
        is_needed: requires_gpu || gpu.is_some(),
    }
}

impl Findings for Software {
    fn problem(&self) -> Option<Error> {
        if !self.is_needed {
            return None;
        }
        let first = [&self.driver, &self.nvrtc, &self.cublaslt].into_iter().find_map(|found| found.problem.clone());
        first.map(Error::failed)
    }

    fn warning(&self) -> Option<String> {
        libraries::cublaslt_warning(self.gpu.as_ref()?.architecture)
    }

    fn is_partial(&self) -> bool {
        self.gpu.is_none()
    }
}

impl fmt::Display for Software {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "h3run     {}", self.h3run)?;
        match &self.gpu {
            Some(Chip { name, architecture, is_unified }) => {
                let memory = if *is_unified { "the host's memory" } else { "memory of its own" };
                writeln!(f, "GPU       {name} (sm_{architecture}), with {memory}")?;
            }
            None => writeln!(f, "GPU       none, so only small models can run")?,
        }
        for (name, found) in [("driver", &self.driver), ("NVRTC", &self.nvrtc), ("cuBLASLt", &self.cublaslt)] {
            let state = found.problem.as_deref().or(found.version.as_deref()).unwrap_or_default();
            let place = found.path.as_ref().map(|path| format!(", in {path}")).unwrap_or_default();
            writeln!(f, "{name:9} {state}{place}")?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
pub struct Memory {
    total_bytes: u64,
    available_bytes: u64,
    budget_bytes: u64,
    /// What the request would take on the GPU.
    forecast_bytes: Option<u64>,
    refusal: Option<String>,
    #[serde(skip)]
    budget: Budget,
}

pub fn memory(gpu: Option<&Gpu>, cap: Option<Bytes>, model: &Model, request: &Request) -> Result<Memory> {
    let HostMemory { total_bytes, available_bytes } = HostMemory::read()?;
    let budget = Budget::available(gpu)?.capped(cap);
    let planner = Planner::new(model, Target::new(Device::Cuda), budget.clone());
    let forecast =
        gpu.map(|_| planner.plan(&planner.needs(request, Scope::WHOLE)).map(|plan| plan.forecast.total_bytes()));
    let refusal = forecast.clone().and_then(Result::err).map(|error| error.to_string());
    let forecast_bytes = forecast.and_then(Result::ok);
    Ok(Memory { total_bytes, available_bytes, budget_bytes: budget.bytes, forecast_bytes, refusal, budget })
}

impl Findings for Memory {
    fn problem(&self) -> Option<Error> {
        self.refusal.clone().map(Error::does_not_fit)
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "host      {} available, of {}", Bytes(self.available_bytes), Bytes(self.total_bytes))?;
        writeln!(f, "budget    {}", self.budget)?;
        if let Some(bytes) = self.forecast_bytes {
            writeln!(f, "forecast  {} for the timed request, on the official weights", Bytes(bytes))?;
        }
        if let Some(refusal) = &self.refusal {
            writeln!(f, "{refusal}")?;
        }
        Ok(())
    }
}
