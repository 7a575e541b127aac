//! Previews: after each pass, a strip of frames of the clean video that the pass predicts.

mod colours;
mod fit;
mod previewer;

pub use fit::{Colours, fitting_request};
pub use previewer::{Previewer, host_bytes};
