//! Checks the modules of a LoKr file, each of which adds `scale * kron(w1, w2)` to a matrix of the DiT.

use super::lora::{LoraFile, OTHER_MODEL, RANK_MAX, TensorShapes};
use super::lora_names::row_selection;
use crate::error::Result;
use h3run_plan::{Lokr, LokrFactor, Model};

/// The limit for the width of a row between the two factors. Trainers' factors keep it near the layer's inputs.
const MIXED_COLS_MAX: u64 = 1 << 16;

impl LoraFile {
    /// Reads the LoKr of one module. `name` is the module's `w1`, or the first of the two matrices that make it.
    pub(super) fn lokr(&self, index: u32, name: &str, model: &Model, shapes: &TensorShapes) -> Result<Lokr> {
        let (module, _) = name.rsplit_once('.').unwrap_or_default();
        let (w1, w2) = (self.lokr_factor(name, module, "lokr_w1")?, self.lokr_factor(name, module, "lokr_w2")?);
        let &[outputs, inputs] = &self.target_shape(name, &format!("{module}.weight"), model, shapes)?[..] else {
            return Err(self.refusal(name, "is a factor of a tensor that is no matrix"));
        };
        let size = [w1.rows.saturating_mul(w2.rows), w1.cols.saturating_mul(w2.cols)];
        let needed = [outputs, self.branch_inputs(name, module, size[1], inputs, model)?];
        let head_rows = model.transformer.attention_head_dim.into();
        let selection = row_selection(self.catalog.find(name)?.name, self.catalog.qkv_layout);
        let row_order = if size == needed { selection.runs(outputs.into(), head_rows) } else { None };
        let Some(row_order) = row_order else {
            let problem =
                format!("and its `lokr_w2` make a matrix of the shape {size:?}, and this DiT needs {needed:?}");
            return Err(self.refusal(name, problem).remedy(OTHER_MODEL));
        };
        let blocks = u64::from(w1.rows.max(w1.rank.unwrap_or(0)));
        if blocks > RANK_MAX || blocks * u64::from(w2.cols.max(w2.rank.unwrap_or(0))) > MIXED_COLS_MAX {
            let problem =
                format!("has {blocks} rows, which is too many beside the columns or the rank of its `lokr_w2`");
            return Err(self.refusal(name, problem).remedy("extract a plain LoRA from the file"));
        }

        // With two whole factors alpha does not count, and trainers store any number there, even an infinite one.
        let rank = w2.rank.or(w1.rank);
        let own_alpha = if rank.is_some() { self.alpha_of(module)? } else { None };
        let scale = self.strength * self.declared.of_module(&self.catalog, name, rank, own_alpha)?;
        let row_order = row_order.into_iter().map(|rows| rows.start as u32..rows.end as u32).collect();
        Ok(Lokr { lora: index, w1, w2, row_order, scale })
    }

    fn lokr_factor(&self, name: &str, module: &str, factor: &str) -> Result<LokrFactor> {
        let [whole, up, down] = ["", "_a", "_b"].map(|suffix| format!("{module}.{factor}{suffix}"));
        let matrix = |tensor: &str| {
            let size = self.partner(name, tensor)?.map(|size| u32::try_from(size).unwrap_or(u32::MAX));
            self.expect(tensor, &size).map(|()| size)
        };
        if !self.catalog.has(&up)? && !self.catalog.has(&down)? {
            return matrix(&whole).map(|[rows, cols]| LokrFactor { rows, cols, rank: None });
        }
        if self.catalog.has(&whole)? {
            return Err(self.refusal(&whole, "is also stored as two matrices").remedy("use a file that has only one"));
        }
        let ([rows, _], [rank, cols]) = (matrix(&up)?, matrix(&down)?);
        self.expect(&up, &[rows, self.checked_rank(&down, rank.into())?])?;
        Ok(LokrFactor { rows, cols, rank: Some(rank) })
    }
}
