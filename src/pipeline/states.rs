//! Gives each shot the saved state that its fingerprint names, and finds how far an earlier run got.
//!
//! What goes into a fingerprint, and in which order, is part of a released format.

use super::resolve::{Pipeline, one_of_each_kind};
use super::resume::{Fingerprint, SHOTS_FOLDER, Stamps, State, WeightRecords};
use super::shot::Shot;
use super::take::Take;
use crate::error::Result;
use crate::weights::flag_of;
use h3run_plan::{Component, Numerics, Request};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

/// What stands for the weight files of one kind of shot.
#[derive(Default)]
pub struct WeightStamps {
    /// For the fingerprint. A VAE is among them only if it encodes an input, so a damaged decoder can be replaced
    /// without losing the sampling.
    pub sampled: BTreeSet<String>,
    /// For the manifest: those of all the other files.
    pub decoders: BTreeSet<String>,
    /// For the MP4's tags.
    pub records: WeightRecords,
}

impl Pipeline {
    /// Fetches and checks every weight too, since the fingerprints depend on them.
    pub(super) fn assign_states(&mut self) -> Result {
        let (stamps, mut of_kind, mut weight_stamps) = (&self.stamps, BTreeMap::new(), BTreeMap::new());
        for shot in one_of_each_kind(&self.takes) {
            let mut loras = Vec::new();
            let interpretation = self.dit(&shot.request).checkpoint.interpretation(&mut |path| {
                loras.push(path.to_owned());
                stamps.of(path)
            })?;
            weight_stamps.insert(shot.kind(), self.stamp_weights(shot, &loras, stamps)?);
            of_kind.insert(shot.kind(), interpretation);
        }
        let (mut repeats, mut states) = (BTreeMap::new(), Vec::<State>::new());
        for take in &self.takes {
            let folder = take.destinations.folder()?;
            let folder = if take.is_film { folder.join(SHOTS_FOLDER) } else { folder };
            for shot in &take.shots {
                shot.options.paths.iter().try_for_each(|path| stamps.of(path).map(drop))?;
                let (interpretation, weights) = (&of_kind[&shot.kind()], &weight_stamps[&shot.kind()].sampled);
                let start = Fingerprint::new().with((self.machine.tag(), self.lossy_tags(take, shot), interpretation));
                let previous = states.last().map(|state| &state.fingerprint[..]);
                let fingerprint = with_request(start.with(weights), shot, previous, stamps)?;
                // A shot that is asked for twice has two states.
                let repeat = repeats.entry(fingerprint.clone().finish()).and_modify(|count| *count += 1).or_insert(0);
                states.push(State::new(fingerprint.with(*repeat).finish(), &folder, &take.destinations));
            }
        }
        drop(of_kind);
        self.weight_stamps = weight_stamps;
        let shots = self.takes.iter_mut().flat_map(|take| &mut take.shots);
        shots.zip(states).for_each(|(shot, state)| shot.state = Some(state));
        Ok(())
    }

    /// A film's shots outlive its decoding, so they do not depend on the decoder.
    fn lossy_tags(&self, take: &Take, shot: &Shot) -> Vec<String> {
        let tags = self.numerics(shot).fingerprint_tags().into_iter();
        let decodes_source = shot.edit.as_ref().is_some_and(|edit| edit.programs(&shot.request).len() > 1);
        tags.filter(|tag| !take.is_film || decodes_source || !Numerics::is_decoder_tag(tag)).collect()
    }

    pub(super) fn stamp_weights(&self, shot: &Shot, loras: &[PathBuf], stamps: &Stamps) -> Result<WeightStamps> {
        let (dit, kind) = (self.dit(&shot.request), shot.kind());
        let groups = shot.groups(&dit.planner.model, dit.planner.alone().target);
        let weights = dit.locate(&groups, std::slice::from_ref(&shot.token_ids), &self.signals.stop)?;
        let files = groups
            .iter()
            .zip(&weights.groups)
            .flat_map(|(group, pieces)| pieces.iter().filter_map(|piece| Some((group.component, piece.file?))));
        let mut all = WeightStamps::default();
        for (component, file) in BTreeSet::from_iter(files) {
            let is_sampled = match component {
                Component::VideoVae => kind.encodes_footage,
                Component::AudioVae => kind.encodes_sound,
                Component::LightDecoder if !dit.planner.model.variant.has_light_decoder => continue,
                Component::LightDecoder => false,
                _ => true,
            };
            let path = &weights.files[file];
            let own_stamps = if is_sampled { &mut all.sampled } else { &mut all.decoders };
            own_stamps.insert(stamps.of(path)?);
            let flag = if loras.contains(path) { "lora" } else { flag_of(component).trim_start_matches('-') };
            all.records.entry(flag.into()).or_default().insert(stamps.record(path)?);
        }
        Ok(all)
    }

    /// Moves each shot on to the pass that an earlier run has saved.
    pub(super) fn load_states(&self, take: &mut Take) -> Result {
        for shot in &mut take.shots {
            let saved = shot.state().load(self.model(), &shot.request)?;
            shot.first_pass = saved.map_or(0, |saved| saved.about.passes_done);
        }
        Ok(())
    }
}

/// `previous` is the fingerprint of the shot before, on which a shot that continues it depends.
fn with_request(start: Fingerprint, shot: &Shot, previous: Option<&str>, stamps: &Stamps) -> Result<Fingerprint> {
    let Request { width, height, frames, schedule, .. } = &shot.request;
    let fingerprint = start
        .with((&shot.token_ids[..], width, height, frames, schedule.video_sigmas(), schedule.audio_sigmas()))
        .with(Vec::from_iter(shot.files.iter().map(|file| file.treatment())))
        .with(shot.files.iter().map(|file| stamps.of(&file.path)).collect::<Result<Vec<_>>>()?)
        .with(shot.seed);
    let fingerprint = schedule.method().tag().into_iter().fold(fingerprint, Fingerprint::with);
    let edit = shot.edit.as_ref().map(|edit| edit.stamp(previous, stamps)).transpose()?;
    Ok(edit.into_iter().fold(fingerprint, Fingerprint::with))
}
