//! The JSON in which ComfyUI describes one quantised layer.

use h3run_plan::{DType, GroupedInt8, NVFP4_BLOCK_COLS, QuantFormat, ROTATION_MAX, StoredFormat, StoredQuantisation};
use serde_json::{Map, Value};

/// The key of the metadata under which a file may keep all its tags, in place of a tensor for each.
pub const HEADER_KEY: &str = "_quantization_metadata";
pub const FORMAT_REMEDY: &str = "h3run reads int8_tensorwise, float8_e4m3fn, nvfp4, asym_w4a8_int8 and w6a8_int8, so use a file in one of those or in BF16";

/// Fields that say where the layer came from, or what the shapes of its tensors say too.
const DESCRIPTIVE_FIELDS: [&str; 7] =
    ["orig_dtype", "orig_shape", "per_row", "format_version", "producer", "comment", "note"];

/// Reads a tag. An error is a problem and a remedy, and the problem continues a sentence that starts with the layer's
/// name.
pub fn parse(tag: &Value) -> Result<StoredQuantisation, (String, &'static str)> {
    let mut fields = match tag {
        Value::Object(fields) => fields.clone(),
        // The first files that had tags in their header gave only the format's name.
        Value::String(_) => Map::from_iter([("format".into(), tag.clone())]),
        _ => return Err((format!("has {tag} for a format tag"), FORMAT_REMEDY)),
    };
    // As in ComfyUI, a field may also be under `params`, and one at the top wins.
    if let Some(Value::Object(nested)) = fields.get("params").cloned() {
        fields.remove("params");
        for (key, value) in nested {
            fields.entry(key).or_insert(value);
        }
    }
    fields.retain(|key, value| !value.is_null() && !DESCRIPTIVE_FIELDS.contains(&key.as_str()));

    let format = match fields.remove("format").as_ref().map(|name| name.as_str().ok_or(name)) {
        Some(Ok("int8_tensorwise")) => StoredFormat::Plain(QuantFormat::Int8),
        Some(Ok("float8_e4m3fn")) => StoredFormat::Plain(QuantFormat::Fp8),
        Some(Ok("nvfp4")) => StoredFormat::Plain(QuantFormat::Nvfp4),
        Some(Ok("asym_w4a8_int8")) => grouped(&mut fields, 4)?,
        Some(Ok("w6a8_int8")) => grouped(&mut fields, 6)?,
        Some(Ok(other)) => return Err((format!("is in the format `{other}`"), FORMAT_REMEDY)),
        Some(Err(other)) => return Err((format!("is in the format `{other}`"), FORMAT_REMEDY)),
        None => {
            let remedy = "it was saved for a custom node, so use a file that ComfyUI's own loader reads";
            return Err((format!("has the tag {tag}, which names no `format`"), remedy));
        }
    };
    // The grouped formats are rotated whatever their tag says.
    let is_rotated = take(&mut fields, "convrot", flag).unwrap_or(false) || matches!(format, StoredFormat::Grouped(_));
    let group = take(&mut fields, "convrot_groupsize", whole_number).unwrap_or(ROTATION_MAX);
    let wants_full_precision = take(&mut fields, "full_precision_matrix_mult", flag).unwrap_or(false);
    if format == StoredFormat::Plain(QuantFormat::Nvfp4) {
        take(&mut fields, "group_size", |size| whole_number(size).filter(|&size| size == NVFP4_BLOCK_COLS));
    }
    if let Some((key, value)) = fields.iter().next() {
        let problem =
            format!("has `{key}`: {value} in its tag, which h3run does not know and which may change its values");
        return Err((problem, "use a file that ComfyUI saved itself, or one in BF16"));
    }

    let rotation = if is_rotated { group } else { 1 };
    if ![1, 4, 16, 64, ROTATION_MAX].contains(&rotation) {
        return Err((format!("has ConvRot groups of {rotation}"), "use a file whose groups are 4, 16, 64 or 256"));
    }
    Ok(StoredQuantisation { wants_full_precision, ..StoredQuantisation::in_format(format, rotation) })
}

/// w4a8 or w6a8, as far as a tag tells. The layer's tensors show the type of its scales, and whether it has a codebook.
fn grouped(fields: &mut Map<String, Value>, bits: u32) -> Result<StoredFormat, (String, &'static str)> {
    take(fields, "bits", |given| whole_number(given).filter(|&given| given == bits));
    let group_cols = take(fields, "group_size", whole_number).unwrap_or(16);
    if ![4, 8].contains(&group_cols) && (group_cols == 0 || !group_cols.is_multiple_of(16)) {
        return Err((
            format!("has scales for groups of {group_cols}"),
            "use a file whose groups are 4, 8 or a multiple of 16",
        ));
    }
    Ok(StoredFormat::Grouped(GroupedInt8 { bits, group_cols, scale_dtype: DType::F8, has_codebook: false }))
}

/// Removes a field that `read` understands. Any other stays, to be refused.
fn take<T>(fields: &mut Map<String, Value>, key: &str, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
    let value = read(fields.get(key)?)?;
    fields.remove(key);
    Some(value)
}

fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or(value.as_f64().map(|number| number != 0.0))
}

/// Reads a whole number. As in ComfyUI, `256.0` and `"256"` count too.
fn whole_number(value: &Value) -> Option<u32> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())?;
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}
