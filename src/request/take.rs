//! A take: one video to be made. It has one shot, or those of a film, and may begin with a recording.

use super::shot::Shot;
use super::timeline::Timeline;
use crate::error::Error;
use crate::store::destinations::{Destinations, Numbers};
use std::collections::BTreeSet;
use std::rc::Rc;

#[derive(Clone)]
pub struct Take {
    /// The line of a batch file, for messages.
    pub place: Option<String>,
    /// Its line, its place among the command's takes, and its seed.
    pub numbers: Numbers,
    pub is_seed_random: bool,
    pub timeline: Rc<Timeline>,
    /// A shot for each of the timeline's setups.
    pub shots: Vec<Shot>,
    pub destinations: Destinations,
}

impl Take {
    /// The prompts of all a film's shots. The windows of an edit share one, unless they have a film's.
    pub fn prompt(&self) -> String {
        if self.timeline.has_prompts_of_source() {
            return Vec::from_iter(self.timeline.source_shots.iter().map(|shot| shot.prompt.as_str())).join("\n\n");
        }
        let shots = if self.timeline.is_film { &self.shots[..] } else { &self.shots[..self.shots.len().min(1)] };
        Vec::from_iter(shots.iter().filter_map(|shot| shot.setup.spec.prompt.as_deref())).join("\n\n")
    }

    /// Names this take's line in an error.
    pub fn blame(&self, error: Error) -> Error {
        error.on_line(&self.place)
    }
}

/// A few shots that together use every weight that any shot does.
pub fn one_shot_of_each_kind(takes: &[Take]) -> impl Iterator<Item = &Shot> {
    let mut kinds = BTreeSet::new();
    takes.iter().flat_map(|take| &take.shots).filter(move |shot| kinds.insert(shot.kind()))
}
