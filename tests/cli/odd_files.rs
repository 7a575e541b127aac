//! Weight files as other tools save them give the right result, a warning, or a refusal with the true cause.

use super::checks::assert_close;
use super::layouts::{DIT, write_comfy};
use super::loras::{comfy_lora, dit, renamed};
use super::tensors::{self, Format, HEAD_ROWS, Tensor, Tensors, is_block_matrix, quantised};
use super::{Run, Sandbox};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

const FILE: &str = "--model-path base --transformer dit.safetensors";

fn zeros(dtype: Dtype, shape: &[usize]) -> Tensor {
    Tensor { dtype, shape: shape.into(), bytes: vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8] }
}

/// Runs a request that is to be refused, and checks that `plan` refuses it in the same words.
#[track_caller]
pub fn assert_both_refuse(sandbox: &Sandbox, flags: &str, fragments: &[&str]) {
    let [run, plan] = ["", "plan"].map(|command| sandbox.small(&format!("{command} {flags}")));
    run.fails(2, fragments);
    let message = |run: &Run| run.stderr.split_once("error: ").map(|(_, message)| message.to_owned());
    assert_eq!((plan.status, message(&plan)), (run.status, message(&run)));
}

/// A DiT in ComfyUI's names without its tags, and those tags by their layers' names.
fn untagged(format: Format) -> (Tensors, Map<String, Value>) {
    let mut dit = tensors::original_dit(&quantised(&dit(), |name| is_block_matrix(name).then_some(format)).0, None);
    let tags = dit.extract_if(.., |name, _| name.ends_with(".comfy_quant"));
    let tags = tags.map(|(name, tag)| (name.replace(".comfy_quant", ""), serde_json::from_slice(&tag.bytes).unwrap()));
    let tags = tags.collect();
    (dit, tags)
}

fn with_tags(dit: &Tensors, layers: &Map<String, Value>, tag: &Value) -> Tensors {
    let tags = layers.keys().map(|layer| (format!("{layer}.comfy_quant"), Tensor::text(&tag.to_string())));
    dit.clone().into_iter().chain(tags).collect()
}

#[test]
fn format_tags_are_read_in_every_form_that_comfyui_reads() {
    let (sandbox, (dit, layers)) = (Sandbox::with_base(), untagged(Format::ConvRot(16)));
    let latents = |dit: &Tensors, in_header: Option<&Map<String, Value>>| {
        let text = json!({ "format_version": "1.0", "layers": in_header }).to_string();
        let metadata = in_header.map(|_| ("_quantization_metadata", text.as_str()));
        tensors::write(&sandbox.path("dit.safetensors"), dit, metadata.as_slice());
        sandbox.latents(&format!("{FILE} --steps 2"))
    };
    let expected = latents(&with_tags(&dit, &layers, &layers["blocks.0.mlp.fc2"]), None).0;

    let params = json!({ "convrot": 1, "convrot_groupsize": 64, "orig_dtype": "torch.bfloat16" });
    let nested = json!({ "format": "int8_tensorwise", "convrot_groupsize": "16", "params": params });
    assert!(latents(&with_tags(&dit, &layers, &nested), None).0 == expected);
    let prefixed = |name: &str| format!("model.diffusion_model.{name}");
    assert!(latents(&renamed(&dit, prefixed), Some(&layers)).0 == expected);

    let stale = with_tags(&dit, &layers, &json!({ "format": "int8_tensorwise" }));
    let (result, said) =
        latents(&stale, Some(&layers.iter().map(|(name, tag)| (prefixed(name), tag.clone())).collect()));
    assert!(result == expected && said.contains("different formats"), "{said}");
}

