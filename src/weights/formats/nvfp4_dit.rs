//! The two forms of NVFP4 DiTs that are not ComfyUI's. In both, a byte's low nibble is the even column.
//!
//! FastVideo's has its quantised layers in one more file beside the shards, which their index does not list. ModelOpt's
//! has them in the shards, with no tags, and with block scales that are not in tiles.

use super::catalog::{Catalog, StoredTensor, TensorEntry};
use crate::error::Result;

pub const PACKED_FILE: &str = "nvfp4_weights.safetensors";
const PACKED_WEIGHT: &str = "::_nvfp4_weight";

/// Whether a DiT's shards leave some block's MLP to [`PACKED_FILE`].
pub fn needs_packed_file(catalog: &Catalog) -> Result<bool> {
    if !catalog.is_sharded() {
        return Ok(false);
    }
    let entries = catalog.entries()?;
    let mut blocks = entries.keys().filter_map(|name| name.strip_suffix(".norm1.weight"));
    let lacks = |block: &str, module: &str| !entries.contains_key(&format!("{block}.{module}.weight"));
    Ok(blocks.any(|block| {
        block.starts_with("transformer_blocks.") && lacks(block, "ff.net.0.proj") && lacks(block, "ff.net.2")
    }))
}

/// Whether a DiT in a diffusers folder has NVFP4 layers of its own, and none of ComfyUI's tags.
pub fn is_modelopt(catalog: &Catalog) -> Result<bool> {
    if !catalog.is_listed() {
        return Ok(false);
    }
    let entries = catalog.entries()?;
    let has = |ending: &str| entries.values().any(|entry| entry.stored_name.ends_with(ending));
    let has_header_tags =
        catalog.sole_header()?.is_some_and(|header| header.metadata(super::format_tag::HEADER_KEY).is_some());
    Ok(has(".weight_scale_2") && !has(".comfy_quant") && !has_header_tags)
}

/// Whether the weight of `module`, whose entry this is, is in either form.
pub fn is_layer(catalog: &Catalog, module: &str, entry: &TensorEntry) -> Result<bool> {
    Ok(entry.stored_name.ends_with(PACKED_WEIGHT)
        || (catalog.is_modelopt && catalog.has(&format!("{module}.weight_scale_2"))?))
}

/// Whether a DiT is in either form.
pub fn has_layers(catalog: &Catalog) -> Result<bool> {
    let is_packed = |entry: &TensorEntry| entry.stored_name.ends_with(PACKED_WEIGHT);
    Ok(catalog.is_modelopt || (catalog.is_listed() && catalog.entries()?.values().any(is_packed)))
}

/// Whether these are the values of a layer in either form.
pub fn has_low_nibbles_first(catalog: &Catalog, stored: &StoredTensor) -> bool {
    stored.name.ends_with(PACKED_WEIGHT)
        || (catalog.is_modelopt && stored.info.dtype == safetensors::Dtype::U8 && stored.name.ends_with(".weight"))
}
