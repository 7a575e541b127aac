//! The weights of a run, in whatever layouts and formats they lie: one model, and where each of its tensors is.

mod catalog;
mod component;
mod find;
mod gather;
mod header;
pub mod hub;
mod infer;
mod locate;
mod lora;
mod names;
mod quantised;
mod recipe;
mod store;
mod stores;
pub mod tiny;
mod tokenizer;

pub use component::Statistics;
pub use header::Header;
pub use names::QkvLayout;
pub use recipe::Recipe;
pub use store::{Store, read_text};
pub use tokenizer::Tokenizer;

use crate::error::{Error, Result};
use component::Found;
use find::{Finder, Place, file_name};
use h3run_plan::{Component, Condition, DType, Group, Model, Variant};
use lora::Lora;
use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use stores::Stores;

pub const OFFICIAL_ID: &str = "MiniMaxAI/MiniMax-H3";
const COMFY_ID: &str = "Comfy-Org/MiniMax-H3";
const FIRST_GATE: &str = "transformer_blocks.0.attn.to_gate_compress.weight";

pub const COMPONENTS: [Component; 5] = [
    Component::TextEncoder,
    Component::Transformer,
    Component::TransformerRef,
    Component::VideoVae,
    Component::AudioVae,
];

/// In the diffusers layout.
pub fn folder_of(component: Component) -> &'static str {
    match component {
        Component::TextEncoder => "text_encoder",
        Component::Transformer => "transformer",
        Component::TransformerRef => "transformer_ref",
        Component::VideoVae => "vae",
        Component::AudioVae => "audio_vae",
    }
}

fn flag_of(component: Component) -> &'static str {
    match component {
        Component::TextEncoder => "--text-encoder",
        Component::Transformer | Component::TransformerRef => "--transformer",
        Component::VideoVae => "--vae",
        Component::AudioVae => "--audio-vae",
    }
}

/// What the user says about the weights.
#[derive(Clone, Default)]
pub struct WeightOptions {
    /// Where whatever has no path of its own comes from. The official release, if absent.
    pub model_path: Option<PathBuf>,
    pub transformer: Option<PathBuf>,
    pub text_encoder: Option<PathBuf>,
    pub vae: Option<PathBuf>,
    pub audio_vae: Option<PathBuf>,
    pub tokenizer: Option<PathBuf>,
    pub qkv_layout: Option<QkvLayout>,
    /// Each a local path or a file on the Hub, with its strength.
    pub loras: Vec<(PathBuf, f32)>,
    pub sparsity: Option<f64>,
}

/// What to do about a part that has no path when there is no `--model-path` either.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// Fetch it.
    Run,
    /// Assume the official one, offline. Nothing large is fetched.
    Plan,
    /// As `Run`, but from the newest commit of each Hub repository. See [`Checkpoint::finish_refresh`].
    Refresh,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub model: Model,
    pub video_statistics: Statistics,
    pub audio_statistics: Statistics,
}

pub struct Checkpoint {
    pub config: Config,
    pub recipe: Recipe,
    /// What was chosen on the user's behalf, and what looks wrong.
    pub notes: Vec<String>,
    parts: Vec<Found>,
    loras: Vec<Lora>,
    choice: WeightOptions,
    stores: Stores,
    base: OnceCell<Rc<Store>>,
}

impl Checkpoint {
    /// The parts that a request with these conditions uses. It reads headers and configs, but no weight.
    /// A Hub file that has no config must be fetched for its header, which `Purpose::Plan` refuses to do.
    pub fn open(choice: WeightOptions, conditions: &[Condition], purpose: Purpose) -> Result<Self> {
        let dit = Component::transformer_for(conditions);
        let mut this = Self::empty(choice, purpose)?;
        let components = [dit, Component::TextEncoder, Component::VideoVae, Component::AudioVae];
        let unfetched = this.add_at_hand(&components, purpose)?;
        let hub_loras = this.find_loras()?;
        this.add_unfetched(unfetched, hub_loras, purpose)?;
        this.add_loras(dit)?;
        if !conditions.is_empty() {
            this.config.model.check_encoders().map_err(|problem| this.blame(problem))?;
        }
        Ok(this)
    }

    /// Only the two VAEs. The rest of the model is a stand-in that must not be traced.
    pub fn open_decoders(choice: WeightOptions) -> Result<Self> {
        let mut this = Self::empty(choice, Purpose::Run)?;
        let unfetched = this.add_at_hand(&[Component::VideoVae, Component::AudioVae], Purpose::Run)?;
        this.add_unfetched(unfetched, Vec::new(), Purpose::Run)?;
        Ok(this)
    }