#[test]
fn what_may_change_a_quantised_layer_and_is_not_understood_is_refused() {
    let (sandbox, (dit, layers)) = (Sandbox::with_base(), untagged(Format::Int8));
    let refuses = |dit: &Tensors, metadata: &[_], fragments: &[&str]| {
        tensors::write(&sandbox.path("dit.safetensors"), dit, metadata);
        assert_both_refuse(&sandbox, FILE, fragments);
    };
    for (tag, fragment) in [
        (json!({ "format": "int8_tensorwise", "smooth_alpha": 0.5 }), "`smooth_alpha`: 0.5"),
        (json!({ "format": "int8_tensorwise", "params": { "group_size": 64 } }), "`group_size`: 64"),
        (json!({ "format": "int8_tensorwise", "convrot": "false" }), "`convrot`: \"false\""),
        (json!({ "convrot": true, "per_row": true }), "names no `format`; it was saved for a custom node"),
    ] {
        refuses(&with_tags(&dit, &layers, &tag), &[], &["dit.safetensors: `blocks.0.", fragment]);
    }
    let elsewhere = json!({ "layers": { "net.blocks.0.mlp.fc2": "int8_tensorwise" } }).to_string();
    refuses(&dit, &[("_quantization_metadata", &elsewhere)], &["does not have, such as `net.blocks.0.mlp.fc2`"]);
    let inverse_scales = renamed(&untagged(Format::Fp8).0, |name| name.replace("weight_scale", "weight_scale_inv"));
    refuses(&inverse_scales, &[], &["weight_scale_inv` is no part of its layer's format"]);
}

#[test]
fn the_order_of_qkv_rows_is_taken_from_the_weights_and_a_guess_is_a_warning() {
    let (sandbox, mut trained) = (Sandbox::with_base(), dit());
    let write = |dit: &Tensors, head_rows, metadata: &[_]| {
        tensors::write(&sandbox.path("dit.safetensors"), &tensors::original_dit(dit, head_rows), metadata)
    };
    let said = |flags: &str| sandbox.small(&format!("plan {FILE} {flags}")).succeeds().stderr;
    write(&trained, Some(HEAD_ROWS), &[]);
    assert!(
        said("").contains("warning: qkv rows: stacked") && !said("--qkv-layout interleaved").contains("warning: qkv")
    );

    // These are the sizes of q, k and v in the official first block.
    for (part, size) in [(".to_q.", 8.45), (".to_k.", 7.87), (".to_v.", 5.69)] {
        for (_, weight) in trained.iter_mut().filter(|(name, _)| name.contains(part)) {
            let values = Vec::from_iter(weight.values().iter().map(|value| value * size / 8.0));
            *weight = Tensor::new(weight.dtype, &weight.shape, &values);
        }
    }
    write(&trained, Some(HEAD_ROWS), &[]);
    tensors::write_component(&sandbox.path("dit"), "transformer", &trained);
    let (latents, told) = sandbox.latents(FILE);
    assert!(latents == sandbox.latents("--model-path base --transformer dit").0, "{told}");
    assert!(said("--qkv-layout stacked").contains("warning: qkv rows: stacked, as --qkv-layout says, but"));
    write(&trained, None, &[("source_revision", "main")]);
    assert!(said("").contains("qkv rows: stacked, as the weights show"));

    // Quantised values have one range, so the sizes are in their scales.
    for (format, scale_of_v) in [
        (Format::Int8, Tensor::new(Dtype::F32, &[256, 1], &[1e-3; 256])),
        (Format::Nvfp4, Tensor { dtype: Dtype::F8_E4M3, shape: vec![256, 16], bytes: vec![0x20; 256 * 16] }),
    ] {
        let mut stored = quantised(&dit(), |name| is_block_matrix(name).then_some(format)).0;
        let scales = stored.iter_mut().filter(|(name, _)| name.ends_with("to_v.weight_scale"));
        scales.for_each(|(_, scale)| *scale = scale_of_v.clone());
        write(&stored, Some(HEAD_ROWS), &[]);
        assert!(said("").contains("qkv rows: interleaved, as the weights show"));
    }
}

