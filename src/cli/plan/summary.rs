//! All that `h3run plan` says, in the form of its JSON.

use crate::error::Result;
use crate::pipeline::Pipeline;
use crate::pipeline::planner::Plan;
use crate::weights::{COMPONENTS, folder_of};
use h3run_plan::{Bound, Buffer, Component, Demand, Forecast, Program, Stage, StageLoads, TEXT_LAYERS};
use serde::Serialize;
use std::cmp::Reverse;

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
    pub stages: Vec<StageSummary>,
    pub never_read: Vec<Unread>,
}

#[derive(Serialize)]
pub struct StageSummary {
    pub name: &'static str,
    /// The peak and the lower bound both include the resident layers.
    pub peak_bytes: u64,
    pub lower_bound_bytes: u64,
    pub read_bytes: u64,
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
    pub fn new(pipeline: &Pipeline, request: String, plan: &Plan, program: &Program) -> Result<Self> {
        let (checkpoint, budget) = (&pipeline.checkpoint, &pipeline.planner.budget);
        let ((bound, residency), groups, demand) = (plan.bind(program)?, &program.groups, Demand::of(program));
        let runs = |stage: Stage| program.stages.iter().any(|ops| ops.id == stage);
        let read_bytes = Vec::from_iter(groups.iter().map(|group| checkpoint.read_bytes(group)));
        let is_cut = checkpoint.config.model.text_encoder.num_hidden_layers == TEXT_LAYERS;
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
        Ok(Self {
            version: 1,
            request,
            plan: plan.origin.to_string(),
            planned_at: plan.origin.planned_at(),
            forecast: plan.forecast,
            total_bytes: plan.forecast.total_bytes(),
            budget_bytes: budget.bytes,
            budget: budget.to_string(),
            stages: (0..demand.stages.len())
                .map(|stage| StageSummary::new(&bound, &residency.stages[stage], &demand, stage, &read_bytes))
                .collect(),
            never_read: never_read.collect(),
        })
    }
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
