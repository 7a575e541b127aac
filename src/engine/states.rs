//! Gives each shot the saved state that its fingerprint names.
//!
//! What goes into a fingerprint, and in which order, is part of a released format.

use super::resolved::Resolved;
use crate::error::{Error, Result};
use crate::job::TakeStart;
use crate::request::{Shot, ShotKind, Take, one_shot_of_each_kind, shot_record};
use crate::store::files::own_names::SHOTS_FOLDER;
use crate::store::fingerprint::{Fingerprint, Stamps, WeightRecords};
use crate::store::resume::State;
use crate::weights::flag_of;
use h3run_plan::{Component, Numerics, Request};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The states of a command's shots, and the stamps of the files that their fingerprints were made from.
pub struct States<'a> {
    pub resolved: &'a Resolved,
    pub stamps: Stamps,
    pub weights: BTreeMap<ShotKind, WeightStamps>,
    /// The states of each take's shots, by the take's number in its command.
    states: BTreeMap<usize, Vec<State>>,
}

/// What stands for the weight files of one kind of shot.
pub struct WeightStamps {
    /// How the files are read: their configs, and the LoRAs with their strengths.
    pub interpretation: Box<RawValue>,
    /// The stamps that go into the fingerprint. A VAE is among them only if it encodes an input, so a damaged decoder
    /// can be replaced without losing the sampling.
    sampled: BTreeSet<String>,
    /// The stamps of all the other files, which go into the manifest's key.
    pub decoders: BTreeSet<String>,
    by_component: BTreeMap<Component, BTreeSet<String>>,
    /// The files as the MP4's tags list them.
    pub records: WeightRecords,
}

impl<'a> States<'a> {
    /// Names every shot's state. This fetches and checks every weight, since the fingerprints depend on them.
    pub fn new(resolved: &'a Resolved) -> Result<Self> {
        let (stamps, mut weights) = (Stamps::default(), BTreeMap::new());
        for shot in one_shot_of_each_kind(&resolved.takes) {
            weights.insert(shot.kind(), WeightStamps::new(resolved, shot, &stamps)?);
        }
        let (mut repeats, mut states) = (BTreeMap::new(), BTreeMap::new());
        for take in &resolved.takes {
            let (folder, mut own) = (folder_of_states(take)?, Vec::<State>::new());
            for shot in &take.shots {
                for (_, path) in shot_record(&shot.setup.spec.settings).1 {
                    stamps.of(&path)?;
                }
                let WeightStamps { interpretation, sampled, .. } = &weights[&shot.kind()];
                let start =
                    Fingerprint::new().with((resolved.machine.tag(), lossy_tags(resolved, take, shot), interpretation));
                let previous = own.last().map(|state| &state.fingerprint[..]);
                let mut fingerprint = with_request(start.with(sampled), shot, previous, &stamps)?;
                if shot.kind().enlarges {
                    let statistics = &resolved.checkpoint(&shot.request).weights.config.video_statistics;
                    fingerprint = fingerprint.with((&statistics.latents_mean, &statistics.latents_std));
                }
                // A shot that is asked for twice has two states.
                let repeat = repeats.entry(fingerprint.clone().finish()).and_modify(|count| *count += 1).or_insert(0);
                own.push(State::new(fingerprint.with(*repeat).finish(), &folder, &take.destinations.paths));
            }
            states.insert(take.numbers.take, own);
        }
        Ok(Self { resolved, stamps, weights, states })
    }

    /// The states of a take, one for each shot.
    pub fn of(&self, take: &Take) -> &[State] {
        &self.states[&take.numbers.take]
    }

    pub fn all(&self) -> impl Iterator<Item = &State> {
        self.states.values().flatten()
    }

    /// Finds how far an earlier run got with each of the take's shots.
    pub fn start_of(&self, take: Take) -> Result<TakeStart> {
        let mut first_passes = Vec::new();
        for (shot, state) in take.shots.iter().zip(self.of(&take)) {
            first_passes
                .push(state.load(self.resolved.model(), &shot.request)?.map_or(0, |saved| saved.about.passes_done));
        }
        Ok(TakeStart { take, first_passes })
    }

    /// Removes the files of a finished take's states. One that stays does no harm.
    pub fn remove(&self, take: &Take) {
        for state in self.of(take) {
            _ = std::fs::remove_file(&state.path);
        }
    }

