//! What the lower layers have to tell the user while they work. Only `cli` puts it into words and prints it.
//!
//! Whoever starts some work gives it an [`EventSink`]. The sink is attached to the thread that does the work, so that
//! no function has to pass it along. A new thread that emits events attaches the sink of the thread that started it.

mod doctor;
mod job;
mod media;
mod runtime;
mod weights;

pub use doctor::DoctorEvent;
pub use job::{JobEvent, LastSeen, StageProgress};
pub use media::{CutReason, MediaEvent};
pub use runtime::RuntimeEvent;
pub use weights::{PickReason, QkvReason, RecipeClue, ScaleDoubt, WeightsEvent};

use std::cell::RefCell;
use std::sync::Arc;

pub enum Event<'a> {
    Runtime(RuntimeEvent<'a>),
    Weights(WeightsEvent<'a>),
    Media(MediaEvent<'a>),
    Job(JobEvent<'a>),
    Doctor(DoctorEvent<'a>),
}

/// Receives events. The default one drops them.
#[derive(Clone, Default)]
pub struct EventSink(Option<Arc<Receiver>>);

type Receiver = dyn Fn(Event) + Send + Sync;

/// Holds the sink that a thread had before, and puts it back when it is dropped.
#[must_use]
pub struct Attachment(EventSink);

thread_local! {
    static ATTACHED: RefCell<EventSink> = RefCell::default();
}

impl EventSink {
    pub fn new(receive: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(receive)))
    }

    pub fn of_this_thread() -> Self {
        ATTACHED.with_borrow(Self::clone)
    }

    /// Makes this sink receive what this thread emits, until the result is dropped.
    pub fn attach(&self) -> Attachment {
        Attachment(ATTACHED.replace(self.clone()))
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        ATTACHED.set(std::mem::take(&mut self.0));
    }
}

/// The sink may wait for a terminal, so neither the hot path nor a safety check may call this.
pub fn emit<'a>(event: impl Into<Event<'a>>) {
    if let EventSink(Some(receive)) = EventSink::of_this_thread() {
        receive(event.into());
    }
}

macro_rules! into_event {
    ($($variant:ident($kind:ident)),*) => {$(
        impl<'a> From<$kind<'a>> for Event<'a> {
            fn from(event: $kind<'a>) -> Self {
                Self::$variant(event)
            }
        }
    )*};
}

into_event!(Runtime(RuntimeEvent), Weights(WeightsEvent), Media(MediaEvent), Job(JobEvent), Doctor(DoctorEvent));
