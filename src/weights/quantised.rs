//! Which of a component's layers are quantised, and how. Each layer's own tag says, and never the file's name.

use super::catalog::{Catalog, Stored};
use crate::error::{Error, Result};
use h3run_plan::{QuantFormat, ROTATION_MAX, StoredQuantisation};
use safetensors::Dtype;
use serde::Deserialize;
use std::collections::BTreeMap;

const FORMATS: &str = "h3run reads int8_tensorwise, float8_e4m3fn and nvfp4, so use a file in one of those or in BF16";

#[derive(Clone, Deserialize)]
struct Tag {
    format: String,
    #[serde(default)]
    convrot: bool,
    convrot_groupsize: Option<u32>,
    #[serde(default)]
    full_precision_matrix_mult: bool,
}

/// Where ComfyUI kept the tags before they were tensors.
#[derive(Default, Deserialize)]
struct HeaderTags {
    layers: BTreeMap<String, Tag>,
}

pub fn read(catalog: &Catalog) -> Result<BTreeMap<String, StoredQuantisation>> {
    let (mut quantised, header) = (BTreeMap::new(), catalog.sole_header()?);
    let in_header = header.and_then(|header| header.metadata("_quantization_metadata"));
    let in_header: Option<HeaderTags> = (in_header.map(serde_json::from_str).transpose())
        .map_err(|error| catalog.damaged(format!("its `_quantization_metadata` cannot be read ({error})")))?;

    for (name, entry) in catalog.entries()? {
        let Some(module) = name.strip_suffix(".weight") else { continue };
        let tag_name = format!("{module}.comfy_quant");
        let tag = if catalog.has(&tag_name)? {
            Some(read_tag(&catalog.find(&tag_name)?)?)
        } else {
            in_header.as_ref().and_then(|tags| tags.layers.get(entry.stored_name.trim_end_matches(".weight"))).cloned()
        };
        let is_fp8 = || {
            header
                .and_then(|header| header.find(&entry.stored_name))
                .is_some_and(|(info, _)| info.dtype == Dtype::F8_E4M3)
        };
        let packing = match tag {
            Some(tag) => packing_of(&tag, &catalog.find(name)?)?,
            // FP8 has one meaning, whereas untagged integers might be rotated or in either order of nibbles.
            None if is_fp8() => StoredQuantisation::of(QuantFormat::Fp8, 1),
            None => continue,
        };
        check_size(packing, &catalog.find(name)?)?;
        let has_input_scales = catalog.has(&format!("{module}.pre_quant_scale"))?;
        quantised.insert(module.into(), StoredQuantisation { has_input_scales, ..packing });
    }
    Ok(quantised)
}

fn read_tag(tag: &Stored) -> Result<Tag> {
    serde_json::from_slice(&tag.header.bytes(tag.name)?).map_err(|error| {
        Error::bad_file(&tag.header.path, format!("`{}` is no format tag ({error}); download it again", tag.name))
    })
}

fn packing_of(tag: &Tag, weight: &Stored) -> Result<StoredQuantisation> {
    let refuse = |problem: String| Error::bad_file(&weight.header.path, format!("`{}` {problem}", weight.name));
    let quantised = match tag.format.as_str() {
        "int8_tensorwise" => QuantFormat::Int8,
        "float8_e4m3fn" => QuantFormat::Fp8,
        "nvfp4" => QuantFormat::Nvfp4,
        other => return Err(refuse(format!("is in the format `{other}`; {FORMATS}"))),
    };
    let rotation = if tag.convrot { tag.convrot_groupsize.unwrap_or(ROTATION_MAX) } else { 1 };
    if ![1, 4, 16, 64, ROTATION_MAX].contains(&rotation) {
        return Err(refuse(format!("has ConvRot groups of {rotation}; use a file whose groups are 4, 16, 64 or 256")));
    }
    Ok(StoredQuantisation {
        wants_full_precision: tag.full_precision_matrix_mult,
        ..StoredQuantisation::of(quantised, rotation)
    })
}

/// NVFP4's scales come in tiles of 128 rows by 64 columns, and the kernels move eight numbers at a time.
fn check_size(packing: StoredQuantisation, weight: &Stored) -> Result {
    let [rows, cols] = weight.matrix_size();
    let [row_step, col_step] = if packing.format == QuantFormat::Nvfp4 { [128, 64] } else { [1, 8] };
    let col_step = u64::from(packing.rotation).max(col_step);
    if weight.info.shape.len() == 2 && rows.is_multiple_of(row_step) && cols.is_multiple_of(col_step) {
        return Ok(());
    }
    let (name, needed) = (weight.name, format!("a matrix in whole blocks of {row_step} by {col_step}"));
    Err(weight
        .header
        .mismatch(format!("`{name}` has the shape {:?}, and its format needs {needed}", weight.info.shape)))
}
