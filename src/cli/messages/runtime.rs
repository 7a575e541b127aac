//! The words for events from preparing a GPU, and the link to other ranks, for a program.

use crate::cli::terminal::say;
use crate::events::RuntimeEvent;

pub fn tell(event: RuntimeEvent) {
    say(match event {
        RuntimeEvent::Tuning { shapes } => format!("Tuning int8 matmuls for this GPU ({shapes} to do)"),
        RuntimeEvent::MethodDiffers { method, shape } => format!(
            "warning: for the matmul {shape}, the method {method} gives other bytes than the first one, and is not \
             used; run `h3run doctor`, and report this as a bug"
        ),
        RuntimeEvent::OtherAlgorithm { weight, rows } => format!(
            "warning: cuBLASLt refuses its usual algorithm for {rows} rows of the matmul {}x{}, so h3run takes \
             another. The video is as good, but its bytes may differ with another --num-gpus",
            weight.rows, weight.cols
        ),
        RuntimeEvent::LinkSetUpBadly { warning } => format!("warning: {warning}"),
        RuntimeEvent::WaitingForRanks { ranks, gpu, address, patience } => format!(
            "Rank {} of {}, on GPU {gpu}: waiting up to {} s for {} at {address}",
            ranks.rank,
            ranks.count,
            patience.as_secs(),
            if ranks.is_leader() { "the others" } else { "rank 0" }
        ),
        RuntimeEvent::TuningNotSaved { error } => {
            format!("note: h3run's cache folder cannot be written ({error}), so the next run tunes again")
        }
    });
}
