//! Latents on the host and in files.

mod about;
mod file;
mod layout;
mod preamble;
mod reel;
mod sampled;
mod shape;

pub use about::{About, SavedSoundtrack, SourceShot};
pub use file::LatentFile;
pub use layout::LatentLayout;
pub use preamble::preamble;
pub use reel::Reel;
pub use sampled::Latents;
pub use shape::LatentShape;
