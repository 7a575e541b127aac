//! Puts the lower layers' events into words.

mod media;
mod weights;

use crate::events::Event;

pub fn tell(event: Event) {
    match event {
        Event::Weights(event) => weights::tell(event),
        Event::Media(event) => media::tell(event),
    }
}
