//! Finds the scale that a LoRA was trained with, wherever its trainer declared it.
//!
//! In falling order of precedence: a module's own alpha tensor, PEFT's config beside the file, the same config in the
//! file's metadata, one alpha in the metadata, and the alpha of a file that is known by its name.

use super::lora_names::stored_module;
use super::peft::{CONFIG_FILE, PeftConfig};
use crate::error::{Error, Result};
use crate::events::ScaleDoubt;
use crate::weights::formats::catalog::Catalog;
use crate::weights::recipe::Recipe;
use crate::weights::sources::local_files::{file_name, weight_files};
use h3run_plan::FUSED_QKV;
use std::collections::BTreeSet;
use std::path::Path;

const EMBEDDED_CONFIG_KEY: &str = "lora_adapter_metadata";
/// The keys of the metadata that may hold alpha. diffusers reads the first, and sglang all three.
const ALPHA_KEYS: [&str; 3] = ["alpha", "lora_alpha", "network_alpha"];
const KOHYA_ALPHA_KEY: &str = "ss_network_alpha";

#[derive(Default)]
pub struct DeclaredScale {
    /// The side file or the key of the metadata that is used, if any is.
    pub source: Option<&'static str>,
    /// What the user should know, because another tool would scale the LoRA differently.
    pub doubts: Vec<ScaleDoubt>,
    config: Option<PeftConfig>,
    /// The alpha of the modules that have none of their own, and none in a pattern.
    alpha: Option<f32>,
}

/// Whether a file has the name that PEFT gives to every adapter, and so owns the config beside it.
pub fn is_named_by_peft(path: &Path) -> bool {
    file_name(path).starts_with("adapter_model")
}

impl DeclaredScale {
    pub fn read(catalog: &Catalog, recipe: &Recipe) -> Result<Self> {
        let mut this = Self::default();
        let configs = this.read_configs(catalog)?;
        let mut alphas =
            Vec::from_iter(configs.iter().filter_map(|(source, config)| Some((*source, config.alpha.default?))));
        // As in diffusers, one alpha in the metadata counts only if no module has an alpha of its own.
        let has_own_alphas = catalog.entries()?.keys().any(|name| name.ends_with(".alpha"));
        if !has_own_alphas {
            this.add_metadata_alphas(catalog, &mut alphas)?;
        }
        if let Some(&used) = alphas.first() {
            let rivals = alphas.iter().filter(|(_, alpha)| *alpha != used.1);
            this.doubts.extend(rivals.map(|&unused| ScaleDoubt::AlphasDiffer { used, unused }));
        }
        if let Some(&(_, alpha)) = alphas.first() {
            this.alpha = Some(alpha);
        } else if !has_own_alphas {
            this.alpha = recipe.alpha;
            this.doubts.extend(recipe.namesakes_alpha.map(|alpha| ScaleDoubt::NamesakeHasAlpha { alpha }));
        }
        (this.source, this.config) = configs.into_iter().next().unzip();
        this.source = this.source.or(alphas.first().map(|&(source, _)| source));
        Ok(this)
    }

    fn read_configs(&mut self, catalog: &Catalog) -> Result<Vec<(&'static str, PeftConfig)>> {
        let (header, mut configs) = (catalog.header(0)?, Vec::new());
        let tensor_name = catalog.entries()?.values().next().map_or("", |entry| &entry.stored_name);
        if self.owns_side_file(catalog)? {
            let config = PeftConfig::parse(&catalog.store.text(CONFIG_FILE)?, tensor_name);
            configs.push((CONFIG_FILE, config.map_err(|error| error.at(catalog.store.path(CONFIG_FILE).display()))?));
        }
        if let Some(text) = header.metadata(EMBEDDED_CONFIG_KEY) {
            let blame = |error: Error| error.at(format!("its `{EMBEDDED_CONFIG_KEY}`")).at(header.path.display());
            configs.push((EMBEDDED_CONFIG_KEY, PeftConfig::parse(text, tensor_name).map_err(blame)?));
        }
        configs.retain(|(_, config)| config.declares_scale());
        Ok(configs)
    }

    /// Whether the config beside the LoRA is its own. A folder of many LoRAs may hold one config, which must not scale
    /// them all.
    fn owns_side_file(&mut self, catalog: &Catalog) -> Result<bool> {
        if !catalog.store.has(CONFIG_FILE)? {
            return Ok(false);
        }
        let neighbours = weight_files(&Path::new(".").join(catalog.store.path("")), 0);
        let is_owner = is_named_by_peft(&catalog.path()) || neighbours.len() == 1;
        if !is_owner && !neighbours.iter().any(|path| is_named_by_peft(path)) {
            self.doubts.push(ScaleDoubt::SharedConfig { file: CONFIG_FILE });
        }
        Ok(is_owner)
    }

