//! Adds the LoRAs to an opened model, and settles what they and the DiT decide together: the schedule, the output heads
//! and the sparsity.

use super::Checkpoint;
use crate::error::{Error, Result};
use crate::events::WeightsEvent;
use crate::weights::adapters::head_bank::HeadBank;
use crate::weights::adapters::lora::LoraFile;
use crate::weights::formats::tensor_names::FIRST_GATE;
use crate::weights::options::{LoraChoice, Purpose};
use crate::weights::search::finder::Finder;
use crate::weights::sources::local_files::file_name;
use h3run_plan::{Component, HEAD_MODULES, HeadForm};

impl Checkpoint {
    pub(super) fn add_loras(&mut self, dit: Component, purpose: Purpose) -> Result {
        for LoraChoice { path, strength, qkv_layout } in &self.options.loras {
            let mut lora = LoraFile::open(path, *strength)?;
            self.announcements.extend(lora.choose_qkv_layout(*qkv_layout, &self.config.model)?);
            self.loras.push(lora);
        }
        self.add_lora_heads()?;
        self.settle_recipe()?;
        // Only a DiT that was trained for sparse attention, as FastH3 was, has gates.
        let dit_has_gates = self.component(dit).map_or(Ok(false), |opened| opened.lists(FIRST_GATE))?;
        let (mut has_gates, mut offers_gates) = (dit_has_gates, dit_has_gates);
        for lora in &self.loras {
            offers_gates |= lora.catalog.has(FIRST_GATE)?;
            has_gates |= lora.catalog.has(FIRST_GATE)? && (lora.strength != 0.0 || self.options.sparsity.is_some());
        }
        self.config.model.variant.sparsity = self.sparsity(has_gates)?;
        self.config.model.variant.sparse_layout = self.recipe.sparse_layout;
        if self.loras.is_empty() {
            return Ok(());
        }
        // The gates of a LoRA at a strength of 0 are checked too, although the run leaves them out.
        let mut gated = self.config.model.clone();
        gated.variant.sparsity = offers_gates.then_some(0.0);
        let shapes = gated.dit_shapes();
        let finder = Finder { has_references: dit == Component::TransformerRef, stores: &self.stores };
        for (index, lora) in (0..).zip(&self.loras) {
            if finder.is_for_other_partition(&lora.catalog.path()) {
                let (name, [needed, named]) = (file_name(&lora.catalog.path()), finder.partitions());
                self.announcements.push(WeightsEvent::LoraNamedForOtherPartition { name, named, needed });
            }
            self.announcements.extend(lora.apply(index, &mut self.config.model, &shapes, dit_has_gates)?);
        }
        self.fit_time_embedding(dit, purpose)
    }

    /// Gives the model the output heads that a LoRA brings, with their recipe.
    fn add_lora_heads(&mut self) -> Result {
        for (index, lora) in (0..).zip(&self.loras) {
            let Some(count) = lora.head_count else { continue };
            let model = &mut self.config.model;
            if model.variant.output_heads.is_some() {
                let problem = format!("it brings {count} output heads, and {} has its own", self.recipe.name);
                return Err(Error::bad_file(&lora.catalog.path(), problem).remedy("use only one of the two"));
            }
            let HeadBank { heads, computed } = lora.head_bank(index, count, &model.transformer)?;
            if !matches!(heads.form, HeadForm::Factors { .. }) {
                model.variant.quantised.retain(|module, _| !HEAD_MODULES.contains(&module.as_str()));
            }
            model.variant.output_heads = Some(heads);
            self.host_tensors.extend(computed);
            self.recipe = self.recipe.with_lora_heads(count, lora.passes_of_heads(count)?);
        }
        Ok(())
    }

    /// Lets the LoRAs' names set the schedule, unless output heads have fixed it.
    fn settle_recipe(&mut self) -> Result {
        let mut in_use = self.loras.iter().filter(|lora| lora.strength != 0.0 && lora.head_count.is_none());
        if self.recipe.heads.is_none() {
            self.recipe = std::mem::take(&mut self.recipe).with_loras(in_use.map(|lora| &lora.recipe));
        } else if let Some(lora) = in_use.find(|lora| lora.recipe.is_known()) {
            let (other, own) = (&lora.recipe.name, &self.recipe.name);
            let problem = format!("by its name it is {other}, whose schedule does not suit the output heads of {own}");
            return Err(Error::bad_file(&lora.catalog.path(), problem).remedy("use only one of the two"));
        }
        Ok(())
    }

    /// The sparsity of attention, or `None` for a DiT without FastH3's gates.
    fn sparsity(&self, has_gates: bool) -> Result<Option<f64>> {
        match (has_gates, self.options.sparsity) {
            (false, None) => Ok(None),
            (false, Some(_)) => Err(Error::bad_input("this DiT has no gates for sparse attention")
                .at("--vsa-sparsity")
                .remedy("use a FastH3 model, or leave the flag out")),
            (true, given) => given.or(self.recipe.sparsity).map(Some).ok_or_else(|| {
                Error::bad_input("this DiT has FastH3's gates, but nothing says what it was trained for")
                    .remedy("give --vsa-sparsity and --timesteps")
            }),
        }
    }
}
