//! `h3run prompt`, and the warnings of any command that has a prompt.

use super::gather::submission;
use super::terminal::{print, say};
use crate::error::Result;
use crate::prompt_help::{skeleton, slips};
use crate::request::settings::Settings;
use crate::request::{Defaults, Problems, Timeline, measure_lines};
use crate::store::files::last_name;
use std::rc::Rc;

/// Prints a skeleton for each shot. It needs the input files, and no weights.
pub fn prompt(typed: Settings) -> Result {
    let (submission, _stdin_copy) = submission(typed)?;
    let mut problems = Problems::new(&submission);
    let lines = measure_lines(&submission, Defaults::USUAL, &mut problems)?;
    problems.settle()?;
    for (index, setup) in lines.values().flat_map(|line| &line.timeline.setups).enumerate() {
        let names = Vec::from_iter(setup.files.iter().map(|file| last_name(&file.path)));
        let continues = setup.edit.as_ref().is_some_and(|edit| edit.givens.past.is_some());
        let text = skeleton(&setup.size, &names, continues, setup.spec.prompt.as_deref());
        if let Some(place) = &setup.spec.place {
            say(format_args!("For {place}:"));
        }
        print(format_args!("{}{text}", if index > 0 { "\n" } else { "" }))?;
    }
    warn_of_slips(lines.values().map(|line| &line.timeline));
    Ok(())
}

pub fn warn_of_slips<'a>(timelines: impl Iterator<Item = &'a Rc<Timeline>>) {
    let mut timelines = Vec::from_iter(timelines);
    // The seeds of a line share one timeline.
    timelines.dedup_by(|one, other| Rc::ptr_eq(one, other));
    for setup in timelines.iter().flat_map(|timeline| &timeline.setups) {
        let Some(prompt) = &setup.spec.prompt else { continue };
        let place = setup.spec.place.as_ref().map(|place| format!("{place}: ")).unwrap_or_default();
        for slip in slips(prompt, &setup.size) {
            say(format_args!("warning: {place}{slip}"));
        }
    }
}
