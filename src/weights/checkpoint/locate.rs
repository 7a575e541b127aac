//! Maps the tensors that a program names to byte ranges of files. No other tensor has to exist.

use super::Checkpoint;
use crate::error::{Error, Result};
use crate::runtime::reader::{Conversion, Piece, WeightPieces};
use crate::weights::adapters::lora::LoraFile;
use crate::weights::formats::catalog::{Catalog, StoredTensor};
use crate::weights::formats::header::dtype_of;
use crate::weights::formats::tensor_names::RowSelection;
use crate::weights::formats::{decoder_file, nvfp4_dit, output_heads};
use h3run_plan::{Component, DType, Group, NVFP4_BLOCK_COLS, NVFP4_TILE, Part, QuantiseOnLoad};
use safetensors::Dtype;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

/// NVFP4's block scales are stored in tiles of this many rows, so rows can be reordered only in whole tiles.
const SCALE_TILE_ROWS: u64 = NVFP4_TILE[0] as u64;
const SCALE_TILE_COLS: u32 = NVFP4_TILE[1] / NVFP4_BLOCK_COLS;

impl Checkpoint {
    /// Fetches the shards that `groups` need, and checks every tensor's name, shape and type. `prompts` are token ids.
    pub fn locate(&self, groups: &[Group], prompts: &[&[u32]], stop: &AtomicBool) -> Result<WeightPieces> {
        self.fetch(groups, stop)?;
        let mut weights = WeightPieces::default();
        for Group { component, parts, .. } in groups {
            let mut pieces = Vec::new();
            for part in parts {
                self.add_pieces(&mut weights, &mut pieces, *component, part, prompts)?;
            }
            // The reader merges adjacent pieces into one read.
            pieces.sort_by_key(|piece| (piece.file, piece.offset_bytes));
            weights.groups.push(pieces);
        }
        Ok(weights)
    }

    /// Makes the checks of [`Self::locate`], in the same order, on those tensors that need no download. The result
    /// has their files, and no pieces.
    pub fn check_at_hand(&self, groups: &[Group], prompts: &[&[u32]]) -> Result<WeightPieces> {
        let parts = || groups.iter().flat_map(|group| group.parts.iter().map(|part| (group.component, part)));
        let mut is_at_hand = Vec::new();
        for (component, part) in parts() {
            let is_of_host = self.host_tensors.contains_key(&part.name);
            is_at_hand.push(is_of_host || self.lora_source(part)?.is_some() || self.is_at_hand(component, &part.name)?);
        }
        let mut weights = WeightPieces::default();
        for ((component, part), is_at_hand) in parts().zip(is_at_hand) {
            if is_at_hand {
                self.add_pieces(&mut weights, &mut Vec::new(), component, part, prompts)?;
            } else {
                self.differences(&part.name, part, self.head_rows(component))?;
            }
        }
        Ok(weights)
    }

    fn fetch(&self, groups: &[Group], stop: &AtomicBool) -> Result {
        let mut wanted = Vec::new();
        for (group, part) in groups.iter().flat_map(|group| group.parts.iter().map(move |part| (group, part))) {
            let (catalog, name) = self.source(group.component, part)?;
            if catalog.store.is_hub() && !self.host_tensors.contains_key(&part.name) {
                wanted.push((catalog.store.clone(), catalog.file_of(&name)?.into()));
            }
        }
        self.stores.fetch(&wanted, stop)
    }

    /// The LoRA that holds a tensor, if one does, and the tensor's name there. If several LoRAs replace it, the last
    /// one wins.
    fn lora_source(&self, part: &Part) -> Result<Option<(&LoraFile, String)>> {
        if let Some(lora) = part.lora {
            let lora = &self.loras[lora as usize];
            let name = if lora.catalog.has(&part.name)? {
                part.name.clone()
            } else {
                part.name.replace(".up", ".weight.diff")
            };
            return Ok(Some((lora, name)));
        }
        for lora in self.loras.iter().rev() {
            if lora.catalog.has(&part.name)? {
                return Ok(Some((lora, part.name.clone())));
            }
        }
        Ok(None)
    }

