//! Gathers a checkpoint's parts and LoRAs: first those at hand, and then, in one download, those that have no config.

use super::find::{Finder, Place};
use super::lora::Lora;
use super::{Checkpoint, Purpose, Store, WeightOptions};
use crate::error::{Error, Result};
use h3run_plan::Component;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

impl Checkpoint {
    /// Reads the parts that need no large download, so that their errors come first. Returns the others.
    pub(super) fn add_at_hand(
        &mut self,
        components: &[Component],
        purpose: Purpose,
    ) -> Result<Vec<(Component, Place)>> {
        let (mut notes, has_references) = (Vec::new(), components.contains(&Component::TransformerRef));
        let mut unfetched = Vec::new();
        for &component in components {
            let mut finder = Finder { has_references, stores: &self.stores, notes: &mut notes };
            let WeightOptions { model_path, transformer, text_encoder, vae, audio_vae, .. } = &self.choice;
            let given = match component {
                Component::TextEncoder => text_encoder,
                Component::Transformer | Component::TransformerRef => transformer,
                Component::VideoVae => vae,
                Component::AudioVae => audio_vae,
            };
            let place = match given {
                Some(path) => finder.given(path, component)?,
                None if model_path.is_none() && purpose == Purpose::Plan => continue,
                None => finder.within(&self.base()?, component)?,
            };
            match place {
                Place::Unfetched { .. } => unfetched.push((component, place)),
                _ => self.read(&place, component, &mut notes)?,
            }
        }
        self.notes = notes;
        Ok(unfetched)
    }

    /// Checks that each LoRA exists, and points those of the Hub at the cache. Returns the files to be fetched.
    pub(super) fn find_loras(&mut self) -> Result<Vec<(Rc<Store>, String)>> {
        let mut unfetched = Vec::new();
        for (path, strength) in &mut self.choice.loras {
            let Some((id, file)) = Store::split_hub_file(path) else {
                Lora::open(path, *strength)?;
                continue;
            };
            let blame = |error: Error| error.at(format!("--lora {} is not a local file", path.display()));
            let store = self.stores.open_on_hub(id).map_err(blame)?;
            if !store.offers(file).map_err(blame)? {
                return Err(blame(Error::bad_input(format!("{id} has no file {file}; check the spelling"))));
            }
            let cached = store.path(file);
            unfetched.extend((!cached.exists()).then(|| (store, file.into())));
            *path = cached;
        }
        Ok(unfetched)
    }

    /// Fetches the remaining parts together with `other_files`, reads them, and checks the whole model.
    pub(super) fn add_unfetched(
        &mut self,
        parts: Vec<(Component, Place)>,
        other_files: Vec<(Rc<Store>, String)>,
        purpose: Purpose,
    ) -> Result {
        let files = parts.iter().filter_map(|(_, place)| match place {
            Place::Unfetched { store, file } => Some((store.clone(), file.clone())),
            _ => None,
        });
        let files = Vec::from_iter(files.chain(other_files));
        if purpose == Purpose::Plan && !files.is_empty() {
            let list = String::from_iter(files.iter().map(|(_, file)| format!("\n  {file}")));
            return Err(Error::bad_input(format!(
                "the plan depends on files that are not downloaded yet; run `h3run pull` with the same flags to \
                 fetch them:{list}"
            )));
        }
        // Signals are not handled yet. Ctrl-C ends the process, and the next run resumes the partial file.
        self.stores.fetch(&files, &AtomicBool::new(false))?;
        let mut notes = std::mem::take(&mut self.notes);
        for (component, place) in &parts {
            self.read(place, *component, &mut notes)?;
        }
        self.notes = notes;
        self.config.model.check().map_err(|problem| self.blame(problem))
    }
}
