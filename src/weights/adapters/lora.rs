//! Checks a LoRA against the DiT, and records its branches in the model. A file is refused unless every tensor in it
//! can be used.

use super::block_diagonal::is_block_diagonal;
use super::lora_names::{head_count, qkv_layout, translate_all, weight_names};
use super::lora_scale::DeclaredScale;
use crate::error::{Error, Result};
use crate::events::WeightsEvent;
use crate::weights::formats::catalog::Catalog;
use crate::weights::formats::output_heads;
use crate::weights::formats::tensor_names::{QkvLayout, translate};
use crate::weights::recipe::Recipe;
use crate::weights::sources::local_files::{file_name, weight_files};
use crate::weights::sources::store::Store;
use h3run_plan::{Adapter, Component, FUSED_QKV, Model, TimeCurve};
use std::collections::BTreeMap;
use std::path::Path;

pub const RANK_MAX: u64 = 4096;
pub const OTHER_MODEL: &str = "the LoRA is meant for another model";
pub const PRUNED_REMEDY: &str = "use a copy of the LoRA that is made for pruned files (`_pruned_comfyui`), or give \
    --transformer an unpruned or a rank-16 DiT";
/// The weight of FastH3's gate in each block.
const GATE: &str = "attn.to_gate_compress.weight";

pub struct LoraFile {
    pub catalog: Catalog,
    pub strength: f32,
    pub recipe: Recipe,
    /// The number of output heads that it brings, if it brings several.
    pub head_count: Option<u32>,
    pub(super) declared: DeclaredScale,
}

/// The shape of each of the DiT's tensors.
pub type TensorShapes = BTreeMap<String, Vec<u32>>;

impl LoraFile {
    /// Opens a LoRA's file, or the folder that holds one.
    pub fn open(path: &Path, strength: f32) -> Result<Self> {
        let path = &match &weight_files(path, 0)[..] {
            [only] => only.clone(),
            _ if path.is_dir() => {
                return Err(Error::bad_file(path, "it is a folder").remedy("give --lora one of its files"));
            }
            _ => path.into(),
        };
        let (store, file) = Store::beside(path)?;
        let mut catalog = Catalog::of_file(store, file, Component::Transformer, QkvLayout::Stacked);
        catalog.qkv_layout = qkv_layout(catalog.header(0)?);
        let entries = translate_all(catalog.header(0)?)?;
        let (catalog, recipe) = (catalog.with_entries(entries), Recipe::by_name(path));
        let declared = DeclaredScale::read(&catalog, &recipe)?;
        let head_count = head_count(catalog.header(0)?);
        Ok(Self { catalog, strength, recipe, head_count, declared })
    }

    /// Its name in messages.
    pub(super) fn name(&self) -> String {
        file_name(&self.catalog.path())
    }

