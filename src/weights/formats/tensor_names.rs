//! Translates the tensor names and row orders of the original release, which ComfyUI's files keep, to those of
//! diffusers.

use h3run_plan::Component;
use std::ops::Range;

/// The prefixes that trainers and ComfyUI put before the DiT's tensor names.
const DIT_WRAPPERS: [&str; 9] = [
    "base_model.",
    "model.",
    "diffusion_model.",
    "transformer.",
    "transformer_ref.",
    "module.",
    "pipe.",
    "dit.",
    "unet.",
];

/// What `torch.compile`, FSDP and activation checkpointing add to a name. They wrap whole models and single blocks, so
/// these can stand anywhere in it.
pub const TORCH_WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

/// The gate of FastH3's sparse attention in the first block, by which such a DiT is known.
pub const FIRST_GATE: &str = "transformer_blocks.0.attn.to_gate_compress.weight";
/// The tensors of the time embedding's two layers.
pub const TIME_EMBEDDER_TENSORS: [&str; 4] = [
    "time_embedder.linear_1.weight",
    "time_embedder.linear_1.bias",
    "time_embedder.linear_2.weight",
    "time_embedder.linear_2.bias",
];

/// Replacements, applied in order. A pattern that starts with a dot matches anywhere in a name, and any other pattern
/// only at its start.
type Rules = &'static [(&'static str, &'static str)];

const DIT: Rules = &[
    ("blocks.", "transformer_blocks."),
    ("token_refiner.blocks.", "token_refiner.refiner_blocks."),
    ("video_patch_proj.", "proj_in."),
    ("audio_patch_proj.", "audio_proj_in."),
    ("condition_proj.", "context_embedder."),
    ("time_embedder.proj_in.", "time_embedder.linear_1."),
    ("time_embedder.proj_out.", "time_embedder.linear_2."),
    ("time_embedder.table", "adaln_t_table"),
    ("final_layer.norm.", "norm_out.norm."),
    ("final_layer.adaln_proj.", "norm_out."),
    ("final_layer.video_out.", "proj_out."),
    ("final_layer.audio_out.", "audio_proj_out."),
    (".folded_bias", ".linear.bias"),
    (".q_norm.", ".norm_q."),
    (".k_norm.", ".norm_k."),
    (".qkv_proj.", ".to_qkv."),
    (".out_proj.", ".to_out.0."),
    (".mlp.fc1.", ".ff.net.0.proj."),
    (".mlp.fc2.", ".ff.net.2."),
    (".scale_weight", ".weight_scale"),
    (".weight_s_channel", ".weight_scale"),
];

/// For FastVideo's file of NVFP4 layers, after the `::` in each name has become a dot.
const PACKED_NVFP4: Rules = &[
    (".to_out.", ".to_out.0."),
    (".ff.fc_in.", ".ff.net.0.proj."),
    (".ff.fc_out.", ".ff.net.2."),
    ("._nvfp4_alpha", ".weight_scale_2"),
    ("._nvfp4_input_global_sf", ".input_scale"),
    ("._nvfp4_weight", ".weight"),
    ("._weight_global_sf", ".weight_global_sf"),
];

const VIDEO_VAE: Rules = &[
    ("encoder.down.", "encoder.down_blocks."),
    ("decoder.x_embedder.", "decoder.proj_in."),
    (".block.", ".resnets."),
    (".nin_shortcut.", ".conv_shortcut."),
    (".downsample.", ".downsamplers.0."),
    (".to_out.0.", ".to_out."),
    (".to_out.", ".to_out.0."),
    (".ff.w1.", ".ff.net.0.proj."),
    (".ff.w2.", ".ff.net.2."),
    (".scale_weight", ".weight_scale"),
    (".weight_s_channel", ".weight_scale"),
];

/// For Sol-H3-VAE and FastVideo's decoders, before the video VAE's own rules. NVIDIA's file has no `decoder.` prefix.
const DECODER_FILE: Rules = &[
    ("blocks.", "decoder.blocks."),
    ("x_embedder.", "decoder.x_embedder."),
    ("register_tokens", "decoder.register_tokens"),
    ("norm_out.", "decoder.norm_out."),
    ("proj_out.", "decoder.proj_out."),
    ("decoder.blocks.", "decoder.transformer_blocks."),
    (".packed_weight", ".weight"),
    (".weight_inv_scale", ".weight_scale"),
    (".weight_global_sf", ".weight_scale_2"),
];

