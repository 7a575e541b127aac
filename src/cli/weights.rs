//! From flags to weights and arithmetic, and what the user is told of them.

use super::args::{AttentionChoice, LinearChoice, RunArgs, WeightArgs};
use super::say;
use super::setup::Machine;
use crate::error::{Error, Result};
use crate::runtime::cuda::Gpu;
use crate::weights::{Checkpoint, Store, WeightOptions};
use h3run_plan::{ARCHITECTURE_8BIT_MIN, DType, Device, Kernel, MatmulPrecision, Op, Program, Target, TimeCurve};
use std::path::{Path, PathBuf};

pub fn choice(args: &WeightArgs) -> Result<WeightOptions> {
    let WeightArgs {
        model_path, transformer, text_encoder, vae, audio_vae, tokenizer, qkv_layout, vsa_sparsity, ..
    } = args.clone();
    if !args.lora_strength.is_empty() && args.lora_strength.len() != args.lora.len() {
        return Err(Error::bad_input("--lora-strength: give one for each --lora, or write --lora FILE:STRENGTH"));
    }
    let loras = args.lora.iter().enumerate().map(|(index, given)| {
        match (split_strength(given)?, args.lora_strength.get(index)) {
            ((_, Some(_)), Some(_)) => Err(Error::bad_input(format!(
                "--lora {} has a strength, and so has --lora-strength; give one",
                given.display()
            ))),
            ((path, own), flag) => Ok((path, own.or(flag.copied()).unwrap_or(1.0))),
        }
    });
    let loras = loras.collect::<Result<_>>()?;
    Ok(WeightOptions {
        model_path,
        transformer,
        text_encoder,
        vae,
        audio_vae,
        tokenizer,
        qkv_layout,
        loras,
        sparsity: vsa_sparsity,
    })
}

/// A file's own name may have a colon in it.
fn split_strength(given: &Path) -> Result<(PathBuf, Option<f32>)> {
    let Some((path, text)) = given.to_str().filter(|_| !given.exists()).and_then(|text| text.rsplit_once(':')) else {
        return Ok((given.into(), None));
    };
    match super::args::strength(text) {
        Ok(strength) => Ok((path.into(), Some(strength))),
        Err(remedy) if Path::new(path).exists() || Store::split_hub_file(Path::new(path)).is_some() => {
            Err(Error::bad_input(format!("--lora {}: after the colon, {remedy}", given.display())))
        }
        Err(_) => Ok((given.into(), None)),
    }
}

pub fn target(run: &RunArgs, machine: &Machine) -> Result<Target> {
    let (device, is_attention_8bit) = (machine.device(), run.attention == AttentionChoice::EightBit);
    let matmuls = match run.linear {
        LinearChoice::Auto => MatmulPrecision::Auto,
        LinearChoice::Bf16 => MatmulPrecision::Exact,
        LinearChoice::Int8 => MatmulPrecision::Int8,
        LinearChoice::Fp8 => MatmulPrecision::Fp8,
    };
    if device == Device::Cpu {
        if is_attention_8bit || matches!(matmuls, MatmulPrecision::Int8 | MatmulPrecision::Fp8) {
            say("note: the CPU computes in f32, so the 8-bit arithmetic that was asked for is not used");
        }
        return Ok(Target::new(device));
    }
    if let Some(Gpu { name, .. }) = machine.gpu().filter(|gpu| gpu.architecture < ARCHITECTURE_8BIT_MIN) {
        for (is_asked, flag, remedy) in [
            (matmuls == MatmulPrecision::Fp8, "--linear fp8", "--linear int8"),
            (is_attention_8bit, "--attention 8bit", "--attention bf16"),
        ] {
            if is_asked {
                return Err(Error::bad_input(format!("{flag}: the {name} has no FP8 tensor cores; use {remedy}")));
            }
        }
    }
    Ok(Target { matmuls, is_attention_8bit, ..Target::new(device) })
}

/// Whatever makes the result differ from that of the unquantised model with dense attention.
fn lossy_steps(checkpoint: &Checkpoint, target: Target, program: &Program) -> Vec<String> {
    let mut steps =
        Vec::from_iter(checkpoint.describe_quantised().map(|quantised| format!("quantised weights ({quantised})")));
    let variant = &checkpoint.config.model.variant;
    steps.extend((variant.time_curve != TimeCurve::Embedded).then(|| "pruned AdaLN".into()));
    for stage in &program.stages {
        let quantised = stage.ops.iter().find_map(|op| match op {
            Op::Compute(Kernel::Matmul(product)) => Some(product.x.shape.dtype).filter(|dtype| dtype.bits() <= 8),
            _ => None,
        });
        let name = |dtype| if dtype == DType::I8 { "int8" } else { "FP8" };
        steps.extend(quantised.map(|dtype| format!("{} products in {}", name(dtype), stage.id)));
    }
    steps.extend(target.is_attention_8bit.then(|| "8-bit attention".into()));
    steps.extend(variant.sparsity.map(|sparsity| format!("sparse attention at {sparsity}")));
    steps
}

/// Returns the lossy steps.
pub fn say_arithmetic(checkpoint: &Checkpoint, target: Target, program: &Program) -> Vec<String> {
    let steps = lossy_steps(checkpoint, target, program);
    if steps.is_empty() {
        say("Arithmetic: exact")
    } else {
        say(format_args!("Arithmetic: lossy, with {}", steps.join("; ")))
    }
    steps
}
