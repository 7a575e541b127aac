//! Finds which of a component's layers are quantised, and in what format. Each layer's own tag or type decides that; the
//! file's name is never used.

use super::catalog::{Catalog, StoredTensor};
use super::format_tag::{self, FORMAT_REMEDY, HEADER_KEY};
use super::nvfp4_dit;
use crate::error::{Error, Result};
use crate::events::WeightsEvent;
use h3run_plan::{DType, GroupedInt8, QuantFormat, StoredFormat, StoredQuantisation};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

/// The tensors that a quantised layer of any format may have. The input's scale matters only where ComfyUI rounds the
/// activations to FP8, and h3run finds its own.
const LAYER_TENSORS: [&str; 7] =
    ["weight", "bias", "comfy_quant", "weight_scale", "pre_quant_scale", "input_scale", "scale_input"];

/// The tags of a file that keeps them in the header's metadata, and not in tensors.
#[derive(Deserialize)]
struct HeaderTags {
    layers: BTreeMap<String, Value>,
}

/// The quantisation of each quantised layer, by the module's name.
pub fn read(
    catalog: &Catalog,
    announcements: &mut Vec<WeightsEvent<'static>>,
) -> Result<BTreeMap<String, StoredQuantisation>> {
    let (mut quantised, header, in_header) = (BTreeMap::new(), catalog.sole_header()?, header_tags(catalog)?);
    let mut disputed = None;
    for (name, entry) in catalog.entries()? {
        let Some(module) = name.strip_suffix(".weight") else { continue };
        let parse = |tag: &Value| {
            format_tag::parse(tag).map_err(|(problem, remedy)| match catalog.find(name) {
                Ok(weight) => {
                    Error::bad_file(&weight.header.path, format!("`{}` {problem}", weight.name)).remedy(remedy)
                }
                Err(error) => error,
            })
        };
        let is_fp8 = || {
            header
                .and_then(|header| header.find(&entry.stored_name))
                .is_some_and(|(info, _)| info.dtype == Dtype::F8_E4M3)
        };
        if let Some(block_type) = header.and_then(|header| header.block_type(&entry.stored_name)) {
            // The host decodes a vector, so the model need not know of it.
            if catalog.find(name)?.info.shape.len() > 1 {
                let quantisation = StoredQuantisation::in_format(StoredFormat::Gguf(block_type), 1);
                check_size(quantisation, &catalog.find(name)?)?;
                quantised.insert(module.into(), quantisation);
            }
            continue;
        }
        let mut quantisation = match (in_header.get(name), tensor_tag(catalog, module)?) {
            // ComfyUI lets the header's tag replace the layer's own.
            (Some(tag), own) => {
                let (used, own) = (parse(tag)?, own.map(|own| parse(&own)));
                let agrees = |own: StoredQuantisation| (own.format, own.rotation) == (used.format, used.rotation);
                if own.is_some_and(|own| !own.is_ok_and(agrees)) {
                    disputed.get_or_insert(entry.stored_name.clone());
                }
                used
            }
            (None, Some(tag)) => parse(&tag)?,
            // Untagged FP8 is unambiguous. Untagged integers are not, since they might be rotated or have their nibbles
            // in either order.
            (None, None) if is_fp8() => StoredQuantisation::of(QuantFormat::Fp8, 1),
            (None, None) if nvfp4_dit::is_layer(catalog, module, entry)? => {
                StoredQuantisation::of(QuantFormat::Nvfp4, 1)
            }
            (None, None) => continue,
        };
        // ModelOpt's layers are known from the index alone. A shard that is not here is checked when it is located.
        if !catalog.is_modelopt || catalog.has_at_hand(name) {
            check_size(quantisation, &catalog.find(name)?)?;
        }
        if let StoredFormat::Grouped(grouped) = &mut quantisation.format {
            complete_grouped(catalog, module, grouped)?;
        }
        check_tensors(catalog, module, quantisation.format)?;
        let has_input_scales = catalog.has(&format!("{module}.pre_quant_scale"))?;
        quantised.insert(module.into(), StoredQuantisation { has_input_scales, ..quantisation });
    }
    announcements.extend(disputed.map(|tensor| WeightsEvent::FormatTagsDiffer { path: catalog.path(), tensor }));
    Ok(quantised)
}

/// Adds what the tensors of a w4a8 or w6a8 layer show, and checks them against its tag.
fn complete_grouped(catalog: &Catalog, module: &str, grouped: &mut GroupedInt8) -> Result {
    let weight = catalog.find(&format!("{module}.weight"))?;
    let refuse = |problem: String, remedy| {
        Err(Error::bad_file(&weight.header.path, format!("`{}` {problem}", weight.name)).remedy(remedy))
    };
    let (format, scales_name) = (StoredFormat::Grouped(*grouped), format!("{module}.weight_s_rel"));
    if module.ends_with("embed_tokens") {
        return refuse(format!("is an embedding table in {format}"), "use a file that has it in int8 or BF16");
    }
    if !catalog.has(&scales_name)? {
        return refuse(format!("is tagged as {format}, and has no `weight_s_rel`"), "download the file again");
    }
    let scales = catalog.find(&scales_name)?;
    let (cols, groups) =
        (unpacked_size(format, &weight)[1], scales.info.shape.last().map_or(0, |&groups| groups as u64));
    if groups.checked_mul(grouped.group_cols.into()) != Some(cols) {
        let problem = format!(
            "has {cols} columns if it is {format}, as its tag says, and {groups} scales for groups of {}",
            grouped.group_cols
        );
        return refuse(problem, "its tag is wrong, so use another copy of the file");
    }
    grouped.scale_dtype = if scales.info.dtype == Dtype::F32 { DType::F32 } else { DType::F8 };
    grouped.has_codebook = grouped.bits == 4 && catalog.has(&format!("{module}.weight_codebook"))?;
    Ok(())
}

