//! Times each kernel of a real run on random weights.
//!
//! The ops run in their real order on one another's results, so indices are valid, and caches are as warm as in a run.

use crate::doctor::trial::{Trial, TrialWeights};
use crate::doctor::work::signature;
use crate::error::Result;
use crate::runtime::backend::{Backend, Stopwatch, View};
use crate::runtime::cuda::Gpu;
use crate::runtime::executor::{Probe, Sink};
use h3run_plan::{Bytes, Kernel, Model, Output, Request, Stage, StageOps, Target, Tensor};
use std::collections::HashMap;

/// The seconds of every call of each kernel, in rising order, by the kernel's signature.
pub type Samples = HashMap<String, Vec<f64>>;

pub struct Timer<'a> {
    pub gpu: &'a Gpu,
    pub cap: Option<Bytes>,
    pub samples: Samples,
    /// The first result that was not finite. Times that were taken on NaN flatter a GPU.
    pub non_finite: Option<String>,
}

struct Stopwatches<F> {
    is_timed: F,
    /// The stopwatch of each kernel that has been launched, with the kernel's signature.
    started: Vec<(String, Stopwatch)>,
}

impl<F: Fn(Stage) -> bool + Send> Probe for Stopwatches<F> {
    fn run(
        &mut self,
        stage: &StageOps,
        traced: &Kernel<Tensor>,
        placed: &Kernel<View>,
        backend: &mut dyn Backend,
    ) -> Result {
        if !(self.is_timed)(stage.id) {
            return backend.run(placed);
        }
        self.started.push((signature(traced), backend.run_timed(placed)?));
        Ok(())
    }
}

/// Drops the results, but remembers the first that is not finite.
pub struct FiniteWatch<'a>(pub &'a mut Option<String>);

impl Sink for FiniteWatch<'_> {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        let is_finite = || bytes.as_chunks().0.iter().all(|&value| f32::from_ne_bytes(value).is_finite());
        if output != Output::Frames && !is_finite() {
            self.0.get_or_insert_with(|| format!("on random weights, the result {output:?} is not finite"));
        }
        Ok(())
    }

    fn takes_non_finite(&self) -> bool {
        true
    }
}

impl<'a> Timer<'a> {
    pub fn new(gpu: &'a Gpu, cap: Option<Bytes>) -> Self {
        Self { gpu, cap, samples: Samples::new(), non_finite: None }
    }

    /// Adds samples for the kernels of the stages whose names `is_timed` accepts.
    pub fn time(
        &mut self,
        model: &Model,
        request: &Request,
        target: Target,
        decodes: bool,
        is_timed: impl Fn(Stage) -> bool + Send,
    ) -> Result {
        let trial = Trial {
            gpu: Some(self.gpu),
            cap: self.cap,
            weights: TrialWeights::Random(model),
            request,
            target,
            decodes,
        };
        let (mut stopwatches, mut samples) = (Stopwatches { is_timed, started: Vec::new() }, Samples::new());
        trial.prepare(|execution, executor| {
            let sink = &mut FiniteWatch(&mut self.non_finite);
            // The first round loads each kernel's code, and raises the clocks.
            executor.run(execution, sink)?;
            executor.run_probed(execution, sink, Some(&mut stopwatches))
        })?;
        for (signature, stopwatch) in stopwatches.started {
            samples.entry(signature).or_default().push(stopwatch()?);
        }
        samples.values_mut().for_each(|seconds| seconds.sort_by(f64::total_cmp));
        self.samples.extend(samples);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::speed::tests::{narrow_model, request};
    use crate::doctor::work::kernels;
    use crate::testing::allocations::share_hot_threads;
    use h3run_plan::Device;

    #[test]
    fn the_executor_gives_a_stopwatch_for_each_kernel_of_a_timed_stage() {
        let (_threads, model, request) = (share_hot_threads(), narrow_model(), request([32, 32, 22], 3, 2));
        let (weights, target) = (TrialWeights::Random(&model), Target::new(Device::Cpu));
        let trial = Trial { gpu: None, cap: None, weights, request: &request, target, decodes: false };
        let (mut probe, mut non_finite) =
            (Stopwatches { is_timed: |stage| stage == Stage::Denoise, started: Vec::new() }, None);
        let expected = trial.prepare(|execution, executor| {
            executor.run_probed(execution, &mut FiniteWatch(&mut non_finite), Some(&mut probe))?;
            let timed = execution.bound.program().stages.iter().filter(|stage| stage.id == Stage::Denoise);
            Ok(Vec::from_iter(timed.flat_map(kernels).map(signature)))
        });
        let signatures =
            probe.started.into_iter().map(|(signature, stopwatch)| stopwatch().map(|_| signature).unwrap());
        assert_eq!((Vec::from_iter(signatures), non_finite), (expected.unwrap(), None));
    }
}
