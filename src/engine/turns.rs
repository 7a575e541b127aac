//! Keeps a run from breaking another that is at work in the same folders.

use super::arena::Booking;
use super::states::States;
use crate::error::{Error, Result};
use crate::events::{JobEvent, emit};
use crate::request::Take;
use crate::store::files::{Reservation, real_path};
use std::time::Duration;

const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Reserves this run's states, and waits while another run has any. It can then use what that run has left.
pub fn reserve_states(states: &States, booking: &mut Booking) -> Result<Reservation> {
    let paths = Vec::from_iter(states.all().map(|state| state.path.clone()));
    let mut is_waiting = false;
    loop {
        match Reservation::try_new(&paths)? {
            Ok(reservation) => return Ok(reservation),
            Err(state) if !is_waiting => emit(JobEvent::WaitingForOtherRun { state }),
            Err(_) => {}
        }
        is_waiting = true;
        // The memory is claimed again when it is allocated. Until then the other run may have it.
        booking.claim = None;
        std::thread::sleep(POLL_PERIOD);
        states.resolved.control.check()?;
    }
}

/// Refuses folders of frames that another run has. Waiting would be no use, since this run would then replace them.
pub fn reserve_frames(takes: &[Take]) -> Result<Reservation> {
    let folders = Vec::from_iter(takes.iter().filter_map(|take| take.destinations.named_frames()).map(real_path));
    Reservation::try_new(&folders)?.map_err(|folder| {
        let error = Error::bad_input("another run is saving its frames there");
        error.at(format!("--save-frames {}", folder.display())).remedy("give this one a folder of its own")
    })
}