    /// Records the LoRA's changes in `model`, as the run's LoRA number `index`. Returns what the user should be told.
    /// `dit_has_gates` says whether the DiT has FastH3's gates before any LoRA. The model must already have any output
    /// heads that a LoRA brings.
    pub fn apply(
        &self,
        index: u32,
        model: &mut Model,
        shapes: &TensorShapes,
        dit_has_gates: bool,
    ) -> Result<Vec<WeightsEvent<'static>>> {
        let (entries, mut scales, mut modules) = (self.catalog.entries()?, Vec::new(), 0);
        for name in entries.keys() {
            if output_heads::is_of_head(name)
                && let Some(heads) = model.variant.output_heads
            {
                if self.head_count.is_some() {
                    continue;
                }
                let problem = format!("changes the DiT's output head, and this model has {} of them", heads.count);
                return Err(self.refusal(name, problem).remedy("use a LoRA that leaves the last layer alone"));
            }
            let (module, role) = name.rsplit_once('.').unwrap_or_default();
            let (rank, scale) = match role {
                "up" => {
                    let down = format!("{module}.down");
                    let rank = Some(self.checked_rank(name, self.partner(name, &down)?[0])?);
                    let scale = self.declared.of_module(&self.catalog, name, rank, self.alpha_of(module)?)?;
                    scales.push(self.strength * scale);
                    (rank, self.strength * scale / self.load_factor(&down)?)
                }
                "lokr_w1" | "lokr_w1_a" => {
                    let lokr = self.lokr(index, name, model, shapes)?;
                    modules += 1;
                    scales.push(lokr.scale);
                    model.variant.lokrs.entry(module.into()).or_default().push(lokr);
                    continue;
                }
                // A gate that the DiT lacks counts as zero, so a part of the way to the new one is a multiple of it.
                "weight" if self.strength != 1.0 && (dit_has_gates || !name.ends_with(GATE)) => {
                    return Err(self
                        .refusal(name, "replaces a tensor of the DiT, which cannot be done in part")
                        .remedy("use a strength of 1"));
                }
                "weight" | "diff" => (None, self.strength),
                _ => {
                    self.check_belongs(name, module, role)?;
                    continue;
                }
            };
            modules += 1;
            let Some((module, inputs)) = self.check(name, rank, model, shapes)? else { continue };
            if role == "weight" {
                model.variant.quantised.remove(&module);
            } else {
                let is_fused = rank.is_some() && module.ends_with(FUSED_QKV);
                let is_block_diagonal = is_fused && is_block_diagonal(&self.catalog.find(name)?)?;
                let adapter = Adapter { lora: index, rank, inputs, scale, is_block_diagonal };
                model.variant.adapters.entry(module).or_default().push(adapter);
            }
        }
        let (name, tensors) = (self.name(), weight_names(self.catalog.header(0)?).len());
        let doubts = self.declared.doubts.iter();
        let mut events =
            Vec::from_iter(doubts.map(|&doubt| WeightsEvent::LoraScaleInDoubt { name: name.clone(), doubt }));
        let (strength, scale_source) = (self.strength, self.declared.source);
        events.push(WeightsEvent::LoraApplied { name, tensors, modules, strength, scales, scale_source });
        Ok(events)
    }

    /// Refuses a tensor that is read along with another one of its module, if the file lacks that one.
    fn check_belongs(&self, name: &str, module: &str, role: &str) -> Result {
        let leads: &[&str] = match role {
            "down" | "rank" => &["up"],
            "alpha" => &["up", "lokr_w1", "lokr_w1_a"],
            _ => &["lokr_w1", "lokr_w1_a"],
        };
        let entries = self.catalog.entries()?;
        if !leads.iter().any(|lead| entries.contains_key(&format!("{module}.{lead}"))) {
            return Err(self.lone_refusal(name));
        }
        if role == "rank"
            && self.catalog.find(name)?.floats()? != [self.partner(name, &format!("{module}.down"))?[0] as f32]
        {
            return Err(self.refusal(name, "is not the rank that its factors have").remedy("save the LoRA again"));
        }
        Ok(())
    }

    pub(super) fn checked_rank(&self, name: &str, rank: u64) -> Result<u32> {
        if !(1..=RANK_MAX).contains(&rank) {
            return Err(self.refusal(name, format!("has rank {rank}, which must be from 1 to {RANK_MAX}")));
        }
        Ok(rank as u32)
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
            _ => name.into(),
        };
        let mut shape = self.target_shape(name, &target, model, shapes)?;
        let is_matrix = shape.len() == 2 && !target.contains("adaln_t_table");
        let module = match target.strip_suffix(".weight") {
            Some(module) if is_matrix => module,
            _ if rank.is_some() => return Err(self.refusal(name, "is a factor of a tensor that is no matrix")),
            _ => {
                self.expect(name, &shape)?;
                return Ok(None);
            }
        };

        let first_factor = if rank.is_some() { &format!("{module}.down") } else { name };
        let given = u32::try_from(self.catalog.find(first_factor)?.matrix_size()[1]).unwrap_or(u32::MAX);
        let inputs = self.branch_inputs(first_factor, module, given, shape[1], model)?;
        // A replacement takes the place of the module's own weights, and so must have their width.
        if name != target {
            shape[1] = inputs;
        }
        if let Some(rank) = rank {
            self.expect(first_factor, &[rank, shape[1]])?;
        }
        self.expect(name, &[shape[0], rank.unwrap_or(shape[1])])?;
        Ok(Some((module.into(), shape[1])))
    }

    /// The shape of `target`, the DiT's tensor that `name` changes.
    pub(super) fn target_shape(
        &self,
        name: &str,
        target: &str,
        model: &Model,
        shapes: &TensorShapes,
    ) -> Result<Vec<u32>> {
        let is_table = matches!(model.variant.time_curve, TimeCurve::Table { .. });
        let Some(mut shape) = shapes.get(&target.replace(FUSED_QKV, "attn.to_q")).cloned() else {
            return Err(if is_table && target.starts_with("time_embedder.") {
                self.pruned_refusal(name)
            } else if let Some(prefix) = unknown_prefix(target, shapes) {
                self.refusal(name, format!("has `{prefix}` before the name of a layer of this DiT"))
                    .remedy("if the LoRA is meant for the DiT, save it without that prefix")
            } else {
                self.refusal(name, "names nothing in this DiT").remedy(OTHER_MODEL)
            });
        };
        shape[0] *= if target.contains(FUSED_QKV) { 3 } else { 1 };
        Ok(shape)
    }

    /// The width of the input that a branch of `module` would read. `name` takes `given` inputs, and the module `own`.
    pub(super) fn branch_inputs(&self, name: &str, module: &str, given: u32, own: u32, model: &Model) -> Result<u32> {
        if !is_adaln(module) {
            return Ok(own);
        }
        match model.variant.time_curve {
            // A reduced-rank DiT still computes the full time embedding, so a LoRA branch can read that.
            TimeCurve::Reduced { .. } if given == model.transformer.time_embed_dim => Ok(given),
            // A pruned one gets a fit to it. The width is checked once the official embedding is at hand.
            TimeCurve::Table { .. } if given > own => Ok(given),
            _ if given < own => {
                let problem = format!("takes {given} inputs, not {own}, so it was trained on a pruned DiT");
                Err(self.refusal(name, problem).remedy("give that one with --transformer"))
            }
            _ => Ok(own),
        }
    }

    pub(super) fn expect(&self, name: &str, shape: &[u32]) -> Result {
        let stored = self.catalog.find(name)?;
        if stored.shape().into_iter().eq(shape.iter().map(|&size| u64::from(size))) {
            return Ok(());
        }
        let given = &stored.info.shape;
        Err(self.refusal(name, format!("has the shape {given:?}, and this DiT needs {shape:?}")).remedy(OTHER_MODEL))
    }

    /// The size of `partner`, a factor that must be in the file because `name` is useless without it.
    pub(super) fn partner(&self, name: &str, partner: &str) -> Result<[u64; 2]> {
        if !self.catalog.has(partner)? {
            return Err(self.lone_refusal(name));
        }
        Ok(self.catalog.find(partner)?.matrix_size())
    }

    /// The number by which a tensor is multiplied as it is loaded. For a replacement that is the strength.
    ///
    /// diffusers multiplies a module's own alpha / rank into its `down`, and rounds the result to the file's type. To
    /// get the same rounding, h3run folds in the mantissa of that ratio. The remaining power of two is exact, and stays
    /// in the branch's scale.
    pub fn load_factor(&self, name: &str) -> Result<f32> {
        if name.ends_with(".weight") {
            return Ok(self.strength);
        }
        let Some(module) = name.strip_suffix(".down") else { return Ok(1.0) };
        let Some(alpha) = self.alpha_of(module)? else { return Ok(1.0) };
        let ratio = alpha / self.catalog.find(name)?.matrix_size()[0] as f32;
        Ok(f32::from_bits(ratio.to_bits() & 0x7f_ffff | 1f32.to_bits()))
    }

    pub(super) fn alpha_of(&self, module: &str) -> Result<Option<f32>> {
        let name = format!("{module}.alpha");
        if !self.catalog.has(&name)? {
            return Ok(None);
        }
        match self.catalog.find(&name)?.floats()?[..] {
            [alpha] if alpha.is_finite() => Ok(Some(alpha)),
            _ => Err(self.refusal(&name, "is not one finite number").remedy("download the file again")),
        }
    }

    /// An error about a tensor, which it calls by the name that the file uses.
    pub(super) fn refusal(&self, name: &str, problem: impl std::fmt::Display) -> Error {
        let stored_name = self.catalog.find(name).map_or(name, |stored| stored.name);
        Error::bad_file(&self.catalog.path(), format!("`{stored_name}` {problem}"))
    }

    fn lone_refusal(&self, name: &str) -> Error {
        self.refusal(name, "lacks the rest of its pair of factors").remedy("download the file again")
    }

    fn pruned_refusal(&self, name: &str) -> Error {
        self.refusal(name, "acts on the full time embedding, which a pruned DiT no longer has").remedy(PRUNED_REMEDY)
    }
}

/// Whether a module projects the timestep's embedding.
pub fn is_adaln(module: &str) -> bool {
    module.ends_with("adaln_proj.linear") || module == "norm_out.linear"
}

/// The start of `target`, if the rest of it names a tensor of one of the DiT's blocks.
fn unknown_prefix<'a>(target: &'a str, shapes: &TensorShapes) -> Option<&'a str> {
    let (start, _) = target.match_indices('.').find(|&(dot, _)| {
        let (name, _) = translate(Component::Transformer, &target[dot + 1..], QkvLayout::Stacked);
        name.contains("blocks.") && shapes.contains_key(&name.replace(FUSED_QKV, "attn.to_q"))
    })?;
    // The refiner's blocks have the names of the DiT's own, but for this start.
    (!target.starts_with("token_refiner.")).then(|| &target[..=start])
}
