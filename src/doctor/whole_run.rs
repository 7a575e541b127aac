//! A whole run of the demo model on the GPU, against the same run on the CPU.
//!
//! The kernels have checks of their own. This one covers what lies between them: direct reads into pinned memory,
//! copies on the readers' streams, the fences that free a slot of the ring, and the downloads.

use super::report::{DISTRUST, Findings};
use crate::doctor::trial::{Trial, TrialWeights};
use crate::error::{Error, Result};
use crate::request::tokens::present;
use crate::runtime::cuda::Gpu;
use crate::runtime::cuda::parity::operands::decode;
use crate::runtime::cuda::parity::relative_error;
use crate::runtime::executor::Sink;
use crate::weights::{Checkpoint, Purpose, WeightOptions, tiny};
use h3run_plan::{Bytes, Component, Condition, DType, Device, Footage, Output, Request, Role, Schedule, Target};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

/// The limit for the relative error. The GPU computes in 16 bits and the CPU in f32, which makes them differ by about
/// 1e-2.
const ERROR_MAX: f64 = 4e-2;
/// The passes that are run. In the second, the DiT's layers are read again into slots that the first has used.
const PASSES: u32 = 2;
const MID_GREY: f32 = 127.5;

#[derive(Serialize)]
pub struct WholeRun {
    stages: Vec<h3run_plan::Stage>,
    /// The weights that went through the reader to the GPU.
    read_bytes: u64,
    error_limit: f64,
    results: Vec<Comparison>,
}

#[derive(Serialize)]
struct Comparison {
    name: &'static str,
    /// The error relative to the CPU's result. It is NaN if either side has one, which JSON shows as null.
    error: f64,
}

