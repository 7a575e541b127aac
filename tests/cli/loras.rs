//! A LoRA in any style gives the result of the weights that it stands for, or is refused.

use super::layouts::{write_comfy, write_pruned};
use super::tensors::{self, Dice, HEAD_ROWS, Tensor, Tensors, model};
use super::{Sandbox, assert_dumps_close};
use safetensors::Dtype;

const RANK: usize = 4;

/// Factors for each matrix that `is_adapted` takes, under diffusers' names. They and the base lie on one coarse grid,
/// so that bf16 holds their sum exactly.
struct Adapted {
    base: Tensors,
    factors: Tensors,
}

impl Adapted {
    fn new(mut base: Tensors, is_adapted: impl Fn(&str) -> bool) -> Self {
        let mut factors = Tensors::new();
        for (name, weight) in base.iter_mut().filter(|(name, weight)| weight.shape.len() == 2 && is_adapted(name)) {
            let (module, step) = (name.trim_end_matches(".weight"), weight.magnitude() / 16.0);
            let [rows, cols] = [weight.shape[0], weight.shape[1]];
            let on_grid = Vec::from_iter(weight.values().iter().map(|value| (value / step).round() * step));
            *weight = Tensor::new(weight.dtype, &[rows, cols], &on_grid);
            // q, k and v share their first factor, so that they can be fused.
            let (down, up) = (Dice(cols as u64).signs(RANK * cols), Dice(factors.len() as u64).signs(rows * RANK));
            let up = Vec::from_iter(up.iter().map(|sign| 2.0 * sign * step));
            factors.insert(format!("{module}.lora_A.weight"), Tensor::new(Dtype::F16, &[RANK, cols], &down));
            factors.insert(format!("{module}.lora_B.weight"), Tensor::new(Dtype::BF16, &[rows, RANK], &up));
        }
        Self { base, factors }
    }

    fn merged(&self, scale: f32) -> Tensors {
        let mut merged = self.base.clone();
        for (name, weight) in &mut merged {
            let Some(up) = self.factors.get(&name.replace(".weight", ".lora_B.weight")).map(Tensor::values) else {
                continue;
            };
            let (cols, mut values) = (weight.shape[1], weight.values());
            let down = Dice(cols as u64).signs(RANK * cols);
            for (index, value) in values.iter_mut().enumerate() {
                *value +=
                    scale * (0..RANK).map(|k| up[index / cols * RANK + k] * down[k * cols + index % cols]).sum::<f32>();
            }
            *weight = Tensor::new(weight.dtype, &weight.shape, &values);
        }
        merged
    }
}

pub fn dit() -> Tensors {
    tensors::read(&model().join("transformer"))
}

pub fn renamed(tensors: &Tensors, rename: impl Fn(&str) -> String) -> Tensors {
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

fn with_alphas(mut tensors: Tensors, alpha: f32) -> Tensors {
    let modules =
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix("lora_A.weight")?.to_string())));
    tensors.extend(modules.into_iter().map(|module| (module + "alpha", Tensor::new(Dtype::F32, &[], &[alpha]))));
    tensors
}

#[test]
fn every_naming_style_gives_the_merged_result_at_its_own_scale() {
    let (sandbox, adapted) = (Sandbox::with_base(), Adapted::new(dit(), |_| true));
    tensors::write_component(&sandbox.path("dit"), "transformer", &adapted.base);
    tensors::write_component(&sandbox.path("merged"), "transformer", &adapted.merged(1.5));
    let expected = sandbox.dump("--model-path base --transformer merged").0;

    let write = |name: &str, tensors: &Tensors, metadata: &[_]| tensors::write(&sandbox.path(name), tensors, metadata);
    let (stacked, peft) =
        (tensors::original_dit(&adapted.factors, None), |name: &str| name.replace(".weight", ".default.weight"));
    let kohya = |name: &str| {
        let (module, role) = name.split_at(name.find(".lora_").or(name.find(".alpha")).unwrap());
        format!(
            "lora_unet_{}{}",
            module.replace('.', "_"),
            role.replace("lora_A", "lora_down").replace("lora_B", "lora_up")
        )
    };
    write("diffusers", &renamed(&adapted.factors, peft), &[("alpha", "6")]);
    write(
        "comfy",
        &renamed(&with_alphas(stacked.clone(), 12.0), |name| format!("diffusion_model.{name}")),
        &[("alpha", "99")],
    );
    write("kohya", &renamed(&with_alphas(stacked.clone(), 2.0), kohya), &[]);
    write("diffsynth", &renamed(&tensors::original_dit(&adapted.factors, Some(HEAD_ROWS)), peft), &[]);
    write("bare:v2", &stacked, &[]);
    for (flags, said) in [
        ("--lora diffusers", "effective scale 1.5"),
        ("--lora-path comfy --lora-strength 0.5", "at strength 0.5 and effective scale 1.5"),
        ("--lora kohya:-1 --lora diffsynth --lora bare:v2", "effective scale -0.5"),
    ] {
        let (dump, stderr) = sandbox.dump(&format!("--model-path base --transformer dit {flags}"));
        assert_dumps_close(&dump, &expected, 2e-5);
        assert!(stderr.contains(said) && stderr.contains("tensors used"), "{stderr}");
    }
}

