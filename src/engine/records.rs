//! What a command keeps on record of its takes, and what it learns from the records of earlier runs.

use super::states::States;
use crate::error::Result;
use crate::request::Take;
use crate::request::edit::Splice;
use crate::request::settings::Layer;
use crate::store::files::own_names::MANIFEST;
use crate::store::fingerprint::Fingerprint;
use crate::store::resume::{Manifest, Standing, State, TakeRecord, find_finished, older_entries};
use std::collections::{BTreeMap, HashMap};

/// The manifest that records each take, by the take's place in its command. A batch shares one, which stays. With several
/// seeds each take has a marker until the command ends. A lone take always makes a new video, and has no record.
pub fn manifests(states: &States) -> Result<BTreeMap<usize, Manifest>> {
    let (takes, is_batch, mut all) = (&states.resolved.takes, states.resolved.submission.is_batch(), BTreeMap::new());
    if !is_batch && takes.len() == 1 {
        return Ok(all);
    }
    for take in takes {
        let (folder, destinations) = (take.destinations.folder()?, take.destinations.clone());
        let (line, seed) = (take.numbers.line, take.numbers.seed);
        let record = TakeRecord { destinations, line, seed, prompt: take.prompt(), states: states.of(take).into() };
        let path = if is_batch { folder.join(MANIFEST) } else { record.marker().into() };
        all.insert(take.numbers.take, Manifest { take: record, path, folder, key: key_of(states, take)? });
    }
    Ok(all)
}

/// A hash of all that decides what is in a take's files. What goes into it is a part of the manifest's format.
fn key_of(states: &States, take: &Take) -> Result<String> {
    let mut key = Fingerprint::new().with(Vec::from_iter(states.of(take).iter().map(|state| &state.fingerprint)));
    if take.destinations.paths.video.is_some() {
        // The shots' fingerprints leave the decoders out, so that a change to those loses no sampling.
        let (shot, resolved) = (&take.shots[0], states.resolved);
        let config = &resolved.checkpoint(&shot.request).weights.config;
        let statistics = [&config.video_statistics, &config.audio_statistics];
        key = key
            .with((&states.weights[&shot.kind()].decoders, resolved.planners.numerics(shot).tags(), mp4_format(states)))
            .with(statistics.map(|own| [&own.latents_mean, &own.latents_std]));
        if let Some(music) = &take.timeline.music {
            key = key.with((states.stamps.of(&music.track.path)?, music.gain));
        }
        let framing = resolved.submission.settings.run.framing;
        if framing.is_given() {
            key = key.with(take.timeline.framed(framing)?);
        }
        // A splice is finer than the latents and the patches that the fingerprints count in.
        if let Some(splice) = take.timeline.clip_splice() {
            let mask = splice.mask.as_ref().map(|mask| states.stamps.of(&mask.path)).transpose()?;
            key = key.with((&splice.spans, splice.size, splice.frames, mask));
        }
    }
    if let Some(Splice::Latents(splice)) = &take.timeline.splice {
        key = key.with(&splice.spans);
    }
    Ok(key.finish())
}

/// The settings that change the MP4 but not its frames.
fn mp4_format(states: &States) -> (u8, bool) {
    let run = &states.resolved.submission.settings.run;
    (run.quality() as u8, !run.preferences.no_metadata)
}

/// Whether each take is finished. `--fresh` first discards all that earlier runs have done.
pub fn standings(states: &States, manifests: &[&Manifest]) -> Result<Vec<Standing>> {
    let (takes, is_fresh) = (&states.resolved.takes, states.resolved.submission.settings.takes.fresh);
    if is_fresh {
        states.all().for_each(State::remove);
    }
    if manifests.is_empty() {
        return Ok(vec![Standing::Unfinished(takes[0].destinations.clone())]);
    }
    let mut by_old_key = HashMap::new();
    for (index, manifest) in manifests.iter().enumerate() {
        older_entries::upgrade_marker(manifest)?;
        by_old_key.insert(older_entries::version_1_key(manifest, mp4_format(states))?, index);
    }
    for file in BTreeMap::from_iter(manifests.iter().map(|manifest| (&manifest.path, manifest))).into_values() {
        if is_fresh {
            file.forget(|key| by_old_key.contains_key(key) || manifests.iter().any(|own| own.key == key))?;
        }
        for entry in file.read()? {
            if let Some(&index) = by_old_key.get(&entry.key)
                && manifests[index].path == file.path
            {
                older_entries::upgrade(manifests[index], &entry, &states.weights_of(&takes[index].shots))?;
            }
        }
    }
    find_finished(manifests, &states.resolved.file_uses)
}
