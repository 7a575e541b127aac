//! Each layout and each format gives the result of the same weights in the diffusers layout.

use super::tensors::{self, Format, HEAD_ROWS, Tensor, Tensors, config, is_block_matrix, model, quantised};
use super::{Sandbox, assert_dumps_close};
use safetensors::Dtype;
use serde_json::json;
use std::os::unix::fs::symlink;

pub const DIT: &str = "comfy/models/diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors";
const COMFY: &str = "--model-path comfy --tokenizer base/tokenizer";

fn part(component: &str) -> Tensors {
    tensors::read(&model().join(component))
}

fn with_statistics(mut tensors: Tensors, component: &str) -> Tensors {
    for key in ["latents_mean", "latents_std"] {
        let values: Vec<f32> = serde_json::from_value(config(component)[key].clone()).unwrap();
        tensors.insert(key.into(), Tensor::new(Dtype::F32, &[values.len()], &values));
    }
    tensors
}

fn folded(audio: &Tensors) -> Tensors {
    let mut result = Tensors::from_iter(audio.clone().into_iter().filter(|(name, _)| !name.contains(".weight_")));
    for (module, direction) in audio.iter().filter_map(|(name, tensor)| Some((name.strip_suffix("_v")?, tensor))) {
        let (mut values, gains) = (direction.values(), audio[&format!("{module}_g")].values());
        for (row, gain) in values.chunks_mut(direction.shape[1..].iter().product()).zip(gains) {
            let length = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            row.iter_mut().for_each(|value| *value *= gain / length);
        }
        result.insert(module.into(), Tensor::new(Dtype::F32, &direction.shape, &values));
    }
    result
}

/// Writes ComfyUI's four files. Returns the flags for the same weights in the diffusers layout.
pub fn write_comfy(sandbox: &Sandbox) -> &'static str {
    let write = |file: &str, tensors: &Tensors| tensors::write(&sandbox.path(file), tensors, &[]);
    let group = |name: &str| Format::ConvRot(if name.contains("net.2") { 64 } else { 256 });
    let (stored, meant) = quantised(&part("transformer"), |name| is_block_matrix(name).then(|| group(name)));
    write(DIT, &tensors::original_dit(&stored, None));
    tensors::write_component(&sandbox.path("dit"), "transformer", &meant);

    // One stacked matrix has three formats among its rows.
    let (stored, meant) = quantised(&part("text_encoder"), |name| match name {
        _ if name.contains("embed_tokens") => Some(Format::Int8),
        _ if name.contains("layers.1.self_attn.k_proj") => Some(Format::Fp8),
        _ if name.contains("layers.1.self_attn.v_proj") => None,
        _ => name.contains("language_model.layers").then_some(Format::Nvfp4),
    });
    write("comfy/models/text_encoders/sorted/qwen.safetensors", &tensors::comfy_text_encoder(&stored));
    tensors::write_component(&sandbox.path("text"), "text_encoder", &meant);

    let (stored, meant) = quantised(&part("vae"), |name| is_block_matrix(name).then_some(Format::ConvRot(16)));
    write("comfy/models/vae/video.safetensors", &with_statistics(tensors::original_vae(&stored), "vae"));
    tensors::write_component(&sandbox.path("vae"), "vae", &meant);
    write("comfy/models/vae/audio.safetensors", &with_statistics(folded(&part("audio_vae")), "audio_vae"));
    "--model-path base --transformer dit --text-encoder text --vae vae"
}

