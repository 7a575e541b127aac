//! All that `h3run plan` says, in the form of its JSON.

use crate::cli::messages::describe;
use crate::error::Result;
use crate::pipeline::estimate::{Rates, StageEstimate};
use crate::pipeline::planner::Plan;
use crate::pipeline::{Pipeline, Planned};
use crate::weights::{COMPONENTS, folder_of};
use h3run_plan::{
    Bound, Buffer, Component, Demand, Device, Forecast, Program, Request, Stage, StageLoads, TEXT_LAYERS, kept_share,
};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    pub request: String,
    pub plan: String,
    planned_at: &'static str,
    #[serde(flatten)]
    pub forecast: Forecast,
    total_bytes: u64,
    budget_bytes: u64,
    #[serde(skip)]
    pub budget: String,
    pub smallest_budget_bytes: u64,
    /// There is none for the CPU.
    pub estimate: Option<TimeEstimate>,
    pub stages: Vec<StageSummary>,
    pub never_read: Vec<Unread>,
}

#[derive(Serialize)]
pub struct TimeEstimate {
    pub seconds: f64,
    pub pass_seconds: Vec<f64>,
    /// `doctor` or `gb10`.
    source: &'static str,
    /// The source, in words.
    pub basis: String,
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
    /// Largest first.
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
    /// For each of the stage's moments.
    #[serde(skip)]
    pub is_alive: Vec<bool>,
}

#[derive(Serialize)]
pub struct Unread {
    pub component: &'static str,
    pub what: &'static str,
    /// Absent where the checkpoint does not say how large the component is.
    pub bytes: Option<u64>,
}

impl Summary {
    pub fn new(
        pipeline: &Pipeline,
        planned: &Planned,
        request: &Request,
        plan: &Plan,
        program: &Program,
    ) -> Result<Self> {
        let (checkpoint, budget) = (&pipeline.checkpoint, &pipeline.planner.budget);
        let ((bound, residency), groups, demand) = (plan.bind(program)?, &program.groups, Demand::of(program));
        let runs = |stage: Stage| program.stages.iter().any(|ops| ops.id == stage);
        let read_bytes = Vec::from_iter(groups.iter().map(|group| checkpoint.read_bytes(group)));
        let is_cut = checkpoint.config.model.text_encoder.num_hidden_layers == TEXT_LAYERS;
        let has_light_decoder = checkpoint.config.model.variant.has_light_decoder;
        let never_read = COMPONENTS.into_iter().filter_map(|component| {
            let what = match component {
                Component::TextEncoder if is_cut && runs(Stage::Vision) => "other tokens' rows",
                Component::TextEncoder if is_cut => "the vision tower, other tokens' rows",
                Component::TextEncoder if runs(Stage::Vision) => {
                    "layers 50 and up, the final norm, lm_head, other tokens' rows"
                }
                Component::TextEncoder => {
                    "layers 50 and up, the final norm, lm_head, the vision tower, other tokens' rows"
                }
                Component::VideoVae if has_light_decoder && runs(Stage::VideoEncode) => "the decoder",
                Component::VideoVae if has_light_decoder => return None,
                Component::VideoVae if !runs(Stage::VideoEncode) => "the encoder",
                Component::AudioVae if !runs(Stage::AudioEncode) => "the encoder",
                _ => return None,
            };
            let used = groups
                .iter()
                .zip(&read_bytes)
                .filter(|(group, _)| group.component == component)
                .map(|(_, bytes)| bytes);
            let bytes = checkpoint.stored_bytes(component).map(|stored_bytes| stored_bytes.saturating_sub(used.sum()));
            Some(Unread { component: folder_of(component), what, bytes })
        });
        let mut stages = Vec::from_iter(
            (0..demand.stages.len())
                .map(|stage| StageSummary::new(&bound, &residency.stages[stage], &demand, stage, &read_bytes)),
        );
        Ok(Self {
            version: 1,
            request: describe(request, &pipeline.machine),
            plan: plan.origin.to_string(),
            planned_at: plan.origin.planned_at(),
            forecast: plan.forecast,
            total_bytes: plan.forecast.total_bytes(),
            budget_bytes: budget.bytes,
            budget: budget.to_string(),
            smallest_budget_bytes: pipeline.smallest_budget_bytes(planned),
            estimate: add_costs(&mut stages, pipeline, request, program),
            stages,
            never_read: never_read.collect(),
        })
    }
}

