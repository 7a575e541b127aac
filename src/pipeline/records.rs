//! What a command keeps on record of its takes, and what it learns from the records of earlier runs.

use super::resolve::Pipeline;
use super::resume::{Fingerprint, Manifest, Standing, State, find_finished};
use super::take::Take;
use crate::error::Result;
use std::collections::{BTreeMap, HashMap};

impl Pipeline {
    /// A command with one take and no batch file always makes a new video, and so keeps no record.
    pub(super) fn manifest<'a>(&self, take: &'a Take, count: usize) -> Result<Option<Manifest<'a>>> {
        let is_batch = self.options.is_batch;
        (is_batch || count > 1).then(|| Manifest::of(take, is_batch, self.key_of(take))).transpose()
    }

    /// What goes into it is a part of the manifest's format.
    fn key_of(&self, take: &Take) -> String {
        let mut key = Fingerprint::new().with(Vec::from_iter(take.states().map(|state| &state.fingerprint)));
        if take.destinations.video.is_some() {
            // The shots' fingerprints leave the decoders out, so that a change to those loses no sampling.
            let shot = &take.shots[0];
            let config = &self.dit(&shot.request).checkpoint.config;
            let statistics = [&config.video_statistics, &config.audio_statistics];
            key = key
                .with((&self.weight_stamps[&shot.kind()].decoders, self.numerics(shot).tags(), self.format()))
                .with(statistics.map(|own| [&own.latents_mean, &own.latents_std]));
        }
        key.finish()
    }

    /// The options that change the MP4 but not its frames.
    fn format(&self) -> (u8, bool) {
        (self.options.quality as u8, self.options.has_metadata)
    }

    /// Of each take. `--fresh` first discards all that earlier runs have done.
    pub(super) fn standings(&self, takes: &[Take]) -> Result<Vec<Standing>> {
        if self.options.is_fresh {
            takes.iter().flat_map(Take::states).for_each(State::remove);
        }
        let mut manifests = Vec::new();
        for take in takes {
            let Some(manifest) = self.manifest(take, takes.len())? else {
                return Ok(vec![Standing::Unfinished(take.destinations.clone())]);
            };
            manifest.upgrade_marker()?;
            manifests.push(manifest);
        }
        let mut by_old_key = HashMap::new();
        for manifest in &manifests {
            by_old_key.insert(manifest.version_1_key(self.format())?, manifest);
        }
        for file in BTreeMap::from_iter(manifests.iter().map(|manifest| (&manifest.path, manifest))).into_values() {
            if self.options.is_fresh {
                file.forget(|key| by_old_key.contains_key(key) || manifests.iter().any(|own| own.key == key))?;
            }
            for entry in file.read()? {
                if let Some(manifest) = by_old_key.get(&entry.key).filter(|manifest| manifest.path == file.path) {
                    manifest.upgrade(&entry, &self.weights_of(manifest.take.shots.iter()))?;
                }
            }
        }
        find_finished(&manifests, &self.file_uses)
    }
}
