//! Dimensions from the shapes of tensors, for files that have no config. What no shape shows is as in the official
//! release.

use super::catalog::Catalog;
use crate::error::Result;
use h3run_plan::{AudioDims, DitDims, TextDims, VideoDims, VisionDims};

/// The rows of a tensor, and the numbers in each. A size that is absurd stays so, for the model's check to refuse.
pub fn size(catalog: &Catalog, name: &str) -> Result<[u32; 2]> {
    Ok(catalog.find(name)?.matrix_size().map(|size| size.try_into().unwrap_or(u32::MAX)))
}

fn rows(catalog: &Catalog, module: &str) -> Result<u32> {
    Ok(size(catalog, &format!("{module}.weight"))?[0])
}

/// One more than the highest index in a list of modules, so that a gap is found later and not taken for its end.
fn count(catalog: &Catalog, list: &str) -> Result<u32> {
    let index = |name: &String| name.strip_prefix(list)?.split('.').nth(1)?.parse::<u32>().ok();
    Ok(catalog.entries()?.keys().filter_map(index).max().map_or(0, |last| last.saturating_add(1)))
}

pub fn dit(c: &Catalog, official: DitDims) -> Result<DitDims> {
    let [hidden_size, patch_width] = size(c, "proj_in.weight")?;
    let attention_head_dim = rows(c, "transformer_blocks.0.attn.norm_q")?;
    let mut dims = DitDims {
        hidden_size,
        ffn_dim: rows(c, "transformer_blocks.0.ff.net.0.proj")? / 2,
        num_layers: count(c, "transformer_blocks")?,
        num_refiner_layers: count(c, "token_refiner.refiner_blocks")?,
        num_attention_heads: rows(c, "transformer_blocks.0.attn.to_q")? / attention_head_dim.max(1),
        attention_head_dim,
        in_channels: patch_width / official.patch_size.iter().product::<u32>(),
        audio_in_channels: size(c, "audio_proj_in.weight")?[1],
        text_dim: size(c, "context_embedder.weight")?[1],
        ..official
    };
    if !c.has("adaln_t_table")? {
        [dims.time_embed_hidden_dim, dims.freq_dim] = size(c, "time_embedder.linear_1.weight")?;
        dims.time_embed_dim = rows(c, "time_embedder.linear_2")?;
    }
    Ok(dims)
}

pub fn text(c: &Catalog, official: TextDims) -> Result<TextDims> {
    let [vocab_size, hidden_size] = size(c, "model.language_model.embed_tokens.weight")?;
    let of_layer = |module: &str| rows(c, &format!("model.language_model.layers.0.{module}"));
    Ok(TextDims {
        vocab_size,
        hidden_size,
        intermediate_size: of_layer("mlp.up_proj")?,
        num_hidden_layers: count(c, "model.language_model.layers")?,
        num_attention_heads: of_layer("self_attn.q_proj")? / official.head_dim,
        num_key_value_heads: of_layer("self_attn.k_proj")? / official.head_dim,
        ..official
    })
}

/// All zeros for a file without the tower, which then serves only text.
pub fn vision(c: &Catalog, official: VisionDims) -> Result<VisionDims> {
    let positions = "model.visual.pos_embed.weight";
    if !c.has(positions)? {
        return Ok(VisionDims::default());
    }
    let [num_position_embeddings, hidden_size] = size(c, positions)?;
    Ok(VisionDims {
        depth: count(c, "model.visual.blocks")?,
        hidden_size,
        intermediate_size: rows(c, "model.visual.blocks.0.mlp.linear_fc1")?,
        num_heads: hidden_size / official.heads().size,
        out_hidden_size: rows(c, "model.visual.merger.linear_fc2")?,
        num_position_embeddings,
        ..official
    })
}

pub fn video(c: &Catalog, mut official: VideoDims) -> Result<VideoDims> {
    let [width, latent_channels] = size(c, "decoder.proj_in.weight")?;
    let levels = 0..count(c, "encoder.down_blocks")?;
    official.encoder.block_out_channels =
        levels.map(|level| rows(c, &format!("encoder.down_blocks.{level}.resnets.0.conv1"))).collect::<Result<_>>()?;
    official.encoder.layers_per_block = count(c, "encoder.down_blocks.0.resnets")?;
    Ok(VideoDims {
        latent_channels,
        decoder_num_layers: count(c, "decoder.transformer_blocks")?,
        decoder_num_attention_heads: width / official.decoder_attention_head_dim,
        decoder_num_register_tokens: size(c, "decoder.register_tokens")?[1] / width.max(1),
        decoder_ffn_mult: rows(c, "decoder.transformer_blocks.0.ff.net.0.proj")? / 2 / width.max(1),
        ..official
    })
}

pub fn audio(c: &Catalog, mut official: AudioDims) -> Result<AudioDims> {
    let [latent_dim, latent_channels] = size(c, "dec_in_proj.weight")?;
    let first = "encoder.block.0.bias";
    official.encoder.encoder_dim = if c.has(first)? { size(c, first)?[0] } else { 0 };
    Ok(AudioDims { latent_channels, latent_dim, decoder_dim: size(c, "decoder.conv_pre.bias")?[0], ..official })
}
