//! The words for events from reading pictures, clips and sounds.

use crate::cli::terminal::say;
use crate::events::MediaEvent;

pub fn tell(event: MediaEvent) {
    say(match event {
        MediaEvent::Stretched { path, size: [width, height], canvas: [canvas_width, canvas_height], share } => format!(
            "warning: {} is {width}x{height}, and is stretched by {:.0} % to {canvas_width}x{canvas_height}; \
             --fit crop keeps its shape",
            path.display(),
            100.0 * share
        ),
        MediaEvent::Transparent { path } => format!(
            "warning: {} has transparent pixels, which show whatever colour is stored under them; \
             flatten it onto a background to choose",
            path.display()
        ),
    });
}