/// Writes the original layout, in `h3/FL2VA` and `h3/Ref2VA`.
pub fn write_halves(sandbox: &Sandbox) {
    for (half, dit) in [("FL2VA", "transformer"), ("Ref2VA", "transformer_ref")] {
        let write =
            |file: &str, tensors: &Tensors| tensors::write(&sandbox.path(&format!("h3/{half}/{file}")), tensors, &[]);
        write("transformer/model.safetensors", &tensors::original_dit(&part(dit), Some(HEAD_ROWS)));
        write("video_vae/source/model.safetensors", &tensors::original_vae(&part("vae")));
        write("audio_vae/model.safetensors", &part("audio_vae"));
        let settings =
            config(dit).to_string().replace("ffn_dim", "ffn_hidden_size").replace("\"in_channels", "\"latents_dim");
        sandbox.write(&format!("h3/{half}/transformer/config.json"), settings);
        for (folder, component) in [("video_vae", "vae"), ("audio_vae", "audio_vae")] {
            let [mean, deviation] = ["latents_mean", "latents_std"].map(|key| config(component)[key].clone());
            let settings = json!({ "source_safetensors_path": "", "latents_mean": mean, "latents_std": deviation });
            sandbox.write(&format!("h3/{half}/{folder}/config.json"), settings.to_string());
        }
        let shifts = json!({ "video": 5, "audio": 2 });
        let index = json!({ "_minimax_h3": { "partition": half.to_lowercase(), "sigma_shift_scales": shifts } });
        sandbox.write(&format!("h3/{half}/model_index.json"), index.to_string());
        ["text_encoder", "tokenizer"]
            .iter()
            .for_each(|name| symlink(model().join(name), sandbox.path(&format!("h3/{half}/{name}"))).unwrap());
    }
}

#[test]
fn the_official_halves_are_read_directly_or_through_their_parent() {
    let sandbox = Sandbox::with_base();
    symlink(crate::paths::in_checkout("tests/golden/inputs/wide.png"), sandbox.path("wide.png")).unwrap();
    write_halves(&sandbox);
    let (base, reference) = (
        "--model-path base --video-shift 5 --audio-shift 2",
        "--reference-image wide.png --reference-image-short-edge 32",
    );
    let (expected, (dump, said)) = (sandbox.dump(base).0, sandbox.dump("--model-path h3/FL2VA"));
    assert!(dump == expected && said.contains("qkv rows: interleaved"), "{said}");
    assert!(sandbox.dump("--model-path h3 --qkv-layout stacked").0 != expected);
    assert!(sandbox.dump(&format!("--model-path h3 {reference}")).0 == sandbox.dump(&format!("{base} {reference}")).0);
    sandbox.small("--model-path h3/Ref2VA").fails(2, &["Ref2VA half", "needs FL2VA"]);
}

#[test]
fn comfy_files_give_the_result_of_their_dequantised_weights() {
    let sandbox = Sandbox::with_base();
    symlink(crate::paths::in_checkout("tests/golden/inputs/wide.png"), sandbox.path("wide.png")).unwrap();
    let equivalent = write_comfy(&sandbox);
    let (dump, said) = sandbox.dump(&format!("{COMFY} --image wide.png"));
    assert_dumps_close(&dump, &sandbox.dump(&format!("{equivalent} --image wide.png")).0, 1e-5);
    for expected in ["qkv rows: stacked", "sorted/qwen.safetensors (the only one", "NVFP4 in the text encoder"] {
        assert!(said.contains(expected), "no `{expected}` in {said}");
    }
    sandbox.small("--model-path comfy").fails(2, &["no tokenizer", "--tokenizer"]);
    sandbox.small(&format!("{COMFY} --reference-image wide.png")).fails(2, &["ref2va", "--transformer"]);
    sandbox.small(&format!("{COMFY} --vae {DIT}")).fails(2, &["--vae", "not H3's vae"]);

    let other = DIT.replace("pruned_int8_convrot", "mine");
    symlink(sandbox.path(DIT), sandbox.path(&other)).unwrap();
    assert!(sandbox.small(&format!("plan {COMFY}")).succeeds().stderr.contains("ComfyUI's default among 2"));
    std::fs::remove_file(sandbox.path(&other)).unwrap();
    std::fs::copy(sandbox.path(DIT), sandbox.path(&other)).unwrap();
    std::fs::rename(sandbox.path(DIT), sandbox.path(&DIT.replace("pruned_int8_convrot", "yours"))).unwrap();
    sandbox
        .small(COMFY)
        .fails(2, &["several files", "--transformer comfy/models/diffusion_models/minimax_h3_fl2va_mine", "yours"]);
}

