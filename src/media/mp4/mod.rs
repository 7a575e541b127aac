//! MP4 files with H.264 picture and AAC sound, written without any outside program.

mod aac;
mod boxes;
mod chapters;
mod colour;
mod format;
mod groups;
mod h264;
mod level;
mod mux;
mod scratch;
mod tags;
#[cfg(test)]
mod tests;
mod times;
mod writer;

pub use chapters::Chapter;
pub use format::{Mp4Format, Quality};
pub use groups::encoding_seconds;
pub use tags::Tags;
pub use times::FrameTimes;
pub use writer::Mp4Writer;
