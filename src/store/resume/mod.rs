//! What a take leaves beside its output, so that the same command can go on from where it stopped.

mod copies;
mod finished;
mod journal;
mod manifest;
pub mod older_entries;
mod state;

pub use finished::{Standing, find_finished};
pub use journal::Journal;
pub use manifest::{Manifest, TakeRecord};
pub use state::{State, mention_other_states};
