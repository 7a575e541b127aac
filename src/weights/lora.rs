//! A LoRA file in any naming style. Every tensor in it is used, or it is refused.

use super::catalog::{Catalog, Entries, Entry};
use super::find::{file_name, weight_files};
use super::names::{QkvLayout, Rows, translate, unflatten, unfuse};
use super::{Header, Recipe, Store};
use crate::error::{Error, Result};
use h3run_plan::{Adapter, Component, FUSED_QKV, Model, TimeCurve};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const RANK_MAX: u64 = 4096;

/// How a stored name ends, and how that tensor's name ends here. What follows `weight` or `bias` is added to that
/// tensor of the model, and a bare `weight` replaces it.
const ROLES: [(&str, &str); 14] = [
    (".lora_A.default.weight", "down"),
    (".lora_B.default.weight", "up"),
    (".lora_A.weight", "down"),
    (".lora_B.weight", "up"),
    (".lora_down.weight", "down"),
    (".lora_up.weight", "up"),
    (".lora.down.weight", "down"),
    (".lora.up.weight", "up"),
    (".lora_A", "down"),
    (".lora_B", "up"),
    (".alpha", "alpha"),
    (".diff", "weight.diff"),
    (".diff_b", "bias.diff"),
    (".set_weight", "weight"),
];

pub struct Lora {
    pub catalog: Catalog,
    pub strength: f32,
    pub recipe: Option<Recipe>,
}

/// The shape of each of the DiT's tensors.
type Shapes = BTreeMap<String, Vec<u32>>;

impl Lora {
    /// `path` is a file, or a folder that holds one.
    pub fn open(path: &Path, strength: f32) -> Result<Self> {
        let path = &match &weight_files(path, 0)[..] {
            [only] => only.clone(),
            _ if path.is_dir() => return Err(Error::bad_file(path, "it is a folder; give --lora one of its files")),
            _ => path.into(),
        };
        let (store, file) = Store::beside(path)?;
        let catalog = Catalog::of_file(store, file, Component::Transformer, QkvLayout::Stacked);
        let entries = translate_all(catalog.header(0)?)?;
        Ok(Self { catalog: catalog.with_entries(entries), strength, recipe: Recipe::known_for(path) })
    }

    /// Records its changes in `model`, as the run's LoRA number `index`. Returns what the user should be told.
    pub fn apply(&self, index: u32, model: &mut Model, shapes: &Shapes) -> Result<String> {
        let (entries, mut scales, mut modules) = (self.catalog.entries()?, BTreeSet::new(), 0);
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
                    scales.insert(format!("{scale}"));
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
        let scales = match scales.len() {
            0 => self.strength.to_string(),
            1..=4 => Vec::from_iter(scales).join(" and "),
            count => format!("{count} values of alpha over rank"),
        };
        let (name, tensors) = (file_name(&self.catalog.path()), self.catalog.header(0)?.names().len());
        Ok(format!(
            "LoRA {name}: all {tensors} tensors used, in {modules} modules, at strength {} and effective scale \
             {scales}",
            self.strength
        ))
    }

