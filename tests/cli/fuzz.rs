//! Seeded damage to every kind of file that h3run parses. It may refuse each, but must never crash.
//!
//! `H3RUN_FUZZ=ROUNDS` runs more rounds than the usual few.

use super::layouts::{write_comfy, write_pruned};
use super::tensors::{self, Dice, Tensor};
use super::{SMALL, Sandbox};
use safetensors::Dtype;
use serde_json::{Value, json};

const NUMBERS: [&str; 14] =
    ["0", "1", "2", "3", "-1", "8", "64", "255", "65536", "4294967295", "18446744073709551615", "1e39", "1e-46", "0.5"];

/// Changes a number, or a few bytes.
fn damage_text(dice: &mut Dice, text: &mut Vec<u8>) {
    let at = dice.below(text.len());
    match (dice.below(6), (at..text.len()).find(|&index| text[index].is_ascii_digit())) {
        (0, _) => text[at] = dice.below(256) as u8,
        (1, _) | (_, None) => drop(text.drain(at..text.len().min(at + dice.below(20)).max(at))),
        (_, Some(start)) => {
            let end =
                (start..text.len()).find(|&index| !matches!(text[index], b'0'..=b'9' | b'.')).unwrap_or(text.len());
            text.splice(start..end, NUMBERS[dice.below(NUMBERS.len())].bytes());
        }
    }
    text.extend(text.is_empty().then_some(b' '));
}

/// Mostly keeps the header sound, so that the damage reaches what reads the tensors.
fn damage_tensors(dice: &mut Dice, file: &[u8]) -> Vec<u8> {
    let (text, data) = file[8..].split_at(u64::from_le_bytes(*file.first_chunk().unwrap()) as usize);
    let (mut header, mut data): (serde_json::Map<String, Value>, _) =
        (serde_json::from_slice(text).unwrap(), data.to_vec());
    // Dimensions are inferred from the first layer and from the tensors outside all layers.
    let is_favoured = |name: &str| dice.0.is_multiple_of(3) || name.contains("s.0.") || !name.contains("s.");
    let names = Vec::from_iter(header.keys().filter(|name| *name != "__metadata__" && is_favoured(name)).cloned());
    let name = &names[dice.below(names.len())];
    let mut entry = header.remove(name).unwrap();
    let count: u64 = entry["shape"].as_array().unwrap().iter().map(|size| size.as_u64().unwrap()).product();
    let mut new_name = name.clone();
    match dice.below(7) {
        0 => {
            entry["shape"] =
                [json!([count]), json!([1, count]), json!([count, 1]), json!([1, 1, count]), json!([2, count / 2])]
                    [dice.below(5)]
                .clone()
        }
        1 => entry["dtype"] = json!(["F16", "BF16", "I16", "I8", "U8", "F8_E4M3", "I32", "F32"][dice.below(8)]),
        2 => new_name = name.replacen('0', NUMBERS[dice.below(NUMBERS.len())], 1),
        3 => {
            new_name = name.rsplit_once('.').unwrap_or_default().0.to_string()
                + [".weight", ".alpha", ".diff", ".diff_b", ".set_weight", ".comfy_quant", ""][dice.below(7)]
        }
        4 => {
            header.insert(format!("{name}.unused"), entry.clone());
            let shape = [json!([0]), json!([0, 0]), json!([0, u32::MAX]), json!([u64::MAX, 0]), json!([3, 0])]
                [dice.below(5)]
            .clone();
            entry = json!({ "dtype": entry["dtype"], "shape": shape, "data_offsets": [data.len(), data.len()] });
        }
        5 => data[entry["data_offsets"][0].as_u64().unwrap() as usize..][..count as usize]
            .fill([0, 0x7f, 0xff][dice.below(3)]),
        _ => {}
    }
    header.insert(new_name, entry);
    let mut text = serde_json::to_vec(&header).unwrap();
    if dice.below(7) == 0 {
        damage_text(dice, &mut text);
    }
    [&(text.len() as u64).to_le_bytes()[..], &text, &data].concat()
}

