//! Settles the arithmetic from the flags, the preset, the GPU and the model.
//!
//! What a flag asks for is done or refused. What only a preset asks for is left out where it cannot be done, with a
//! note.

use super::machine::Machine;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::Shot;
use crate::request::settings::LossySettings;
use crate::runtime::cuda::Gpu;
use crate::weights::Recipe;
use h3run_plan::{
    ARCHITECTURE_8BIT_MIN, Device, MatmulPrecision, Model, NVFP4_ARCHITECTURES, NVFP4_TILE, Preset, QUANTISED_COLS_MAX,
    SKIPPING_PASSES_MIN, Sol, Target,
};
use std::collections::BTreeSet;

/// Refuses what can be refused without knowing the model, and so before any download.
pub fn check(lossy: &LossySettings, machine: &Machine) -> Result {
    if let Some(flag) = sol_setting(lossy)
        && !wants_sol(lossy)
    {
        return Err(Error::bad_input("Sol-Attn is not in use").at(flag).remedy("add --sparse-attention sol"));
    }
    let asked = [
        (lossy.matmuls() == Some(MatmulPrecision::Fp8), lacks_fp8(machine), "--linear fp8", "use --linear int8"),
        (lossy.matmuls() == Some(MatmulPrecision::Nvfp4), lacks_nvfp4(machine), "--linear nvfp4", "use --linear int8"),
        (lossy.is_attention_8bit() == Some(true), lacks_fp8(machine), "--attention 8bit", "use --attention bf16"),
    ];
    for (is_asked, lack, flag, remedy) in asked {
        if is_asked && let Some(lack) = lack {
            return Err(Error::bad_input(lack).at(flag).remedy(remedy));
        }
    }
    Ok(())
}

/// The arithmetic of a run that samples. The settings must have passed [`check`].
pub fn target(lossy: &LossySettings, machine: &Machine, model: &Model) -> Result<Target> {
    target_with(lossy, lossy.preset().target(), sol(lossy, model)?, is_decoder_int8(lossy, model)?, machine, model)
}

/// The arithmetic of a run that only decodes. The rest of a preset is about the DiT.
pub fn decoding_target(lossy: &LossySettings, machine: &Machine, model: &Model) -> Result<Target> {
    let is_decoder_int8 = is_decoder_int8(lossy, model)? && !model.variant.has_light_decoder;
    target_with(lossy, Preset::Exact.target(), None, is_decoder_int8, machine, model)
}

fn target_with(
    lossy: &LossySettings,
    of_preset: Target,
    sol: Option<Sol>,
    is_decoder_int8: bool,
    machine: &Machine,
    model: &Model,
) -> Result<Target> {
    let mut matmuls = lossy.matmuls().unwrap_or(of_preset.matmuls);
    let mut is_attention_8bit = lossy.is_attention_8bit().unwrap_or(of_preset.is_attention_8bit);
    if let Machine::Cpu = machine {
        if is_attention_8bit || is_decoder_int8 || !matches!(matmuls, MatmulPrecision::Auto | MatmulPrecision::Exact) {
            emit(JobEvent::QuantisingIgnoredOnCpu);
        }
        return Ok(Target { sol, ..Target::new(Device::Cpu) });
    }
    if is_attention_8bit && let Some(reason) = &lacks_fp8(machine) {
        emit(JobEvent::PresetReduced { left_out: "8-bit attention", instead: "bf16", reason });
        is_attention_8bit = false;
    }
    let is_open = matches!(lossy.matmuls(), None | Some(MatmulPrecision::Auto));
    if is_open && model.variant.is_made_for_nvfp4 && lacks_nvfp4(machine).or(misfits_nvfp4(model)).is_none() {
        matmuls = MatmulPrecision::Nvfp4;
    }
    if matmuls == MatmulPrecision::Nvfp4
        && let Some(reason) = &lacks_nvfp4(machine).or(misfits_nvfp4(model))
    {
        if lossy.matmuls().is_some() {
            return Err(Error::bad_input(reason).at("--linear nvfp4").remedy("use --linear int8"));
        }
        emit(JobEvent::PresetReduced { left_out: "NVFP4", instead: "int8", reason });
        matmuls = MatmulPrecision::Int8;
    }
    Ok(Target { matmuls, is_attention_8bit, is_decoder_int8, sol, ..of_preset })
}

fn is_decoder_int8(lossy: &LossySettings, model: &Model) -> Result<bool> {
    if lossy.is_decoder_int8() == Some(true) && model.variant.has_light_decoder {
        let error = Error::bad_input("the light decoder has no matmuls").at("--decoder-linear int8");
        return Err(error.remedy("leave the flag out, or add --decoder full"));
    }
    // `--linear bf16` asks for exact matmuls everywhere, so it overrides the preset here too.
    let of_preset = lossy.preset().target().is_decoder_int8 && lossy.matmuls() != Some(MatmulPrecision::Exact);
    Ok(lossy.is_decoder_int8().unwrap_or(of_preset))
}