    /// The catalog that holds a tensor, and the tensor's name there.
    fn source(&self, component: Component, part: &Part) -> Result<(&Catalog, String)> {
        if let Some((lora, name)) = self.lora_source(part)? {
            return Ok((&lora.catalog, name));
        }
        let opened = self
            .component(component)
            .ok_or_else(|| Error::failed(format!("no file was opened for `{}`", part.name)))?;
        Ok((&opened.catalog, part.name.clone()))
    }

    fn head_rows(&self, component: Component) -> u64 {
        let model = &self.config.model;
        let is_decoder = matches!(component, Component::VideoVae | Component::Decoder);
        u64::from(if is_decoder { model.vae.heads() } else { model.transformer.heads() }.size)
    }

    fn add_pieces(
        &self,
        weights: &mut WeightPieces,
        pieces: &mut Vec<Piece>,
        component: Component,
        part: &Part,
        prompts: &[&[u32]],
    ) -> Result {
        let (catalog, name) = self.source(component, part)?;
        let head_rows = self.head_rows(component);
        if let Some(values) = self.computed(catalog, &name, part, head_rows)? {
            let conversion = Conversion { from: DType::F32, to: DType::F32 };
            let start = Piece::new(None, weights.tables.len() as u64, conversion, part.offset_bytes);
            pieces.extend(start.split(part.elements));
            weights.tables.extend(bytemuck::cast_slice(&values));
            return Ok(());
        }

        let stored = catalog.find(&name)?;
        let mut runs = check_shape(&stored, part, head_rows)?;
        if let Some(prompt) = part.rows_of_prompt {
            runs = prompts[prompt as usize].iter().map(|&id| u64::from(id)..u64::from(id) + 1).collect();
        }
        let conversion @ Conversion { from, to } = check_type(&stored, part)?;
        let file = weights.files.iter().position(|known| *known == stored.header.path).unwrap_or_else(|| {
            weights.files.push(stored.header.path.clone());
            weights.identities.push(stored.header.identity.clone());
            weights.files.len() - 1
        });
        let factor = match self.lora_source(part)? {
            Some((lora, name)) => lora.load_factor(&name)?,
            None => 1.0,
        };
        let swaps_nibbles =
            decoder_file::has_low_nibbles_first(&stored) || nvfp4_dit::has_low_nibbles_first(catalog, &stored);
        let (untiled_cols, mut rows_done) = (untiled_cols(catalog, &stored, part)?, 0);
        let elements_in = |rows| elements_in(&stored, part, rows);
        for run in runs {
            let (source_bytes, target_bytes) =
                (elements_in(run.start)? * from.bytes(), elements_in(rows_done)? * to.bytes());
            let start = Piece::new(
                Some(file),
                stored.offset_bytes + source_bytes,
                conversion,
                part.offset_bytes + target_bytes,
            );
            let quantise_on_load = part
                .quantise_on_load
                .map(|all| QuantiseOnLoad { scales_offset_bytes: all.scales_offset_bytes + 4 * rows_done, ..all });
            let start = Piece { quantise_on_load, factor, swaps_nibbles, untiled_cols, ..start };
            pieces.extend(start.split(elements_in(run.end - run.start)?));
            rows_done += run.end - run.start;
        }
        Ok(())
    }

