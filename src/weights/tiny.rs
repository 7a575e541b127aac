//! Writes a tiny checkpoint with seeded random weights, for `h3run demo` and the tests.
//!
//! It holds only the tensors that h3run reads, and has the same bytes on every machine.

use super::components::{COMPONENTS, folder_of};
use super::recipe::OFFICIAL_SHIFTS;
use super::tokenizer::{SETTINGS_FILE, TOKENIZER_FILE};
use crate::runtime::random::Generator;
use crate::runtime::reader::Conversion;
use h3run_plan::{
    Component, Condition, Conditions, DType, Device, Footage, Group, Model, Part, ReplacementDecoder, Request, Role,
    Schedule, Scope, Target, groups_of, trace,
};
use safetensors::tensor::{Dtype, TensorView};
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// The tensors that write to the residual stream. The real DiT's exceeds 1e6, which overflows f16, and these are scaled
/// up so that the tiny model's does too.
const RESIDUAL_WRITERS: [&str; 5] = ["proj_in.", "audio_proj_in.", "token_refiner.final_norm", "to_out.0", "ff.net.2"];
const RESIDUAL_GAIN: f32 = (1 << 19) as f32;

/// The parts of diffusers' names for a decoder's tensors that differ in Sol-H3-VAE's file.
const SOL_NAMES: [(&str, &str); 6] = [
    ("transformer_blocks", "blocks"),
    ("proj_in", "x_embedder"),
    ("to_q", "to_qkv"),
    ("to_out.0", "to_out"),
    ("net.0.proj", "w1"),
    ("net.2", "w2"),
];

pub fn model() -> Model {
    Model::from_toml(include_str!("tiny.toml"))
}

pub fn write(folder: &Path, model: &Model) -> io::Result<()> {
    let save = |file: &str, bytes: &[u8]| {
        let path = folder.join(file);
        std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
        std::fs::write(path, bytes)
    };
    for (file, value) in descriptions(model) {
        save(&file, &serde_json::to_vec_pretty(&value)?)?;
    }

    let schedule = Schedule::even(1, OFFICIAL_SHIFTS).map_err(io::Error::other)?;
    // Between them, these two requests name every tensor.
    let mut parts = BTreeMap::new();
    for role in [Role::FirstFrame, Role::Reference] {
        let item = Condition { role, footage: Some(Footage { size: [32, 32], frames: 1 }), sound_latents: 1 };
        let (conditions, tokens) = Conditions::with_assumed_labels(vec![item]);
        let request = Request { width: 32, height: 32, frames: 22, tokens, schedule: schedule.clone(), conditions };
        for Group { component, parts: of_group, .. } in trace(model, &request, Target::new(Device::Cpu)).groups {
            parts.extend(of_group.into_iter().map(|part| ((component, part.name.clone()), part)));
        }
    }
    for component in COMPONENTS {
        let parts = parts.iter().filter(|((owner, _), _)| *owner == component).map(|(_, part)| part);
        let tensors: Vec<(&Part, Vec<u8>)> = parts.map(|part| (part, random_bytes(component, part))).collect();
        let stem = if component == Component::TextEncoder { "model" } else { "diffusion_pytorch_model" };
        let single = format!("{}/{stem}.safetensors", folder_of(component));
        if component == Component::AudioVae {
            save(&single, &serialize(&tensors)?)?;
            continue;
        }
        // As in the official release, a layer may straddle two shards.
        let mut weight_map = Map::new();
        for (index, shard) in tensors.chunks(tensors.len().div_ceil(3)).enumerate() {
            let name = format!("shard-{index}.safetensors");
            weight_map.extend(shard.iter().map(|(part, _)| (part.name.clone(), json!(name))));
            save(&format!("{}/{name}", folder_of(component)), &serialize(shard)?)?;
        }
        save(&format!("{single}.index.json"), &serde_json::to_vec_pretty(&json!({ "weight_map": weight_map }))?)?;
    }
    Ok(())
}

/// Writes a random TAEH3 where ComfyUI would keep it. It has the real widths, since TAEH3 has no config.
pub fn write_light_decoder(folder: &Path) -> io::Result<()> {
    let mut model = model();
    model.variant.has_light_decoder = true;
    let schedule = Schedule::even(1, OFFICIAL_SHIFTS).map_err(io::Error::other)?;
    let request = Request { width: 32, height: 32, frames: 22, tokens: 1, schedule, conditions: Conditions::default() };
    let groups = groups_of(&model, &request, Target::new(Device::Cpu), Scope::Decode);
    let parts = groups.iter().filter(|group| group.component == Component::LightDecoder).flat_map(|group| &group.parts);
    let tensors = Vec::from_iter(parts.map(|part| (part, random_bytes(Component::LightDecoder, part))));
    std::fs::create_dir_all(folder.join(folder_of(Component::LightDecoder)))?;
    std::fs::write(folder.join(super::search::light_decoder::COMFY_FILE), serialize(&tensors)?)
}

/// Writes a random Sol-H3-VAE where ComfyUI would keep it, with ComfyUI's names. It has the size of `model`'s own decoder.
pub fn write_sol_decoder(folder: &Path, model: &Model) -> io::Result<()> {
    let (mut sol, request) = (model.clone(), Request::of_size([32, 32], 22));
    sol.replace_decoder(ReplacementDecoder::Sol, model.vae.clone());
    let groups = groups_of(&sol, &request, Target::new(Device::Cpu), Scope::DecodeAlone);
    let mut parts = Vec::from_iter(groups.into_iter().flat_map(|group| group.parts));
    // The file has q, k and v in one tensor.
    parts.retain(|part| !part.name.contains(".to_k.") && !part.name.contains(".to_v."));
    for part in &mut parts {
        if part.name.contains(".to_q.") {
            part.shape[0] *= 3;
        }
        part.name = SOL_NAMES.iter().fold(part.name.clone(), |name, (from, to)| name.replace(from, to));
    }
    let tensors = Vec::from_iter(parts.iter().map(|part| (part, random_bytes(Component::VideoVae, part))));
    std::fs::create_dir_all(folder.join(folder_of(Component::Decoder)))?;
    std::fs::write(folder.join("vae/minimax_h3_sol_vae.safetensors"), serialize(&tensors)?)
}

