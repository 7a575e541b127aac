//! The words for events from finding, fetching and opening weights.

use crate::cli::say;
use crate::events::WeightsEvent;
use crate::weights::hub::LOGIN_REMEDY;
use indicatif::{DecimalBytes, HumanDuration};

pub fn tell(event: WeightsEvent) {
    say(match event {
        WeightsEvent::Fetching { bytes, folder, model_page } => format!(
            "Fetching {} to {}\nUse of the model is subject to its licence: see {model_page}",
            DecimalBytes(bytes),
            folder.display()
        ),
        WeightsEvent::Fetched { done_bytes, total_bytes, time_left } => {
            let (done, total) = (DecimalBytes(done_bytes), DecimalBytes(total_bytes));
            format!("Fetched {done} of {total}, {} left", HumanDuration(time_left))
        }
        WeightsEvent::WaitingForLock { path } => format!("Waiting for another download to release {}", path.display()),
        WeightsEvent::RateLimited { answer, pause } => format!("{answer}; waiting {} s, as it asks", pause.as_secs()),
        WeightsEvent::TokenRejected { answer } => {
            format!("warning: {answer}, so the token may have expired, and h3run tries without it; {LOGIN_REMEDY}")
        }
        WeightsEvent::Refreshed { id, old_commit, new_commit } if old_commit == new_commit => {
            format!("{id} is already at its newest commit, {new_commit}")
        }
        WeightsEvent::Refreshed { id, old_commit, new_commit } => {
            format!("{id} moved from commit {old_commit} to {new_commit}")
        }
    })
}
