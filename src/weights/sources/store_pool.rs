//! Opens each Hub repository once, so that all of a run's files come from one commit of it and are fetched together.

use super::store::{Store, neither_local_nor_on_hub};
use crate::error::Result;
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

/// The stores that one checkpoint has opened on the Hub.
#[derive(Default)]
pub struct StorePool {
    refresh: bool,
    on_hub: RefCell<Vec<Rc<Store>>>,
}

impl StorePool {
    /// With `refresh`, each repository is opened at its newest commit and not at the cached one.
    pub fn new(refresh: bool) -> Self {
        Self { refresh, ..Self::default() }
    }

    /// Opens the folder or Hub id that was given to `flag`. Errors name that flag.
    pub fn open(&self, flag: &str, path: &Path) -> Result<Rc<Store>> {
        match Store::hub_id(path) {
            Some(id) => self.open_on_hub(id).map_err(|error| neither_local_nor_on_hub(flag, id, error)),
            None => Store::open(flag, path).map(Rc::new),
        }
    }

    pub fn open_on_hub(&self, id: &str) -> Result<Rc<Store>> {
        let mut stores = self.on_hub.borrow_mut();
        if let Some(store) = stores.iter().find(|store| store.repo().is_some_and(|repo| repo.is_named(id))) {
            return Ok(store.clone());
        }
        let store = Rc::new(Store::on_hub(id, self.refresh)?);
        stores.push(store.clone());
        Ok(store)
    }

    /// Fetches each repository's files together, so that their total size is reported and the disk space is checked
    /// before any download starts. Local files among `files` are ignored.
    pub fn fetch(&self, files: &[(Rc<Store>, String)], stop: &AtomicBool) -> Result {
        for store in self.on_hub.borrow().iter() {
            let own = files.iter().filter(|(owner, _)| Rc::ptr_eq(owner, store)).map(|(_, file)| file.clone());
            store.fetch(&Vec::from_iter(own), stop)?;
        }
        Ok(())
    }

    pub fn finish_refresh(&self) -> Result {
        for repo in self.on_hub.borrow().iter().filter_map(|store| store.repo()) {
            repo.finish_refresh()?;
        }
        Ok(())
    }
}
