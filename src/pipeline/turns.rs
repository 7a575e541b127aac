//! Keeps a run from breaking another that is at work in the same folders.

use super::output::{FileKind, Reservation, real_path};
use super::planning::Planned;
use super::resolve::Pipeline;
use super::take::Take;
use crate::error::{Error, Result};
use crate::events::{PipelineEvent, emit};
use std::time::Duration;

const POLL_PERIOD: Duration = Duration::from_millis(100);

impl Pipeline {
    /// Waits until no other run has any of this one's states. What that run leaves is then there to be used.
    pub(super) fn reserve_states(&self, planned: &mut Planned) -> Result<Reservation> {
        let paths = Vec::from_iter(self.takes.iter().flat_map(Take::states).map(|state| state.path.clone()));
        let mut is_waiting = false;
        loop {
            match Reservation::try_new(&paths)? {
                Ok(reservation) => return Ok(reservation),
                Err(state) if !is_waiting => emit(PipelineEvent::WaitingForOtherRun { state }),
                Err(_) => {}
            }
            is_waiting = true;
            // The memory is claimed again when it is allocated. Until then the other run may have it.
            planned.claim = None;
            std::thread::sleep(POLL_PERIOD);
            self.signals.check()?;
        }
    }

    /// Waiting would be no use here, since this run would then replace the other's frames.
    pub(super) fn reserve_frames(&self) -> Result<Reservation> {
        let mut folders = Vec::new();
        for take in &self.takes {
            let named = take.files()?.into_iter().filter(|file| file.kind == FileKind::Frames && !file.is_numbered);
            folders.extend(named.map(|file| real_path(&file.path)));
        }
        Reservation::try_new(&folders)?.map_err(|folder| {
            let error = Error::bad_input("another run is saving its frames there");
            error.at(format!("--save-frames {}", folder.display())).remedy("give this one a folder of its own")
        })
    }
}