fn sol(lossy: &LossySettings, model: &Model) -> Result<Option<Sol>> {
    if model.variant.sparsity.is_none() {
        let sol = Sol {
            tau: lossy.sol_tau.unwrap_or(Sol::USUAL.tau),
            min_rows: lossy.sol_min_rows.unwrap_or(Sol::USUAL.min_rows),
        };
        return Ok(wants_sol(lossy).then_some(sol));
    }
    let Some(flag) = sol_flag(lossy) else { return Ok(None) };
    let error = Error::bad_input("this DiT was trained with FastH3's own sparse attention").at(flag);
    Err(error.remedy("leave the flag out, and use --vsa-sparsity to change how much is skipped"))
}

fn wants_sol(lossy: &LossySettings) -> bool {
    lossy.uses_sol().unwrap_or(lossy.preset().target().sol.is_some())
}

/// The first flag about Sol-Attn that was given.
pub fn sol_flag(lossy: &LossySettings) -> Option<&'static str> {
    if lossy.uses_sol().is_some() { Some("--sparse-attention") } else { sol_setting(lossy) }
}

fn sol_setting(lossy: &LossySettings) -> Option<&'static str> {
    if lossy.sol_tau.is_some() { Some("--sol-tau") } else { lossy.sol_min_rows.and(Some("--sol-min-rows")) }
}

fn lacks_fp8(machine: &Machine) -> Option<String> {
    let Gpu { name, .. } = machine.gpu().filter(|gpu| gpu.architecture < ARCHITECTURE_8BIT_MIN)?;
    Some(format!("the {name} has no FP8 tensor cores"))
}

fn lacks_nvfp4(machine: &Machine) -> Option<String> {
    let Gpu { name, architecture, .. } =
        machine.gpu().filter(|gpu| !NVFP4_ARCHITECTURES.contains(&gpu.architecture))?;
    Some(format!("NVFP4 matmuls need sm_120 or sm_121, and the {name} is sm_{architecture}"))
}

fn misfits_nvfp4(Model { transformer: dit, .. }: &Model) -> Option<String> {
    let widths = [dit.hidden_size, dit.ffn_dim, dit.num_attention_heads * dit.attention_head_dim];
    let width = widths.into_iter().find(|&width| !width.is_multiple_of(NVFP4_TILE[1]) || width > QUANTISED_COLS_MAX)?;
    Some(format!(
        "NVFP4 needs widths that are multiples of {} up to {QUANTISED_COLS_MAX}, and this DiT has one of {width}",
        NVFP4_TILE[1]
    ))
}

/// Says where a shortcut will not be taken, or is likely to do harm. Each is said once, for the first shot concerned.
pub fn advise(shots: &[&Shot], model: &Model, target: Target, recipe: &Recipe) {
    let asked = || shots.iter().map(|shot| (&shot.setup.spec.settings.schedule, &shot.request.schedule));
    if asked().any(|(settings, _)| settings.pass_count().is_none() && settings.timesteps.is_empty()) {
        recipe.warn_of_unknown_schedules();
    }
    for method in BTreeSet::from_iter(asked().map(|(_, schedule)| schedule.method())) {
        recipe.note_other_sampler(method);
    }
    let own_passes = recipe.passes.unwrap_or(recipe.timesteps.len() as u32);
    if asked().any(|(settings, schedule)| settings.steps.is_some() && schedule.passes() + 1 == own_passes) {
        emit(JobEvent::StepsAreNotPasses { steps: own_passes });
    }
    if model.variant.sparsity.is_some() && asked().any(|(settings, _)| settings.exact_passes > Some(0)) {
        emit(JobEvent::OwnSparsityInExactPasses);
    }
    let mut unskipped = asked().filter(|(_, schedule)| !schedule.skips_passes());
    if let Some((_, schedule)) = unskipped.clone().find(|(settings, _)| settings.full_every > Some(1)) {
        let (passes, exact_passes) = (schedule.passes(), schedule.shortcuts().exact_passes);
        emit(JobEvent::NoPassIsSkipped { passes, exact_passes });
    } else if target.sol.is_none() && unskipped.any(|(settings, _)| settings.exact_passes > Some(0)) {
        emit(JobEvent::ExactPassesUnused);
    }
    let requests = || shots.iter().map(|shot| &shot.request);
    if let Some(Sol { min_rows, .. }) = target.sol {
        if let Some(request) = requests().find(|request| request.rows() < min_rows) {
            emit(JobEvent::TooShortForSol { rows: request.rows(), min_rows });
        } else if requests().any(|request| request.schedule.shortcuts().exact_passes == request.schedule.passes()) {
            emit(JobEvent::EveryPassIsExact);
        }
    }
    let is_few_step = |passes| !recipe.name.is_empty() || passes < SKIPPING_PASSES_MIN;
    if let Some(request) =
        requests().find(|request| request.schedule.skips_passes() && is_few_step(request.schedule.passes()))
    {
        emit(JobEvent::SkippingFewSteps { passes: request.schedule.passes() });
    }
}