#[test]
fn the_names_that_wrappers_add_and_comfyuis_attention_settings_change_nothing() {
    let (sandbox, plain) = (Sandbox::with_base(), comfy_lora());
    let latents = |lora: &Tensors| {
        tensors::write(&sandbox.path("lora"), lora, &[]);
        sandbox.latents("--model-path base --steps 2 --lora lora").0
    };
    let expected = latents(&plain);
    let flattened = |name: &str| {
        let (module, role) = name.trim_start_matches("diffusion_model.").split_once(".lora_").unwrap();
        format!("lora_unet__orig_mod_{}.lora_{role}", module.replace(".mlp", "._orig_mod.mlp").replace('.', "_"))
    };
    let settings = ("diffusion_model.blocks.0.attn.comfy_attention.config".into(), Tensor::text("{}"));
    for lora in [
        renamed(&plain, |name| format!("_orig_mod.{name}")),
        renamed(&plain, |name| name.replace("diffusion_model.", "base_model.model.module._orig_mod.pipe.dit.")),
        renamed(&plain, |name| name.replace(".mlp.", "._fsdp_wrapped_module.mlp._checkpoint_wrapped_module.")),
        renamed(&plain, flattened),
        plain.clone().into_iter().chain([settings]).collect(),
    ] {
        assert!(latents(&lora) == expected, "{:?}", lora.keys().next());
    }
}

#[test]
fn whole_differences_are_added_and_set_weights_replace() {
    let (sandbox, base) = (Sandbox::with_base(), dit());
    let (mut adapter, mut merged) = (Tensors::new(), base.clone());
    for (name, key) in [
        ("transformer_blocks.1.norm1.weight", "transformer_blocks.1.norm1.diff"),
        ("norm_out.linear.bias", "norm_out.linear.diff_b"),
        ("transformer_blocks.0.attn.to_v.weight", "transformer_blocks.0.attn.to_v.diff"),
        ("transformer_blocks.0.ff.net.2.weight", "transformer_blocks.0.ff.net.2.set_weight"),
    ] {
        let doubled = Vec::from_iter(base[name].values().iter().map(|value| 2.0 * value));
        merged.insert(name.into(), Tensor::new(Dtype::BF16, &base[name].shape, &doubled));
        adapter.insert(key.into(), if key.ends_with("set_weight") { &merged } else { &base }[name].clone());
    }
    tensors::write(&sandbox.path("fast/adapter_model.safetensors"), &adapter, &[]);
    tensors::write_component(&sandbox.path("merged"), "transformer", &merged);
    let expected = sandbox.dump("--model-path base --transformer merged").0;
    assert_dumps_close(&sandbox.dump("--model-path base --lora fast").0, &expected, 2e-5);
    sandbox.small("--model-path base --lora fast:0.5").fails(2, &["set_weight", "strength of 1"]);
}

#[test]
fn a_wide_adaln_lora_goes_on_a_rank_16_base() {
    let sandbox = Sandbox::with_base();
    write_pruned(&sandbox);
    let factors = Adapted::new(dit(), |name| name.ends_with(".linear.weight")).factors;
    tensors::write(&sandbox.path("wide"), &tensors::original_dit(&factors, None), &[]);
    let flags = |dit| format!("--model-path base --transformer {dit} --lora wide");
    assert_dumps_close(&sandbox.dump(&flags("r16")).0, &sandbox.dump(&flags("full")).0, 2e-5);
}

/// A LoRA for every matrix of the DiT's blocks, under the names of ComfyUI's Turbo LoRAs.
pub fn comfy_lora() -> Tensors {
    let stacked = tensors::original_dit(&Adapted::new(dit(), tensors::is_block_matrix).factors, None);
    renamed(&stacked, |name| format!("diffusion_model.{name}"))
}

fn lora_on_quantised_weights(choices: &[(&str, f64)]) {
    let sandbox = Sandbox::with_base();
    if choices[0].0.contains("cuda") && !sandbox.has_gpu() {
        return;
    }
    let equivalent = write_comfy(&sandbox);
    tensors::write(&sandbox.path("lora"), &Adapted::new(dit(), tensors::is_block_matrix).factors, &[]);
    let expected = sandbox.dump(&format!("{equivalent} --lora lora:4")).0;
    for (flags, limit) in choices {
        let flags = flags.replace("COMFY", "--model-path comfy --tokenizer base").replace("BF16", equivalent);
        assert_dumps_close(&sandbox.dump(&format!("{flags} --lora lora:4")).0, &expected, *limit);
    }
}

#[test]
fn a_lora_on_quantised_weights_loses_nothing() {
    lora_on_quantised_weights(&[("COMFY", 2e-5)]);
}

