//! A GGUF file gives the result of the weights that it stands for, or is refused with the true cause.

use super::Sandbox;
use super::checks::assert_close;
use super::loras::{comfy_lora, dit};
use super::machine::has_simulator;
use super::odd_files::assert_both_refuse;
use super::ranks::request;
use super::tensors::{self, Dice, Tensor, Tensors, model};
use half::f16;
use safetensors::Dtype;
use std::collections::BTreeMap;

const F32: u32 = 0;
const F16: u32 = 1;
const Q4_0: u32 = 2;
const Q8_0: u32 = 8;
const Q4_K: u32 = 12;
const IQ4_XS: u32 = 23;
const BF16: u32 = 30;
const DIT: &str = "--model-path base --transformer dit.gguf";

#[derive(Clone)]
struct Entry {
    kind: u32,
    shape: Vec<usize>,
    true_shape: Option<Vec<usize>>,
    bytes: Vec<u8>,
}

type Entries = BTreeMap<String, Entry>;

/// Rounds each matrix to 16 levels, with one step for all of it. Every type here holds those exactly, and so does bf16.
fn on_grid(mut tensors: Tensors, is_quantised: impl Fn(&str) -> bool) -> Tensors {
    for (_, tensor) in tensors.iter_mut().filter(|(name, tensor)| tensor.shape.len() > 1 && is_quantised(name)) {
        let step = tensor.magnitude() / 4.0;
        let values = Vec::from_iter(tensor.values().iter().map(|value| (value / step).round().clamp(-7.0, 7.0) * step));
        *tensor = Tensor::new(tensor.dtype, &tensor.shape, &values);
    }
    tensors
}

fn encode(tensor: &Tensor, kind: u32) -> Entry {
    let (values, step) = (tensor.values(), tensor.magnitude() / 4.0);
    let (scale, level) = (f16::from_f32(step).to_le_bytes(), |value: f32| (value / step + 8.0) as u8);
    let pairs = |run: &[f32]| {
        let (low, high) = run.split_at(run.len() / 2);
        Vec::from_iter(low.iter().zip(high).map(|(&low, &high)| level(low) | level(high) << 4))
    };
    // Every group has the scale 1 and the minimum 8.
    let group_scales = [[1; 4], [8; 4], [0x81; 4]].concat();
    let block = |run: &[f32]| match kind {
        Q8_0 => [scale.to_vec(), run.iter().map(|value| (value / step) as i8 as u8).collect()].concat(),
        Q4_0 => [scale.to_vec(), pairs(run)].concat(),
        _ => [scale.repeat(2), group_scales.clone(), run.chunks(64).flat_map(pairs).collect()].concat(),
    };
    let bytes = match kind {
        F32 => Tensor::new(Dtype::F32, &[], &values).bytes,
        F16 => Tensor::new(Dtype::F16, &[], &values).bytes,
        BF16 => Tensor::new(Dtype::BF16, &[], &values).bytes,
        _ => values.chunks(if kind == Q4_K { 256 } else { 32 }).flat_map(block).collect(),
    };
    // As ComfyUI's converter does, rows that are no whole blocks are joined.
    let is_reshaped = kind == Q4_K && !tensor.shape[tensor.shape.len() - 1].is_multiple_of(256);
    let shape = if is_reshaped { vec![values.len() / 256, 256] } else { tensor.shape.clone() };
    Entry { kind, shape, true_shape: is_reshaped.then(|| tensor.shape.clone()), bytes }
}

fn serialize(entries: &Entries) -> Vec<u8> {
    let number = |count: usize| (count as u64).to_le_bytes();
    let text = |text: &str| [&number(text.len())[..], text.as_bytes()].concat();
    let reshaped = Vec::from_iter(entries.iter().filter_map(|(name, entry)| Some((name, entry.true_shape.as_ref()?))));
    let mut file = [&b"GGUF\x03\0\0\0"[..], &number(entries.len()), &number(reshaped.len())].concat();
    for (name, shape) in reshaped {
        // An array of i32.
        file.extend(
            [text(&format!("comfy.gguf.orig_shape.{name}")), vec![9, 0, 0, 0, 5, 0, 0, 0], number(shape.len()).into()]
                .concat(),
        );
        file.extend(shape.iter().flat_map(|&size| (size as i32).to_le_bytes()));
    }
    let mut data = Vec::new();
    for (name, entry) in entries {
        file.extend([text(name), (entry.shape.len() as u32).to_le_bytes().into()].concat());
        file.extend(entry.shape.iter().rev().flat_map(|&size| number(size)));
        file.extend(entry.kind.to_le_bytes().into_iter().chain(number(data.len().next_multiple_of(32))));
        data.resize(data.len().next_multiple_of(32), 0);
        data.extend(&entry.bytes);
    }
    file.resize(file.len().next_multiple_of(32), 0);
    [file, data].concat()
}

