//! Sums the timings up into the rates from which `h3run plan` estimates any request.

use super::{Family, KernelTime, Mode, Speed};
use crate::job::estimate::Rates;
use h3run_plan::Stage;
use std::collections::BTreeMap;

impl Speed {
    pub fn rates(&self, disk_bytes_per_second: Option<f64>) -> Rates {
        // Sol-Attn's work depends on the data, so its time says nothing about a rate.
        let is_known = |step: &&KernelTime| step.work.family != Family::Attention || step.work.name == "route_tiles";
        let of_draft = self.draft.iter().flat_map(steps).filter(is_known);
        let mut sums = BTreeMap::<String, [f64; 2]>::new();
        for step in self.modes.iter().flat_map(steps).chain(of_draft) {
            if let Some(kind) = step.work.arithmetic {
                let [flops, seconds] = sums.entry(kind.to_string()).or_default();
                (*flops, *seconds) = (*flops + step.total_flops, *seconds + step.seconds);
            }
        }
        // The other stages' kernels are too small to show the bandwidth.
        let passes = self.modes.iter().flat_map(|mode| &mode.stages).filter(|stage| stage.name == Stage::Denoise);
        let streaming = passes.flat_map(|stage| &stage.steps).filter(|step| step.work.arithmetic.is_none());
        let (bytes, seconds) = streaming
            .fold((0.0, 0.0), |(bytes, seconds), step| (bytes + step.work.bytes as f64, seconds + step.call_seconds));
        let rate = |work: f64, seconds: f64| Some(work / seconds).filter(|rate| rate.is_normal());
        Rates {
            rows: self.rows,
            flops_per_second: sums
                .into_iter()
                .filter_map(|(kind, [flops, seconds])| Some((kind, rate(flops, seconds)?)))
                .collect(),
            memory_bytes_per_second: rate(bytes, seconds),
            disk_bytes_per_second,
        }
    }
}

fn steps(mode: &Mode) -> impl Iterator<Item = &KernelTime> {
    mode.stages.iter().flat_map(|stage| &stage.steps)
}
