//! `--like FILE`: the settings that made a video or latents, from h3run's tags or from a graph of ComfyUI's.
//!
//! The file may come from anyone. It can give only settings that describe a video, and names files but no folders.

mod comfy;
mod film;
mod finder;
mod first_release;
mod read;
mod recorded;
mod shape;
mod source;
mod tags;

pub use film::{FilmShot, shots_before, shots_of};
pub use read::Like;
pub use recorded::Recorded;
pub use source::seed_for_redoing;
