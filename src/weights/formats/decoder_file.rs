//! The files of decoders that replace the video VAE's: Sol-H3-VAE, and FastVideo's.

use super::catalog::{Catalog, StoredTensor};
use super::header::Header;
use super::quantised::check_size;
use crate::error::{Error, Result};
use h3run_plan::{QuantFormat, ROTATION_MAX, StoredQuantisation};
use serde::Deserialize;
use std::collections::BTreeMap;

/// How the `format` in the metadata of FastVideo's decoders begins, and its two endings.
const FASTVIDEO_FORMAT: &str = "fastvideo_h3_decoder_nvfp4_";
const FASTVIDEO_VERSIONS: [&str; 2] = ["packed_v1", "deploy_v1"];
const FASTVIDEO_SETTINGS_KEY: &str = "nvfp4_metadata";

/// The other settings describe what the tensors show too, or how FastVideo rounds the activations.
#[derive(Deserialize)]
struct FastVideoSettings {
    rotation_group: Option<u32>,
}

/// Whether the file is Sol-H3-VAE. ComfyUI's copy has most of a video VAE's names, but its blocks are named otherwise.
pub fn is_sol(header: &Header) -> bool {
    ["blocks.0.scale1", "decoder.blocks.0.scale1"].iter().any(|name| header.find(name).is_some())
}

/// What the file is, if it is a decoder that must not pass for the video VAE.
pub fn describe(header: &Header) -> Option<&'static str> {
    if is_sol(header) { Some("Sol-H3-VAE") } else { fastvideo_version(header).map(|_| "one of FastVideo's decoders") }
}

fn fastvideo_version(header: &Header) -> Option<&str> {
    header.metadata("format")?.strip_prefix(FASTVIDEO_FORMAT)
}

/// Whether these are FastVideo's NVFP4 values, in which a byte's low nibble is the even column.
pub fn has_low_nibbles_first(stored: &StoredTensor) -> bool {
    stored.name.ends_with(".packed_weight")
}

/// Whether this is FastVideo's scale for a whole matrix, by which the weights are divided.
pub fn is_divisor(stored: &StoredTensor) -> bool {
    stored.name.ends_with(".weight_global_sf")
}

/// The quantisation of each layer that FastVideo has packed, by the module's name. Other files have none.
pub fn packed_layers(catalog: &Catalog) -> Result<BTreeMap<String, StoredQuantisation>> {
    let (header, mut packed) = (catalog.header(0)?, BTreeMap::new());
    let Some(version) = fastvideo_version(header) else { return Ok(packed) };
    if !FASTVIDEO_VERSIONS.contains(&version) {
        let problem = format!("its format is {:?}, which h3run does not know", FASTVIDEO_FORMAT.to_owned() + version);
        return Err(Error::bad_file(&header.path, problem).remedy("upgrade h3run, or use a file of version 1"));
    }
    let quantisation = StoredQuantisation::of(QuantFormat::Nvfp4, rotation(catalog)?);
    if version == "deploy_v1" && quantisation.rotation > 1 {
        let error = Error::bad_file(&header.path, "its float weights are rotated, which h3run cannot undo");
        return Err(error.remedy("use the decoder-nvfp4.safetensors that is published beside it"));
    }
    for name in catalog.entries()?.keys() {
        let (weight, Some(module)) = (catalog.find(name)?, name.strip_suffix(".weight")) else { continue };
        if has_low_nibbles_first(&weight) {
            check_size(quantisation, &weight)?;
            check_divisor(catalog, module)?;
            packed.insert(module.into(), quantisation);
        }
    }
    Ok(packed)
}

/// ConvRot's group of columns, or 1.
fn rotation(catalog: &Catalog) -> Result<u32> {
    let text = catalog.header(0)?.metadata(FASTVIDEO_SETTINGS_KEY).unwrap_or_default();
    let settings: FastVideoSettings = serde_json::from_str(text)
        .map_err(|error| catalog.damaged(format!("its `{FASTVIDEO_SETTINGS_KEY}` cannot be read ({error})")))?;
    match settings.rotation_group.unwrap_or(1) {
        group @ (1 | 4 | 16 | 64 | ROTATION_MAX) => Ok(group),
        group => Err(Error::bad_file(&catalog.path(), format!("it has ConvRot groups of {group}"))
            .remedy("use a file whose groups are 4, 16, 64 or 256")),
    }
}

fn check_divisor(catalog: &Catalog, module: &str) -> Result {
    match catalog.header(0)?.floats(&format!("{module}.weight_global_sf"))?[..] {
        [divisor] if divisor.is_normal() && divisor > 0.0 => Ok(()),
        _ => Err(catalog.damaged(format!("`{module}.weight_global_sf` is not one positive number"))),
    }
}
