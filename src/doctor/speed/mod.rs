//! How long a request takes. A model with the real widths and a few layers runs on random weights, and its kernels'
//! times are then summed over the ops of the model at its real depth.

mod encoders;
mod rates;
mod tally;
#[cfg(test)]
pub mod tests;
mod text;
mod timer;

use super::Findings;
use super::work::{FASTH3_SPARSITY, Family};
use crate::doctor::trial::{with_one_pass, with_small_text_encoder};
use crate::error::{Error, ErrorKind, Result};
use crate::events::{DoctorEvent, emit};
use crate::job::planner::Planner;
use crate::memory::Budget;
use crate::runtime::cuda::Gpu;
use encoders::EncodedInput;
use h3run_plan::{
    ARCHITECTURE_8BIT_MIN, Adapter, Bytes, Device, MatmulPrecision, Model, NVFP4_ARCHITECTURES, Preset, Request, Scope,
    Stage, Target, kept_share,
};
use serde::Serialize;
use tally::{KernelTime, StageTime, tally};
use timer::Timer;

/// The layers that are run. The last ends differently, so two are needed, and a third gives a median.
const LAYERS: u32 = 3;
const LORA_RANK: u32 = 128;

#[derive(Serialize)]
pub struct Speed {
    width: u32,
    height: u32,
    frames: u32,
    rows: u32,
    passes: u32,
    /// `wgmma` or `mma-sync`.
    kernels: &'static str,
    /// Whether a comparison with the CPU failed, or a timed result was not finite. A wrong kernel may also be too fast.
    pub has_wrong_results: bool,
    /// The first result that had a NaN or an infinity.
    non_finite: Option<String>,
    modes: Vec<Mode>,
    /// The time with a LoRA. It is not among the `modes`, because scripts pass their flags to real runs, and its flags
    /// name no LoRA file.
    lora: Option<Lora>,
    /// `--preset draft`, as far as this GPU has it. Its pass is one with Sol-Attn.
    draft: Option<Mode>,
    encoders: Vec<EncodedInput>,
    /// What did not fit, and why. The LoRA, the draft and the encoders may be left out, since the request itself does
    /// not need them.
    untimed: Vec<String>,
}

#[derive(Serialize)]
struct Lora {
    rank: u32,
    #[serde(flatten)]
    mode: Mode,
}

#[derive(Serialize)]
struct Mode {
    /// The flags with which a run would ask for this mode.
    flags: String,
    pass_seconds: f64,
    /// The time of the whole request. FastH3 has a schedule of its own, and a draft's passes differ from one another,
    /// so those have none.
    request_seconds: Option<f64>,
    stages: Vec<StageTime>,
}

pub fn measure(
    gpu: &Gpu,
    cap: Option<Bytes>,
    model: &Model,
    request: &Request,
    disk_bytes_per_second: Option<f64>,
) -> Result<Speed> {
    let has_fp8 = gpu.architecture >= ARCHITECTURE_8BIT_MIN;
    let attention = if has_fp8 { " --attention 8bit" } else { "" };
    let int8 = format!("--linear int8{attention}");
    let target_for = |matmuls| Target {
        matmuls,
        is_attention_8bit: has_fp8 && matmuls != MatmulPrecision::Exact,
        ..Target::new(Device::Cuda)
    };
    let choices = [
        (MatmulPrecision::Exact, None, "--linear bf16".into()),
        (MatmulPrecision::Int8, None, int8.clone()),
        (MatmulPrecision::Fp8, None, format!("--linear fp8{attention}")),
        (MatmulPrecision::Int8, Some(FASTH3_SPARSITY), format!("{int8} --vsa-sparsity {FASTH3_SPARSITY}")),
    ];
    let (mut timer, mut modes, mut untimed) = (Timer::new(gpu, cap), Vec::new(), Vec::new());
    for (matmuls, sparsity, flags) in choices.into_iter().filter(|choice| has_fp8 || choice.0 != MatmulPrecision::Fp8) {
        emit(DoctorEvent::TimingKernels { flags: &flags, has_lora: false });
        let mut model = model.clone();
        model.variant.sparsity = sparsity;
        modes.push(time_mode(&mut timer, &model, request, target_for(matmuls), flags, disk_bytes_per_second)?);
    }

    emit(DoctorEvent::TimingKernels { flags: &int8, has_lora: true });
    let lora = time_mode(
        &mut timer,
        &with_lora(model),
        request,
        target_for(MatmulPrecision::Int8),
        int8,
        disk_bytes_per_second,
    );
    let lora = if_it_fits("a LoRA", lora, &mut untimed)?.map(|mode| Lora { rank: LORA_RANK, mode });

    let flags = "--preset draft";
    emit(DoctorEvent::TimingKernels { flags, has_lora: false });
    let matmuls =
        if NVFP4_ARCHITECTURES.contains(&gpu.architecture) { MatmulPrecision::Nvfp4 } else { MatmulPrecision::Int8 };
    let (mut light, target) = (model.clone(), Target { sol: Preset::Draft.target().sol, ..target_for(matmuls) });
    light.variant.has_light_decoder = true;
    let draft = time_mode(&mut timer, &light, request, target, flags.into(), disk_bytes_per_second);
    let draft = if_it_fits(flags, draft, &mut untimed)?;

    let mut encoders = Vec::new();
    for (input, condition) in encoders::inputs(request) {
        emit(DoctorEvent::TimingEncoders { input });
        let timed = encoders::time(&mut timer, model, input, condition);
        encoders.extend(if_it_fits(&format!("the encoders on a {input}"), timed, &mut untimed)?);
    }

    let Request { width, height, frames, .. } = *request;
    let (rows, passes, non_finite) = (request.rows(), request.schedule.passes(), timer.non_finite);
    let has_wrong_results = non_finite.is_some();
    Ok(Speed {
        width,
        height,
        frames,
        rows,
        passes,
        kernels: if gpu.uses_wgmma { "wgmma" } else { "mma-sync" },
        has_wrong_results,
        non_finite,
        modes,
        lora,
        draft,
        encoders,
        untimed,
    })
}