/// The weights are quantised on arrival in the first, and on the device in the second.
#[test]
fn cuda_keeps_a_lora_beside_8_bit_matmuls() {
    lora_on_quantised_weights(&[
        ("BF16 --device cuda --linear int8", 4e-2),
        ("COMFY --device cuda --linear fp8", 1.2e-1),
    ]);
}

#[test]
fn a_lora_that_does_not_fit_is_refused_before_any_weight_is_read() {
    let sandbox = Sandbox::with_base();
    let good = Adapted::new(dit(), |name| name.starts_with("transformer_blocks.0.attn.to_q")).factors;
    let (down, up) = ("transformer_blocks.0.attn.to_q.lora_A.weight", "transformer_blocks.0.attn.to_q.lora_B.weight");
    let with = |name: &str, shape: &[usize]| {
        let tensor = Tensor::new(Dtype::BF16, shape, &vec![0.0; shape.iter().product()]);
        good.clone().into_iter().chain([(name.into(), tensor)]).collect::<Tensors>()
    };
    for (lora, fragments) in [
        (with("transformer_blocks.0.attn.to_q.dora_scale", &[256]), ["dora_scale", "no part of a plain LoRA"]),
        (with("blocks.1.mlp.fc2.lora_A.weight", &[4, 128]), ["blocks.1.mlp.fc2.lora_A", "rest of its pair"]),
        (with("blocks.1.mlp.fc2.alpha", &[]), ["blocks.1.mlp.fc2.alpha", "rest of its pair"]),
        (with(&format!("diffusion_model.{up}"), &[256, 4]), ["lora_B", "another tensor of the file"]),
        (with(up, &[256, 5]), ["[256, 5]", "needs [256, 4]"]),
        (with(down, &[4, 3072]), ["[4, 3072]", "another model"]),
        (renamed(&good, |name| name.replace(".0.", ".7.")), ["transformer_blocks.7", "names nothing"]),
        (renamed(&good, |name| name.replace("transformer_", "double_")), ["double_blocks", "another model"]),
        (renamed(&good, |name| format!("student.{name}")), ["has `student.` before", "without that prefix"]),
        (dit(), ["lora", "not a LoRA"]),
    ] {
        tensors::write(&sandbox.path("lora"), &lora, &[]);
        let run = sandbox.small("--model-path base --lora lora");
        run.fails(2, &fragments);
        assert!(!run.stderr.contains("Memory forecast"));
    }
    for (flags, fragments) in [
        ("--lora nowhere:0.5", ["nowhere", "missing"]),
        ("--lora lora:0,5", ["--lora lora:0,5", "give a number"]),
        ("--lora lora:1 --lora-strength 1", ["--lora-strength", "give one"]),
        ("--lora-strength 1", ["--lora-strength", "each --lora"]),
    ] {
        sandbox.small(&format!("--model-path base {flags}")).fails(2, &fragments);
    }
}

#[test]
fn a_known_turbo_lora_sets_what_the_user_has_not() {
    let sandbox = Sandbox::with_base();
    let factors = Adapted::new(dit(), |name| name.contains("to_q")).factors;
    let run = |name: &str, flags: &str| {
        tensors::write(&sandbox.path(name), &factors, &[]);
        let request = "--model-path base --prompt fox --device cpu --short-edge 32 --num-frames 22 -v";
        sandbox.run(&format!("{request} --lora {name} {flags}")).succeeds().stderr
    };
    let name = "minimax_h3_fl2v_turbo_4step_v1.0_768p_bf16.safetensors";
    let said = run(name, "");
    assert!(
        said.contains("4 passes with shifts 6 and 3") && said.contains("[1.0000, 0.9474, 0.8571, 0.6667, 0.0000]"),
        "{said}"
    );
    assert!(run(name, "--passes 2").contains("Video sigmas: [1.0000, 0.8571, 0.0000]"));
    let said = run("minimax_h3_fl2v_turbo_4step_v0.1.safetensors", "--video-shift 1");
    assert!(said.contains("effective scale 2") && said.contains("[1.0000, 0.7500, 0.5000, 0.2500, 0.0000]"), "{said}");
    let said = run("minimax_h3_fl2v_turbo_4step_v0.1_768p_sla_bf16.safetensors", "");
    assert!(said.contains("effective scale 1\n") && said.contains("shifts 6 and 3"), "{said}");
    let said = run("minimax_h3_fl2v_turbo_4step_v0.1_hd.safetensors", "");
    assert!(said.contains("effective scale 1\n") && said.contains("which needs an alpha of 8"), "{said}");
    let said = run("Pika-H3-Flex/fl2va/adapter.safetensors", "");
    let sigmas = "[1.0000, 0.9730, 0.9231, 0.8000, 0.5714, 0.3333, 0.0000]";
    assert!(said.contains("shifts 12 and 3 and the sampler renoise") && said.contains(sigmas), "{said}");
}