/// Fills in the work of each stage, and returns the time of them all.
fn add_costs(
    stages: &mut [StageSummary],
    pipeline: &Pipeline,
    request: &Request,
    program: &Program,
) -> Option<TimeEstimate> {
    let (planner, measured) = (&pipeline.planner, pipeline.machine.gpu().and_then(Rates::measured_on));
    let (is_measured, rates) = (measured.is_some(), measured.unwrap_or_default());
    let (is_gpu, share) =
        (planner.target.device == Device::Cuda, kept_share(&planner.model.variant, planner.target, request));
    let (mut all_seconds, mut all_passes, mut used) = (0.0, Vec::new(), BTreeSet::new());
    for (stage, ops) in stages.iter_mut().zip(&program.stages) {
        let StageEstimate { flops, moved_bytes, seconds, pass_seconds } = rates.estimate(ops, stage.read_bytes, share);
        stage.flops = flops.iter().map(|(kind, flops)| (kind.to_string(), flops.round())).collect();
        (stage.moved_bytes, stage.estimated_seconds) = (moved_bytes, is_gpu.then_some(seconds));
        all_seconds += seconds;
        all_passes.extend(pass_seconds);
        used.extend(flops.into_keys());
    }
    let of_doctor = format!("the doctor's measurements on this GPU at {} rows", rates.rows);
    let (source, basis) = match rates.unmeasured(used.into_iter()).join(", ") {
        _ if !is_measured => ("gb10", "GB10's published rates; `h3run doctor` measures this GPU's".into()),
        unmeasured if unmeasured.is_empty() => ("doctor", of_doctor),
        unmeasured => ("doctor", format!("{of_doctor}, and GB10's published rates for {unmeasured}")),
    };
    is_gpu.then_some(TimeEstimate { seconds: all_seconds, pass_seconds: all_passes, source, basis })
}

impl StageSummary {
    fn new(bound: &Bound, loads: &StageLoads, demand: &Demand, stage: usize, group_bytes: &[u64]) -> Self {
        let (name, moments) = &demand.stages[stage];
        let planned = bound.stage(stage);
        let mut buffers: Vec<_> = (0..demand.names.len())
            .map(|index| {
                let Buffer { ref name, offset_bytes, capacity_bytes } = *bound.buffer(index as u32);
                let is_alive = moments.iter().map(|alive| alive.contains(&index)).collect();
                BufferSummary { name: name.to_string(), offset_bytes, capacity_bytes, is_alive }
            })
            .collect();
        buffers.push(BufferSummary {
            name: format!("{name}.resident_layers"),
            offset_bytes: planned.peak_bytes,
            capacity_bytes: loads.tail_bytes,
            is_alive: vec![loads.tail_bytes > 0; moments.len()],
        });
        buffers.retain(|buffer| buffer.is_alive.contains(&true));
        buffers.sort_by_key(|buffer| Reverse(buffer.capacity_bytes));
        Self {
            name: name.name(),
            peak_bytes: planned.peak_bytes + loads.tail_bytes,
            lower_bound_bytes: planned.lower_bound_bytes + loads.tail_bytes,
            read_bytes: loads.loads.iter().map(|load| group_bytes[load.group as usize]).sum(),
            flops: BTreeMap::new(),
            moved_bytes: 0,
            estimated_seconds: None,
            reused_layers: loads.reused_layers,
            resident_layers: loads.resident_layers,
            buffers,
            moments: moments.len(),
        }
    }
}

impl BufferSummary {
    /// The buffer's name, without the prefix of the stage that is being shown.
    pub fn name_in(&self, stage: &str) -> &str {
        self.name.strip_prefix(stage).and_then(|rest| rest.strip_prefix('.')).unwrap_or(&self.name)
    }
}
