//! Translates the tensor names of a LoRA file, in any trainer's style, to `<diffusers module>.<role>`.

use crate::error::{Error, Result};
use crate::weights::formats::catalog::{TensorEntries, TensorEntry};
use crate::weights::formats::header::Header;
use crate::weights::formats::output_heads;
use crate::weights::formats::tensor_names::{
    QkvLayout, RowSelection, TORCH_WRAPPERS, translate, unfuse, unwrappings, without_torch_wrappers,
};
use h3run_plan::{Component, Model};

/// Maps the ending of a stored name to the tensor's role. `down` and `up` are the two factors of a LoRA branch.
/// `weight.diff` and `bias.diff` are added to the model's tensor, and a bare `weight` replaces it. A LoKr
/// has the two factors of a Kronecker product, each whole or as `_a` times `_b`.
const ROLES: [(&str, &str); 24] = [
    (".lora_A.default.weight", "down"),
    (".lora_B.default.weight", "up"),
    (".lora_A.weight", "down"),
    (".lora_B.weight", "up"),
    (".lora_down.weight", "down"),
    (".lora_up.weight", "up"),
    (".lora.down.weight", "down"),
    (".lora.up.weight", "up"),
    (".lora_A", "down"),
    (".lora_B", "up"),
    (".lora_down", "down"),
    (".lora_up", "up"),
    (".lokr_w1", "lokr_w1"),
    (".lokr_w1_a", "lokr_w1_a"),
    (".lokr_w1_b", "lokr_w1_b"),
    (".lokr_w2", "lokr_w2"),
    (".lokr_w2_a", "lokr_w2_a"),
    (".lokr_w2_b", "lokr_w2_b"),
    (".alpha", "alpha"),
    (".lora_alpha", "alpha"),
    (".lora_rank", "rank"),
    (".diff", "weight.diff"),
    (".diff_b", "bias.diff"),
    (".set_weight", "weight"),
];

/// The further roles in a LoRA that brings several output heads: the heads themselves, or the shape to which ComfyUI
/// pads the DiT's head before it adds the factors.
const HEAD_ROLES: [(&str, &str); 4] =
    [(".weight", "weight"), (".bias", "bias"), (".set_bias", "bias"), (".reshape_weight", "shape")];

/// Other kinds of adapter, by a part of their tensors' names.
const OTHER_KINDS: [(&str, &str); 3] = [(".hada_w", "LoHa"), (".oft_", "OFT"), (".boft_", "BOFT")];

/// The ending of a tensor in which ComfyUI saves its choice of attention kernel. It is no weight, and h3run has its
/// own.
const ATTENTION_SETTINGS: &str = ".comfy_attention.config";

/// The prefixes of names whose dots have become underscores.
const FLAT_PREFIXES: [&str; 3] = ["lora_unet_", "lora_transformer_", "lycoris_"];

/// The words that have underscores of their own. kohya's trainers turn the dots in a name into underscores, and these
/// must be kept when the dots are restored.
const COMPOUNDS: &str = "token_refiner final_layer video_patch_proj audio_patch_proj condition_proj time_embedder \
    qkv_proj out_proj adaln_proj video_out audio_out proj_in proj_out q_norm k_norm to_gate_compress to_q to_k to_v \
    to_out transformer_blocks diffusion_model base_model context_embedder norm_out linear_1 linear_2";

/// The order of qkv rows that a file's header suggests. DiffSynth and FlashGen, whose names have PEFT's `.default.`,
/// mostly train on the official shards, which are interleaved.
pub fn qkv_layout(header: &Header) -> QkvLayout {
    let is_interleaved = header.names().iter().any(|name| name.ends_with(".default.weight"))
        || header.metadata("qkv_layout") == Some("grouped");
    if is_interleaved { QkvLayout::Interleaved } else { QkvLayout::Stacked }
}

/// The names of the tensors that bear on the result.
pub fn weight_names(header: &Header) -> Vec<String> {
    header.names().into_iter().filter(|name| !name.ends_with(ATTENTION_SETTINGS)).collect()
}

/// The module that a stored tensor belongs to, as the file names it, and the tensor's role.
fn split(stored_name: &str) -> Option<(String, &'static str)> {
    ROLES.iter().find_map(|(ending, role)| Some((unflatten(stored_name.strip_suffix(ending)?), *role)))
}

/// Like [`split`], for the tensors of output heads that have no other role.
fn split_head(stored_name: &str) -> Option<(String, &'static str)> {
    let is_of_head = output_heads::is_of_head(&translate(Component::Transformer, stored_name, QkvLayout::Stacked).0);
    let split =
        HEAD_ROLES.iter().find_map(|(ending, role)| Some((stored_name.strip_suffix(ending)?.to_string(), *role)));
    split.filter(|_| is_of_head)
}

