//! How long a request takes. A model with the real widths and a few layers runs on random weights, and its kernels'
//! times are then summed over the ops of the model at its real depth.

#[cfg(test)]
mod tests;
mod text;

use super::Findings;
use super::work::{Family, Work, kept_share, signature};
use crate::checkpoint::{Config, Statistics};
use crate::cli::say;
use crate::cuda::Gpu;
use crate::cuda::rehearsal::rehearse;
use crate::error::{Error, Result};
use crate::inputs::{Inputs, Tables};
use crate::planning::{Budget, Planner};
use h3run_plan::{
    ARCHITECTURE_8BIT_MIN, Bytes, Component, Device, Kernel, Model, Op, Products, Request, Schedule, Stage, Target,
    Tensor,
};
use serde::Serialize;
use std::collections::HashMap;

/// The last layer ends differently, so two are needed. A third gives a median.
const LAYERS: u32 = 3;
const FASTH3_SPARSITY: f64 = 0.9;
const DENOISE: &str = "denoise";

#[derive(Serialize)]
pub struct Speed {
    width: u32,
    height: u32,
    frames: u32,
    rows: u32,
    passes: u32,
    modes: Vec<Mode>,
}

#[derive(Serialize)]
struct Mode {
    /// As a run would ask for it.
    flags: String,
    pass_seconds: f64,
    /// FastH3 has a schedule of its own, so it has none.
    request_seconds: Option<f64>,
    stages: Vec<StageTime>,
}

#[derive(Serialize)]
struct StageTime {
    name: &'static str,
    /// The longer of the next two, since they overlap.
    seconds: f64,
    kernel_seconds: f64,
    /// If the disk was measured.
    read_seconds: Option<f64>,
    /// The slowest first. In the DiT they are those of one pass.
    steps: Vec<Step>,
}

/// All the calls of one kernel on one kind of tensor.
#[derive(Serialize)]
struct Step {
    /// These two are of the call with the most rows.
    #[serde(flatten)]
    work: Work,
    call_seconds: f64,
    calls: u32,
    seconds: f64,
    total_flops: f64,
}

/// The seconds of every call of each kernel, by its signature.
type Samples = HashMap<String, Vec<f64>>;

pub fn measure(
    gpu: &Gpu,
    cap: Option<Bytes>,
    model: &Model,
    request: &Request,
    disk_bytes_per_second: Option<f64>,
) -> Result<Speed> {
    let has_fp8 = gpu.architecture >= ARCHITECTURE_8BIT_MIN;
    let attention = if has_fp8 { " --attention 8bit" } else { "" };
    let choices = [
        (Products::Exact, None, "--linear bf16".into()),
        (Products::Int8, None, format!("--linear int8{attention}")),
        (Products::Fp8, None, format!("--linear fp8{attention}")),
        (Products::Int8, Some(FASTH3_SPARSITY), format!("--linear int8{attention} --vsa-sparsity {FASTH3_SPARSITY}")),
    ];
    let one_pass = Request { schedule: Schedule::even(1, [1.0; 2]).map_err(Error::Failed)?, ..request.clone() };
    let (passes, mut samples, mut modes) = (request.schedule.passes(), Samples::new(), Vec::new());
    for (products, sparsity, flags) in choices.into_iter().filter(|choice| has_fp8 || choice.0 != Products::Fp8) {
        say(format_args!("Timing the kernels of {flags}"));
        let (mut model, budget) = (model.clone(), Budget::available(Some(gpu))?.capped(cap));
        model.variant.sparsity = sparsity;
        let is_attention_8bit = has_fp8 && products != Products::Exact;
        let target = Target { products, is_attention_8bit, ..Target::new(Device::Cuda) };
        let planner = Planner { model: &model, target, budget: &budget, envelope: None };
        let read_bytes = read_bytes(&planner, request)?;
        // The decoders are the same in every mode.
        samples.extend(time_kernels(gpu, &planner, &one_pass, modes.is_empty())?);

        let mut mode = Mode { flags, pass_seconds: 0.0, request_seconds: None, stages: Vec::new() };
        for (stage, read_bytes) in planner.trace(&one_pass).stages.iter().zip(read_bytes) {
            let steps = tally(stage, &samples, kept_share(request, sparsity))?;
            let mut kernel_seconds = steps.iter().map(|step| step.seconds).sum();
            if stage.name == DENOISE {
                mode.pass_seconds = kernel_seconds;
                kernel_seconds *= f64::from(passes);
            }
            let read_seconds = disk_bytes_per_second.map(|rate| read_bytes as f64 / rate);
            let seconds = read_seconds.unwrap_or(0.0).max(kernel_seconds);
            mode.stages.push(StageTime { name: stage.name, seconds, kernel_seconds, read_seconds, steps });
        }
        mode.request_seconds = sparsity.is_none().then(|| mode.stages.iter().map(|stage| stage.seconds).sum());
        if sparsity.is_some() {
            mode.stages.retain(|stage| stage.name == DENOISE);
        }
        modes.push(mode);
    }
    let Request { width, height, frames, .. } = *request;
    Ok(Speed { width, height, frames, rows: request.rows(), passes, modes })
}

