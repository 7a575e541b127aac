//! Recognises weights from parallel decoding distillation (PDD), which gives the DiT an output head for each of many
//! small steps. FastH3 Omni and Alibaba's Acc LoRAs are of that kind.

use super::catalog::StoredTensor;
use h3run_plan::{HEAD_MODULES, HeadForm};

/// The most heads that a model may have. The published ones have 32.
pub const HEADS_MAX: u32 = 256;
/// How many weights of each of two heads are compared.
const SAMPLE_VALUES: usize = 32_768;

/// Whether a tensor, by its diffusers name, belongs to the video's or the audio's output layer.
pub fn is_of_head(name: &str) -> bool {
    name.split_once('.').is_some_and(|(module, _)| HEAD_MODULES.contains(&module))
}

/// The number of heads of `head_rows` rows in a matrix, or in a stack of matrices, if there are several.
pub fn count_in(shape: &[usize], head_rows: u32) -> Option<u32> {
    let rows = shape.iter().rev().skip(1).try_fold(1, |rows: u32, &size| rows.checked_mul(size.try_into().ok()?))?;
    rows.checked_div(head_rows).filter(|count| (2..=HEADS_MAX).contains(count) && count * head_rows == rows)
}

/// How a matrix holds its `count` heads. ComfyUI's names go with offsets, but its first files had whole heads under the
/// same names. So the weights decide where they can: a whole head is nearly the one before it, and an offset is not.
pub fn form_of(stored: &StoredTensor, count: u32) -> HeadForm {
    let is_whole =
        second_head_along_first(stored, count).map_or(!stored.name.contains("final_layer"), |length| length > 0.5);
    if is_whole { HeadForm::Whole } else { HeadForm::Offsets }
}

/// The length of the second head's projection on the first, in lengths of the first.
fn second_head_along_first(stored: &StoredTensor, count: u32) -> Option<f32> {
    if !stored.has_plain_values() {
        return None;
    }
    let head_values = stored.info.shape.iter().product::<usize>() / count as usize;
    let [first, second] = [0, head_values].map(|start| stored.values(start..start + head_values.min(SAMPLE_VALUES)));
    let (first, second) = (first?, second?);
    let with_first = |other: &[f32]| first.iter().zip(other).map(|(a, b)| a * b).sum::<f32>();
    Some(with_first(&second) / with_first(&first)).filter(|length| length.is_finite())
}