/// The first rules are for llama.cpp's names.
const TEXT_ENCODER: Rules = &[
    ("blk.", "model.layers."),
    ("token_embd.", "model.embed_tokens."),
    (".attn_norm.", ".input_layernorm."),
    (".attn_q.", ".self_attn.q_proj."),
    (".attn_k.", ".self_attn.k_proj."),
    (".attn_v.", ".self_attn.v_proj."),
    (".attn_output.", ".self_attn.o_proj."),
    (".attn_q_norm.", ".self_attn.q_norm."),
    (".attn_k_norm.", ".self_attn.k_norm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".ffn_up.", ".mlp.up_proj."),
    (".ffn_gate.", ".mlp.gate_proj."),
    (".ffn_down.", ".mlp.down_proj."),
    ("model.layers.", "model.language_model.layers."),
    ("model.embed_tokens.", "model.language_model.embed_tokens."),
    ("visual.", "model.visual."),
    (".scale_weight", ".weight_scale"),
    (".weight_s_channel", ".weight_scale"),
];

/// How the rows of q, k and v are ordered in a fused tensor. A file's header does not reveal this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum QkvLayout {
    /// All of q, then all of k, then all of v, as in ComfyUI's files
    Stacked,
    /// q, k and v of each head in turn, as in the official FL2VA/ and Ref2VA/ folders
    Interleaved,
}

impl QkvLayout {
    /// The layout as flags and tags spell it.
    pub fn tag(self) -> &'static str {
        match self {
            Self::Stacked => "stacked",
            Self::Interleaved => "interleaved",
        }
    }
}

/// Which rows of a stored tensor make a tensor of the model, and in what order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowSelection {
    All,
    /// A range of q, k and v, which are numbered 0, 1 and 2.
    Qkv {
        parts: Range<u64>,
        layout: QkvLayout,
    },
    /// The file stores SwiGLU's rows as `[gate; value]`, and the model needs `[value; gate]`.
    HalvesSwapped,
}

impl RowSelection {
    /// The ranges of stored rows to read, in order. `None` if `total` rows cannot be divided in this way.
    pub fn runs(&self, total: u64, head_rows: u64) -> Option<Vec<Range<u64>>> {
        let run = |index: u64, rows: u64| index * rows..(index + 1) * rows;
        match self {
            Self::All => Some(vec![run(0, total)]),
            Self::HalvesSwapped => total.is_multiple_of(2).then(|| vec![run(1, total / 2), run(0, total / 2)]),
            Self::Qkv { parts, layout } => {
                let rows = if *layout == QkvLayout::Interleaved { head_rows } else { total / 3 };
                let heads = total.checked_div(3 * rows).filter(|heads| heads * 3 * rows == total && *heads <= 256)?;
                Some(parts.clone().flat_map(|part| (0..heads).map(move |head| run(3 * head + part, rows))).collect())
            }
        }
    }

    /// How many of the `total` stored rows are selected.
    pub fn count(&self, total: u64) -> u64 {
        if let Self::Qkv { parts, .. } = self { total / 3 * (parts.end - parts.start) } else { total }
    }
}

/// A stored tensor's name in diffusers, and the order of its rows. A fused qkv tensor gets the name `to_qkv`.
pub fn translate(component: Component, stored: &str, layout: QkvLayout) -> (String, RowSelection) {
    let stored = without_torch_wrappers(stored);
    let stored = stored.as_str();
    let (name, rules) = match component {
        Component::Transformer | Component::TransformerRef if stored.contains("::") => {
            (stored.replace("::", "."), PACKED_NVFP4)
        }
        Component::Transformer | Component::TransformerRef => (without_wrappers(stored).to_string(), DIT),
        Component::VideoVae => (stored.into(), VIDEO_VAE),
        Component::Decoder => (renamed(stored.into(), DECODER_FILE), VIDEO_VAE),
        Component::TextEncoder => (stored.into(), TEXT_ENCODER),
        Component::Upscaler => (stored.into(), &[("upscaler.", "")][..]),
        Component::AudioVae | Component::LightDecoder => (stored.into(), &[][..]),
    };
    let name = renamed(name, rules);
    let rows = if name.contains(".to_qkv.") {
        RowSelection::Qkv { parts: 0..3, layout }
    } else if stored.contains(".mlp.fc1.") || stored.contains(".ff.w1.") {
        RowSelection::HalvesSwapped
    } else {
        RowSelection::All
    };
    (name, rows)
}

fn renamed(mut name: String, rules: Rules) -> String {
    for (from, to) in rules {
        if from.starts_with('.') || name.starts_with(from) {
            name = name.replacen(from, to, 1);
        }
    }
    name
}

/// Splits a fused qkv tensor into q, k and v. Any other tensor is returned unchanged.
pub fn unfuse((name, rows): (String, RowSelection)) -> Vec<(String, RowSelection)> {
    let RowSelection::Qkv { layout, .. } = rows else { return vec![(name, rows)] };
    let parts = (0..).zip([".to_q.", ".to_k.", ".to_v."]);
    parts
        .map(|(part, to)| (name.replace(".to_qkv.", to), RowSelection::Qkv { parts: part..part + 1, layout }))
        .collect()
}

/// `name`, and then what is left of it as each prefix is removed.
pub fn unwrappings(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| DIT_WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)))
}

pub fn without_torch_wrappers(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !TORCH_WRAPPERS.contains(part))).join(".")
}

fn without_wrappers(name: &str) -> &str {
    unwrappings(name).last().unwrap_or(name)
}
