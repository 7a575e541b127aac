//! Says where each shot lies in a finished film, and which of the kept files holds it.

use super::states::{States, folder_of_states};
use crate::error::Result;
use crate::events::{JobEvent, emit};
use crate::request::Take;
use crate::store::files::{OutputName, last_name};
use h3run_plan::FRAMES_PER_SECOND;
use serde_json::json;
use std::io::Write;
use std::path::Path;

const FORMAT_VERSION: u32 = 1;

/// Reports the shots' times, and writes the index beside their states. It is named after the `film`'s own file.
pub fn announce_and_write(states: &States, take: &Take, film: &Path) -> Result {
    let mut shots = Vec::new();
    for (index, (shot, state)) in take.shots.iter().zip(states.of(take)).enumerate() {
        let (spec, frames) = (&shot.setup.spec, take.timeline.new_frames_of(index));
        let (number, frames) = (index + 1, [frames.start, frames.end]);
        emit(JobEvent::ShotPlaced { number, place: spec.place.as_deref(), frames });
        let [start, end] = frames.map(|frame| f64::from(frame) / f64::from(FRAMES_PER_SECOND));
        shots.push(json!({
            "number": number, "place": spec.place, "file": last_name(&state.path), "seed": shot.seed,
            "prompt": spec.prompt, "start_seconds": start, "end_seconds": end,
        }));
    }
    let index = json!({ "version": FORMAT_VERSION, "film": last_name(film), "shots": shots });
    let path = folder_of_states(take)?.join(last_name(&film.with_extension("json")));
    let name = OutputName::derived("the index of shots", &path, true);
    states.resolved.file_uses.read.check_spared_by(&name)?;
    let file = name.begin()?;
    file.attempt(|mut file| writeln!(file, "{index:#}"))?;
    file.commit().map(drop)
}
