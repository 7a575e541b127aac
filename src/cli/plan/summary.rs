//! The figures of a command's largest take.

use super::figures::Summary;
use super::work::Work;
use crate::cli::messages::describe;
use crate::engine::Resolved;
use crate::error::Result;
use crate::job::{Job, Planners, Step, TakeStart, distinct};
use crate::request::{Shot, Take};

pub fn largest_shot(resolved: &Resolved) -> (&Take, &Shot) {
    let size = |Shot { request, .. }: &Shot| {
        (u64::from(request.width * request.height) * u64::from(request.frames), request.rows())
    };
    let shots = resolved.takes.iter().flat_map(|take| take.shots.iter().map(move |shot| (take, shot)));
    shots.max_by_key(|(_, shot)| size(shot)).expect("a command has a shot")
}

/// Describes the take that has the largest shot, as if it were made alone. Only the smallest budget is that of the
/// `whole` job. Stages that the take's programs have in common are added up.
pub fn summarise(resolved: &Resolved, planners: &Planners, whole: &Job) -> Result<Summary> {
    let (take, shot) = largest_shot(resolved);
    let job = match whole.takes.len() {
        1 => whole,
        _ => &Job::new(vec![TakeStart::from_scratch(take)], planners, resolved.previews(), false)?,
    };
    let origin = job.origin()?;
    let (forecast, work) = (job.memory.forecast, work_of(resolved, job)?);
    Ok(Summary {
        version: 1,
        request: describe(take, &shot.request, &resolved.machine),
        plan: origin.to_string(),
        planned_at: origin.planned_at(),
        forecast,
        total_bytes: forecast.total_bytes(),
        budget_bytes: planners.budget().bytes,
        budget: planners.budget().to_string(),
        smallest_budget_bytes: whole.memory.smallest_arena_bytes() + whole.memory.forecast.overhead_bytes(),
        estimate: work.estimate(take, planners.ranks()),
        never_read: work.never_read(),
        batch: None,
        ranks: None,
        traffic: work.traffic,
        pass_sent_bytes: work.pass_sent_bytes,
        stages: work.stages.into_values().collect(),
    })
}

fn work_of<'a>(resolved: &'a Resolved, job: &Job) -> Result<Work<'a>> {
    let mut work = Work::new(resolved, &job.memory);
    for (program, count) in distinct(job.steps.iter().filter_map(Step::estimated_program)) {
        // Only its first run reads the weights that are kept.
        work.add(program, 1)?;
        if count > 1 {
            work.add(program, count - 1)?;
        }
    }
    Ok(work)
}

/// The estimated time of all a command's takes. There is none for the CPU.
pub fn batch_seconds(resolved: &Resolved) -> Result<Option<f64>> {
    let mut seconds = 0.0;
    for part in resolved.parts() {
        let work = work_of(part, &part.job(part.starts_from_scratch(), false)?)?;
        let Some(estimate) = work.estimate(largest_shot(part).0, part.planners.ranks()) else { return Ok(None) };
        // The estimate has every take's stages, but the end of only one MP4.
        seconds += estimate.seconds + (part.takes.len() - 1) as f64 * estimate.output_seconds;
    }
    Ok(Some(seconds))
}
