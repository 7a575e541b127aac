//! ComfyUI's usual files, described so that they can be planned for without being read.

use crate::{
    Adapter, FUSED_QKV, Model, QuantFormat, ROTATION_MAX, StoredQuantisation, TEXT_LAYERS, TimeCurve, Variant,
};
use std::collections::BTreeMap;

impl Model {
    /// The files that ComfyUI's templates load: a pruned int8 DiT, an NVFP4 text encoder and an int8 video decoder.
    pub fn comfy() -> Self {
        let (mut model, mut quantised) = (Self::official(), BTreeMap::new());
        let mut quantise = |stack: &str, layers: u32, modules: &[&str], stored| {
            for layer in 0..layers {
                quantised.extend(modules.iter().map(|module| (format!("{stack}.{layer}.{module}"), stored)));
            }
        };
        let matrices = ["attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2"];
        let convrot = StoredQuantisation::of(QuantFormat::Int8, ROTATION_MAX);
        quantise("transformer_blocks", model.transformer.num_layers, &matrices, convrot);
        quantise("decoder.transformer_blocks", model.vae.decoder_num_layers, &matrices, convrot);

        let (text, nvfp4) = (
            "model.language_model.layers",
            StoredQuantisation { wants_full_precision: true, ..StoredQuantisation::of(QuantFormat::Nvfp4, 1) },
        );
        let unscaled = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.gate_proj"];
        quantise(text, TEXT_LAYERS, &unscaled, nvfp4);
        quantise(
            text,
            TEXT_LAYERS,
            &["self_attn.o_proj", "mlp.down_proj"],
            StoredQuantisation { has_input_scales: true, ..nvfp4 },
        );
        quantised.insert("model.language_model.embed_tokens".into(), StoredQuantisation::of(QuantFormat::Int8, 1));

        model.text_encoder.num_hidden_layers = TEXT_LAYERS;
        let time_curve = TimeCurve::Table { rows: 1025, rank: 8 };
        model.variant = Variant { quantised, time_curve, is_audio_norm_folded: true, ..Variant::default() };
        model
    }

    /// With a LoRA of the size of lightx2v's Turbo LoRAs, in ComfyUI's form: rank 128 on every matrix of the blocks and
    /// of the refiner, and three of those side by side on the fused qkv.
    pub fn with_turbo_lora(mut self) -> Self {
        let (dit, rank) = (&self.transformer, 128);
        let modules = [
            (FUSED_QKV, 3 * rank, dit.hidden_size),
            ("attn.to_out.0", rank, dit.num_attention_heads * dit.attention_head_dim),
            ("ff.net.0.proj", rank, dit.hidden_size),
            ("ff.net.2", rank, dit.ffn_dim),
        ];
        let stacks = [("transformer_blocks", dit.num_layers), ("token_refiner.refiner_blocks", dit.num_refiner_layers)];
        for (stack, layers) in stacks {
            for (layer, (module, rank, inputs)) in (0..layers).flat_map(|layer| modules.map(|module| (layer, module))) {
                let adapter =
                    Adapter { lora: 0, rank: Some(rank), inputs, scale: 1.0, is_block_diagonal: module == FUSED_QKV };
                self.variant.adapters.insert(format!("{stack}.{layer}.{module}"), vec![adapter]);
            }
        }
        self
    }
}