#[test]
fn cuda_takes_comfy_files_in_int8_or_dequantised() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    let expected = sandbox.dump(write_comfy(&sandbox)).0;
    for (flag, is_int8, limit) in [("auto", true, 4e-2), ("bf16", false, 2e-2)] {
        let (dump, said) = sandbox.dump(&format!("{COMFY} --device cuda --linear {flag}"));
        assert_dumps_close(&dump, &expected, limit);
        assert_eq!(
            ["denoise", "video_decode"].map(|stage| said.contains(&format!("int8 matmuls in {stage}"))),
            [is_int8; 2]
        );
    }
}

#[test]
fn scales_move_with_their_rows_in_every_format() {
    let sandbox = Sandbox::with_base();
    for format in [Format::Int8, Format::Fp8, Format::Nvfp4] {
        let (stored, meant) = quantised(&part("transformer"), |name| {
            (is_block_matrix(name) || name.contains("context")).then_some(format)
        });
        let prefixed = tensors::original_dit(&stored, Some(HEAD_ROWS))
            .into_iter()
            .map(|(name, tensor)| (format!("model.diffusion_model.{name}"), tensor));
        tensors::write(&sandbox.path("dit.safetensors"), &prefixed.collect(), &[]);
        tensors::write_component(&sandbox.path("dit"), "transformer", &meant);
        let dump = sandbox.dump("--model-path base --transformer dit.safetensors --qkv-layout interleaved").0;
        assert!(dump == sandbox.dump("--model-path base --transformer dit").0);
    }
}

