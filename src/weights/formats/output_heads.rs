//! Recognises weights from parallel decoding distillation (PDD), which gives the DiT an output head for each of many
//! small steps. FastH3 Omni and Alibaba's Acc LoRAs are of that kind.

use crate::error::{Error, Result};
use std::path::Path;

/// Refuses a tensor that stands for the DiT's video head, if it holds several heads of `head_rows` rows.
pub fn check(path: &Path, name: &str, shape: &[usize], head_rows: u32) -> Result {
    let rows = shape.iter().rev().skip(1).fold(1, |rows: usize, &size| rows.saturating_mul(size));
    match rows.checked_div(head_rows as usize) {
        Some(heads @ 2..) if heads * head_rows as usize == rows => {
            Err(refusal(path, &format!("`{name}` holds {heads} output heads")))
        }
        _ => Ok(()),
    }
}

pub fn refusal(path: &Path, sign: &str) -> Error {
    let problem =
        format!("{sign}, as in FastH3 Omni and the Acc LoRAs, and h3run does not have their parallel decoding (PDD)");
    Error::bad_file(path, problem).remedy("for few passes, use a Turbo LoRA, or FastH3's Preview v1 or 8-Step V2")
}
