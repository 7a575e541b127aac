//! All that `h3run plan` says, in the form of its JSON.

use super::ranks::RanksSummary;
use super::work::Work;
use crate::cli::messages::describe;
use crate::error::Result;
use crate::pipeline::{Pipeline, Planned, Shot, Take, Traced};
use h3run_plan::{Forecast, Request, Scope, Traffic};
use serde::Serialize;
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    pub request: String,
    pub plan: String,
    planned_at: &'static str,
    #[serde(flatten)]
    pub forecast: Forecast,
    pub total_bytes: u64,
    budget_bytes: u64,
    #[serde(skip)]
    pub budget: String,
    pub smallest_budget_bytes: u64,
    /// There is none for the CPU.
    pub estimate: Option<TimeEstimate>,
    pub stages: Vec<StageSummary>,
    pub never_read: Vec<Unread>,
    /// Only with several ranks. All of the above is then for the one that `--rank` names, or else for the leader.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ranks: Option<RanksSummary>,
    #[serde(skip)]
    pub traffic: Traffic,
    #[serde(skip)]
    pub pass_sent_bytes: u64,
}

#[derive(Serialize)]
pub struct TimeEstimate {
    /// The stages, and the next two.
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

pub fn largest_shot(pipeline: &Pipeline) -> (&Take, &Shot) {
    let size = |Shot { request, .. }: &Shot| {
        (u64::from(request.width * request.height) * u64::from(request.frames), request.rows())
    };
    let shots = pipeline.takes.iter().flat_map(|take| take.shots.iter().map(move |shot| (take, shot)));
    shots.max_by_key(|(_, shot)| size(shot)).expect("a command has a shot")
}

impl Summary {
    /// For the take that has the largest shot. Stages that its programs have in common are added up.
    pub fn new(pipeline: &Pipeline, planned: &Planned) -> Result<Self> {
        let (take, shot) = largest_shot(pipeline);
        let (plan, budget) = (pipeline.plan_alone(take, shot)?, pipeline.budget());
        let is_one_program = take.is_single_shot() && shot.edit.is_none();
        let forecast = if is_one_program { plan.forecast } else { planned.forecast };
        let mut work = Work::new(pipeline);
        if take.shots.len() > 1 {
            for Traced { program, needs, request, .. } in &planned.shared.programs {
                work.add(program, request, &pipeline.planner_of(needs).plan_within(needs, forecast.arena_bytes)?, 1)?;
            }
        }
        for (request, scope, count) in distinct_programs(pipeline, take) {
            let (planner, needs) = (&pipeline.dit(&request).planner, pipeline.needs(&request, scope));
            let own = (!is_one_program).then(|| planner.plan_within(&needs, forecast.arena_bytes)).transpose()?;
            work.add(&planner.trace(&request, scope), &request, own.as_ref().unwrap_or(&plan), count)?;
        }
        Ok(Self {
            version: 1,
            request: describe(take, &shot.request, &pipeline.machine),
            plan: plan.origin.to_string(),
            planned_at: plan.origin.planned_at(),
            forecast,
            total_bytes: forecast.total_bytes(),
            budget_bytes: budget.bytes,
            budget: budget.to_string(),
            smallest_budget_bytes: pipeline.smallest_budget_bytes(planned),
            estimate: work.estimate(take),
            never_read: work.never_read(),
            ranks: None,
            traffic: work.traffic,
            pass_sent_bytes: work.pass_sent_bytes,
            stages: work.stages.into_values().collect(),
        })
    }
}

/// Each with the number of times that it runs. A take of one shot is shown as if it were made alone.
fn distinct_programs(pipeline: &Pipeline, take: &Take) -> Vec<(Request, Scope, u32)> {
    let mut distinct: Vec<(Request, Scope, u32)> = Vec::new();
    for (mut request, mut scope) in pipeline.programs_of(take) {
        if let ([only], Scope::Sample { .. }) = (&take.shots[..], scope) {
            (request, scope) = (only.request.clone(), take.whole_scope());
        }
        let needs = pipeline.needs(&request, scope);
        match distinct.iter_mut().find(|(request, scope, _)| Rc::ptr_eq(&pipeline.needs(request, *scope), &needs)) {
            Some((.., count)) => *count += 1,
            None => distinct.push((request, scope, 1)),
        }
    }
    distinct
}

impl BufferSummary {
    /// The buffer's name, without the prefix of the stage that is being shown.
    pub fn name_in(&self, stage: &str) -> &str {
        self.name.strip_prefix(stage).and_then(|rest| rest.strip_prefix('.')).unwrap_or(&self.name)
    }
}