/// Both pruned forms of a DiT that sees one fixed vector at the timestep 0.3: `full`, `r16` and `pruned.safetensors`.
pub fn write_pruned(sandbox: &Sandbox) {
    let (mut full, width, rank) = (part("transformer"), 32, 16);
    full.get_mut("time_embedder.linear_2.weight").unwrap().bytes.fill(0);
    let curve = Vec::from_iter(full["time_embedder.linear_2.bias"].values().iter().map(|x| x / (1.0 + (-x).exp())));
    let mut reduced = full.clone();
    for (name, tensor) in full.iter_mut().filter(|(name, _)| name.ends_with(".linear.weight")) {
        let mut values = tensor.values();
        let kept = Vec::from_iter(values.chunks(width).flat_map(|row| &row[..rank]).copied());
        reduced.insert(name.clone(), Tensor::new(Dtype::F16, &[tensor.shape[0], rank], &kept));
        values.chunks_mut(width).for_each(|row| row[rank..].fill(0.0));
        *tensor = Tensor::new(Dtype::BF16, &tensor.shape, &values);
    }
    tensors::write_component(&sandbox.path("full"), "transformer", &full);

    let basis = Vec::from_iter((0..rank * width).map(|index| f32::from(index / width == index % width)));
    let basis = ("adaln_basis.weight".to_string(), Tensor::new(Dtype::F16, &[rank, width], &basis));
    tensors::write_component(
        &sandbox.path("r16"),
        "transformer",
        &reduced.clone().into_iter().chain([basis]).collect(),
    );
    sandbox.write("r16/config.json", config("transformer").to_string().replacen('{', r#"{"adaln_rank": 16, "#, 1));

    let table =
        Vec::from_iter((0..9).flat_map(|row| curve[..rank].iter().map(move |value| value + row as f32 / 8.0 - 0.3)));
    reduced.retain(|name, _| !name.starts_with("time_embedder"));
    reduced.insert("adaln_t_table".into(), Tensor::new(Dtype::F32, &[9, rank], &table));
    tensors::write(&sandbox.path("pruned.safetensors"), &tensors::original_dit(&reduced, None), &[]);
}

#[test]
fn both_pruned_forms_give_the_full_result() {
    let sandbox = Sandbox::with_base();
    write_pruned(&sandbox);
    let dump = |dit| {
        sandbox
            .dump(&format!("--model-path base --transformer {dit} --timesteps 700 --video-shift 1 --audio-shift 1"))
            .0
    };
    let expected = dump("full");
    ["r16", "pruned.safetensors"].into_iter().for_each(|dit| assert_dumps_close(&dump(dit), &expected, 1e-5));
}

#[test]
fn unknown_formats_are_refused_by_name() {
    let sandbox = Sandbox::with_base();
    let mut dit = tensors::original_dit(
        &quantised(&part("transformer"), |name| is_block_matrix(name).then_some(Format::Int8)).0,
        None,
    );
    let (tag, flags) = ("blocks.1.mlp.fc2.comfy_quant", "--model-path base --transformer dit.safetensors");
    for (text, fragments) in [
        (r#"{"format": "convrot_w4a4"}"#, ["`convrot_w4a4`", "nvfp4"]),
        (
            r#"{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 128}"#,
            ["groups of 128", "blocks.1.mlp.fc2"],
        ),
        (r#"{"format": "int8_tensorwise", "convrot": true}"#, ["whole blocks of 1 by 256", "blocks.1.mlp.fc2"]),
        ("\0\0\0\0", ["no format tag", tag]),
    ] {
        dit.insert(tag.into(), Tensor::text(text));
        tensors::write(&sandbox.path("dit.safetensors"), &dit, &[]);
        sandbox.small(flags).fails(2, &fragments);
    }
    dit.remove(tag);
    tensors::write(&sandbox.path("dit.safetensors"), &dit, &[]);
    sandbox.small(flags).fails(2, &["is stored as I8", "format tags"]);

    std::fs::create_dir_all(sandbox.path("models/unet")).unwrap();
    sandbox.write("models/unet/MiniMax-H3-Q4_K.gguf", b"GGUF\x03\0\0\0 and so on");
    for flags in ["--model-path models", "--model-path base --transformer models/unet/MiniMax-H3-Q4_K.gguf"] {
        sandbox.small(flags).fails(2, &["Q4_K.gguf: it is cut short within its GGUF header"]);
    }
}

#[test]
fn fasth3_brings_its_own_ladder_and_sparsity() {
    let sandbox = Sandbox::with_base();
    let mut dit = part("transformer");
    let gates =
        dit.clone().into_iter().filter(|(name, _)| name.starts_with("transformer_blocks") && name.contains("to_k"));
    dit.extend(gates.map(|(name, tensor)| (name.replace("to_k", "to_gate_compress"), tensor)));
    tensors::write_component(&sandbox.path("fast/transformer"), "transformer", &dit);
    let run = |flags: &str| {
        sandbox.run(&format!("plan --model-path base --transformer fast --device cpu --short-edge 64 {flags}"))
    };
    run("").fails(2, &["FastH3's gates", "--vsa-sparsity"]);
    sandbox.small("--model-path base --vsa-sparsity 0.5").fails(2, &["--vsa-sparsity", "no gates"]);

    let contract =
        r#"{"dmd_denoising_steps": [999, 500], "vsa_sparsity": 0.8, "vsa_tile_size": 64, "video_scheduler_shift": 1}"#;
    sandbox.write("fast/fastvideo_inference.json", contract);
    assert!(
        run("").succeeds().stdout.contains("2 DiT passes")
            && run("--passes 3").succeeds().stdout.contains("3 DiT passes")
    );
    let flags = "--model-path base --transformer fast --steps 3 --width 288 --height 160 -v";
    let (sparse, said) = sandbox.dump(flags);
    assert!(
        said.contains("Video sigmas: [0.9990, 0.5000, 0.0000]") && said.contains("sparse attention at 0.8"),
        "{said}"
    );
    assert!(sparse != sandbox.dump(&format!("{flags} --vsa-sparsity 0")).0);
    sandbox.write("fast/fastvideo_inference.json", contract.replace("64", "128"));
    run("").fails(2, &["fastvideo_inference.json", "tiles of other than 64"]);
}
