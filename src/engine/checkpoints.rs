//! A checkpoint that the engine keeps open.

use crate::error::Result;
use crate::runtime::reader::{FileIdentity, WeightPieces};
use crate::weights::Checkpoint;
use h3run_plan::{Group, Model};
use std::cell::RefCell;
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
}

struct Located {
    groups: Vec<Group>,
    prompts: Vec<Rc<[u32]>>,
    pieces: Rc<WeightPieces>,
}

impl OpenCheckpoint {
    pub fn new(weights: Checkpoint) -> Rc<Self> {
        Rc::new(Self { weights, latest: RefCell::default(), files: RefCell::default() })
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
        // A failure leaves this empty, so that `is_current` keeps the next job from using stale headers.
        *latest = None;
        let token_ids = Vec::from_iter(prompts.iter().map(|prompt| &prompt[..]));
        let pieces = Rc::new(self.weights.locate(groups, &token_ids, stop)?);
        self.files.borrow_mut().extend(pieces.files.iter().cloned().zip(pieces.identities.iter().cloned()));
        *latest = Some(Located { groups: groups.into(), prompts: prompts.into(), pieces: pieces.clone() });
        Ok(pieces)
    }

    /// Whether another job can use it: its weights were found, and none of their files has changed since.
    pub fn is_current(&self) -> bool {
        self.latest.borrow().is_some() && self.files.borrow().values().all(|identity| identity.check().is_ok())
    }
}
