//! An opened checkpoint, and the questions that the rest of h3run asks of it.
//!
//! `assemble` opens one from its components and LoRAs, and `locate` maps a program's tensors to byte ranges of its files.

mod assemble;
mod component;
mod interpretation;
mod locate;
mod time_embedding;
mod with_loras;

use crate::error::Result;
use crate::events::{WeightsEvent, emit};
use crate::weights::adapters::lora::LoraFile;
use crate::weights::components::is_dit;
use crate::weights::formats::statistics::Statistics;
use crate::weights::options::{DecoderChoice, WeightOptions};
use crate::weights::recipe::Recipe;
use crate::weights::sources::store::Store;
use crate::weights::sources::store_pool::StorePool;
use crate::weights::tokenizer::Tokenizer;
use component::OpenedComponent;
use h3run_plan::{Component, Group, Model};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Debug)]
pub struct Config {
    pub model: Model,
    pub video_statistics: Statistics,
    pub audio_statistics: Statistics,
}

/// One model, whose components and LoRAs may come from different places.
pub struct Checkpoint {
    pub config: Config,
    pub recipe: Recipe,
    /// What was asked for, except that an optional decoder which could not be had has become the full one.
    options: WeightOptions,
    components: Vec<OpenedComponent>,
    loras: Vec<LoraFile>,
    /// The DiT's tensors that are in no file, because the host has computed them.
    host_tensors: BTreeMap<String, Vec<f32>>,
    stores: StorePool,
    /// The store of `--model-path`, or of the official release. It is opened only if it is given or needed.
    base: OnceCell<Rc<Store>>,
    /// Whether the request has pictures, clips or sounds, and so needs the vision tower and the VAEs' encoders.
    needs_encoders: bool,
    /// What the user should be told. It waits for [`Self::announce`], so that a trial opening stays silent.
    announcements: Vec<WeightsEvent<'static>>,
}

impl Checkpoint {
    /// Tells the user what was chosen on their behalf while the checkpoint was opened, and what looks wrong.
    pub fn announce(&self) {
        self.announcements.iter().cloned().for_each(emit);
    }

    /// The decoder that is used. It is the full one if a preset's could not be had.
    pub fn decoder(&self) -> &DecoderChoice {
        &self.options.decoder
    }

    /// The flag with which `--like` would choose that decoder. It names a file without its folder.
    pub fn decoder_flag(&self) -> String {
        let choice = match self.decoder() {
            DecoderChoice::Full => "full".into(),
            DecoderChoice::Sol => "sol".into(),
            DecoderChoice::File(path) if !self.config.model.variant.has_light_decoder => {
                path.file_name().unwrap_or_default().to_string_lossy()
            }
            DecoderChoice::Light | DecoderChoice::File(_) => "light".into(),
        };
        format!("--decoder={choice}")
    }

    /// Makes later runs use the commits that `Purpose::Refresh` opened. Call it once all files are fetched and checked.
    pub fn finish_refresh(&self) -> Result {
        self.stores.finish_refresh()
    }

    /// Whether [`Self::locate`] can check one of a component's own tensors without fetching anything large.
    ///
    /// A local folder that has no weight file at all holds only a model's description, which is enough for a plan. Once
    /// it has one, it counts as at hand, so that the files that are missing or damaged are reported.
    fn is_at_hand(&self, component: Component, name: &str) -> Result<bool> {
        let Some(OpenedComponent { catalog, .. }) = self.component(component) else { return Ok(false) };
        if catalog.store.is_hub() {
            return Ok(catalog.store.path(catalog.file_of(name)?).exists());
        }
        let mut catalogs = self.components.iter().map(|other| &other.catalog);
        Ok(catalogs.any(|other| Rc::ptr_eq(&other.store, &catalog.store) && other.has_any_file()))
    }

    /// An opened component, or `None` if it was assumed or is not needed. A checkpoint has one DiT, which either DiT's
    /// name finds.
    fn component(&self, component: Component) -> Option<&OpenedComponent> {
        let is_wanted = |own: Component| own == component || (is_dit(own) && is_dit(component));
        self.components.iter().find(|opened| is_wanted(opened.component))
    }

    /// The checkpoint's own tokenizer, or else the official one, which is fetched. ComfyUI's files come without one.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.own_tokenizer()?.map_or_else(|| Tokenizer::official(self.config.model.text_encoder.vocab_size), Ok)
    }

    /// The tokenizer that `--tokenizer` names, or else the one in the checkpoint's folder. `None` if there is neither.
    pub fn own_tokenizer(&self) -> Result<Option<Tokenizer>> {
        let vocab_size = self.config.model.text_encoder.vocab_size;
        if let Some(path) = &self.options.tokenizer {
            return Tokenizer::given(&self.stores, path, vocab_size).map(Some);
        }
        // A tokenizer that lies beside a loose weight file may be another model's, so it is not used.
        let in_folder = self.component(Component::TextEncoder).filter(|opened| opened.has_config());
        let stores = self.base.get().into_iter().chain(in_folder.map(|opened| &opened.catalog.store));
        for store in stores {
            if let Some(tokenizer) = Tokenizer::within(store, vocab_size)? {
                return Ok(Some(tokenizer));
            }
        }
        Ok(None)
    }

    /// The size of all of a component's weights, where that can be told without fetching any.
    pub fn stored_bytes(&self, component: Component) -> Option<u64> {
        let official_bytes = match component {
            Component::TextEncoder => 66_714_780_128,
            Component::Transformer | Component::TransformerRef => 66_280_430_080,
            Component::VideoVae => 10_415_475_936,
            Component::AudioVae => 605_306_340,
            Component::LightDecoder | Component::Decoder | Component::Upscaler => {
                return self.component(component)?.catalog.stored_bytes();
            }
        };
        self.component(component).map_or(Some(official_bytes), |opened| opened.catalog.stored_bytes())
    }

    /// How many bytes are read from disk for a group. Shards are not opened for this, so their tensors are assumed to
    /// have the published types.
    pub fn read_bytes(&self, group: &Group) -> u64 {
        let catalog = self.component(group.component).map(|opened| &opened.catalog);
        let catalog = catalog.filter(|catalog| matches!(catalog.sole_header(), Ok(Some(_))));
        let parts = group.parts.iter().map(|part| {
            let stored = catalog.and_then(|catalog| catalog.find(&part.name).ok());
            part.elements * stored.map_or(part.published.bytes(), |stored| stored.info.dtype.bitsize() as u64 / 8)
        });
        parts.sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weights::sources::local_files::weight_files;
    use crate::weights::{Purpose, tiny};
    use std::path::Path;

    #[test]
    fn weights_are_at_hand_once_a_folder_has_any_weight_file() {
        let is_at_hand = |folder: Option<&Path>| {
            let options = WeightOptions { model_path: folder.map(Into::into), ..WeightOptions::default() };
            let checkpoint = Checkpoint::open(options, Component::Transformer, false, Purpose::Plan).unwrap();
            checkpoint.is_at_hand(Component::Transformer, "proj_in.weight").unwrap()
        };
        assert!(!is_at_hand(None));
        let folder = tempfile::tempdir().unwrap();
        tiny::write(folder.path(), &tiny::model()).unwrap();
        for file in weight_files(&folder.path().join("transformer"), 0) {
            std::fs::remove_file(file).unwrap();
        }
        assert!(is_at_hand(Some(folder.path())));
        for file in weight_files(folder.path(), 1) {
            std::fs::remove_file(file).unwrap();
        }
        assert!(!is_at_hand(Some(folder.path())));
    }
}
