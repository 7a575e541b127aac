//! Shots that start from latents they are given: from a source, from the end of what they continue, or from a
//! soundtrack.
//!
//! All of these are one mechanism. Each row starts as a mixture of its given value and noise, at the first sigma. A row
//! outside the region is shown to the DiT as clean in every pass, and ends as it was given.

mod givens;
mod recording;
mod region;
mod shot_edit;
mod soundtrack;
mod splice;

pub use givens::{Givens, OVERLAP_LATENTS, Past, SourceStart};
pub use recording::{Recording, is_safetensors};
pub use shot_edit::{Edit, Given, Rescaled, redo_past_the_end};
pub use soundtrack::SoundtrackPart;
pub use splice::{ClipSplice, LatentSplice, Span, Splice};
