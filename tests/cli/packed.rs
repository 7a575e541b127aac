//! w4a8, w6a8, and FastVideo's and ModelOpt's NVFP4 give the results of the same weights in ComfyUI's plain formats.

use super::checks::assert_close;
use super::hub_server::HubServer;
use super::loras::{comfy_lora, dit};
use super::machine::has_simulator;
use super::odd_files::assert_both_refuse;
use super::ranks::request;
use super::tensors::{self, Dice, Format, Tensor, Tensors, is_block_matrix, quantised};
use super::{Run, SMALL, Sandbox};
use safetensors::Dtype;
use serde_json::json;

const GROUPED: &str = "--model-path base --transformer grouped.safetensors";
const INT8: &str = "--model-path base --transformer int8.safetensors";

/// Writes `grouped.safetensors`, and the int8 values that it stands for in `int8.safetensors`. Each layer has its own
/// choice of width, type of scales and codebook.
fn write_grouped(sandbox: &Sandbox) -> Tensors {
    let (mut grouped, mut int8, mut dice) = (tensors::original_dit(&dit(), None), Tensors::new(), Dice(5));
    int8.clone_from(&grouped);
    let is_layer =
        |name: &str| name.starts_with("condition") || (name.starts_with("blocks") && !name.contains("adaln"));
    let layers = int8.clone().into_iter().filter(|(name, weight)| weight.shape.len() == 2 && is_layer(name));
    for (index, (name, weight)) in layers.enumerate() {
        let (module, rows, cols) = (name.trim_end_matches("weight"), weight.shape[0], weight.shape[1]);
        let (bits, group, format) = if index % 3 == 2 { (6, 32, "w6a8_int8") } else { (4, 16, "asym_w4a8_int8") };
        let levels = Vec::from_iter((0..1 << bits).map(|level| match index % 3 {
            0 => dice.below(33) as f32 / 2.0 - 8.0,
            _ => (level - (1 << (bits - 1))) as f32,
        }));
        let indices = Vec::from_iter((0..rows * cols).map(|_| dice.below(1 << bits) as u8));
        // From 1 to 1.875 in e4m3.
        let scale_bytes = Vec::from_iter((0..rows * cols / group).map(|_| 0x38 + dice.below(8) as u8));
        let scales = Vec::from_iter(scale_bytes.iter().map(|byte| 1.0 + f32::from(byte & 7) / 8.0));
        let values =
            (0..).zip(&indices).map(|(at, &index)| (levels[usize::from(index)] * scales[at / group]).round_ties_even());
        let packed = indices.chunks(cols).flat_map(|row| {
            let top = row.chunks(4).filter(|_| bits == 6).map(|four| (0..4).map(|at| four[at] >> 4 << (2 * at)).sum());
            Vec::from_iter(row.chunks(2).map(|pair| pair[0] & 15 | pair[1] << 4).chain(top))
        });
        let of_rows = Vec::from_iter((0..rows).map(|_| weight.magnitude() / ((1 << bits) + dice.below(4)) as f32));
        let put = |tensors: &mut Tensors, role: &str, tensor| _ = tensors.insert(format!("{module}{role}"), tensor);

        let tag = json!({ "format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 64 });
        put(&mut int8, "comfy_quant", Tensor::text(&tag.to_string()));
        put(&mut int8, "weight", Tensor::new(Dtype::I8, &weight.shape, &Vec::from_iter(values)));
        put(&mut int8, "weight_scale", Tensor::new(Dtype::F32, &[rows, 1], &of_rows));

        let tag = json!({ "format": format, "group_size": group, "convrot_groupsize": 64 });
        put(&mut grouped, "comfy_quant", Tensor::text(&tag.to_string()));
        put(
            &mut grouped,
            "weight",
            Tensor { dtype: Dtype::I8, shape: vec![rows, cols * bits / 8], bytes: packed.collect() },
        );
        put(&mut grouped, "weight_s_channel", Tensor::new(Dtype::F32, &[rows], &of_rows));
        let in_f32 = Tensor::new(Dtype::F32, &[rows, cols / group], &scales);
        let group_scales =
            if index % 2 == 0 { in_f32 } else { Tensor { dtype: Dtype::F8_E4M3, bytes: scale_bytes, ..in_f32 } };
        put(&mut grouped, "weight_s_rel", group_scales);
        if index % 3 == 0 {
            put(&mut grouped, "weight_codebook", Tensor::new(Dtype::F32, &[16], &levels));
        }
    }
    tensors::write(&sandbox.path("int8.safetensors"), &int8, &[]);
    tensors::write(&sandbox.path("grouped.safetensors"), &grouped, &[]);
    tensors::write(&sandbox.path("lora"), &comfy_lora(), &[]);
    grouped
}

#[test]
fn w4a8_and_w6a8_give_the_result_of_their_int8_values() {
    let sandbox = Sandbox::with_base();
    write_grouped(&sandbox);
    let [(latents, said), (expected, _)] = [GROUPED, INT8].map(|dit| sandbox.latents(&format!("{dit} --lora lora")));
    assert_close("latents", &latents, &expected, 0.0);
    assert!(said.contains("w4a8 in the DiT, w6a8 in the DiT"), "{said}");
}

#[test]
fn cuda_multiplies_w4a8_and_w6a8_as_int8_without_rounding_them_again() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    write_grouped(&sandbox);
    let flags = "--lora lora --device cuda --steps 2";
    let [(latents, said), (expected, _)] = [GROUPED, INT8].map(|dit| sandbox.latents(&format!("{dit} {flags}")));
    assert_close("latents", &latents, &expected, 0.0);
    assert!(said.contains("int8 matmuls in denoise"), "{said}");
}

#[test]
fn a_grouped_layer_that_does_not_match_its_tag_is_refused() {
    let sandbox = Sandbox::with_base();
    let (grouped, module) = (write_grouped(&sandbox), "blocks.0.attn.qkv_proj");
    let tag = |format: &str, group: u32| {
        Some(Tensor::text(&json!({ "format": format, "group_size": group, "convrot_groupsize": 16 }).to_string()))
    };
    for (role, tensor, fragments) in [
        ("comfy_quant", tag("asym_w4a8_int8", 32), ["256 columns if it is w4a8", "16 scales for groups of 32"]),
        ("comfy_quant", tag("w6a8_int8", 16), ["qkv_proj.weight` has the shape [768, 128]", "its format needs"]),
        ("comfy_quant", tag("asym_w4a8_int8", 12), ["groups of 12", "a multiple of 16"]),
        ("comfy_quant", tag("w5a8_int8", 16), ["`w5a8_int8`", "asym_w4a8_int8 and w6a8_int8"]),
        (
            "weight_correction",
            Some(Tensor::new(Dtype::F32, &[1], &[0.0])),
            ["weight_correction`", "may change the values"],
        ),
        ("weight_s_rel", None, ["is tagged as w4a8", "`weight_s_rel`"]),
    ] {
        let mut changed = grouped.clone();
        changed.remove(&format!("{module}.{role}"));
        changed.extend(tensor.map(|tensor| (format!("{module}.{role}"), tensor)));
        tensors::write(&sandbox.path("grouped.safetensors"), &changed, &[]);
        assert_both_refuse(&sandbox, GROUPED, &fragments);
    }
}

fn write_sharded(sandbox: &Sandbox, folder: &str, tensors: &Tensors) {
    tensors::write(&sandbox.path(&format!("{folder}/transformer/shard.safetensors")), tensors, &[]);
    let shards = serde_json::Map::from_iter(tensors.keys().map(|name| (name.clone(), json!("shard.safetensors"))));
    let index = json!({ "weight_map": shards }).to_string();
    sandbox.write(&format!("{folder}/transformer/diffusion_pytorch_model.safetensors.index.json"), index);
    sandbox.write(&format!("{folder}/transformer/config.json"), tensors::config("transformer").to_string());
}

/// Writes one DiT in the folders `comfy`, `fastvideo` and `modelopt`. The last block's attention is not quantised.
fn write_nvfp4(sandbox: &Sandbox) {
    let is_quantised = |name: &str| is_block_matrix(name) && !name.contains("blocks.1.attn");
    let mut comfy = quantised(&dit(), |name| is_quantised(name).then_some(Format::Nvfp4)).0;
    comfy.retain(|name, _| !name.ends_with("pre_quant_scale"));
    write_sharded(sandbox, "comfy", &comfy);

    let (mut dense, mut modelopt, mut packed) = (comfy.clone(), comfy.clone(), Tensors::new());
    for module in comfy.keys().filter_map(|name| name.strip_suffix(".comfy_quant")) {
        let [mut weight, tiled, alpha, _] = ["weight", "weight_scale", "weight_scale_2", "comfy_quant"]
            .map(|role| dense.remove(&format!("{module}.{role}")).unwrap());
        weight.bytes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        let (cols, one) = (tiled.shape[1], Tensor::new(Dtype::F32, &[], &[1.0]));
        let at = |row: usize, col: usize| {
            (row / 128 * (cols / 4) + col / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + col % 4
        };
        let untiled = Tensor {
            bytes: (0..tiled.bytes.len()).map(|index| tiled.bytes[at(index / cols, index % cols)]).collect(),
            ..tiled.clone()
        };
        modelopt.remove(&format!("{module}.comfy_quant"));
        let of_modelopt = [("weight", weight.clone()), ("weight_scale", untiled), ("input_scale", one.clone())];
        modelopt.extend(of_modelopt.map(|(role, tensor)| (format!("{module}.{role}"), tensor)));

        let module = module.replace("to_out.0", "to_out").replace("net.0.proj", "fc_in").replace("net.2", "fc_out");
        let of_fastvideo = [
            ("_nvfp4_weight", weight),
            ("_nvfp4_weight_scale", Tensor { dtype: Dtype::U8, ..tiled }),
            ("_nvfp4_alpha", alpha),
            ("_weight_global_sf", one.clone()),
            ("_nvfp4_input_global_sf", one),
        ];
        packed.extend(of_fastvideo.map(|(role, tensor)| (format!("{module}::{role}"), tensor)));
    }
    write_sharded(sandbox, "modelopt", &modelopt);
    write_sharded(sandbox, "fastvideo", &dense);
    tensors::write(&sandbox.path("fastvideo/transformer/nvfp4_weights.safetensors"), &packed, &[]);
}

#[test]
fn fastvideos_and_modelopts_nvfp4_give_the_result_of_comfyuis() {
    let sandbox = Sandbox::with_base();
    write_nvfp4(&sandbox);
    let latents = |dit: &str| sandbox.latents(&format!("--model-path base --transformer {dit}")).0;
    let expected = latents("comfy");
    for dit in ["fastvideo", "modelopt"] {
        assert_close(dit, &latents(dit), &expected, 0.0);
    }

    let (file, flags) = ("fastvideo/transformer/nvfp4_weights.safetensors", "--model-path base --transformer");
    assert_both_refuse(&sandbox, &format!("{flags} {file}"), &["only a DiT's NVFP4 layers", "give its folder"]);
    let whole = sandbox.read(file);
    sandbox.write(file, &whole[..whole.len() - 9]);
    assert_both_refuse(
        &sandbox,
        &format!("{flags} fastvideo"),
        &["nvfp4_weights.safetensors: it is cut short by 9 bytes"],
    );
    std::fs::remove_file(sandbox.path(file)).unwrap();
    assert_both_refuse(&sandbox, &format!("{flags} fastvideo"), &["nvfp4_weights.safetensors: it is missing"]);
}

#[test]
fn a_plan_fetches_no_nvfp4_weights_from_the_hub_and_a_run_does() {
    let sandbox = Sandbox::with_base();
    write_nvfp4(&sandbox);
    let server = HubServer::start("fast/packed", &sandbox.path("fastvideo"));
    server.publish("fast/modelopt", super::hub_server::COMMIT, &sandbox.path("modelopt"));
    let run =
        |words: &str| Run::of(&mut sandbox.online(&server, &format!("{words} --model-path base --prompt fox {SMALL}")));
    run("plan --transformer fast/packed").fails(2, &["h3run pull", "transformer/nvfp4_weights.safetensors"]);
    run("plan --transformer fast/modelopt").succeeds().says(&["NVFP4 in the DiT"]);
    assert!(server.transfers().iter().all(|(file, _)| !file.ends_with(".safetensors")));
    run("--transformer fast/packed --save-latents latents --no-decode").succeeds().says(&["NVFP4 in the DiT"]);
}

#[test]
fn cuda_multiplies_fastvideos_layers_in_4_bits_where_it_can_and_leaves_the_others_exact() {
    let Some(sandbox) = has_simulator().then(Sandbox::with_base) else { return };
    write_nvfp4(&sandbox);
    let flags = "--model-path base --transformer fastvideo --steps 2";
    let expected = sandbox.latents(flags).0;
    let (exact, said) = sandbox.latents(&format!("{flags} --device cuda --linear bf16"));
    assert_close("exact", &exact, &expected, 2e-2);
    assert!(!said.contains("matmuls in denoise"), "{said}");

    let (latents, said) = sandbox.latents(&format!("{flags} --device cuda"));
    assert_close("as stored", &latents, &expected, 0.2);
    assert_eq!(
        (said.contains("NVFP4 matmuls in denoise"), latents != exact),
        (said.contains("sm_12"), said.contains("sm_12")),
        "{said}"
    );
    assert!(!said.contains("int8 matmuls in denoise"), "{said}");
    tensors::write(&sandbox.path("lora"), &comfy_lora(), &[]);
    sandbox.assert_pair_equals_one(&request(
        "--model-path base --transformer modelopt --lora lora --preset fast --passes 1",
    ));
}
