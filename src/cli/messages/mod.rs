//! Puts the lower layers' events into words.

mod doctor;
mod media;
mod pipeline;
mod progress;
mod runtime;
mod weights;

pub use pipeline::{describe, set_is_fresh};

use crate::events::Event;

pub fn tell(event: Event) {
    match event {
        Event::Runtime(event) => runtime::tell(event),
        Event::Weights(event) => weights::tell(event),
        Event::Media(event) => media::tell(event),
        Event::Pipeline(event) => pipeline::tell(event),
        Event::Doctor(event) => doctor::tell(event),
    }
}
