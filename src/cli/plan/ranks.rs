//! What each of several ranks needs, and what they gain over one.

use super::figures::{RankSummary, RanksSummary, Summary};
use super::summary::summarise;
use crate::engine::Resolved;
use crate::error::{ErrorKind, Result};
use crate::job::Job;
use crate::job::estimate::LINK_BYTES_PER_SECOND;
use crate::job::planner::NCCL_BYTES;
use h3run_plan::Ranks;

/// Plans the command once for each rank, and once for one alone.
pub fn compare(resolved: &Resolved) -> Result<RanksSummary> {
    let each = resolved.planners.ranks().all().map(|ranks| of_rank(resolved, ranks)).collect::<Result<Vec<_>>>()?;
    let alone = match of_rank(resolved, Ranks::ONE) {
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

fn of_rank(resolved: &Resolved, ranks: Ranks) -> Result<RankSummary> {
    let planners = resolved.planners.changed(ranks, resolved.planners.budget())?;
    let job = Job::new(resolved.starts_from_scratch(), &planners, resolved.previews(), false)?;
    let Summary { forecast, total_bytes, smallest_budget_bytes, traffic, pass_sent_bytes, stages, estimate, .. } =
        summarise(resolved, &planners, &job)?;
    let of_stages = stages.iter().filter_map(|stage| Some((stage.name, stage.estimated_seconds?)));
    let of_host = estimate.iter().flat_map(|all| [("start_up", all.start_up_seconds), ("output", all.output_seconds)]);
    Ok(RankSummary {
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