/// Writes `dit.gguf`, with three types of blocks and f16 matrices, and the same weights in the folder `dit`.
fn write_dit(sandbox: &Sandbox) -> Entries {
    let weights =
        on_grid(dit(), |name| name.contains("blocks.") || name.contains("context") || name.contains("proj_out"));
    tensors::write_component(&sandbox.path("dit"), "transformer", &weights);
    let entries = Entries::from_iter(tensors::original_dit(&weights, None).into_iter().map(|(name, tensor)| {
        let kind = match &name {
            _ if tensor.shape.len() == 1 || name.contains("patch_proj") || name.starts_with("time_") => F32,
            name if name.starts_with("token_refiner") || name.starts_with("condition") => F16,
            name if name.starts_with("final_layer.adaln") => BF16,
            name if name.contains("out_proj") || name.contains("_out.") => Q8_0,
            name if name.starts_with("blocks.0.mlp") => Q4_0,
            _ => Q4_K,
        };
        (format!("model.diffusion_model.{name}"), encode(&tensor, kind))
    }));
    sandbox.write("dit.gguf", serialize(&entries));
    entries
}

#[test]
fn a_dit_of_mixed_types_gives_the_result_of_its_weights_with_and_without_a_lora() {
    let sandbox = Sandbox::with_base();
    write_dit(&sandbox);
    tensors::write(&sandbox.path("lora"), &comfy_lora(), &[]);
    for flags in ["", "--lora lora"] {
        let (latents, said) = sandbox.latents(&format!("{DIT} {flags}"));
        assert_close(
            "latents",
            &latents,
            &sandbox.latents(&format!("--model-path base --transformer dit {flags}")).0,
            1e-6,
        );
        assert!(
            said.contains("Q4_0 in the DiT, Q4_K in the DiT, Q8_0 in the DiT") && !said.contains("guess"),
            "{said}"
        );
    }
}

#[test]
fn a_text_encoder_is_read_under_comfyuis_names_and_under_those_of_llama_cpp() {
    let sandbox = Sandbox::with_base();
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let is_quantised =
        |name: &str| name.contains("language_model") || name.contains("pos_embed") || name.contains("merger.linear");
    let weights = on_grid(tensors::read(&model().join("text_encoder")), is_quantised);
    tensors::write_component(&sandbox.path("text"), "text_encoder", &weights);
    let entries = Entries::from_iter(weights.iter().map(|(name, tensor)| {
        let kind = match name {
            _ if tensor.shape.len() == 1 || !is_quantised(name) => BF16,
            name if name.contains("v_proj") || name.contains("embed") || name.contains("visual") => Q8_0,
            _ => Q4_K,
        };
        let mut entry = encode(tensor, kind);
        if let [outputs, colours, rest @ ..] = &tensor.shape[..]
            && rest.len() == 3
        {
            entry.shape = [&[outputs * colours], rest].concat();
        }
        (name.replace("language_model.", "").replace("model.visual", "visual"), entry)
    }));
    sandbox.write("comfy.gguf", serialize(&entries));
    let latents =
        |encoder: &str, flags: &str| sandbox.latents(&format!("--model-path base --text-encoder {encoder} {flags}")).0;
    assert_close("latents", &latents("comfy.gguf", "--image wide.png"), &latents("text", "--image wide.png"), 1e-6);

    let renames = "model.layers>blk model.embed_tokens>token_embd input_layernorm>attn_norm self_attn.o_proj>attn_output \
        post_attention_layernorm>ffn_norm self_attn.>attn_ mlp.>ffn_ _proj>";
    let rename = |name: String| {
        renames.split(' ').filter_map(|rule| rule.split_once('>')).fold(name, |name, (from, to)| name.replace(from, to))
    };
    let of_text = entries.into_iter().filter(|(name, _)| !name.starts_with("visual"));
    sandbox.write("llama.gguf", serialize(&of_text.map(|(name, entry)| (rename(name), entry)).collect()));
    assert_close("latents", &latents("llama.gguf", ""), &latents("text", ""), 1e-6);
    let flags = "--model-path base --text-encoder llama.gguf --image wide.png";
    assert_both_refuse(&sandbox, flags, &["llama.gguf: it has no vision tower", "mmproj"]);
}

#[test]
fn cuda_decodes_blocks_to_each_form_of_matmul() {
    let sandbox = Sandbox::with_base();
    if !sandbox.has_gpu() {
        return;
    }
    write_dit(&sandbox);
    tensors::write(&sandbox.path("lora"), &comfy_lora(), &[]);
    let expected = sandbox.latents("--model-path base --transformer dit --lora lora --steps 2").0;
    for (flags, matmuls, limit) in [("", None, 2e-2), ("--preset fast", Some("int8 matmuls in denoise"), 4e-2)] {
        let (latents, said) = sandbox.latents(&format!("{DIT} --lora lora --steps 2 --device cuda {flags}"));
        assert_close(flags, &latents, &expected, limit);
        assert!(
            said.contains("matmuls in denoise") == matmuls.is_some() && said.contains(matmuls.unwrap_or("")),
            "{said}"
        );
    }
    if has_simulator() {
        sandbox.assert_pair_equals_one(&request(&format!("{DIT} --lora lora --linear nvfp4 --passes 1")));
    }
}