    /// Checks one change against the model. For a change to a matrix, returns that module and the change's inputs.
    fn check(&self, name: &str, rank: Option<u32>, model: &Model, shapes: &Shapes) -> Result<Option<(String, u32)>> {
        let target = match name.rsplit_once('.').unwrap_or_default() {
            (module, "up") => format!("{module}.weight"),
            (tensor, "diff") => tensor.into(),
            _ if self.strength == 1.0 => name.into(),
            _ => return Err(self.refusal(name, "replaces a tensor, which cannot be done in part; use a strength of 1")),
        };
        let is_table = matches!(model.variant.time_curve, TimeCurve::Table { .. });
        let Some(mut shape) = shapes.get(&target.replace(FUSED_QKV, "attn.to_q")).cloned() else {
            return Err(if is_table && target.starts_with("time_embedder.") {
                self.pruned_refusal(name)
            } else {
                self.refusal(name, "names nothing in this DiT; the LoRA is meant for another model")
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

        let wide = if rank.is_some() { &format!("{module}.down") } else { name };
        let given = u32::try_from(self.catalog.find(wide)?.matrix_size()[1]).unwrap_or(u32::MAX);
        if given != shape[1] && (module.ends_with("adaln_proj.linear") || module == "norm_out.linear") {
            match model.variant.time_curve {
                // The whole curve is still computed.
                TimeCurve::Reduced { .. } if given == model.transformer.time_embed_dim && name != target => {
                    shape[1] = given
                }
                TimeCurve::Table { .. } if given > shape[1] => return Err(self.pruned_refusal(wide)),
                _ if given < shape[1] => {
                    let problem = format!(
                        "takes {given} inputs, not {}, so it was trained on a pruned DiT; give that one with \
                         --transformer",
                        shape[1]
                    );
                    return Err(self.refusal(wide, problem));
                }
                _ => {}
            }
        }
        if let Some(rank) = rank {
            self.expect(wide, &[rank, shape[1]])?;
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
        Err(self.refusal(
            name,
            format!("has the shape {given:?}, and this DiT needs {shape:?}; the LoRA is meant for another model"),
        ))
    }

    /// The size of the tensor that `name` is useless without.
    fn partner(&self, name: &str, partner: &str) -> Result<[u64; 2]> {
        if !self.catalog.has(partner)? {
            return Err(self.refusal(name, "lacks the rest of its pair of factors; download the file again"));
        }
        Ok(self.catalog.find(partner)?.matrix_size())
    }

    /// diffusers multiplies a module's own alpha over rank into its first factor, and rounds that to the file's type.
    /// To give its result, the part of the ratio that is no power of two is folded in likewise.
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
            _ => Err(self.refusal(&name, "is not one finite number; download the file again")),
        }
    }

    /// For the whole file. As in diffusers, it counts only where no module has an alpha of its own.
    fn declared_alpha(&self) -> Result<Option<f32>> {
        let header = self.catalog.header(0)?;
        if self.catalog.entries()?.keys().any(|name| name.ends_with(".alpha")) {
            return Ok(None);
        }
        let refuse = |problem: &str| {
            Error::bad_file(&header.path, format!("{problem}; save it with an `.alpha` tensor for each module"))
        };
        let mut text = ["alpha", "lora_alpha"].iter().find_map(|key| header.metadata(key)).map(String::from);
        // What diffusers saves: PEFT's settings, under the component's name.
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

    /// Under the name that the file has for `name`.
    fn refusal(&self, name: &str, problem: impl std::fmt::Display) -> Error {
        let stored_name = self.catalog.find(name).map_or(name, |stored| stored.name);
        Error::bad_file(&self.catalog.path(), format!("`{stored_name}` {problem}"))
    }

    fn pruned_refusal(&self, name: &str) -> Error {
        self.refusal(
            name,
            "acts on the full time embedding, which a pruned DiT no longer has; use a copy of the LoRA that is \
             made for pruned files (`_pruned_comfyui`), or give --transformer an unpruned or a rank-16 DiT",
        )
    }
}

fn translate_all(header: &Header) -> Result<Entries> {
    let (names, mut entries) = (header.names(), Entries::new());
    // DiffSynth and FlashGen train on the official shards as they are. PEFT's `.default.` gives them away.
    let is_interleaved =
        names.iter().any(|name| name.ends_with(".default.weight")) || header.metadata("qkv_layout") == Some("grouped");
    let layout = if is_interleaved { QkvLayout::Interleaved } else { QkvLayout::Stacked };
    let role_of =
        |name: &'_ str| ROLES.iter().find_map(|(ending, role)| Some((unflatten(name.strip_suffix(ending)?), *role)));
    if names.iter().all(|name| role_of(name).is_none()) {
        return Err(Error::bad_file(
            &header.path,
            "it is not a LoRA of a kind that h3run reads; give one with low-rank factors",
        ));
    }
    for stored_name in names {
        let refuse = |problem: &str| Error::bad_file(&header.path, format!("`{stored_name}` {problem}"));
        let stray =
            || refuse("is no part of a plain LoRA, and leaving it out would change the result; use a file without it");
        let (module, role) = role_of(&stored_name).ok_or_else(stray)?;
        let (name, rows) = translate(Component::Transformer, &format!("{module}.{role}"), layout);
        let rows = if matches!(role, "down" | "alpha") { Rows::All } else { rows };
        for (name, rows) in if role == "weight" { unfuse((name, rows)) } else { vec![(name, rows)] } {
            // A whole difference takes the place of a pair of factors.
            let rival = name
                .strip_suffix("weight.diff")
                .map(|module| format!("{module}up"))
                .or(name.strip_suffix(".up").map(|module| format!("{module}.weight.diff")));
            let has_rival = rival.is_some_and(|rival| entries.contains_key(&rival));
            if entries.insert(name, Entry { file: 0, stored_name: stored_name.clone(), rows }).is_some() || has_rival {
                return Err(refuse("changes what another tensor of the file changes; use a file that has only one"));
            }
        }
    }
    Ok(entries)
}