    /// Computes the few small tensors that cannot be read straight from a file: one that is in none, a per-tensor scale,
    /// which is repeated for each row, a vector to which a LoRA adds a difference, and what GGUF has quantised besides
    /// linear layers. Returns `None` for every other tensor.
    fn computed(&self, catalog: &Catalog, name: &str, part: &Part, head_rows: u64) -> Result<Option<Vec<f32>>> {
        if let Some(values) = self.host_tensors.get(name) {
            return Ok(Some(values.clone()));
        }
        if part.dtype == DType::F32 && name.contains(".weight_scale") {
            let (weight, _) = name.split_once("_scale").unwrap_or_default();
            if !catalog.has(name)? && catalog.find(weight)?.info.dtype == Dtype::F8_E4M3 {
                return Ok(Some(vec![1.0; part.elements as usize]));
            }
            let stored = catalog.find(name)?;
            let is_scalar = stored.info.shape.iter().all(|&size| size == 1);
            if !is_scalar {
                return Ok(None);
            }
            let value = stored.floats()?[0];
            let scale = if decoder_file::is_divisor(&stored) { value.recip() } else { value };
            if !scale.is_finite() {
                return Err(Error::bad_file(&stored.header.path, format!("`{}` is not finite", stored.name))
                    .remedy("download it again"));
            }
            return Ok(Some(vec![scale; part.elements as usize]));
        }
        let differences = self.differences(name, part, head_rows)?;
        if differences.is_empty() && (part.dtype != DType::F32 || catalog.find(name)?.block_type.is_none()) {
            return Ok(None);
        }
        let mut sum = read_floats(&catalog.find(name)?, part, head_rows)?;
        for (strength, difference) in differences {
            sum.iter_mut().zip(difference).for_each(|(sum, term)| *sum += strength * term);
        }
        Ok(Some(sum))
    }

    /// What each LoRA adds to a vector, with that LoRA's strength.
    fn differences(&self, name: &str, part: &Part, head_rows: u64) -> Result<Vec<(f32, Vec<f32>)>> {
        if part.shape.len() != 1 {
            return Ok(Vec::new());
        }
        let (name, mut differences) = (format!("{name}.diff"), Vec::new());
        for lora in &self.loras {
            if lora.catalog.has(&name)? {
                differences.push((lora.strength, read_floats(&lora.catalog.find(&name)?, part, head_rows)?));
            }
        }
        Ok(differences)
    }
}

fn read_floats(stored: &StoredTensor, part: &Part, head_rows: u64) -> Result<Vec<f32>> {
    let (runs, values) = (check_shape(stored, part, head_rows)?, stored.floats()?);
    let cols = row_values(part) as usize;
    Ok(runs.into_iter().flat_map(|run| &values[run.start as usize * cols..run.end as usize * cols]).copied().collect())
}

fn row_values(part: &Part) -> u64 {
    part.shape[1..].iter().map(|&size| u64::from(size)).product()
}

/// What the reader counts in this many rows: their values, or the bytes of their blocks.
fn elements_in(stored: &StoredTensor, part: &Part, rows: u64) -> Result<u64> {
    let Some(block_type) = stored.block_type else { return Ok(rows * row_values(part)) };
    let is_read_by_row = part.rows_of_prompt.is_some();
    let is_split = is_read_by_row && block_type.bytes_of(row_values(part)).is_none();
    block_type.bytes_of(rows * row_values(part)).filter(|_| !is_split).ok_or_else(|| {
        let problem = format!("`{}` is read in parts, and its blocks of {} cross them", stored.name, block_type.name());
        Error::bad_file(&stored.header.path, problem).remedy("use a file that has it in another type")
    })
}

/// Whether a part is NVFP4's block scales, which the kernels read in tiles.
fn is_tiled(part: &Part) -> bool {
    part.dtype == DType::F8 && part.name.ends_with(".weight_scale")
}

/// The length of a row of block scales that the file does not have in tiles.
fn untiled_cols(catalog: &Catalog, stored: &StoredTensor, part: &Part) -> Result<Option<u32>> {
    match part.shape[..] {
        _ if !catalog.is_modelopt || !is_tiled(part) => Ok(None),
        [_, cols] if cols.is_multiple_of(SCALE_TILE_COLS) => Ok(Some(cols)),
        _ => Err(stored
            .header
            .mismatch(format!("`{}` does not fill whole tiles of {SCALE_TILE_COLS} scales", stored.name))),
    }
}

