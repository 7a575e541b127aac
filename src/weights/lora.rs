//! Checks a LoRA against the DiT, and records its branches in the model. A file is refused unless every tensor in it
//! can be used.

use super::catalog::Catalog;
use super::files::{file_name, weight_files};
use super::lora_names::translate_all;
use super::names::QkvLayout;
use super::recipe::Recipe;
use super::store::Store;
use crate::error::{Error, Result};
use crate::events::WeightsEvent;
use h3run_plan::{Adapter, Component, FUSED_QKV, Model, TimeCurve};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::Path;

const RANK_MAX: u64 = 4096;
const OTHER_MODEL: &str = "the LoRA is meant for another model";

pub struct LoraFile {
    pub catalog: Catalog,
    pub strength: f32,
    pub recipe: Option<Recipe>,
}

/// The shape of each of the DiT's tensors.
type TensorShapes = BTreeMap<String, Vec<u32>>;

impl LoraFile {
    /// `path` is a file, or a folder that holds one.
    pub fn open(path: &Path, strength: f32) -> Result<Self> {
        let path = &match &weight_files(path, 0)[..] {
            [only] => only.clone(),
            _ if path.is_dir() => {
                return Err(Error::bad_file(path, "it is a folder").remedy("give --lora one of its files"));
            }
            _ => path.into(),
        };
        let (store, file) = Store::beside(path)?;
        let catalog = Catalog::of_file(store, file, Component::Transformer, QkvLayout::Stacked);
        let entries = translate_all(catalog.header(0)?)?;
        Ok(Self { catalog: catalog.with_entries(entries), strength, recipe: Recipe::known_for(path) })
    }