    /// Makes later runs use the commits that `Purpose::Refresh` opened. Call it once all files are fetched and checked.
    pub fn finish_refresh(&self) -> Result {
        self.stores.finish_refresh()
    }

    fn empty(choice: WeightOptions, purpose: Purpose) -> Result<Self> {
        let [video_statistics, audio_statistics] = [Component::VideoVae, Component::AudioVae].map(Statistics::official);
        let config = Config { model: Model::official(), video_statistics, audio_statistics };
        let (recipe, notes, parts, loras, base) = Default::default();
        let stores = Stores::new(purpose == Purpose::Refresh);
        let this = Self { config, recipe, notes, parts, loras, choice, stores, base };
        this.choice.model_path.as_ref().map(|_| this.base()).transpose()?;
        Ok(this)
    }

    fn base(&self) -> Result<Rc<Store>> {
        if let Some(store) = self.base.get() {
            return Ok(store.clone());
        }
        let store =
            self.stores.open("--model-path", self.choice.model_path.as_deref().unwrap_or(Path::new(OFFICIAL_ID)))?;
        Ok(self.base.get_or_init(|| store).clone())
    }

    fn read(&mut self, place: &Place, component: Component, notes: &mut Vec<String>) -> Result {
        let is_dit = flag_of(component) == "--transformer";
        let found = Found::open(place, component, self.choice.qkv_layout.filter(|_| is_dit))?;
        let Config { model, video_statistics, audio_statistics } = &mut self.config;
        match component {
            Component::TextEncoder => (model.text_encoder, model.vision) = found.qwen()?,
            Component::Transformer | Component::TransformerRef => {
                (model.transformer, model.variant.time_curve) = found.dit()?;
                self.recipe = match place {
                    Place::Folder { store, root, .. } => Recipe::of_checkpoint(store, root)?,
                    _ => Recipe::known_for(&found.catalog.path()).unwrap_or_default(),
                };
                notes.extend(found.describe_qkv(self.choice.qkv_layout.is_some())?);
            }
            Component::VideoVae => {
                model.vae = found.video_vae()?;
                *video_statistics = found.statistics(model.vae.latent_channels, notes)?;
            }
            Component::AudioVae => {
                model.audio_vae = found.audio_vae()?;
                model.variant.is_audio_norm_folded = found.lists("decoder.conv_pre.weight")?;
                *audio_statistics = found.statistics(model.audio_vae.latent_channels, notes)?;
            }
        }
        if found.catalog.is_listed() {
            model.variant.quantised.extend(quantised::read(&found.catalog)?);
        }
        self.parts.push(found);
        Ok(())
    }

    fn add_loras(&mut self, dit: Component) -> Result {
        self.loras =
            self.choice.loras.iter().map(|(path, strength)| Lora::open(path, *strength)).collect::<Result<_>>()?;
        if let Some(recipe) = self.loras.iter().filter(|lora| lora.strength != 0.0).find_map(|lora| lora.recipe.clone())
        {
            let base = std::mem::replace(&mut self.recipe, recipe);
            self.recipe.sparsity = self.recipe.sparsity.or(base.sparsity);
        }
        self.config.model.variant.sparsity = self.sparsity(dit)?;
        if self.loras.is_empty() {
            return Ok(());
        }
        let shapes = self.config.model.dit_shapes();
        for (index, lora) in (0..).zip(&self.loras) {
            let finder = Finder {
                has_references: dit == Component::TransformerRef,
                stores: &self.stores,
                notes: &mut Vec::new(),
            };
            if finder.is_for_other_partition(&lora.catalog.path()) {
                let (name, [needed, other]) = (file_name(&lora.catalog.path()), finder.partitions());
                self.notes.push(format!("warning: by its name {name} is for {other}, and this request uses {needed}"));
            }
            self.notes.push(lora.apply(index, &mut self.config.model, &shapes)?);
        }
        Ok(())
    }

    /// `None` for a DiT without FastH3's gates.
    fn sparsity(&self, dit: Component) -> Result<Option<f64>> {
        let mut has_gates = self.part(dit).map_or(Ok(false), |found| found.lists(FIRST_GATE))?;
        for lora in &self.loras {
            has_gates |= lora.catalog.has(FIRST_GATE)?;
        }
        match (has_gates, self.choice.sparsity) {
            (false, None) => Ok(None),
            (false, Some(_)) => Err(Error::bad_input(
                "--vsa-sparsity: this DiT has no gates for sparse attention; use a FastH3 model, or leave the \
                 flag out",
            )),
            (true, given) => given.or(self.recipe.sparsity).map(Some).ok_or_else(|| {
                Error::bad_input(
                    "this DiT has FastH3's gates, but nothing says what it was trained for; give --vsa-sparsity and \
                     --timesteps",
                )
            }),
        }
    }

