//! What the leader does before its first step: it finds the weights, and what earlier runs have left.

use super::arena::Booking;
use super::ranks::Team;
use super::records::{manifests, standings};
use super::resolved::Resolved;
use super::states::{States, folder_of_states};
use super::tags::compare_weights;
use super::turns::{reserve_frames, reserve_states};
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::job::TakeStart;
use crate::request::Take;
use crate::request::settings::Layer;
use crate::store::files::{OutputName, Reservation};
use crate::store::places;
use crate::store::resume::{Journal, Manifest, Standing, mention_other_states};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub struct Prepared<'a> {
    pub states: States<'a>,
    /// The record of each take that has one, by the take's place in its command.
    pub manifests: BTreeMap<usize, Manifest>,
    /// The takes that have yet to be made.
    pub left: Vec<TakeStart>,
    pub team: Option<Team>,
    /// Reservations of the states and of the frames' folders, which must last as long as the job.
    pub reservations: [Reservation; 2],
}

/// Finds what is left to make, and calls `on_written` for each take that an earlier run has finished.
pub fn prepare<'a>(
    resolved: &'a Resolved,
    booking: &mut Booking,
    on_written: &mut dyn FnMut(&Take, &Path),
) -> Result<Prepared<'a>> {
    let Resolved { takes, submission, .. } = resolved;
    make_folders(resolved)?;
    let states = States::new(resolved)?;
    for state in states.all() {
        resolved.file_uses.read.check_spared_by(&OutputName::derived("the state", &state.path, true))?;
    }
    let reservations = [reserve_states(&states, booking)?, reserve_frames(takes)?];
    Journal::report_killed(&takes[0].destinations.folder()?);
    compare_weights(&states);
    note_places(resolved)?;
    // Ranks that differ are refused before --fresh removes anything.
    let mut team = Team::join(resolved)?;
    mention_other_states(takes.iter().filter(|take| !take.timeline.is_film).flat_map(|take| states.of(take)));

    let (manifests, mut left) = (manifests(&states)?, Vec::new());
    for (take, standing) in takes.iter().zip(standings(&states, &Vec::from_iter(manifests.values()))?) {
        match standing {
            Standing::Finished(path) => {
                emit(JobEvent::TakeAlreadyMade { path: &path });
                if !take.timeline.is_film {
                    states.remove(take);
                }
                on_written(take, &path);
            }
            Standing::Unfinished(destinations) => {
                // Only now is it known which frames a batch will replace. With --keep-going, the take fails alone.
                if submission.is_batch() && !submission.settings.sampling.keep_going {
                    destinations.check_frames().map_err(|error| take.blame(error))?;
                }
                left.push(states.start_of(Take { destinations, ..take.clone() })?);
            }
        }
    }
    if let Some(team) = &mut team {
        team.announce(takes, &left)?;
    }
    Ok(Prepared { states, manifests, left, team, reservations })
}

/// Notes where the files are that `--like` would not come across.
fn note_places(Resolved { takes, submission, .. }: &Resolved) -> Result {
    if submission.settings.run.preferences.no_metadata {
        return Ok(());
    }
    let mut of_run = Vec::from_iter(submission.settings.weights.paths().into_iter().map(|(_, path)| path));
    of_run.extend(submission.weights.loras.iter().map(|lora| lora.path.clone()));
    of_run.extend(submission.settings.takes.music.iter().map(|music| music.path.clone()));
    let mut all = BTreeSet::new();
    for take in takes {
        let of_shots = take.shots.iter().flat_map(|shot| shot.setup.spec.settings.paths()).map(|(_, path)| path);
        let folder = take.destinations.folder()?;
        all.extend(of_shots.chain(of_run.clone()).map(|path| (folder.clone(), path)));
    }
    for (folder, path) in all {
        places::note(&folder, &path);
    }
    Ok(())
}

/// Makes the folder of every output. Beginning a file in each also shows for certain that it can be written.
fn make_folders(Resolved { takes, submission, .. }: &Resolved) -> Result {
    let mut made = BTreeSet::new();
    for take in takes {
        let destinations = &take.destinations;
        let mut names =
            destinations.files()?.iter().map(|file| destinations.name_of(file)).collect::<Result<Vec<_>>>()?;
        names.push(OutputName::within(folder_of_states(take)?));
        names.extend(destinations.preview_name()?);
        for name in names {
            if made.insert(name.folder().to_owned()) {
                name.begin().map_err(|error| take.blame(error))?;
            }
        }
    }
    if let Some(path) = &submission.settings.run.report {
        OutputName::file("--report", path)?.begin()?;
    }
    Ok(())
}
