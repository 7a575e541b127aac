//! Translates the tensor names of a LoRA file, in any trainer's style, to `<diffusers module>.<role>`.

use super::catalog::{TensorEntries, TensorEntry};
use super::header::Header;
use super::names::{QkvLayout, RowSelection, translate, unfuse};
use crate::error::{Error, Result};
use h3run_plan::Component;

/// Maps the ending of a stored name to the tensor's role. `down` and `up` are the two factors of a LoRA branch.
/// `weight.diff` and `bias.diff` are added to the model's tensor, and a bare `weight` replaces it.
const ROLES: [(&str, &str); 14] = [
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
    (".alpha", "alpha"),
    (".diff", "weight.diff"),
    (".diff_b", "bias.diff"),
    (".set_weight", "weight"),
];

/// kohya's trainers turn the dots in a name into underscores. These words have underscores of their own, which must be
/// kept when the dots are restored.
const COMPOUNDS: &str = "token_refiner final_layer video_patch_proj audio_patch_proj condition_proj time_embedder \
    qkv_proj out_proj adaln_proj video_out audio_out proj_in proj_out q_norm k_norm to_gate_compress to_q to_k to_v \
    to_out transformer_blocks";

/// Translates every name in a file. A tensor that has no role is refused, since ignoring it would change the result.
pub fn translate_all(header: &Header) -> Result<TensorEntries> {
    let (names, mut entries) = (header.names(), TensorEntries::new());
    // DiffSynth and FlashGen train on the official shards, so their qkv rows are interleaved. Their files are
    // recognised by PEFT's `.default.` in the names, or by their metadata.
    let is_interleaved =
        names.iter().any(|name| name.ends_with(".default.weight")) || header.metadata("qkv_layout") == Some("grouped");
    let layout = if is_interleaved { QkvLayout::Interleaved } else { QkvLayout::Stacked };
    let role_of =
        |name: &'_ str| ROLES.iter().find_map(|(ending, role)| Some((unflatten(name.strip_suffix(ending)?), *role)));
    if names.iter().all(|name| role_of(name).is_none()) {
        return Err(Error::bad_file(&header.path, "it is not a LoRA of a kind that h3run reads")
            .remedy("give one with low-rank factors"));
    }
    for stored_name in names {
        let refuse = |problem: &str| Error::bad_file(&header.path, format!("`{stored_name}` {problem}"));
        let stray = || {
            refuse("is no part of a plain LoRA, and leaving it out would change the result")
                .remedy("use a file without it")
        };
        let (module, role) = role_of(&stored_name).ok_or_else(stray)?;
        let (name, rows) = translate(Component::Transformer, &format!("{module}.{role}"), layout);
        let rows = if matches!(role, "down" | "alpha") { RowSelection::All } else { rows };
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
    let Some(flat) = module.strip_prefix("lora_unet_") else { return module.into() };
    let name = COMPOUNDS
        .split_whitespace()
        .fold(flat.replace('_', "."), |name, word| name.replace(&word.replace('_', "."), word));
    name.replace(".refiner.blocks", ".refiner_blocks")
}