/// The values of each kind of result. The latents are those of every pass.
#[derive(Default)]
struct Results(BTreeMap<&'static str, Vec<f32>>);

impl Sink for Results {
    fn accept(&mut self, output: Output, bytes: &[u8]) -> Result {
        let name = match output {
            Output::PromptEmbeds => "prompt_embeds",
            Output::State { state, .. } => state.name(),
            Output::Probes(_) | Output::Preview { .. } => return Ok(()),
            Output::Frames => "video",
            Output::Audio => "audio",
            Output::Encoded(_) => return Err(Error::unexpected(output)),
        };
        let values = self.0.entry(name).or_default();
        match output {
            // Counted from black, a flat grey picture would be close to any other.
            Output::Frames => values.extend(bytes.iter().map(|&level| f32::from(level) - MID_GREY)),
            _ => values.extend(decode(DType::F32, bytes)),
        }
        Ok(())
    }

    fn takes_non_finite(&self) -> bool {
        true
    }
}

pub fn check(gpu: &Gpu, cap: Option<Bytes>) -> Result<WholeRun> {
    let folder = tempfile::tempdir().and_then(|folder| tiny::write(folder.path(), &tiny::model()).map(|()| folder));
    let folder = folder.map_err(|error| {
        let temporary = std::env::temp_dir();
        Error::failed(format!(
            "cannot write the demo model in {}: {error}; set TMPDIR to another folder",
            temporary.display()
        ))
    })?;
    // A reference clip with sound takes the run through all three encoders.
    let clip = Footage { size: [32, 32], frames: 13 };
    let items = vec![Condition { role: Role::Reference, footage: Some(clip), sound_latents: 3 }];
    let choice = WeightOptions { model_path: Some(folder.path().into()), ..WeightOptions::default() };
    let checkpoint = Checkpoint::open(choice, Component::transformer_for(&items), !items.is_empty(), Purpose::Run)?;
    let (token_ids, conditions) = present(&checkpoint.tokenizer()?, "A fox.", items)?;
    let schedule = Schedule::even(PASSES, checkpoint.recipe.shifts).map_err(Error::failed)?;
    let request = Request { width: 32, height: 32, frames: 22, tokens: token_ids.len() as u32, schedule, conditions };

    let run = |gpu, device| {
        let weights = TrialWeights::Stored { checkpoint: &checkpoint, token_ids: &token_ids };
        // Small chunks take even this request through the loops over rows more than once.
        let (target, mut results) = (Target { chunk_rows: 64, ..Target::new(device) }, Results::default());
        let trial = Trial { gpu, cap, weights, request: &request, target, decodes: true };
        trial
            .prepare(|execution, executor| executor.run(execution, &mut results))
            .map(|timings| (results, timings.stages))
    };
    let ((actual, stages), (expected, _)) = (run(Some(gpu), Device::Cuda)?, run(None, Device::Cpu)?);
    Ok(WholeRun {
        stages: stages.iter().map(|stage| stage.name).collect(),
        read_bytes: stages.iter().map(|stage| stage.read_bytes).sum(),
        error_limit: ERROR_MAX,
        results: compare(&actual, &expected),
    })
}

fn compare(actual: &Results, expected: &Results) -> Vec<Comparison> {
    Vec::from_iter(expected.0.iter().map(|(&name, expected)| {
        let actual = actual.0.get(name).filter(|actual| actual.len() == expected.len());
        Comparison { name, error: actual.map_or(f64::INFINITY, |actual| relative_error(actual, expected)) }
    }))
}

impl Comparison {
    fn problem(&self) -> Option<String> {
        let Self { name, error } = self;
        match error {
            ..=ERROR_MAX => None,
            _ if error.is_nan() => Some(format!("{name}: it has a NaN")),
            _ => Some(format!("{name}: the GPU differs from the CPU by {error:.1e}, and the limit is {ERROR_MAX:.1e}")),
        }
    }
}

impl Findings for WholeRun {
    fn problem(&self) -> Option<Error> {
        self.results.iter().find_map(Comparison::problem).map(Error::failed)
    }
}

impl fmt::Display for WholeRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stages, read) = (self.stages.len(), Bytes(self.read_bytes));
        writeln!(f, "the demo model ran through {stages} stages, with {read} of weights streamed")?;
        for result @ Comparison { name, error } in &self.results {
            writeln!(f, "{}", result.problem().unwrap_or_else(|| format!("{name}: within {error:.1e} of the CPU")))?;
        }
        if self.problem().is_some() {
            writeln!(f, "{DISTRUST}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::testing::gpu;
    use crate::testing::allocations::share_hot_threads;

    #[test]
    fn a_nan_a_wrong_value_or_a_short_result_fails() {
        let results = |values: &[f32]| {
            let mut results = Results::default();
            results.accept(Output::Audio, bytemuck::cast_slice(values)).map(|()| results).unwrap()
        };
        let problem = |actual: &[f32]| compare(&results(actual), &results(&[1.0, 2.0]))[0].problem();
        assert_eq!(problem(&[1.01, 2.0]), None);
        assert_eq!(problem(&[1.0, f32::NAN]).unwrap(), "audio: it has a NaN");
        for wrong in [&[1.0, 2.2][..], &[1.0], &[1.0, f32::INFINITY]] {
            assert!(problem(wrong).unwrap().contains("differs from the CPU"));
        }
    }

    #[test]
    fn cuda_the_demo_model_runs_through_every_stage_and_agrees_with_the_cpu() {
        let Some(gpu) = gpu() else { return };
        let _threads = share_hot_threads();
        let pipeline = check(&gpu, None).unwrap();
        println!("{pipeline}");
        assert!(pipeline.problem().is_none());
        assert_eq!(pipeline.stages.len(), 8);
        let names = Vec::from_iter(pipeline.results.iter().map(|result| result.name));
        assert_eq!(names, ["audio", "audio_latents", "latents", "prompt_embeds", "video"]);
        assert!(pipeline.results.iter().all(|result| result.error > 0.0), "the two back ends must both have run");
    }
}