/// Checks a tensor's shape, and returns the ranges of stored rows that make it up, in order. Per-row scales and a
/// LoRA's `up` factor are reordered in the same way as their weight.
fn check_shape(stored: &StoredTensor, part: &Part, head_rows: u64) -> Result<Vec<Range<u64>>> {
    let is_for_all_rows = [".pre_quant_scale", ".weight_codebook"].iter().any(|ending| part.name.ends_with(ending));
    let rows = if is_for_all_rows { &RowSelection::All } else { stored.rows };
    let mut shape = Vec::from_iter(stored.info.shape.iter().map(|&size| size as u64));
    // Several output heads may have an axis of their own.
    if output_heads::is_of_head(&part.name) && shape.len() == part.shape.len() + 1 {
        let heads = shape.remove(0);
        shape[0] = shape[0].saturating_mul(heads);
    }
    let total = shape.first().copied().unwrap_or(0);
    if let Some(first) = shape.first_mut() {
        *first = rows.count(total);
    }
    // A column of scales may be stored as a vector.
    if shape.len() == 1 && part.name.contains(".weight_scale") {
        shape.push(1);
    }
    let runs = rows
        .runs(total, head_rows)
        .map(|runs| part.rows.iter().fold(runs, select_rows))
        .filter(|runs| !is_tiled(part) || runs.iter().all(|run| run.end.is_multiple_of(SCALE_TILE_ROWS)));
    if let Some(runs) = runs
        && shape.into_iter().eq(part.shape.iter().map(|&size| u64::from(size)))
    {
        return Ok(runs);
    }
    let fused = if matches!(rows, RowSelection::Qkv { parts, .. } if parts.end - parts.start == 1) {
        " for each of q, k and v"
    } else {
        ""
    };
    Err(stored.header.mismatch(format!(
        "`{}` has the shape {:?}, and the model needs {:?}{fused}",
        stored.name, stored.info.shape, part.shape
    )))
}

/// Keeps only the `wanted` ones of the rows that `runs` list, counted in that order.
fn select_rows(runs: Vec<Range<u64>>, wanted: &Range<u32>) -> Vec<Range<u64>> {
    let mut rows_before = 0;
    let parts = runs.into_iter().map(|run| {
        let stored_row = |row: u32| (run.start + u64::from(row).saturating_sub(rows_before)).min(run.end);
        let part = stored_row(wanted.start)..stored_row(wanted.end);
        rows_before += run.end - run.start;
        part
    });
    parts.filter(|part| !part.is_empty()).collect()
}

fn check_type(stored: &StoredTensor, part: &Part) -> Result<Conversion> {
    let (from, to) = (dtype_of(stored.info.dtype), part.dtype);
    if let Some(block_type) = stored.block_type {
        if to == DType::U8 {
            return Ok(Conversion { from: to, to });
        }
        let problem = format!("`{}` is stored as {}, and must be F32, BF16 or F16", stored.name, block_type.name());
        return Err(Error::bad_file(&stored.header.path, problem).remedy("use a .safetensors file for this part"));
    }
    // The scales of blocks and of groups are e4m3, but may be typed as bytes.
    let are_scales = is_tiled(part) || (to == DType::F8 && part.name.ends_with(".weight_s_rel"));
    let from = if from == Some(DType::U8) && are_scales { Some(DType::F8) } else { from };
    let is_float = matches!(from, Some(DType::F32 | DType::F16 | DType::Bf16));
    // Weights are not rounded to bf16, since that would change the model silently. Rounding to f16 is allowed, because
    // the reference runs the video decoder in f16 too. GGUF's converters turn bf16 into f16, and rounding undoes that.
    let only_type = match to {
        _ if from == Some(to) && part.quantise_on_load.is_none() => return Ok(Conversion { from: to, to }),
        DType::F32 | DType::F16 => None,
        _ if part.quantise_on_load.is_some() || part.is_quantised_on_device || part.lora.is_some() => None,
        DType::Bf16 if stored.header.is_gguf() => None,
        DType::Bf16 => Some("BF16"),
        DType::I8 => Some("I8"),
        DType::F8 => Some("F8_E4M3"),
        _ => Some("U8"),
    };
    if let Some(from) = from
        && is_float
        && only_type.is_none()
    {
        return Ok(Conversion { from, to });
    }
    let (name, dtype, accepted) = (stored.name, stored.info.dtype, only_type.unwrap_or("F32, BF16 or F16"));
    let remedy = "use the official release, or a file whose quantised layers have ComfyUI's format tags";
    Err(Error::bad_file(&stored.header.path, format!("`{name}` is stored as {dtype:?}, and must be {accepted}"))
        .remedy(remedy))
}