/// The number of rows of a quantised matrix, and of values in each row.
pub fn unpacked_size(format: StoredFormat, weight: &StoredTensor) -> [u64; 2] {
    let [rows, cols] = weight.matrix_size();
    match format {
        StoredFormat::Grouped(GroupedInt8 { bits, .. }) => [rows, cols.saturating_mul(8) / u64::from(bits)],
        StoredFormat::Plain(_) | StoredFormat::Gguf(_) => [rows, cols],
    }
}

/// The header's tags, by the name of each weight. The keys are translated as tensors' names are, since a file that is
/// saved again often gains or loses a prefix on one and not on the other.
fn header_tags(catalog: &Catalog) -> Result<BTreeMap<String, Value>> {
    let Some(text) = catalog.sole_header()?.and_then(|header| header.metadata(HEADER_KEY)) else {
        return Ok(BTreeMap::new());
    };
    let HeaderTags { layers } = serde_json::from_str(text).map_err(|error| {
        Error::bad_file(&catalog.path(), format!("its `{HEADER_KEY}` is not ComfyUI's list of layers"))
            .caused_by(error)
            .remedy(FORMAT_REMEDY)
    })?;
    let tags = layers.iter().flat_map(|(layer, tag)| {
        catalog.names_of(&format!("{}.weight", layer.trim_end_matches(".weight"))).map(|name| (name, tag.clone()))
    });
    let (tags, entries) = (BTreeMap::from_iter(tags), catalog.entries()?);
    let is_untagged_integers = |name: &str| {
        let has_tag =
            name.strip_suffix("weight").is_none_or(|module| entries.contains_key(&format!("{module}comfy_quant")));
        !has_tag && catalog.find(name).is_ok_and(|weight| matches!(weight.info.dtype, Dtype::I8 | Dtype::U8))
    };
    let is_unmatched = !tags.keys().any(|name| entries.contains_key(name));
    match layers.keys().next() {
        Some(layer) if is_unmatched && entries.keys().any(|name| is_untagged_integers(name)) => {
            let problem = format!("its `{HEADER_KEY}` describes layers that it does not have, such as `{layer}`");
            Err(Error::bad_file(&catalog.path(), problem).remedy("give them the names that their tensors have"))
        }
        _ => Ok(tags),
    }
}

fn tensor_tag(catalog: &Catalog, module: &str) -> Result<Option<Value>> {
    let name = format!("{module}.comfy_quant");
    if !catalog.has(&name)? {
        return Ok(None);
    }
    let tag = catalog.find(&name)?;
    serde_json::from_slice(&tag.header.bytes(tag.name)?).map(Some).map_err(|error| {
        Error::bad_file(&tag.header.path, format!("`{}` is no format tag", tag.name))
            .caused_by(error)
            .remedy("download it again")
    })
}

/// Refuses a tensor that the layer's format has no use for, such as another library's scales or zero points.
fn check_tensors(catalog: &Catalog, module: &str, format: StoredFormat) -> Result {
    let prefix = format!("{module}.");
    let own = catalog.entries()?.range(prefix.clone()..);
    let of_format: &[&str] = match format {
        // FastVideo adds a rounded reciprocal of `weight_scale_2`.
        StoredFormat::Plain(QuantFormat::Nvfp4) => &["weight_scale_2", "weight_global_sf"],
        StoredFormat::Grouped(GroupedInt8 { has_codebook: true, .. }) => &["weight_s_rel", "weight_codebook"],
        StoredFormat::Grouped(_) => &["weight_s_rel"],
        StoredFormat::Plain(_) | StoredFormat::Gguf(_) => &[],
    };
    let is_known = |role: &str| LAYER_TENSORS.contains(&role) || of_format.contains(&role);
    match own.map_while(|(name, entry)| Some((name.strip_prefix(&prefix)?, entry))).find(|(role, _)| !is_known(role)) {
        Some((_, entry)) => {
            let name = &entry.stored_name;
            let problem =
                format!("`{name}` is no part of its layer's format, and leaving it out may change the values");
            Err(Error::bad_file(&catalog.path(), problem).remedy(FORMAT_REMEDY))
        }
        None => Ok(()),
    }
}

/// Refuses a size that the format cannot have. NVFP4's scales come in tiles of 128 rows by 64 columns. The other
/// formats need a multiple of eight columns, because the kernels move eight values at a time, and the grouped ones need
/// rows of whole 32-bit words.
pub fn check_size(quantisation: StoredQuantisation, weight: &StoredTensor) -> Result {
    let [rows, cols] = unpacked_size(quantisation.format, weight);
    let [row_step, col_step] = match quantisation.format {
        StoredFormat::Plain(QuantFormat::Nvfp4) => [128, 64],
        StoredFormat::Grouped(_) => [1, 16],
        StoredFormat::Plain(_) | StoredFormat::Gguf(_) => [1, 8],
    };
    let col_step = u64::from(quantisation.rotation).max(col_step);
    let is_matrix = weight.info.shape.len() == 2 || weight.block_type.is_some();
    if is_matrix && rows.is_multiple_of(row_step) && cols.is_multiple_of(col_step) {
        return Ok(());
    }
    let (name, needed) = (weight.name, format!("a matrix in whole blocks of {row_step} by {col_step}"));
    Err(weight
        .header
        .mismatch(format!("`{name}` has the shape {:?}, and its format needs {needed}", weight.info.shape)))
}
