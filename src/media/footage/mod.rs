//! Reads the user's pictures, clips and sounds. Sizes are `[width, height]`.

mod checks;
mod clip;
mod ffmpeg;
mod picture;
mod resize;
mod sound;
#[cfg(test)]
mod tests;
mod timing;

pub use clip::Clip;
pub use picture::Picture;
pub use resize::Filter;
pub use sound::read_sound;
