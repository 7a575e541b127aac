//! A checkpoint that the engine keeps open.

use crate::error::Result;
use crate::runtime::reader::{FileIdentity, WeightPieces};
use crate::weights::Checkpoint;
use h3run_plan::{Group, Model};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;

pub struct OpenCheckpoint {
    pub weights: Checkpoint,
    /// The latest answer of [`Self::locate`], since the next question is often the same.
    latest: RefCell<Option<Located>>,
    /// Every file that has been located, as it was when its header was read.
    files: RefCell<BTreeMap<PathBuf, FileIdentity>>,
    /// Whether the latest search for weights has succeeded. If not, the next job must not use its stale headers.
    is_sound: Cell<bool>,
}

struct Located {
    groups: Vec<Group>,
    prompts: Vec<Rc<[u32]>>,
    pieces: Rc<WeightPieces>,
}

impl OpenCheckpoint {
    pub fn new(weights: Checkpoint) -> Rc<Self> {
        Rc::new(Self { weights, latest: RefCell::default(), files: RefCell::default(), is_sound: false.into() })
    }

    pub fn model(&self) -> &Model {
        &self.weights.config.model
    }

    /// Fetches and checks the weights of `groups`.
    pub fn locate(&self, groups: &[Group], prompts: &[Rc<[u32]>], stop: &AtomicBool) -> Result<Rc<WeightPieces>> {
        let mut latest = self.latest.borrow_mut();
        if let Some(latest) = latest.as_ref().filter(|latest| latest.groups == groups && latest.prompts == prompts) {
            return Ok(latest.pieces.clone());
        }
        *latest = None;
        let token_ids = Vec::from_iter(prompts.iter().map(|prompt| &prompt[..]));
        let pieces = Rc::new(self.noting_files(self.weights.locate(groups, &token_ids, stop))?);
        *latest = Some(Located { groups: groups.into(), prompts: prompts.into(), pieces: pieces.clone() });
        Ok(pieces)
    }

    /// Checks those weights of `groups` that need no download.
    pub fn check_at_hand(&self, groups: &[Group], prompt: &[u32]) -> Result {
        self.noting_files(self.weights.check_at_hand(groups, &[prompt])).map(drop)
    }

    fn noting_files(&self, found: Result<WeightPieces>) -> Result<WeightPieces> {
        self.is_sound.set(found.is_ok());
        let pieces = found?;
        self.files.borrow_mut().extend(pieces.files.iter().cloned().zip(pieces.identities.iter().cloned()));
        Ok(pieces)
    }

    /// Whether another job can use it: its weights were found, and none of their files has changed since.
    pub fn is_current(&self) -> bool {
        self.is_sound.get() && self.files.borrow().values().all(|identity| identity.check().is_ok())
    }
}