fn if_it_fits<T>(what: &str, timed: Result<T>, untimed: &mut Vec<String>) -> Result<Option<T>> {
    if let Err(reason) = &timed
        && reason.kind() == ErrorKind::DoesNotFit
    {
        // Any further lines advise on the size of a request that the user did not make.
        untimed.push(format!("{what}: {}", reason.to_string().lines().next().unwrap_or_default()));
        return Ok(None);
    }
    timed.map(Some)
}

/// The model with a LoRA on every matrix of the DiT's blocks.
fn with_lora(model: &Model) -> Model {
    let mut adapted = model.clone();
    for (name, shape) in model.dit_shapes() {
        let is_in_block = name.starts_with("transformer_blocks.") && !name.contains("adaln");
        if let (true, Some(module), &[_, inputs]) = (is_in_block, name.strip_suffix(".weight"), &shape[..]) {
            let adapter = Adapter { lora: 0, rank: Some(LORA_RANK), inputs, scale: 0.5, is_block_diagonal: false };
            adapted.variant.adapters.insert(module.into(), vec![adapter]);
        }
    }
    adapted
}

fn time_mode(
    timer: &mut Timer,
    model: &Model,
    request: &Request,
    target: Target,
    flags: String,
    disk_bytes_per_second: Option<f64>,
) -> Result<Mode> {
    let budget = Budget::available(Some(timer.gpu))?.capped(timer.cap);
    let planner = Planner::new(model, target, budget);
    let read_bytes = read_bytes(&planner, request)?;

    // The text encoder and the decoders are the same in every mode but the draft, so only the first mode times them.
    let (is_first, one_pass) = (timer.samples.is_empty(), with_one_pass(request)?);
    let mut shallow = if is_first { model.clone() } else { with_small_text_encoder(model) };
    shallow.transformer.num_layers = model.transformer.num_layers.min(LAYERS);
    shallow.vae.decoder_num_layers = model.vae.decoder_num_layers.min(LAYERS);
    let is_draft = model.variant.has_light_decoder;
    let is_timed = |stage| is_first || stage == Stage::Denoise || stage == Stage::VideoDecode;
    timer.time(&shallow, &one_pass, target, is_first || is_draft, is_timed)?;

    let mut mode = Mode { flags, pass_seconds: 0.0, request_seconds: None, stages: Vec::new() };
    for (stage, read_bytes) in planner.trace(&one_pass, Scope::WHOLE).stages.iter().zip(read_bytes) {
        let steps = tally(stage, &timer.samples, kept_share(&model.variant, target, &one_pass))?;
        let mut kernel_seconds = steps.iter().map(|step| step.seconds).sum();
        if stage.id == Stage::Denoise {
            mode.pass_seconds = kernel_seconds;
            kernel_seconds *= f64::from(request.schedule.passes());
        }
        let read_seconds = disk_bytes_per_second.map(|rate| read_bytes as f64 / rate);
        let seconds = read_seconds.unwrap_or(0.0).max(kernel_seconds);
        mode.stages.push(StageTime { name: stage.id, seconds, kernel_seconds, read_seconds, steps });
    }
    if is_draft || model.variant.sparsity.is_some() {
        mode.stages.retain(|stage| stage.name == Stage::Denoise || (is_draft && stage.name == Stage::VideoDecode));
    } else {
        mode.request_seconds = Some(mode.stages.iter().map(|stage| stage.seconds).sum());
    }
    Ok(mode)
}

/// What each stage of a real run would read within this budget. It refuses what a run would refuse.
fn read_bytes(planner: &Planner, request: &Request) -> Result<Vec<u64>> {
    let plan = planner.plan(&planner.needs(request, Scope::WHOLE))?;
    let program = planner.trace(request, Scope::WHOLE);
    let (_, residency) = plan.bind(&program)?;
    Ok(Vec::from_iter(residency.stages.iter().map(|stage| {
        let parts = stage.loads.iter().flat_map(|load| &program.groups[load.group as usize].parts);
        parts.map(|part| part.published.bytes_of(part.elements)).sum()
    })))
}

impl Findings for Speed {
    fn problem(&self) -> Option<Error> {
        self.non_finite.clone().map(Error::failed)
    }

    fn is_partial(&self) -> bool {
        !self.untimed.is_empty()
    }
}
