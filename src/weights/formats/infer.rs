//! Infers dimensions from the shapes of tensors, for files that have no config. A setting that no shape reveals keeps
//! its value from the official release.

use super::catalog::Catalog;
use super::quantised;
use crate::error::Result;
use h3run_plan::{AudioDims, DitDims, TextDims, VideoDims, VisionDims};

/// The number of rows of a tensor, and of values in each row. A size beyond `u32` saturates, so that the model's check
/// refuses it.
pub fn size(catalog: &Catalog, name: &str) -> Result<[u32; 2]> {
    let stored = catalog.find(name)?;
    let mut size = stored.matrix_size();
    // Only the tag of a w4a8 or w6a8 layer tells how many columns its bytes stand for.
    if catalog.has(&format!("{name}_s_rel"))?
        && let Some(layer) = quantised::read(catalog, &mut Vec::new())?.get(name.trim_end_matches(".weight"))
    {
        size = quantised::unpacked_size(layer.format, &stored);
    }
    Ok(size.map(|size| size.try_into().unwrap_or(u32::MAX)))
}

fn rows(catalog: &Catalog, module: &str) -> Result<u32> {
    Ok(catalog.find(&format!("{module}.weight"))?.matrix_size()[0].try_into().unwrap_or(u32::MAX))
}

/// The length of a list of modules, taken from its highest index. A missing module is then reported later, and not
/// mistaken for the end of the list.
fn count(catalog: &Catalog, list: &str) -> Result<u32> {
    let index = |name: &String| name.strip_prefix(list)?.split('.').nth(1)?.parse::<u32>().ok();
    Ok(catalog.entries()?.keys().filter_map(index).max().map_or(0, |last| last.saturating_add(1)))
}

pub fn dit(catalog: &Catalog, official: DitDims) -> Result<DitDims> {
    let [hidden_size, patch_width] = size(catalog, "proj_in.weight")?;
    let attention_head_dim = rows(catalog, "transformer_blocks.0.attn.norm_q")?;
    let mut dims = DitDims {
        hidden_size,
        ffn_dim: rows(catalog, "transformer_blocks.0.ff.net.0.proj")? / 2,
        num_layers: count(catalog, "transformer_blocks")?,
        num_refiner_layers: count(catalog, "token_refiner.refiner_blocks")?,
        num_attention_heads: rows(catalog, "transformer_blocks.0.attn.to_q")? / attention_head_dim.max(1),
        attention_head_dim,
        in_channels: patch_width / official.patch_size.iter().product::<u32>(),
        audio_in_channels: size(catalog, "audio_proj_in.weight")?[1],
        text_dim: size(catalog, "context_embedder.weight")?[1],
        ..official
    };
    if !catalog.has("adaln_t_table")? {
        [dims.time_embed_hidden_dim, dims.freq_dim] = size(catalog, "time_embedder.linear_1.weight")?;
        dims.time_embed_dim = rows(catalog, "time_embedder.linear_2")?;
    }
    Ok(dims)
}

pub fn text(catalog: &Catalog, official: TextDims) -> Result<TextDims> {
    let [vocab_size, hidden_size] = size(catalog, "model.language_model.embed_tokens.weight")?;
    let of_layer = |module: &str| rows(catalog, &format!("model.language_model.layers.0.{module}"));
    Ok(TextDims {
        vocab_size,
        hidden_size,
        intermediate_size: of_layer("mlp.up_proj")?,
        num_hidden_layers: count(catalog, "model.language_model.layers")?,
        num_attention_heads: of_layer("self_attn.q_proj")? / official.head_dim,
        num_key_value_heads: of_layer("self_attn.k_proj")? / official.head_dim,
        ..official
    })
}

/// Returns all zeros for a file without the vision tower. Such a file can encode only text.
pub fn vision(catalog: &Catalog, official: VisionDims) -> Result<VisionDims> {
    let positions = "model.visual.pos_embed.weight";
    if !catalog.has(positions)? {
        return Ok(VisionDims::default());
    }
    let [num_position_embeddings, hidden_size] = size(catalog, positions)?;
    Ok(VisionDims {
        depth: count(catalog, "model.visual.blocks")?,
        hidden_size,
        intermediate_size: rows(catalog, "model.visual.blocks.0.mlp.linear_fc1")?,
        num_heads: hidden_size / official.heads().size,
        out_hidden_size: rows(catalog, "model.visual.merger.linear_fc2")?,
        num_position_embeddings,
        ..official
    })
}

pub fn video(catalog: &Catalog, mut official: VideoDims) -> Result<VideoDims> {
    let levels = 0..count(catalog, "encoder.down_blocks")?;
    official.encoder.block_out_channels = levels
        .map(|level| rows(catalog, &format!("encoder.down_blocks.{level}.resnets.0.conv1")))
        .collect::<Result<_>>()?;
    official.encoder.layers_per_block = count(catalog, "encoder.down_blocks.0.resnets")?;
    video_decoder(catalog, official)
}

pub fn video_decoder(catalog: &Catalog, official: VideoDims) -> Result<VideoDims> {
    let [width, latent_channels] = size(catalog, "decoder.proj_in.weight")?;
    Ok(VideoDims {
        latent_channels,
        decoder_num_layers: count(catalog, "decoder.transformer_blocks")?,
        decoder_num_attention_heads: width / official.decoder_attention_head_dim,
        decoder_num_register_tokens: size(catalog, "decoder.register_tokens")?[1] / width.max(1),
        decoder_ffn_mult: rows(catalog, "decoder.transformer_blocks.0.ff.net.0.proj")? / 2 / width.max(1),
        ..official
    })
}

pub fn audio(catalog: &Catalog, mut official: AudioDims) -> Result<AudioDims> {
    let [latent_dim, latent_channels] = size(catalog, "dec_in_proj.weight")?;
    let first = "encoder.block.0.bias";
    official.encoder.encoder_dim = if catalog.has(first)? { size(catalog, first)?[0] } else { 0 };
    Ok(AudioDims { latent_channels, latent_dim, decoder_dim: size(catalog, "decoder.conv_pre.bias")?[0], ..official })
}