    /// Adds the alphas in the file's metadata. A converter that multiplies the scale into the factors often copies the
    /// metadata as it is. So an alpha there is left out where the file shows signs of that.
    fn add_metadata_alphas(&mut self, catalog: &Catalog, alphas: &mut Vec<(&'static str, f32)>) -> Result {
        let (header, mut ranks) = (catalog.header(0)?, BTreeSet::new());
        for name in catalog.entries()?.keys().filter(|name| name.ends_with(".down") || name.ends_with("_b")) {
            ranks.insert(catalog.find(name)?.matrix_size()[0]);
        }
        let number = |key| header.metadata(key)?.trim().parse::<f32>().ok().filter(|number| number.is_finite());
        let has_name_with = |part: &str| header.names().iter().any(|name| name.contains(part));
        // PEFT's own dumps name the adapter, and may well have one alpha for several ranks.
        let is_resized = ranks.len() > 1 && !has_name_with(".default.");
        for key in ALPHA_KEYS.into_iter().filter(|key| header.metadata(key).is_some()) {
            match number(key) {
                // A file that has a better source does not depend on this one.
                None if !alphas.is_empty() => {}
                None => {
                    return Err(Error::bad_file(&header.path, format!("the `{key}` in its metadata is not a number"))
                        .remedy("save it with an `.alpha` tensor for each module"));
                }
                Some(_) if is_resized && !alphas.is_empty() => {}
                // diffusers applies this key to any ranks, and sglang does not.
                Some(alpha) if is_resized && key == ALPHA_KEYS[0] => {
                    self.doubts.push(ScaleDoubt::OneAlphaForSeveralRanks { key, alpha });
                    alphas.push((key, alpha));
                }
                Some(alpha) if is_resized => self.doubts.push(ScaleDoubt::TakenAsFolded { key, alpha }),
                Some(alpha) => alphas.push((key, alpha)),
            }
        }

        if !alphas.is_empty() || !self.doubts.is_empty() || ranks.is_empty() {
            return Ok(());
        }
        let Some(alpha) = number(KOHYA_ALPHA_KEY) else { return Ok(()) };
        // kohya's converter gives the factors diffusers' names, and multiplies the scale into them.
        let is_renamed = header.metadata("ss_network_module").is_some() && has_name_with(".lora_A");
        let trained_rank = number("ss_network_dim").or(ranks.first().map(|&rank| rank as f32));
        if !is_renamed && ranks.iter().all(|&rank| Some(rank as f32) == trained_rank) {
            alphas.push((KOHYA_ALPHA_KEY, alpha));
        } else if Some(alpha) != trained_rank {
            self.doubts.push(ScaleDoubt::TakenAsFolded { key: KOHYA_ALPHA_KEY, alpha });
        }
        Ok(())
    }

    /// The scale of the module that the tensor `name` belongs to. `rank` is `None` for a LoKr whose factors are both
    /// whole.
    pub fn of_module(&self, catalog: &Catalog, name: &str, rank: Option<u32>, own_alpha: Option<f32>) -> Result<f32> {
        let stored_name = catalog.find(name)?.name;
        let (module, rank) = (stored_module(stored_name).unwrap_or_default(), rank.map(|rank| rank as f32));
        let Some(config) = &self.config else {
            return Ok(own_alpha.or(self.alpha).zip(rank).map_or(1.0, |(alpha, rank)| alpha / rank));
        };
        let declared_alpha = config.alpha.matched(&module).or(self.alpha);
        let declared_rank = config.rank.matched(&module).or(config.rank.default);
        // Unlike other trainers, PEFT also scales a LoKr whose factors are whole.
        let rank = if config.is_lokr { rank.or(declared_rank) } else { rank };
        let Some(rank) = rank else { return Ok(1.0) };
        let alpha = own_alpha.or(declared_alpha).unwrap_or(rank);
        let uses_declared_alpha = own_alpha.is_none() && declared_alpha.is_some();
        let rank = match declared_rank {
            None => rank,
            Some(_) if !uses_declared_alpha => rank,
            // A converter has put the adapters of q, k and v side by side.
            Some(declared) if rank == declared || (rank == 3.0 * declared && name.contains(FUSED_QKV)) => declared,
            // A converter has multiplied the scale in, and declared a scale of 1 in terms of one of the ranks.
            Some(declared) if alpha == declared && !config.is_rank_stabilised => declared,
            Some(declared) => {
                let source = self.source.unwrap_or_default();
                let problem = format!(
                    "`{stored_name}` belongs to a module of rank {rank}, and {source} says {declared}, so its scale \
                     is unknown"
                );
                return Err(Error::bad_file(&catalog.path(), problem)
                    .remedy("give that module's rank in `rank_pattern`, or each module an `.alpha` tensor"));
            }
        };
        Ok(alpha / if config.is_rank_stabilised { rank.sqrt() } else { rank })
    }
}