/// What each stage of a real run would read within this budget. It refuses what a run would refuse.
fn read_bytes(planner: &Planner, request: &Request) -> Result<Vec<u64>> {
    let program = planner.trace(request);
    let stages = planner.plan(&program, request)?.residency.stages;
    Ok(Vec::from_iter(stages.iter().map(|stage| {
        let parts = stage.loads.iter().flat_map(|load| &program.groups[load.group as usize].parts);
        parts.map(|part| part.elements * part.published.bytes()).sum()
    })))
}

fn time_kernels(gpu: &Gpu, planner: &Planner, request: &Request, decodes: bool) -> Result<Samples> {
    let mut model = planner.model.clone();
    model.transformer.num_layers = model.transformer.num_layers.min(LAYERS);
    model.vae.decoder_num_layers = model.vae.decoder_num_layers.min(LAYERS);
    let planner = Planner { model: &model, ..*planner };
    let program = planner.trace(request);
    // No layer is resident, so this is the least that a run would take.
    let bound = planner.plan(&program, request)?.bound;
    Budget::confirm_available(Some(gpu), bound.layout().arena_bytes())?;

    let [video_statistics, audio_statistics] = [Component::VideoVae, Component::AudioVae].map(Statistics::official);
    let config = Config { model: model.clone(), video_statistics, audio_statistics };
    let inputs = Inputs::new(&program, &config, request, 0, Tables::new());
    let last = program.stages.iter().position(|stage| stage.name == DENOISE).filter(|_| !decodes);
    let times = rehearse(gpu, &bound, &inputs, last.map_or(program.stages.len(), |index| index + 1))?;
    let mut samples = Samples::new();
    for (kernel, seconds) in program.stages.iter().flat_map(kernels).zip(times.concat()) {
        samples.entry(signature(kernel)).or_default().push(seconds);
    }
    samples.values_mut().for_each(|seconds| seconds.sort_by(f64::total_cmp));
    Ok(samples)
}

fn kernels(stage: &Stage) -> impl Iterator<Item = &Kernel<Tensor>> {
    stage.ops.iter().filter_map(|op| if let Op::Compute(kernel) = op { Some(kernel) } else { None })
}

fn tally(stage: &Stage, samples: &Samples, kept_share: f64) -> Result<Vec<Step>> {
    let mut steps: Vec<Step> = Vec::new();
    for kernel in kernels(stage) {
        let work = Work::of(kernel, kept_share);
        let untimed = || Error::Failed(format!("{work:?} of {} was not timed, which is a bug", stage.name));
        let seconds = samples.get(&signature(kernel)).map(|all| all[all.len() / 2]).ok_or_else(untimed)?;
        let Some(step) = steps.iter_mut().find(|step| step.work.is_same_step(&work)) else {
            steps.push(Step { total_flops: work.flops, work, call_seconds: seconds, calls: 1, seconds });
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
    fn sum_over(&self, family: Family, of: impl Fn(&Step) -> f64) -> f64 {
        self.steps.iter().filter(|step| step.work.family == family).map(of).sum()
    }
}

impl Findings for Speed {}
