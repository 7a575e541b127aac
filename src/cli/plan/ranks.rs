//! What each of several ranks needs, and what they gain over one.

use super::summary::Summary;
use crate::error::{ErrorKind, Result};
use crate::pipeline::Pipeline;
use crate::pipeline::estimate::LINK_BYTES_PER_SECOND;
use crate::pipeline::planner::NCCL_BYTES;
use h3run_plan::{Forecast, Ranks, Traffic};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct RanksSummary {
    pub each: Vec<RankSummary>,
    /// It is within each rank's allowance.
    pub nccl_allowance_bytes: u64,
    pub link_bytes_per_second: f64,
    /// Each stage takes as long as it does on its slowest rank.
    pub estimated_seconds: f64,
    /// These two are absent if one rank alone would not fit the budget.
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
    /// The most in any one pass.
    pub pass_sent_bytes: u64,
    /// These two are by stage. The times also have the start-up and the output.
    pub flops: BTreeMap<&'static str, f64>,
    pub estimated_seconds: BTreeMap<&'static str, f64>,
}

/// Plans the command once for each rank, and once for one alone.
pub fn compare(pipeline: &mut Pipeline) -> Result<RanksSummary> {
    let each = pipeline.ranks().all().map(|ranks| RankSummary::new(pipeline, ranks)).collect::<Result<Vec<_>>>()?;
    let alone = match RankSummary::new(pipeline, Ranks::ONE) {
        Err(error) if error.kind() == ErrorKind::DoesNotFit => None,
        alone => Some(alone?),
    };
    let slowest = |stage| each.iter().filter_map(|rank| rank.estimated_seconds.get(stage)).copied().fold(0.0, f64::max);
    let estimated_seconds = each[0].estimated_seconds.keys().map(slowest).sum();
    Ok(RanksSummary {
        estimated_gain: alone.as_ref().map(|alone| alone.seconds() / estimated_seconds),
        each,
        nccl_allowance_bytes: NCCL_BYTES,
        link_bytes_per_second: LINK_BYTES_PER_SECOND,
        estimated_seconds,
        alone,
    })
}

impl RankSummary {
    fn new(pipeline: &mut Pipeline, ranks: Ranks) -> Result<Self> {
        pipeline.become_rank(ranks);
        let planned = pipeline.plan()?;
        let Summary {
            forecast, total_bytes, smallest_budget_bytes, traffic, pass_sent_bytes, stages, estimate, ..
        } = Summary::new(pipeline, &planned)?;
        let of_stages = stages.iter().filter_map(|stage| Some((stage.name, stage.estimated_seconds?)));
        let of_host =
            estimate.iter().flat_map(|all| [("start_up", all.start_up_seconds), ("output", all.output_seconds)]);
        Ok(Self {
            rank: ranks.rank,
            forecast,
            total_bytes,
            smallest_budget_bytes,
            traffic,
            pass_sent_bytes,
            flops: stages.iter().map(|stage| (stage.name, stage.flops.values().sum())).collect(),
            estimated_seconds: of_stages.chain(of_host).collect(),
        })
    }

    pub fn seconds(&self) -> f64 {
        self.estimated_seconds.values().sum()
    }
}
