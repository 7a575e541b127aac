//! All that `h3run plan` says, in the form of its JSON.

use h3run_plan::{Forecast, Traffic};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Summary {
    pub version: u32,
    pub request: String,
    pub plan: String,
    pub planned_at: &'static str,
    #[serde(flatten)]
    pub forecast: Forecast,
    pub total_bytes: u64,
    pub budget_bytes: u64,
    #[serde(skip)]
    pub budget: String,
    pub smallest_budget_bytes: u64,
    /// The estimated time. There is none for the CPU.
    pub estimate: Option<TimeEstimate>,
    /// The whole command, if it has several takes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batch: Option<BatchSummary>,
    pub stages: Vec<StageSummary>,
    pub never_read: Vec<Unread>,
    /// The figures of several ranks. The other fields are then those of `--rank`, or else of the leader.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<RanksSummary>,
    #[serde(skip)]
    pub traffic: Traffic,
    #[serde(skip)]
    pub pass_sent_bytes: u64,
}

#[derive(Serialize)]
pub struct TimeEstimate {
    /// The total of the stages, the start-up and the output.
    pub seconds: f64,
    pub start_up_seconds: f64,
    pub output_seconds: f64,
    pub pass_seconds: Vec<f64>,
    /// `doctor` or `gb10`.
    pub source: &'static str,
    /// The source, in words.
    pub basis: String,
}

#[derive(Serialize)]
pub struct BatchSummary {
    pub takes: usize,
    /// The time of them all, if none has been made yet. There is none for the CPU.
    pub estimated_seconds: Option<f64>,
}

#[derive(Serialize)]
pub struct StageSummary {
    pub name: &'static str,
    /// The peak and the lower bound both include the resident layers.
    pub peak_bytes: u64,
    pub lower_bound_bytes: u64,
    pub read_bytes: u64,
    pub flops: BTreeMap<String, f64>,
    /// What its kernels read and write in memory.
    pub moved_bytes: u64,
    pub estimated_seconds: Option<f64>,
    /// Layers that are used more than once, and how many of those are read only once.
    pub reused_layers: usize,
    pub resident_layers: usize,
    /// The stage's buffers, largest first.
    pub buffers: Vec<BufferSummary>,
    /// The number of different sets of buffers that are alive together.
    #[serde(skip)]
    pub moments: usize,
}

#[derive(Serialize)]
pub struct BufferSummary {
    pub name: String,
    pub offset_bytes: u64,
    pub capacity_bytes: u64,
    /// Whether it is alive at each of the stage's moments.
    #[serde(skip)]
    pub is_alive: Vec<bool>,
}

#[derive(Serialize)]
pub struct Unread {
    pub component: &'static str,
    pub what: &'static str,
    /// The unread bytes, if the checkpoint says how large the component is.
    pub bytes: Option<u64>,
}

#[derive(Serialize)]
pub struct RanksSummary {
    pub each: Vec<RankSummary>,
    /// NCCL's part of each rank's allowance.
    pub nccl_allowance_bytes: u64,
    pub link_bytes_per_second: f64,
    /// The ranks' time together. Each stage takes as long as it does on its slowest rank.
    pub estimated_seconds: f64,
    /// One rank alone, and the gain over it. Both are absent if it would not fit the budget.
    pub alone: Option<RankSummary>,
    pub estimated_gain: Option<f64>,
}

#[derive(Serialize)]
pub struct RankSummary {
    pub rank: u32,
    #[serde(flatten)]
    pub forecast: Forecast,
    pub total_bytes: u64,
    pub smallest_budget_bytes: u64,
    #[serde(flatten)]
    pub traffic: Traffic,
    /// The most that it sends in one pass.
    pub pass_sent_bytes: u64,
    /// The FLOPs and the time of each stage. The times also have the start-up and the output.
    pub flops: BTreeMap<&'static str, f64>,
    pub estimated_seconds: BTreeMap<&'static str, f64>,
}

impl RankSummary {
    pub fn seconds(&self) -> f64 {
        self.estimated_seconds.values().sum()
    }
}

impl BufferSummary {
    /// The buffer's name, without the prefix of the stage that is being shown.
    pub fn name_in(&self, stage: &str) -> &str {
        self.name.strip_prefix(stage).and_then(|rest| rest.strip_prefix('.')).unwrap_or(&self.name)
    }
}
