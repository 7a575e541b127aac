//! Settles how a LoRA orders the rows of q, k and v in its fused tensors.
//!
//! They have the order of the DiT that it was trained on. DiffSynth trains on both orders and saves the same names, so
//! names alone do not tell.

use super::lora::LoraFile;
use super::lora_names::qkv_layout;
use crate::error::Result;
use crate::events::{QkvReason, WeightsEvent};
use crate::weights::formats::qkv_order::shown_by_lora;
use crate::weights::formats::tensor_names::{QkvLayout, RowSelection};
use h3run_plan::{FUSED_QKV, Model, TimeCurve};

impl LoraFile {
    /// Decides the order of the LoRA's fused qkv rows. The user's word comes first, then the file's metadata, its
    /// weights, the DiT that it must have been trained on, and last its style of names. Returns what the user should be
    /// told.
    pub fn choose_qkv_layout(
        &mut self,
        given: Option<QkvLayout>,
        model: &Model,
    ) -> Result<Option<WeightsEvent<'static>>> {
        if !self.has_fused_qkv()? {
            return Ok(given.map(|_| WeightsEvent::LoraQkvLayoutIgnored { name: self.name() }));
        }
        let declared = match self.catalog.header(0)?.metadata("qkv_layout") {
            Some("grouped" | "interleaved") => Some(QkvLayout::Interleaved),
            Some("stacked") => Some(QkvLayout::Stacked),
            _ => None,
        };
        let (usual, shown) = (self.catalog.qkv_layout, shown_by_lora(&self.catalog, model.transformer.heads()));
        let (layout, reason) = match (given, declared, shown) {
            (Some(given), _, Some(shown)) if given != shown => (given, QkvReason::GivenAgainstWeights),
            (Some(given), ..) => (given, QkvReason::Given),
            (None, Some(declared), _) => (declared, QkvReason::Metadata),
            (None, None, Some(shown)) => (shown, QkvReason::Weights),
            // ComfyUI and the trainers that use its names know only this order.
            _ if usual == QkvLayout::Stacked => return Ok(None),
            _ if self.is_trained_on_pruned_dit(model)? => (QkvLayout::Stacked, QkvReason::Origin),
            _ => (usual, QkvReason::Guess),
        };
        self.catalog.set_qkv_layout(layout);
        let is_interleaved = layout == QkvLayout::Interleaved;
        Ok(Some(WeightsEvent::LoraQkvLayoutChosen { name: self.name(), is_interleaved, reason }))
    }

    /// The order that was chosen, where it is not the one that the file's header suggests.
    pub fn unusual_qkv_layout(&self) -> Result<Option<QkvLayout>> {
        let layout = self.catalog.qkv_layout;
        Ok((layout != qkv_layout(self.catalog.header(0)?)).then_some(layout))
    }

    fn has_fused_qkv(&self) -> Result<bool> {
        let mut entries = self.catalog.entries()?.iter();
        Ok(entries.any(|(name, entry)| name.contains(FUSED_QKV) || matches!(entry.rows, RowSelection::Qkv { .. })))
    }

    /// Whether the LoRA is for one of ComfyUI's pruned DiTs, which are stacked. Only those have AdaLN layers with as
    /// few inputs as their table has columns.
    fn is_trained_on_pruned_dit(&self, model: &Model) -> Result<bool> {
        let TimeCurve::Table { rank, .. } = model.variant.time_curve else { return Ok(false) };
        let first_factor = self.catalog.entries()?.keys().find(|name| name.ends_with("adaln_proj.linear.down"));
        let Some(first_factor) = first_factor else { return Ok(false) };
        Ok(self.catalog.find(first_factor)?.matrix_size()[1] == u64::from(rank))
    }
}
