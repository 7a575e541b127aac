//! `--report`: what was planned, and what was measured.

use super::wall_time::WallTime;
use crate::error::{Error, Result};
use crate::job::planner::Origin;
use crate::memory::system::{HostMemory, resident_peak_bytes};
use crate::runtime::cuda::Gpu;
use crate::runtime::executor::Timings;
use crate::store::destinations::is_report;
use crate::store::files::OutputName;
use h3run_plan::Forecast;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

/// Watches the free memory, since a process's resident memory leaves out what a GPU allocates, even on a Spark.
pub struct PeakMeter {
    available_at_start_bytes: u64,
    /// The largest fall in `MemAvailable`, which other programs move too.
    available_fall_bytes: u64,
    /// The free memory of a discrete GPU at the first sample, and the least at any sample.
    gpu_free_bytes: Option<(u64, u64)>,
}

impl PeakMeter {
    pub fn start() -> Result<Self> {
        Ok(Self {
            available_at_start_bytes: HostMemory::read()?.available_bytes,
            available_fall_bytes: 0,
            gpu_free_bytes: None,
        })
    }

    pub fn sample(&mut self, gpu: Option<&Gpu>) {
        if let Ok(now) = HostMemory::read() {
            let fall_bytes = self.available_at_start_bytes.saturating_sub(now.available_bytes);
            self.available_fall_bytes = self.available_fall_bytes.max(fall_bytes);
        }
        if let Some(Ok(free_bytes)) = gpu.filter(|gpu| !gpu.is_unified).map(Gpu::free_bytes) {
            let (first_bytes, least_bytes) = self.gpu_free_bytes.unwrap_or((free_bytes, free_bytes));
            self.gpu_free_bytes = Some((first_bytes, least_bytes.min(free_bytes)));
        }
    }
}

#[derive(Default, serde::Serialize)]
pub struct Report {
    version: u32,
    exit_status: u8,
    error: Option<String>,
    device: String,
    planned_at: &'static str,
    planned_bytes: u64,
    #[serde(flatten)]
    forecast: Forecast,
    peak_bytes: u64,
    resident_peak_bytes: u64,
    available_fall_bytes: u64,
    #[serde(flatten)]
    time: WallTime,
    resumed_at_pass: u32,
    #[serde(flatten)]
    timings: Timings,
}

impl Report {
    pub(super) fn new(
        forecast: Forecast,
        origin: &Origin,
        gpu: Option<&Gpu>,
        meter: &PeakMeter,
        timings: Timings,
        time: WallTime,
        resumed_at_pass: u32,
    ) -> Self {
        let (resident_peak_bytes, arena_bytes) = (resident_peak_bytes().unwrap_or(0), forecast.arena_bytes);
        // Sampling can miss a short run, but the GPU certainly held the arena.
        let peak_bytes = match (gpu, meter.gpu_free_bytes) {
            (None, _) => resident_peak_bytes,
            (Some(_), Some((first, least))) => resident_peak_bytes + arena_bytes.max(first - least),
            (Some(_), None) => meter.available_fall_bytes.max(resident_peak_bytes + arena_bytes),
        };
        Self {
            version: 1,
            exit_status: 0,
            error: None,
            device: gpu.map_or("cpu".into(), |gpu| gpu.name.clone()),
            planned_at: origin.planned_at(),
            planned_bytes: forecast.total_bytes(),
            forecast,
            peak_bytes,
            resident_peak_bytes,
            available_fall_bytes: meter.available_fall_bytes,
            time,
            resumed_at_pass,
            timings,
        }
    }

    /// Adds how the run ended.
    pub(super) fn after(self, result: &Result) -> Self {
        let Err(error) = result else { return self };
        Self { exit_status: error.kind().exit_status(), error: Some(error.to_string()), ..self }
    }

    /// Writes the report of a command that failed before its first program, so that no older report is mistaken for
    /// this one's. Its figures are zeros.
    pub fn write_refusal(path: Option<&Path>, error: &Error, took: Duration) {
        // The refusal may be that this very name belongs to another file, so only a report is replaced.
        if let Some(path) = path.filter(|path| !path.exists() || is_report(path)) {
            let time =
                WallTime { seconds: took.as_secs_f64(), start_up_seconds: took.as_secs_f64(), ..WallTime::default() };
            let report = Self { version: 1, planned_at: "start", time, ..Self::default() };
            _ = report.after(&Err(error.clone())).write(path);
        }
    }

    pub(super) fn write(&self, path: &Path) -> Result {
        let file = OutputName::file("--report", path)?.begin()?;
        file.attempt(|mut file| writeln!(file, "{}", serde_json::to_string_pretty(self)?))?;
        file.commit().map(drop)
    }
}