    /// Records the LoRA's changes in `model`, as the run's LoRA number `index`. Returns a summary for the user.
    pub fn apply(&self, index: u32, model: &mut Model, shapes: &TensorShapes) -> Result<WeightsEvent<'static>> {
        let (entries, mut scales, mut modules) = (self.catalog.entries()?, Vec::new(), 0);
        let declared = self.declared_alpha()?;
        for name in entries.keys() {
            let (module, role) = name.rsplit_once('.').unwrap_or_default();
            let (rank, scale) = match role {
                "down" | "alpha" => {
                    self.partner(name, &format!("{module}.up"))?;
                    continue;
                }
                "up" => {
                    let [rank, _] = self.partner(name, &format!("{module}.down"))?;
                    if !(1..=RANK_MAX).contains(&rank) {
                        return Err(self.refusal(name, format!("has rank {rank}, which must be from 1 to {RANK_MAX}")));
                    }
                    let (rank, alpha) = (rank as u32, self.alpha_of(module)?.or(declared));
                    let scale = self.strength * alpha.map_or(1.0, |alpha| alpha / rank as f32);
                    scales.push(scale);
                    (Some(rank), scale / self.folded_factor(&format!("{module}.down"))?)
                }
                _ => (None, self.strength),
            };
            modules += 1;
            let Some((module, inputs)) = self.check(name, rank, model, shapes)? else { continue };
            if role == "weight" {
                model.variant.quantised.remove(&module);
            } else {
                model.variant.adapters.entry(module).or_default().push(Adapter { lora: index, rank, inputs, scale });
            }
        }
        let (name, tensors) = (file_name(&self.catalog.path()), self.catalog.header(0)?.names().len());
        Ok(WeightsEvent::LoraApplied { name, tensors, modules, strength: self.strength, scales })
    }

    /// Checks one change against the model's shapes. If it changes a matrix, returns the module's name and the number
    /// of inputs that the change takes.
    fn check(
        &self,
        name: &str,
        rank: Option<u32>,
        model: &Model,
        shapes: &TensorShapes,
    ) -> Result<Option<(String, u32)>> {
        let target = match name.rsplit_once('.').unwrap_or_default() {
            (module, "up") => format!("{module}.weight"),
            (tensor, "diff") => tensor.into(),
            _ if self.strength == 1.0 => name.into(),
            _ => {
                return Err(self
                    .refusal(name, "replaces a tensor, which cannot be done in part")
                    .remedy("use a strength of 1"));
            }
        };
        let is_table = matches!(model.variant.time_curve, TimeCurve::Table { .. });
        let Some(mut shape) = shapes.get(&target.replace(FUSED_QKV, "attn.to_q")).cloned() else {
            return Err(if is_table && target.starts_with("time_embedder.") {
                self.pruned_refusal(name)
            } else {
                self.refusal(name, "names nothing in this DiT").remedy(OTHER_MODEL)
            });
        };
        shape[0] *= if target.contains(FUSED_QKV) { 3 } else { 1 };
        let module = target.strip_suffix(".weight").filter(|_| shape.len() == 2 && !target.contains("adaln_t_table"));
        let Some(module) = module else {
            return if rank.is_some() {
                Err(self.refusal(name, "is a factor of a tensor that is no matrix"))
            } else {
                self.expect(name, &shape).map(|()| None)
            };
        };

        let first_factor = if rank.is_some() { &format!("{module}.down") } else { name };
        let given = u32::try_from(self.catalog.find(first_factor)?.matrix_size()[1]).unwrap_or(u32::MAX);
        if given != shape[1] && (module.ends_with("adaln_proj.linear") || module == "norm_out.linear") {
            match model.variant.time_curve {
                // A reduced-rank DiT still computes the full time embedding, so a LoRA branch can read that.
                TimeCurve::Reduced { .. } if given == model.transformer.time_embed_dim && name != target => {
                    shape[1] = given
                }
                TimeCurve::Table { .. } if given > shape[1] => return Err(self.pruned_refusal(first_factor)),
                _ if given < shape[1] => {
                    let problem = format!("takes {given} inputs, not {}, so it was trained on a pruned DiT", shape[1]);
                    return Err(self.refusal(first_factor, problem).remedy("give that one with --transformer"));
                }
                _ => {}
            }
        }
        if let Some(rank) = rank {
            self.expect(first_factor, &[rank, shape[1]])?;
        }
        self.expect(name, &[shape[0], rank.unwrap_or(shape[1])])?;
        Ok(Some((module.into(), shape[1])))
    }

    fn expect(&self, name: &str, shape: &[u32]) -> Result {
        let stored = self.catalog.find(name)?;
        if stored.shape().into_iter().eq(shape.iter().map(|&size| u64::from(size))) {
            return Ok(());
        }
        let given = &stored.info.shape;
        Err(self.refusal(name, format!("has the shape {given:?}, and this DiT needs {shape:?}")).remedy(OTHER_MODEL))
    }

    /// The size of `partner`, a factor that must be in the file because `name` is useless without it.
    fn partner(&self, name: &str, partner: &str) -> Result<[u64; 2]> {
        if !self.catalog.has(partner)? {
            return Err(self.refusal(name, "lacks the rest of its pair of factors").remedy("download the file again"));
        }
        Ok(self.catalog.find(partner)?.matrix_size())
    }

    /// The number by which a `down` factor is multiplied as it is loaded.
    ///
    /// diffusers multiplies a module's own alpha / rank into that factor, and rounds the result to the file's type. To
    /// get the same rounding, h3run folds in the mantissa of that ratio. The remaining power of two is exact, and stays
    /// in the branch's scale.
    pub fn folded_factor(&self, name: &str) -> Result<f32> {
        let Some(alpha) = name.strip_suffix(".down").map_or(Ok(None), |module| self.alpha_of(module))? else {
            return Ok(1.0);
        };
        let ratio = alpha / self.catalog.find(name)?.matrix_size()[0] as f32;
        Ok(f32::from_bits(ratio.to_bits() & 0x7f_ffff | 1f32.to_bits()))
    }

    fn alpha_of(&self, module: &str) -> Result<Option<f32>> {
        let name = format!("{module}.alpha");
        if !self.catalog.has(&name)? {
            return Ok(None);
        }
        match self.catalog.find(&name)?.floats()?[..] {
            [alpha] if alpha.is_finite() => Ok(Some(alpha)),
            _ => Err(self.refusal(&name, "is not one finite number").remedy("download the file again")),
        }
    }

    /// The alpha that the file declares for all its modules. As in diffusers, it counts only if no module has an alpha
    /// of its own.
    fn declared_alpha(&self) -> Result<Option<f32>> {
        let header = self.catalog.header(0)?;
        if self.catalog.entries()?.keys().any(|name| name.ends_with(".alpha")) {
            return Ok(None);
        }
        let refuse = |problem: &str| {
            Error::bad_file(&header.path, problem).remedy("save it with an `.alpha` tensor for each module")
        };
        let mut text = ["alpha", "lora_alpha"].iter().find_map(|key| header.metadata(key)).map(String::from);
        // diffusers saves PEFT's settings here, with the component's name in front of each key.
        if let Some(settings) = header.metadata("lora_adapter_metadata") {
            let settings: BTreeMap<String, Value> =
                serde_json::from_str(settings).map_err(|_| refuse("its `lora_adapter_metadata` is not JSON"))?;
            let setting = |key: &str| {
                settings.iter().find(|(name, _)| name.rsplit('.').next() == Some(key)).map(|(_, value)| value)
            };
            let has_pattern =
                setting("alpha_pattern").and_then(Value::as_object).is_some_and(|pattern| !pattern.is_empty());
            if has_pattern || setting("use_rslora") == Some(&Value::Bool(true)) {
                return Err(refuse("it is scaled by `alpha_pattern` or `use_rslora`, which h3run does not read"));
            }
            text = setting("lora_alpha").map(Value::to_string).or(text);
        }
        match text.map(|text| text.trim().parse::<f32>()) {
            None => Ok(self.recipe.as_ref().and_then(|recipe| recipe.alpha)),
            Some(Ok(alpha)) if alpha.is_finite() => Ok(Some(alpha)),
            Some(_) => Err(refuse("the alpha in its metadata is not a number")),
        }
    }

    /// An error about a tensor, which it calls by the name that the file uses.
    fn refusal(&self, name: &str, problem: impl std::fmt::Display) -> Error {
        let stored_name = self.catalog.find(name).map_or(name, |stored| stored.name);
        Error::bad_file(&self.catalog.path(), format!("`{stored_name}` {problem}"))
    }

    fn pruned_refusal(&self, name: &str) -> Error {
        self.refusal(name, "acts on the full time embedding, which a pruned DiT no longer has").remedy(
            "use a copy of the LoRA that is made for pruned files (`_pruned_comfyui`), or give --transformer an \
             unpruned or a rank-16 DiT",
        )
    }
}
