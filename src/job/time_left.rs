//! How long the rest of a take, and of the whole command, will need.
//!
//! The plan gives each stage an estimated time. As stages run, their real times correct the estimate.

use super::estimate::{Rates, exchange_seconds};
use h3run_plan::{Cost, Op, Program, Stage};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// The planned seconds of some programs, by stage.
#[derive(Clone, Default)]
pub struct PlannedSeconds(BTreeMap<Stage, f64>);

impl PlannedSeconds {
    /// Estimates a program. For a sketch, `copies` says how many ops each op stands for, and otherwise it is empty.
    pub fn of(program: &Program, copies: &[u64], rates: &Rates, kept_share: f64) -> Self {
        let mut copies = copies.iter().chain(std::iter::repeat(&1));
        let stages = program.stages.iter().map(|stage| {
            let (mut seconds, mut groups) = (0.0, BTreeSet::new());
            for (op, &copies) in stage.ops.iter().zip(&mut copies) {
                match op {
                    Op::Compute(kernel) => {
                        seconds += copies as f64 * rates.kernel_seconds(&Cost::of(kernel, kept_share))
                    }
                    Op::Exchange(transfers) => seconds += copies as f64 * exchange_seconds(transfers),
                    Op::Acquire(group) => _ = groups.insert(*group as usize),
                    _ => {}
                }
            }
            (
                stage.id,
                rates.read_seconds(groups.iter().map(|&group| program.groups[group].loaded_bytes()).sum()).max(seconds),
            )
        });
        Self(stages.collect())
    }

    pub fn sum<'a>(all: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for other in all {
            sum.add(other, 1.0);
        }
        sum
    }

    pub fn total(&self) -> f64 {
        self.0.values().sum()
    }

    pub fn add(&mut self, other: &Self, factor: f64) {
        for (&stage, seconds) in &other.0 {
            let own = self.0.entry(stage).or_default();
            *own = (*own + factor * seconds).max(0.0);
        }
    }
}

#[derive(Clone)]
pub struct TimeLeft {
    /// What has yet to run of this take, and of the takes after it.
    pub take: PlannedSeconds,
    pub later_takes: PlannedSeconds,
    /// For each stage, the planned and the real seconds of what has run.
    done: BTreeMap<Stage, [f64; 2]>,
}

impl TimeLeft {
    pub fn new(take: PlannedSeconds, later_takes: PlannedSeconds) -> Self {
        Self { take, later_takes, done: BTreeMap::new() }
    }

    /// Notes that a `share` of one of a program's stages has run, and took `seconds`.
    pub fn record(&mut self, program: &PlannedSeconds, stage: Stage, share: f64, seconds: f64) {
        let planned = share * program.0.get(&stage).unwrap_or(&0.0);
        self.take.add(&PlannedSeconds([(stage, planned)].into()), -1.0);
        if planned > 0.0 {
            let [all_planned, all_real] = self.done.entry(stage).or_default();
            (*all_planned, *all_real) = (*all_planned + planned, *all_real + seconds);
        }
    }

    /// The time left for this take, and for all if others follow. A stage that has not run gets the average pace.
    pub fn estimate(&self) -> (Duration, Option<Duration>) {
        let [planned, real] = [0, 1].map(|index| self.done.values().map(|both| both[index]).sum::<f64>());
        let usual = if planned > 0.0 { real / planned } else { 1.0 };
        let pace = |stage| self.done.get(stage).map_or(usual, |[planned, real]| real / planned);
        let [take, later] = [&self.take, &self.later_takes]
            .map(|left| left.0.iter().map(|(stage, seconds)| seconds * pace(stage)).sum::<f64>());
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        (duration(take), (later > 0.0).then(|| duration(take + later)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stage_goes_by_its_own_pace_once_it_has_one() {
        let take = PlannedSeconds([(Stage::Text, 1.0), (Stage::Denoise, 100.0), (Stage::VideoDecode, 10.0)].into());
        let mut left = TimeLeft::new(take.clone(), take.clone());
        let seconds =
            |left: &TimeLeft| [left.estimate().0, left.estimate().1.unwrap()].map(|time| time.as_secs_f64().round());
        assert_eq!(seconds(&left), [111.0, 222.0]);
        left.record(&take, Stage::Text, 1.0, 28.0);
        left.record(&take, Stage::Denoise, 0.25, 50.0);
        assert_eq!(seconds(&left), [150.0 + 30.0, 180.0 + 28.0 + 200.0 + 30.0]);
    }
}
