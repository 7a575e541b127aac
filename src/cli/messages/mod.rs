//! Puts the lower layers' events into words.

mod doctor;
mod job;
mod media;
mod progress;
mod runtime;
mod weights;

pub use job::{describe, set_is_fresh};

use crate::events::Event;

pub fn tell(event: Event) {
    match event {
        Event::Runtime(event) => runtime::tell(event),
        Event::Weights(event) => weights::tell(event),
        Event::Media(event) => media::tell(event),
        Event::Job(event) => job::tell(event),
        Event::Doctor(event) => doctor::tell(event),
    }
}
