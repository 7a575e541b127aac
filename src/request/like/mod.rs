//! `--like VIDEO.mp4`: the settings that made a video, from its tags.
//!
//! The tags may come from anyone. They can give only settings that describe a video, and only the last name of a file.

mod finder;
mod first_release;
mod read;
mod shape;
mod tags;

pub use read::Like;
