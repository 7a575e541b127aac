//! Finds which of a component's layers are quantised, and in what format. Each layer's own tag decides that; the file's
//! name is never used.

use super::catalog::{Catalog, StoredTensor};
use crate::error::{Error, Result};
use h3run_plan::{QuantFormat, ROTATION_MAX, StoredQuantisation};
use safetensors::Dtype;
use serde::Deserialize;
use std::collections::BTreeMap;

const FORMAT_REMEDY: &str =
    "h3run reads int8_tensorwise, float8_e4m3fn and nvfp4, so use a file in one of those or in BF16";

/// The JSON that ComfyUI stores in a layer's `comfy_quant` tensor.
#[derive(Clone, Deserialize)]
struct FormatTag {
    format: String,
    #[serde(default)]
    convrot: bool,
    convrot_groupsize: Option<u32>,
    #[serde(default)]
    full_precision_matrix_mult: bool,
}

/// Older versions of ComfyUI keep the tags in the header's metadata, and not in tensors.
#[derive(Default, Deserialize)]
struct HeaderTags {
    layers: BTreeMap<String, FormatTag>,
}

/// The quantisation of each quantised layer, by the module's name.
pub fn read(catalog: &Catalog) -> Result<BTreeMap<String, StoredQuantisation>> {
    let (mut quantised, header) = (BTreeMap::new(), catalog.sole_header()?);
    let in_header = header.and_then(|header| header.metadata("_quantization_metadata"));
    let in_header: Option<HeaderTags> = (in_header.map(serde_json::from_str).transpose())
        .map_err(|error| catalog.damaged("its `_quantization_metadata` cannot be read").caused_by(error))?;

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
        let quantisation = match tag {
            Some(tag) => quantisation_of(&tag, &catalog.find(name)?)?,
            // Untagged FP8 is unambiguous. Untagged integers are not, since they might be rotated or have their nibbles
            // in either order.
            None if is_fp8() => StoredQuantisation::of(QuantFormat::Fp8, 1),
            None => continue,
        };
        check_size(quantisation, &catalog.find(name)?)?;
        let has_input_scales = catalog.has(&format!("{module}.pre_quant_scale"))?;
        quantised.insert(module.into(), StoredQuantisation { has_input_scales, ..quantisation });
    }
    Ok(quantised)
}

fn read_tag(tag: &StoredTensor) -> Result<FormatTag> {
    serde_json::from_slice(&tag.header.bytes(tag.name)?).map_err(|error| {
        Error::bad_file(&tag.header.path, format!("`{}` is no format tag", tag.name))
            .caused_by(error)
            .remedy("download it again")
    })
}

fn quantisation_of(tag: &FormatTag, weight: &StoredTensor) -> Result<StoredQuantisation> {
    let refuse = |problem: String| Error::bad_file(&weight.header.path, format!("`{}` {problem}", weight.name));
    let format = match tag.format.as_str() {
        "int8_tensorwise" => QuantFormat::Int8,
        "float8_e4m3fn" => QuantFormat::Fp8,
        "nvfp4" => QuantFormat::Nvfp4,
        other => return Err(refuse(format!("is in the format `{other}`")).remedy(FORMAT_REMEDY)),
    };
    let rotation = if tag.convrot { tag.convrot_groupsize.unwrap_or(ROTATION_MAX) } else { 1 };
    if ![1, 4, 16, 64, ROTATION_MAX].contains(&rotation) {
        return Err(
            refuse(format!("has ConvRot groups of {rotation}")).remedy("use a file whose groups are 4, 16, 64 or 256")
        );
    }
    Ok(StoredQuantisation {
        wants_full_precision: tag.full_precision_matrix_mult,
        ..StoredQuantisation::of(format, rotation)
    })
}

/// NVFP4's scales come in tiles of 128 rows by 64 columns. The other formats need a multiple of eight columns, because
/// the kernels move eight values at a time.
fn check_size(quantisation: StoredQuantisation, weight: &StoredTensor) -> Result {
    let [rows, cols] = weight.matrix_size();
    let [row_step, col_step] = if quantisation.format == QuantFormat::Nvfp4 { [128, 64] } else { [1, 8] };
    let col_step = u64::from(quantisation.rotation).max(col_step);
    if weight.info.shape.len() == 2 && rows.is_multiple_of(row_step) && cols.is_multiple_of(col_step) {
        return Ok(());
    }
    let (name, needed) = (weight.name, format!("a matrix in whole blocks of {row_step} by {col_step}"));
    Err(weight
        .header
        .mismatch(format!("`{name}` has the shape {:?}, and its format needs {needed}", weight.info.shape)))
}
