//! The checkpoint's share of the fingerprint of saved resume state.
//!
//! The JSON written here is part of a released format: if it changes by a byte, interrupted runs start again from the
//! beginning. So the keys and their order are spelt out, and not derived from the structs.

use super::Checkpoint;
use crate::error::Result;
use crate::weights::formats::tensor_names::QkvLayout;
use h3run_plan::{Component, DitDims, Model, TIME_FIT, TextDims};
use serde::ser::{Serialize, SerializeMap, Serializer};
use std::path::Path;

impl Checkpoint {
    /// The settings that decide how the weight files are interpreted. `stamp` identifies a LoRA's file, which ties each
    /// strength to its LoRA.
    pub fn interpretation<'a>(
        &'a self,
        stamp: &mut dyn FnMut(&Path) -> Result<String>,
    ) -> Result<impl Serialize + use<'a>> {
        let Model { text_encoder, transformer, variant, .. } = &self.config.model;
        let is_stacked =
            self.component(Component::Transformer).map(|opened| opened.catalog.qkv_layout == QkvLayout::Stacked);
        let mut loras = Vec::new();
        for lora in &self.loras {
            let mut identity = stamp(&lora.catalog.path())?;
            // The usual order adds nothing, so that states which were saved without one still match.
            if let Some(layout) = lora.unusual_qkv_layout()? {
                identity += layout.tag();
            }
            loras.push((lora.strength, identity));
        }
        // The scales are in the alphabetical order of their modules' diffusers names, the LoKrs' after the others.
        let mut scales = Vec::from_iter(variant.adapters.values().flatten().map(|adapter| adapter.scale));
        scales.extend(variant.lokrs.values().flatten().map(|lokr| lokr.scale));
        // The files' stamps do not cover the embedder that a time fit was made from.
        scales.extend(self.host_tensors.get(&format!("{TIME_FIT}.bias")).into_iter().flatten());
        Ok((SavedTextDims(text_encoder), SavedDitDims(transformer), is_stacked, loras, scales))
    }
}

struct SavedTextDims<'a>(&'a TextDims);

impl Serialize for SavedTextDims<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (dims, mut map) = (self.0, serializer.serialize_map(None)?);
        map.serialize_entry("vocab_size", &dims.vocab_size)?;
        map.serialize_entry("hidden_size", &dims.hidden_size)?;
        map.serialize_entry("intermediate_size", &dims.intermediate_size)?;
        map.serialize_entry("num_hidden_layers", &dims.num_hidden_layers)?;
        map.serialize_entry("num_attention_heads", &dims.num_attention_heads)?;
        map.serialize_entry("num_key_value_heads", &dims.num_key_value_heads)?;
        map.serialize_entry("head_dim", &dims.head_dim)?;
        map.serialize_entry("rms_norm_eps", &dims.rms_norm_eps)?;
        map.serialize_entry("rope_theta", &dims.rope_theta)?;
        map.serialize_entry("mrope_section", &dims.mrope_section)?;
        map.end()
    }
}

struct SavedDitDims<'a>(&'a DitDims);