    /// The weight files that these shots use.
    pub fn weights_of<'s>(&self, shots: impl IntoIterator<Item = &'s Shot>) -> WeightRecords {
        let (kinds, mut all) = (BTreeSet::from_iter(shots.into_iter().map(Shot::kind)), WeightRecords::new());
        for (flag, files) in kinds.iter().flat_map(|kind| &self.weights[kind].records) {
            all.entry(flag.clone()).or_default().extend(files.iter().cloned());
        }
        all
    }

    /// Fails if any of a shot's inputs has changed since its fingerprint was made.
    pub fn check_inputs_unchanged(&self, shot: &Shot) -> Result {
        shot_record(&shot.setup.spec.settings).1.iter().try_for_each(|(_, path)| self.stamps.check_unchanged(path))
    }
}

impl WeightStamps {
    pub fn new(resolved: &Resolved, shot: &Shot, stamps: &Stamps) -> Result<Self> {
        let (checkpoint, planner) = (resolved.checkpoint(&shot.request), resolved.planners.of(&shot.request).alone());
        let (kind, mut loras) = (shot.kind(), Vec::<PathBuf>::new());
        let interpretation = checkpoint.weights.interpretation(&mut |path: &Path| {
            loras.push(path.into());
            stamps.of(path)
        })?;
        let interpretation = to_raw_value(&interpretation).map_err(Error::failed)?;
        let groups = shot.groups(&planner.model, planner.target);
        let weights = checkpoint.locate(&groups, std::slice::from_ref(&shot.token_ids), &resolved.control.stop)?;
        let mut files = BTreeSet::new();
        for (group, pieces) in groups.iter().zip(&weights.groups) {
            files.extend(pieces.iter().filter_map(|piece| Some((group.component, piece.file?))));
        }
        let (mut sampled, mut decoders, mut records) = (BTreeSet::new(), BTreeSet::new(), WeightRecords::new());
        let mut by_component = BTreeMap::<_, BTreeSet<_>>::new();
        for (component, file) in files {
            let is_sampled = match component {
                Component::VideoVae => kind.encodes_footage,
                Component::AudioVae => kind.encodes_sound,
                Component::LightDecoder if !planner.model.variant.has_light_decoder => continue,
                Component::LightDecoder | Component::Decoder => false,
                _ => true,
            };
            let path = &weights.files[file];
            let own_stamps = if is_sampled { &mut sampled } else { &mut decoders };
            own_stamps.insert(stamps.of(path)?);
            by_component.entry(component).or_default().insert(stamps.of(path)?);
            let flag = if loras.contains(path) { "lora" } else { flag_of(component).trim_start_matches('-') };
            records.entry(flag.into()).or_default().insert(stamps.record(path)?);
        }
        Ok(Self { interpretation, sampled, decoders, by_component, records })
    }

    /// The stamps of one component's files. A DiT's include those of its LoRAs.
    pub fn of(&self, component: Component) -> Option<&BTreeSet<String>> {
        self.by_component.get(&component)
    }
}

/// The folder of a take's states: that of its output, or for a film a subfolder there.
pub fn folder_of_states(take: &Take) -> Result<PathBuf> {
    let folder = take.destinations.folder()?;
    Ok(if take.timeline.is_film { folder.join(SHOTS_FOLDER) } else { folder })
}

/// The arithmetic in a fingerprint. A film's shots outlive its decoding, so theirs leaves the decoder out.
fn lossy_tags(resolved: &Resolved, take: &Take, shot: &Shot) -> Vec<String> {
    let mut tags = resolved.planners.numerics(shot).fingerprint_tags();
    if take.timeline.is_film && !shot.decodes_givens() {
        tags.retain(|tag| !Numerics::is_decoder_tag(tag));
    }
    tags
}

/// Adds a shot's own request. `previous` is the fingerprint of the shot before, which it may continue.
fn with_request(start: Fingerprint, shot: &Shot, previous: Option<&str>, stamps: &Stamps) -> Result<Fingerprint> {
    let (Request { width, height, frames, schedule, .. }, files) = (&shot.request, &shot.setup.files);
    let mut fingerprint = start
        .with((&shot.token_ids[..], width, height, frames, schedule.video_sigmas(), schedule.audio_sigmas()))
        .with(Vec::from_iter(files.iter().map(|file| file.treatment())))
        .with(files.iter().map(|file| stamps.of(&file.path)).collect::<Result<Vec<_>>>()?)
        .with(shot.seed);
    if let Some(tag) = schedule.method().tag() {
        fingerprint = fingerprint.with(tag);
    }
    if let Some(edit) = &shot.setup.edit {
        fingerprint = fingerprint.with(edit.stamp(previous, stamps)?);
    }
    Ok(fingerprint)
}