    fn part(&self, component: Component) -> Option<&Found> {
        self.parts.iter().find(|found| flag_of(found.component) == flag_of(component))
    }

    /// A part that was assumed cannot be at fault, so the blame then falls on one that was given.
    fn blame(&self, (component, problem): (Component, String)) -> Error {
        self.part(component)
            .or(self.parts.first())
            .map_or(Error::failed(problem.clone()), |found| found.damaged(problem))
    }

    /// ComfyUI's files have none, so the official one is then fetched.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.own_tokenizer()?.map_or_else(|| Tokenizer::official(self.config.model.text_encoder.vocab_size), Ok)
    }

    /// From `--tokenizer`, or from the checkpoint.
    pub fn own_tokenizer(&self) -> Result<Option<Tokenizer>> {
        let vocab_size = self.config.model.text_encoder.vocab_size;
        if let Some(path) = &self.choice.tokenizer {
            return Tokenizer::given(&self.stores, path, vocab_size).map(Some);
        }
        // One that lies beside a loose file may be another model's.
        let in_folder = self.part(Component::TextEncoder).filter(|found| found.has_config());
        let stores = self.base.get().into_iter().chain(in_folder.map(|found| &found.catalog.store));
        for store in stores {
            if let Some(tokenizer) = Tokenizer::within(store, vocab_size)? {
                return Ok(Some(tokenizer));
            }
        }
        Ok(None)
    }

    /// What the weights mean to sampling, beyond the set of their files. Each strength is tied to its LoRA's `stamp`.
    pub fn interpretation(&self, mut stamp: impl FnMut(&Path) -> Result<String>) -> Result<impl serde::Serialize> {
        let Model { text_encoder, transformer, variant, .. } = &self.config.model;
        let is_stacked = self.part(Component::Transformer).map(|found| found.catalog.qkv_layout == QkvLayout::Stacked);
        let loras = self.loras.iter().map(|lora| Ok((lora.strength, stamp(&lora.catalog.path())?)));
        let scales = Vec::from_iter(variant.adapters.values().flatten().map(|adapter| adapter.scale));
        Ok((text_encoder, transformer, is_stacked, loras.collect::<Result<Vec<_>>>()?, scales))
    }

    /// The size of all of a component's weights, where that can be told without fetching any.
    pub fn stored_bytes(&self, component: Component) -> Option<u64> {
        let official_bytes = match component {
            Component::TextEncoder => 66_714_780_128,
            Component::Transformer | Component::TransformerRef => 66_280_430_080,
            Component::VideoVae => 10_415_475_936,
            Component::AudioVae => 605_306_340,
        };
        self.part(component).map_or(Some(official_bytes), |found| found.catalog.stored_bytes())
    }

    /// What reading a group takes. Shards are not opened for this: their tensors are taken to have the published types.
    pub fn read_bytes(&self, group: &Group) -> u64 {
        let catalog = self.part(group.component).map(|found| &found.catalog);
        let catalog = catalog.filter(|catalog| matches!(catalog.sole_header(), Ok(Some(_))));
        let parts = group.parts.iter().map(|part| {
            let stored = catalog.and_then(|catalog| catalog.find(&part.name).ok());
            part.elements * stored.map_or(part.published.bytes(), |stored| stored.info.dtype.bitsize() as u64 / 8)
        });
        parts.sum()
    }

    /// What is not exact about the weights, for each component that has any such.
    pub fn describe_quantised(&self) -> Option<String> {
        let Variant { quantised, .. } = &self.config.model.variant;
        let owners = [("model.", "text encoder"), ("decoder.", "video decoder"), ("", "DiT")];
        let described = std::collections::BTreeSet::from_iter(quantised.iter().map(|(module, packing)| {
            let owner = owners.iter().find(|(prefix, _)| module.starts_with(prefix)).map_or("", |(_, owner)| owner);
            let format = match packing.format.dtype() {
                DType::I8 if packing.rotation > 1 => "int8 ConvRot",
                DType::I8 => "int8",
                DType::F8 => "FP8",
                _ => "NVFP4",
            };
            format!("{format} in the {owner}")
        }));
        (!described.is_empty()).then(|| Vec::from_iter(described).join(", "))
    }
}