impl Serialize for SavedDitDims<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (dims, mut map) = (self.0, serializer.serialize_map(None)?);
        map.serialize_entry("hidden_size", &dims.hidden_size)?;
        map.serialize_entry("ffn_dim", &dims.ffn_dim)?;
        map.serialize_entry("num_layers", &dims.num_layers)?;
        map.serialize_entry("num_refiner_layers", &dims.num_refiner_layers)?;
        map.serialize_entry("num_attention_heads", &dims.num_attention_heads)?;
        map.serialize_entry("attention_head_dim", &dims.attention_head_dim)?;
        map.serialize_entry("in_channels", &dims.in_channels)?;
        map.serialize_entry("audio_in_channels", &dims.audio_in_channels)?;
        map.serialize_entry("patch_size", &dims.patch_size)?;
        map.serialize_entry("text_dim", &dims.text_dim)?;
        map.serialize_entry("freq_dim", &dims.freq_dim)?;
        map.serialize_entry("time_embed_hidden_dim", &dims.time_embed_hidden_dim)?;
        map.serialize_entry("time_embed_dim", &dims.time_embed_dim)?;
        map.serialize_entry("rope_freq_dim", &dims.rope_freq_dim)?;
        map.serialize_entry("rope_theta", &dims.rope_theta)?;
        map.serialize_entry("norm_eps", &dims.norm_eps)?;
        map.serialize_entry("qk_norm_eps", &dims.qk_norm_eps)?;
        map.serialize_entry("final_norm_eps", &dims.final_norm_eps)?;
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::{LoraChoice, Purpose, WeightOptions, tiny};
    use safetensors::tensor::{Dtype, TensorView};

    /// Writes a LoRA of rank 2 whose three modules have different scales.
    fn write_lora(path: &Path) {
        let tensors: [(&str, &[usize], f32); 8] = [
            ("blocks.0.mlp.fc2.lora_A.weight", &[2, 104], 0.0),
            ("blocks.0.mlp.fc2.lora_B.weight", &[72, 2], 0.0),
            ("blocks.0.attn.qkv_proj.lora_A.weight", &[2, 72], 0.0),
            ("blocks.0.attn.qkv_proj.lora_B.weight", &[768, 2], 0.0),
            ("blocks.0.attn.qkv_proj.alpha", &[1], 6.0),
            ("blocks.0.attn.out_proj.lora_A.weight", &[2, 256], 0.0),
            ("blocks.0.attn.out_proj.lora_B.weight", &[72, 2], 0.0),
            ("blocks.0.attn.out_proj.alpha", &[1], 8.0),
        ];
        let bytes = tensors.map(|(_, shape, value)| value.to_le_bytes().repeat(shape.iter().product()));
        let views = tensors.iter().zip(&bytes);
        let views =
            views.map(|((name, shape, _), bytes)| (*name, TensorView::new(Dtype::F32, shape.to_vec(), bytes).unwrap()));
        std::fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }

    #[test]
    fn the_interpretation_serialises_as_saved_resume_states_expect() {
        let folder = tempfile::tempdir().unwrap();
        let (model, lora) = (folder.path().join("model"), folder.path().join("lora.safetensors"));
        tiny::write(&model, &tiny::model()).unwrap();
        write_lora(&lora);
        let loras = vec![LoraChoice { path: lora, strength: 0.5, qkv_layout: None }];
        let options = WeightOptions { model_path: Some(model), loras, ..WeightOptions::default() };
        let checkpoint = Checkpoint::open(options, Component::Transformer, false, Purpose::Plan).unwrap();
        let expected = concat!(
            r#"[{"vocab_size":272,"hidden_size":40,"intermediate_size":56,"num_hidden_layers":51,"#,
            r#""num_attention_heads":2,"num_key_value_heads":1,"head_dim":64,"rms_norm_eps":0.000001,"#,
            r#""rope_theta":5000000.0,"mrope_section":[12,10,10]},"#,
            r#"{"hidden_size":72,"ffn_dim":104,"num_layers":5,"num_refiner_layers":2,"num_attention_heads":2,"#,
            r#""attention_head_dim":128,"in_channels":24,"audio_in_channels":32,"patch_size":[1,2,2],"text_dim":40,"#,
            r#""freq_dim":32,"time_embed_hidden_dim":48,"time_embed_dim":24,"rope_freq_dim":16,"rope_theta":10000.0,"#,
            r#""norm_eps":0.00001,"qk_norm_eps":0.00001,"final_norm_eps":0.00001},"#,
            r#"false,[[0.5,"stamp"]],[2.0,1.0,0.5]]"#,
        );
        let interpretation = checkpoint.interpretation(&mut |_| Ok("stamp".into())).unwrap();
        assert_eq!(serde_json::to_string(&interpretation).unwrap(), expected);
    }
}