#[test]
fn a_truncated_or_mislabelled_file_and_an_unknown_type_are_refused_as_such() {
    let sandbox = Sandbox::with_base();
    let (entries, name) = (write_dit(&sandbox), "model.diffusion_model.blocks.1.mlp.fc1.weight");
    let changed = |change: &dyn Fn(&mut Entry)| {
        let mut entries = entries.clone();
        change(entries.get_mut(name).unwrap());
        serialize(&entries)
    };
    let whole = serialize(&entries);
    let of_version_1 = [&b"GGUF\x01"[..], &whole[5..]].concat();
    for (file, fragments) in [
        (whole[..whole.len() - 1000].to_vec(), ["dit.gguf: it is cut short by 1000 bytes", "download it again"]),
        (whole[..700].to_vec(), ["cut short within its GGUF header", "download it again"]),
        (of_version_1, ["GGUF of version 1", "version 3"]),
        (changed(&|entry| entry.kind = IQ4_XS), ["fc1.weight` has GGUF's type IQ4_XS", "Q8_0, Q6_K"]),
        (changed(&|entry| entry.kind = 77), ["fc1.weight` has GGUF's type number 77", "Q2_K"]),
        (changed(&|entry| entry.kind = Q8_0), ["by its type and shape", "fc1.weight` runs into"]),
        (changed(&|entry| entry.shape = vec![255, 255]), ["[255, 255]", "its type cannot have"]),
        (
            changed(&|entry| entry.true_shape = Some(vec![256, 512])),
            ["fc1.weight` is listed as [256, 256]", "orig_shape"],
        ),
        (changed(&|entry| entry.true_shape = Some(vec![128, 512])), ["has the shape [128, 512]", "needs [256, 256]"]),
    ] {
        sandbox.write("dit.gguf", file);
        assert_both_refuse(&sandbox, DIT, &fragments);
    }
    sandbox.write("dit.gguf", &whole);
    assert_both_refuse(&sandbox, "--model-path base --text-encoder dit.gguf", &["it is not H3's text_encoder"]);
    assert_both_refuse(&sandbox, "--model-path base --lora dit.gguf", &["it is not a LoRA"]);

    std::fs::create_dir(sandbox.path("files")).unwrap();
    sandbox.write("files/cut.gguf", &whole[..whole.len() - 5]);
    let report = sandbox.run("doctor --model-path files --skip kernels,rows,speed,disk,pipeline");
    assert!(report.stdout.contains("cut.gguf: it is cut short by 5 bytes"), "{report:?}");
}

#[test]
fn a_damaged_header_never_crashes() {
    let (sandbox, mut dice) = (Sandbox::with_base(), Dice(11));
    let entries = write_dit(&sandbox);
    let (whole, mut refused) = (serialize(&entries), 0);
    let header_bytes =
        whole.len() - entries.values().map(|entry| entry.bytes.len().next_multiple_of(32)).sum::<usize>();
    let rounds = std::env::var("H3RUN_FUZZ").map_or(40, |rounds| rounds.parse().unwrap());
    for _ in 0..rounds {
        let mut file = whole.clone();
        file[dice.below(header_bytes)] = [0, 1, 2, 8, 12, 14, 128, 255][dice.below(8)];
        sandbox.write("dit.gguf", file);
        let run = sandbox.small(&format!("plan {DIT}"));
        assert!(matches!(run.status, Some(0 | 2)) && !run.stderr.contains("panicked"), "{run:?}");
        refused += usize::from(run.status == Some(2));
    }
    assert!(refused > rounds / 4, "{refused}");
}

#[test]
fn a_folder_of_several_dits_describes_each_and_passes_over_none_in_silence() {
    let sandbox = Sandbox::with_base();
    super::layouts::write_comfy(&sandbox);
    write_dit(&sandbox);
    let (flags, folder) = ("plan --model-path comfy --tokenizer base", "comfy/models/diffusion_models");
    sandbox.write(&format!("{folder}/minimax_h3-Q4_K.gguf"), &sandbox.read("dit.gguf")[..9000]);
    sandbox.small(flags).succeeds().says(&[
        "passed over",
        "Q4_K.gguf: it is cut short",
        "int8_convrot.safetensors (the",
    ]);

    sandbox.write(&format!("{folder}/minimax_h3-Q4_K.gguf"), sandbox.read("dit.gguf"));
    sandbox.small(flags).succeeds().says(&["int8_convrot.safetensors (ComfyUI's default among 2"]);
    std::fs::remove_file(sandbox.path(super::layouts::DIT)).unwrap();
    sandbox.small(flags).succeeds().says(&["Q4_K.gguf (the only one"]);
    tensors::write(&sandbox.path(&format!("{folder}/mine.safetensors")), &dit(), &[]);
    sandbox.small(flags).fails(2, &["mine.safetensors  # unquantised, ", "Q4_K.gguf  # Q4_0 and Q4_K and Q8_0, "]);
}
