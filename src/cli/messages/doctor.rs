//! The words for events from the doctor's checks.

use crate::cli::terminal::say;
use crate::events::DoctorEvent;

pub fn tell(event: DoctorEvent) {
    say(match event {
        DoctorEvent::CheckingRows { rows } => format!("Checking the hot kernels over {rows} rows"),
        DoctorEvent::TimingKernels { flags, has_lora: false } => format!("Timing the kernels of {flags}"),
        DoctorEvent::TimingKernels { flags, has_lora: true } => format!("Timing the kernels of {flags} with a LoRA"),
        DoctorEvent::TimingEncoders { input } => format!("Timing the encoders on a {input}"),
    });
}