#[test]
fn fasth3s_adapter_scales_its_gates_with_its_strength() {
    let sandbox = Sandbox::with_base();
    let gates = |size: f32, ending: &str| {
        let keys =
            dit().into_iter().filter(|(name, _)| name.starts_with("transformer_blocks") && name.contains("to_k"));
        Tensors::from_iter(keys.map(|(name, key)| {
            let values = Vec::from_iter(key.values().iter().map(|value| size * value));
            (
                name.replace("to_k.weight", &format!("to_gate_compress.{ending}")),
                Tensor::new(key.dtype, &key.shape, &values),
            )
        }))
    };
    tensors::write(&sandbox.path("fasth3_4step_v1.safetensors"), &gates(1.0, "set_weight"), &[]);
    tensors::write_component(
        &sandbox.path("gated"),
        "transformer",
        &dit().into_iter().chain(gates(0.8, "weight")).collect(),
    );
    let adapter = "--model-path base --steps 2 --lora fasth3_4step_v1.safetensors --lora-strength";
    let expected = sandbox.latents("--model-path base --steps 2 --transformer gated --vsa-sparsity 0.9").0;
    assert_close("latents", &sandbox.latents(&format!("{adapter} 0.8")).0, &expected, 0.0);
    assert!(sandbox.small(&format!("plan {adapter} 0")).succeeds().stderr.contains("Arithmetic: exact"));
    assert_both_refuse(&sandbox, &format!("{adapter} 0.8 --transformer gated"), &["replaces a tensor of the DiT"]);
}

#[test]
fn comfyuis_set_names_the_dit_that_it_lacks() {
    let sandbox = Sandbox::with_base();
    write_comfy(&sandbox);
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let remedy =
        "download diffusion_models/minimax_h3_ref2va_pruned_int8_convrot.safetensors from Comfy-Org/MiniMax-H3";
    assert_both_refuse(&sandbox, "--model-path comfy --reference-image wide.png", &["other DiT, Ref2VA", remedy]);
    std::fs::rename(sandbox.path(DIT), sandbox.path(&DIT.replace("fl2va", "ref2va"))).unwrap();
    assert_both_refuse(&sandbox, "--model-path comfy", &["other DiT, FL2VA", &remedy.replace("ref2va", "fl2va")]);
}

#[test]
fn a_mistyped_relative_folder_is_reported_as_missing() {
    let sandbox = Sandbox::with_base();
    assert_both_refuse(&sandbox, "--model-path modles/h3", &["modles/h3: there is no such folder", "offline"]);
    let fragments = ["--transformer base/transfromer: there is no such folder or file in base/; check the spelling"];
    assert_both_refuse(&sandbox, "--model-path base --transformer base/transfromer", &fragments);
}

#[test]
fn a_plan_checks_the_files_at_hand_although_the_rest_is_assumed() {
    let sandbox = Sandbox::empty();
    let down = ("blocks.0.mlp.fc2.lora_A.weight", zeros(Dtype::F8_E4M3, &[2, 14_336]));
    let up = ("blocks.0.mlp.fc2.lora_B.weight", zeros(Dtype::BF16, &[5376, 2]));
    let bias = ("final_layer.audio_out.diff_b", zeros(Dtype::F8_E4M3, &[32]));
    for (lora, problem) in
        [(vec![down, up], "lora_A.weight` is stored as F8_E4M3"), (vec![bias], "not stored as floats")]
    {
        tensors::write(
            &sandbox.path("lora"),
            &lora.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect(),
            &[],
        );
        sandbox.run("plan --memory 9GiB --passes 1 --lora lora").fails(2, &[problem]);
    }

    // A folder with configs and no weights is enough for a plan, and must not hide the DiT that is given beside it.
    let sandbox = Sandbox::with_base();
    for component in ["text_encoder", "vae", "audio_vae"] {
        std::fs::create_dir_all(sandbox.path(&format!("configs/{component}"))).unwrap();
        sandbox.write(&format!("configs/{component}/config.json"), tensors::config(component).to_string());
    }
    let mut dit = tensors::original_dit(&dit(), None);
    dit.insert("blocks.1.mlp.fc2.weight".into(), zeros(Dtype::F16, &[256, 128]));
    tensors::write(&sandbox.path("dit.safetensors"), &dit, &[]);
    let problem = ["`blocks.1.mlp.fc2.weight` is stored as F16"];
    assert_both_refuse(&sandbox, FILE, &problem);
    sandbox.small("plan --model-path configs --transformer dit.safetensors").fails(2, &problem);
}