fn fuzz(sandbox: &Sandbox, words: &str, files: &[&str]) {
    let rounds = std::env::var("H3RUN_FUZZ").map_or(6, |rounds| rounds.parse().unwrap());
    for (index, file) in (0..).zip(files) {
        let whole = sandbox.read(file);
        for round in 0..rounds {
            let (mut dice, mut bytes) = (Dice(index << 32 | round), whole.clone());
            if file.ends_with(".safetensors") {
                bytes = damage_tensors(&mut dice, &whole)
            } else {
                damage_text(&mut dice, &mut bytes)
            }
            sandbox.write(file, bytes);
            // There is no room for the arena, so a run that passes every check ends there.
            let run = sandbox.limited("-d 100000", words);
            assert!(matches!(run.status, Some(0..=3)) && !run.stderr.contains("bug"), "{file}, round {round}: {run:?}");
        }
        sandbox.write(file, whole);
    }
}

#[test]
fn damaged_configs_requests_and_latents_never_crash() {
    let sandbox = Sandbox::new();
    sandbox.generate("--save-latents latents.safetensors").succeeds();
    fuzz(&sandbox, "decode latents.safetensors --model-path model --device cpu", &["latents.safetensors"]);

    let contract = r#"{"dmd_denoising_steps": [999, 500], "transformer_forwards": 2, "video_scheduler_shift": 10}"#;
    sandbox.write("model/fastvideo_inference.json", contract);
    let takes =
        [json!({ "seed": 3, "width": 64, "seconds": 1 }), json!({ "timesteps": [900, 10], "image": "wide.png" })];
    sandbox.write("takes", format!("{}\n{}", takes[0], takes[1]));
    sandbox.write("wide.png", include_bytes!("../golden/inputs/wide.png"));
    let configs = ["transformer", "text_encoder", "vae", "audio_vae"].map(|name| format!("model/{name}/config.json"));
    let others =
        ["takes", "model/fastvideo_inference.json", "model/vae/diffusion_pytorch_model.safetensors.index.json"];
    let words = "--model-path model --prompt fox --device cpu --short-edge 32 --num-frames 22 --batch takes";
    fuzz(&sandbox, words, &Vec::from_iter(configs.iter().map(String::as_str).chain(others)));

    let envelope = "version = 1\ndevice = \"cpu\"\narena_max = \"1.5GiB\"\ntokens_max = 64\nsteps_max = 3\n\
                    frames_max = 39\ncanvases = [[32, 32]]\n\
                    references = [{ size = [64, 32], frames = 22, sound = true }]\n";
    sandbox.write("mine.toml", envelope);
    fuzz(&sandbox, "plan --model-path model --plan mine.toml", &["mine.toml"]);
}

#[test]
fn damaged_weights_and_loras_never_crash() {
    let sandbox = Sandbox::with_base();
    write_comfy(&sandbox);
    write_pruned(&sandbox);
    let shapes: [(&str, &[usize]); 7] = [
        ("blocks.0.attn.qkv_proj.lora_A.default.weight", &[2, 256]),
        ("blocks.0.attn.qkv_proj.lora_B.default.weight", &[768, 2]),
        ("blocks.0.attn.qkv_proj.alpha", &[]),
        ("blocks.0.mlp.fc1.diff", &[256, 256]),
        ("blocks.0.norm1.diff", &[256]),
        ("blocks.0.adaln_proj.linear.diff_b", &[4608]),
        ("blocks.0.mlp.fc2.set_weight", &[256, 128]),
    ];
    let lora =
        shapes.map(|(name, shape)| (name.into(), Tensor::new(Dtype::BF16, shape, &vec![0.5; shape.iter().product()])));
    tensors::write(&sandbox.path("lora.safetensors"), &lora.into(), &[("alpha", "2")]);
    let files = [
        "lora.safetensors",
        "comfy/models/diffusion_models/minimax_h3_fl2va_pruned_int8_convrot.safetensors",
        "comfy/models/text_encoders/sorted/qwen.safetensors",
        "comfy/models/vae/video.safetensors",
        "comfy/models/vae/audio.safetensors",
    ];
    let words = format!("--model-path comfy --tokenizer base --prompt fox {SMALL} --lora lora.safetensors");
    fuzz(&sandbox, &words, &files);
    fuzz(&sandbox, &format!("{words} --transformer pruned.safetensors"), &["pruned.safetensors"]);
}
