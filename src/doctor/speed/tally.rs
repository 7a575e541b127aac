//! The time of a stage, as the sum of its kernels' times.

use super::timer::Samples;
use crate::doctor::work::{Family, Work, kernels, signature};
use crate::error::{Error, Result};
use h3run_plan::{Stage, StageOps};
use serde::Serialize;

#[derive(Serialize)]
pub struct StageTime {
    pub name: Stage,
    /// The longer of computing and reading, since they overlap.
    pub seconds: f64,
    pub kernel_seconds: f64,
    /// The time to read the weights, if the disk was measured.
    pub read_seconds: Option<f64>,
    /// The kernels, the slowest first. In the DiT they are those of one pass.
    pub steps: Vec<KernelTime>,
}

/// All the calls of one kernel on one kind of tensor.
#[derive(Serialize)]
pub struct KernelTime {
    /// The work of the call with the most rows. `call_seconds` is that call's too.
    #[serde(flatten)]
    pub work: Work,
    pub call_seconds: f64,
    pub calls: u32,
    pub seconds: f64,
    pub total_flops: f64,
}

/// Sums the timed samples over the kernels of a stage. The slowest step comes first.
pub fn tally(stage: &StageOps, samples: &Samples, kept_share: f64) -> Result<Vec<KernelTime>> {
    let mut steps: Vec<KernelTime> = Vec::new();
    for kernel in kernels(stage) {
        let work = Work::of(kernel, kept_share);
        let untimed = || Error::failed(format!("{work:?} of {} was not timed, which is a bug", stage.id));
        let seconds = samples.get(&signature(kernel)).map(|all| all[all.len() / 2]).ok_or_else(untimed)?;
        let Some(step) = steps.iter_mut().find(|step| step.work.is_same_step(&work)) else {
            steps.push(KernelTime { total_flops: work.flops, work, call_seconds: seconds, calls: 1, seconds });
            continue;
        };
        (step.calls, step.seconds) = (step.calls + 1, step.seconds + seconds);
        step.total_flops += work.flops;
        if work.shape[0] > step.work.shape[0] {
            (step.work, step.call_seconds) = (work, seconds);
        }
    }
    steps.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    Ok(steps)
}

impl StageTime {
    pub fn sum_over(&self, family: Family, of: impl Fn(&KernelTime) -> f64) -> f64 {
        // `sum` would give -0.0 for a family with no steps, and that prints with its sign.
        self.steps.iter().filter(|step| step.work.family == family).fold(0.0, |sum, step| sum + of(step))
    }
}