#[test]
fn a_few_step_name_brings_its_schedule_or_a_warning() {
    let (sandbox, lora) = (Sandbox::with_base(), comfy_lora());
    let request = "--model-path base --prompt fox --device cpu --short-edge 32 --num-frames 22";
    let run = |command: &str, name: &str, flags: &str| {
        tensors::write(&sandbox.path(name), &lora, &[]);
        sandbox.run(&format!("{command} {request} --lora {name} {flags}")).succeeds()
    };
    let sampling = "--save-latents latents --no-decode --verbose";
    let said = run("", "minimax_h3_taomate_3step_lora_avg_rank_19_bf16.safetensors", sampling).stderr;
    assert!(said.contains("Video sigmas: [1.0000, 0.9612, 0.8533, 0.0000]") && !said.contains("few-step"), "{said}");

    let name = "minimax_h3_elm_longlive_plug4step_lora_bf16.safetensors";
    let (counted, given) = (run("plan", name, ""), run("plan", name, "--passes 5"));
    assert!(counted.stdout.contains(" 4 DiT passes") && given.stdout.contains(" 5 DiT passes"));
    assert!(counted.stderr.contains(&format!("warning: by its name {name} is a 4-step model, so it gets 4 passes")));
    assert!(!given.stderr.contains("by its name"));
    assert!(run("plan", "h3_lightning", "").stderr.contains("warning: by its name h3_lightning may be a few-step"));

    tensors::write(&sandbox.path("h3_fused_turbo8_mystic07.safetensors"), &dit(), &[]);
    let plan = |dit: &str| sandbox.run(&format!("plan {request} --transformer {dit}")).succeeds();
    assert!(plan("h3_fused_turbo8_mystic07.safetensors").stdout.contains("8 DiT passes"));
    std::os::unix::fs::symlink(tensors::model(), sandbox.path("pdmd_4NFE_full")).unwrap();
    let folder = plan("pdmd_4NFE_full");
    assert!(folder.stderr.contains("warning: by its name pdmd_4nfe_full") && folder.stdout.contains(" 4 DiT passes"));
}

#[test]
fn a_model_that_expects_fresh_noise_gets_it_unless_a_sampler_is_named() {
    let (sandbox, name) = (Sandbox::with_base(), "minimax_h3_DMAD_4step_full_lora_avg_rank_39_bf16.safetensors");
    [name, "plain"].into_iter().for_each(|name| tensors::write(&sandbox.path(name), &comfy_lora(), &[]));
    let latents = |flags: &str| sandbox.latents(&format!("--model-path base {flags}"));
    let (renoised, said) = latents(&format!("--lora {name}"));
    assert!(said.contains("4 passes with shifts 12 and 2 and the sampler renoise"), "{said}");
    assert!(renoised == latents("--lora plain --audio-shift 2 --sampler renoise").0);
    let (overridden, said) = latents(&format!("--lora {name} --sampler euler"));
    assert!(overridden == latents("--lora plain --audio-shift 2").0 && said.contains("sampler is euler"), "{said}");

    let set_stochastic = |folder: &str, shift: u32| {
        std::fs::create_dir_all(sandbox.path(&format!("own/{folder}"))).unwrap();
        let config = json!({ "shift": shift, "stochastic_sampling": true });
        sandbox.write(&format!("own/{folder}/scheduler_config.json"), config.to_string());
    };
    set_stochastic("scheduler", 12);
    std::os::unix::fs::symlink(tensors::model().join("transformer"), sandbox.path("own/transformer")).unwrap();
    assert_both_refuse(&sandbox, "--model-path base --transformer own", &["`stochastic_sampling`", "for both"]);
    set_stochastic("audio_scheduler", 2);
    let (configured, said) = latents("--transformer own --lora plain");
    assert!(configured == renoised && said.contains("the sampler is renoise"), "{said}");
}