/// The number of output heads that a LoRA brings, if it brings several.
pub fn head_count(header: &Header) -> Option<u32> {
    let head_rows = Model::official().transformer.patch_width();
    header.names().iter().find_map(|stored_name| {
        let (module, role) = split(stored_name).or_else(|| split_head(stored_name))?;
        let (name, _) = translate(Component::Transformer, &format!("{module}.{role}"), QkvLayout::Stacked);
        let is_head = ["proj_out.weight", "proj_out.weight.diff", "proj_out.up"].contains(&name.as_str());
        output_heads::count_in(&header.find(stored_name)?.0.shape, head_rows).filter(|_| is_head)
    })
}

pub fn stored_module(stored_name: &str) -> Option<String> {
    split(stored_name).map(|(module, _)| module)
}

/// How the file orders the outputs of the module that a stored tensor belongs to.
pub fn row_selection(stored_name: &str, layout: QkvLayout) -> RowSelection {
    translate(Component::Transformer, &format!("{}.weight", stored_module(stored_name).unwrap_or_default()), layout).1
}

/// Refuses the kinds of file that are known not to work, before one of their tensors is blamed for something else.
fn check_kind(header: &Header, names: &[String]) -> Result {
    for stored_name in names {
        if let Some((_, kind)) = OTHER_KINDS.iter().find(|(part, _)| stored_name.contains(part)) {
            return Err(Error::bad_file(
                &header.path,
                format!("it is an adapter of the kind {kind}, which h3run does not read"),
            )
            .remedy("give a LoRA or a LoKr"));
        }
    }
    if names.iter().any(|name| name.ends_with(".curve_A.weight")) {
        let problem = "its AdaLN branches read the time table of another DiT, which h3run does not load";
        return Err(Error::bad_file(&header.path, problem).remedy("leave it out"));
    }
    if names.iter().all(|name| split(name).is_none()) {
        return Err(Error::bad_file(&header.path, "it is not a LoRA of a kind that h3run reads")
            .remedy("give one with low-rank factors"));
    }
    if header.is_gguf() {
        return Err(Error::bad_file(&header.path, "it is a LoRA in GGUF").remedy("give its .safetensors file"));
    }
    Ok(())
}

/// Translates every name in a file. A tensor that has no role is refused, since ignoring it would change the result.
pub fn translate_all(header: &Header) -> Result<TensorEntries> {
    let (names, layout, mut entries) = (weight_names(header), qkv_layout(header), TensorEntries::new());
    check_kind(header, &names)?;
    let has_heads = head_count(header).is_some();
    for stored_name in names {
        let refuse = |problem: &str| Error::bad_file(&header.path, format!("`{stored_name}` {problem}"));
        let stray = || {
            refuse("is no part of a plain LoRA, and leaving it out would change the result")
                .remedy("use a file without it")
        };
        let of_head = if has_heads { split_head(&stored_name) } else { None };
        let (module, role) = split(&stored_name).or(of_head).ok_or_else(stray)?;
        let (name, rows) = translate(Component::Transformer, &format!("{module}.{role}"), layout);
        let follows_outputs = matches!(role, "up" | "weight" | "weight.diff" | "bias.diff");
        let rows = if follows_outputs { rows } else { RowSelection::All };
        for (name, rows) in if role == "weight" { unfuse((name, rows)) } else { vec![(name, rows)] } {
            // A module may have a full difference or a pair of factors, but not both.
            let rival = name
                .strip_suffix("weight.diff")
                .map(|module| format!("{module}up"))
                .or(name.strip_suffix(".up").map(|module| format!("{module}.weight.diff")));
            let has_rival = rival.is_some_and(|rival| entries.contains_key(&rival));
            if entries.insert(name, TensorEntry { file: 0, stored_name: stored_name.clone(), rows }).is_some()
                || has_rival
            {
                return Err(
                    refuse("changes what another tensor of the file changes").remedy("use a file that has only one")
                );
            }
        }
    }
    Ok(entries)
}

/// Turns `lora_unet_blocks_0_attn_qkv_proj` into `blocks.0.attn.qkv_proj`. Other names are returned unchanged.
fn unflatten(module: &str) -> String {
    let plain = without_torch_wrappers(module);
    let flat = unwrappings(&plain).find_map(|name| FLAT_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)));
    let Some(flat) = flat else { return module.into() };
    let flat = TORCH_WRAPPERS.iter().fold(flat.to_owned(), |flat, wrapper| flat.replace(&format!("{wrapper}_"), ""));
    let name = COMPOUNDS
        .split_whitespace()
        .fold(flat.replace('_', "."), |name, word| name.replace(&word.replace('_', "."), word));
    name.replace(".refiner.blocks", ".refiner_blocks").replace("audio.proj_", "audio_proj_")
}
