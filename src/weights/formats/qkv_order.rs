//! Tells from the weights of a DiT or a LoRA how its fused tensors order q, k and v.
//!
//! Training leaves q, k and v with weights of different sizes: in the official first block, v's are a third smaller
//! than q's. So the right order sorts the heads' rows into three kinds that differ, and the wrong one into three
//! mixtures that are alike.

use super::catalog::{Catalog, StoredTensor};
use super::header::dtype_of;
use super::tensor_names::{QkvLayout, RowSelection};
use h3run_plan::{DType, Heads};

/// The most layers that are weighed. Trained weights need only the first.
const LAYERS_MAX: u32 = 4;
/// The most layers of a LoRA that are weighed. Its q, k and v may differ less than a DiT's.
const LORA_LAYERS_MAX: usize = 12;
/// How many weights are read from each head's rows of q, of k and of v.
const SAMPLE_VALUES: usize = 32_768;
/// The evidence that decides an order, in nats. Weights whose q, k and v are alike reach it by chance about once in
/// 5,000 files.
const EVIDENCE_MIN: f64 = 12.0;
/// The least ratio between the sizes of q, k and v that counts. A smaller one does not, however steady it is.
const CONTRAST_MIN: f64 = 1.03;

/// The order that a DiT's weights show, or `None` if they show none or are not at hand. A damaged tensor is reported
/// when it is located.
pub fn shown_by_weights(catalog: &Catalog, heads: Heads) -> Option<QkvLayout> {
    let mut for_stacked = 0.0;
    for layer in 0..LAYERS_MAX {
        let sizes = sizes_by_head(catalog, &format!("transformer_blocks.{layer}.attn.to_q"), heads)?;
        for_stacked += evidence_for_stacked(&sizes);
        if for_stacked.abs() >= EVIDENCE_MIN {
            return Some(favoured(for_stacked));
        }
    }
    None
}

/// The order that a LoRA shows, in those of its tensors that have a row for each output of q, k and v.
pub fn shown_by_lora(catalog: &Catalog, heads: Heads) -> Option<QkvLayout> {
    let is_fused = |rows: &RowSelection| matches!(rows, RowSelection::Qkv { parts, .. } if parts.start == 0);
    let names = catalog.entries().ok()?.iter().filter(|(_, entry)| is_fused(&entry.rows));
    let layers = names.filter_map(|(name, _)| evidence_of_factor(&catalog.find(name).ok()?, heads));
    let mut for_stacked = 0.0;
    for (count, evidence) in (1..).zip(layers.take(LORA_LAYERS_MAX)) {
        for_stacked += evidence;
        // The evidence that chance alone gives grows with the root of the number of layers.
        if for_stacked.abs() >= EVIDENCE_MIN * (1.0 + f64::from(count).sqrt()) / 2.0 {
            return Some(favoured(for_stacked));
        }
    }
    None
}

/// Where q, k and v were trained apart and then fused, their rows may be alike in size, but only q's use the first
/// third of the columns. So that third is weighed too, and the clearer of the two counts.
fn evidence_of_factor(matrix: &StoredTensor, heads: Heads) -> Option<f64> {
    let cols = *matrix.info.shape.get(1)?;
    let evidence_in = |cols| Some(evidence_for_stacked(&sizes_by_run(matrix, None, heads, cols)?));
    let (whole, first_third) = (evidence_in(cols)?, evidence_in(cols.div_ceil(3))?);
    Some(if first_third.abs() > whole.abs() { first_third } else { whole })
}

fn favoured(evidence_for_stacked: f64) -> QkvLayout {
    if evidence_for_stacked > 0.0 { QkvLayout::Stacked } else { QkvLayout::Interleaved }
}

/// How much more the sizes look stacked than interleaved. It is negative if they look interleaved.
fn evidence_for_stacked(sizes: &[f64]) -> f64 {
    evidence(sizes, |index| 3 * index / sizes.len()) - evidence(sizes, |index| index % 3)
}

/// How unlikely it is that `kind_of` explains the sizes this well by chance: minus the logarithm of the p-value of a
/// one-way analysis of variance, which has a closed form for three groups.
fn evidence(sizes: &[f64], kind_of: impl Fn(usize) -> usize) -> f64 {
    let mut means = [0.0; 3];
    sizes.iter().enumerate().for_each(|(index, size)| means[kind_of(index)] += 3.0 * size / sizes.len() as f64);
    let squares = |mean_of: &dyn Fn(usize) -> f64| -> f64 {
        sizes.iter().enumerate().map(|(index, size)| (size - mean_of(index)).powi(2)).sum()
    };
    let (within, total) = (squares(&|index| means[kind_of(index)]), squares(&|_| means.iter().sum::<f64>() / 3.0));
    let has_contrast = means.iter().any(|large| means.iter().any(|small| *large > CONTRAST_MIN * small));
    let degrees_of_freedom = (sizes.len() - 3) as f64;
    if has_contrast { -0.5 * degrees_of_freedom * (within / total).max(f64::EPSILON).ln() } else { 0.0 }
}

/// The mean magnitude of the weights in each run of a head's rows, in their stored order.
fn sizes_by_head(catalog: &Catalog, module: &str, heads: Heads) -> Option<Vec<f64>> {
    let find = |suffix: &str| {
        let name = format!("{module}.{suffix}");
        catalog.has_at_hand(&name).then(|| catalog.find(&name).ok()).flatten()
    };
    let (weight, scales) = (find("weight")?, find("weight_scale"));
    // NVFP4's values are scaled to the same range in every block, so their sizes are in the blocks' scales.
    if dtype_of(weight.info.dtype)? == DType::U8 {
        return sizes_by_run(&scales?, None, heads, usize::MAX);
    }
    // The same goes for the groups of w4a8 and w6a8, whose rows have scales too.
    let matrix = find("weight_s_rel").unwrap_or(weight);
    sizes_by_run(&matrix, scales.and_then(|scales| scales.floats().ok()), heads, usize::MAX)
}

/// Like [`sizes_by_head`], for any matrix and in at most its first `cols_max` columns.
fn sizes_by_run(
    matrix: &StoredTensor,
    row_scales: Option<Vec<f32>>,
    heads: Heads,
    cols_max: usize,
) -> Option<Vec<f64>> {
    let (runs, head_rows) = (3 * heads.query as usize, heads.size as usize);
    let &[rows, cols] = &matrix.info.shape[..] else { return None };
    if rows != runs.checked_mul(head_rows)? || rows == 0 || !(1..=SAMPLE_VALUES).contains(&cols) {
        return None;
    }
    let row_scales = row_scales.filter(|scales| scales.len() == rows);
    let sizes = (0..runs).map(|run| {
        let (first_row, count) = (run * head_rows, head_rows.min(SAMPLE_VALUES / cols));
        let values = matrix.values(first_row * cols..(first_row + count) * cols)?;
        let sums = (first_row..).zip(values.chunks(cols)).map(|(row, values)| {
            let scale = row_scales.as_ref().map_or(1.0, |scales| scales[row]);
            f64::from(scale.abs() * values.iter().take(cols_max).map(|value| value.abs()).sum::<f32>())
        });
        Some(sums.sum::<f64>() / values.len() as f64).filter(|size| size.is_finite())
    });
    sizes.collect()
}