/// Writes a random latent upscaler where ComfyUI would keep it. It has the real depth, and is as narrow as its norms allow.
pub fn write_upscaler(folder: &Path) -> io::Result<()> {
    let mut model = model();
    model.variant.upscaler_channels = Some(32);
    let (request, scope) = (Request::of_size([32, 32], 22), Scope::Upscale { from: [32, 32] });
    let groups = groups_of(&model, &request, Target::new(Device::Cpu), scope);
    let parts = groups.iter().flat_map(|group| &group.parts);
    let tensors = Vec::from_iter(parts.map(|part| (part, random_bytes(Component::VideoVae, part))));
    std::fs::create_dir_all(folder.join(folder_of(Component::Upscaler)))?;
    std::fs::write(folder.join(super::search::upscaler::COMFY_FILE), serialize(&tensors)?)
}

fn descriptions(model: &Model) -> [(String, Value); 9] {
    let with_statistics = |mut config: Value, channels: u32| {
        let mut generator = Generator::new(channels.into());
        for (key, centre) in [("latents_mean", 0.0), ("latents_std", 1.5)] {
            config[key] = (0..channels).map(|_| centre + generator.uniform() - 0.5).collect();
        }
        config
    };
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet());
    alphabet.sort_unstable();
    let vocab: Map<_, _> = (0..).zip(alphabet).map(|(id, letter)| (letter.to_string(), json!(id))).collect();
    let tokenizer = json!({
        "added_tokens": [{
            "id": vocab.len(), "content": "<|endoftext|>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false },
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    let special = "<|endoftext|> <d> </d> <|cutoff|> <|lyrics_start|> <|lyrics_end|> <|caption_start|> <|caption_end|> \
                   <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>";
    [
        ("text_encoder/config.json", json!({ "text_config": model.text_encoder, "vision_config": model.vision })),
        ("transformer_ref/config.json", json!(model.transformer)),
        ("transformer/config.json", json!(model.transformer)),
        ("vae/config.json", with_statistics(json!(model.vae), model.vae.latent_channels)),
        ("audio_vae/config.json", with_statistics(json!(model.audio_vae), model.audio_vae.latent_channels)),
        ("scheduler/scheduler_config.json", json!({ "shift": OFFICIAL_SHIFTS[0] })),
        ("audio_scheduler/scheduler_config.json", json!({ "shift": OFFICIAL_SHIFTS[1] })),
        (&format!("tokenizer/{TOKENIZER_FILE}"), tokenizer),
        (
            &format!("tokenizer/{SETTINGS_FILE}"),
            json!({ "additional_special_tokens": Vec::from_iter(special.split(' ')) }),
        ),
    ]
    .map(|(file, value)| (file.into(), value))
}

/// Random values for one tensor, scaled so that every tensor affects the result and none makes it blow up.
fn random_bytes(component: Component, Part { name, shape, published, .. }: &Part) -> Vec<u8> {
    let has = |fragment: &str| name.contains(fragment);
    let fan_in: u32 = shape[1..].iter().product();
    let (centre, spread) = match shape.len() {
        _ if has("decoder.22.bias") => (0.5, 0.1),
        _ if has("filter") => (1.0 / 12.0, 0.04),
        _ if has("conv_post.weight_g") => (0.1, 0.0),
        _ if has("weight_g") => (0.7, 0.2),
        3 if has("alpha") => (1.0, 0.3),
        _ if has("bias") || has("alpha") || has("beta") => (0.0, 0.2),
        _ if has("embed_tokens") || has("pos_embed") || has("register_tokens") => (0.0, 1.7),
        _ if has("norm_q") || has("norm_k") => (1.5, 0.3),
        1 => (1.0, 0.3),
        _ if has("o_proj") || has("down_proj") => (0.0, 0.4 / (fan_in as f32).sqrt()),
        _ => (0.0, 1.7 / (fan_in as f32).sqrt()),
    };
    let writes_residual = matches!(component, Component::Transformer | Component::TransformerRef)
        && !has("refiner_blocks")
        && RESIDUAL_WRITERS.into_iter().any(has);
    let gain = if writes_residual { RESIDUAL_GAIN } else { 1.0 };
    let seed = name.bytes().fold(component as u64, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let mut generator = Generator::new(seed);
    let values: Vec<f32> =
        (0..fan_in * shape[0]).map(|_| gain * (centre + spread * (2.0 * generator.uniform() - 1.0))).collect();
    Conversion { from: DType::F32, to: *published }.to_vec(bytemuck::cast_slice(&values))
}

fn serialize(tensors: &[(&Part, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let views = tensors.iter().map(|(part, bytes)| {
        let dtype = match part.published {
            DType::Bf16 => Dtype::BF16,
            DType::F16 => Dtype::F16,
            _ => Dtype::F32,
        };
        Ok((&part.name, TensorView::new(dtype, part.shape.iter().map(|&size| size as usize).collect(), bytes)?))
    });
    views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None)).map_err(io::Error::other)
}
