//! Reads the user's pictures, clips and sounds as a viewer or a player shows them. Sizes are `[width, height]`.

mod animation;
mod canvas;
mod checks;
mod clip;
mod colour;
mod ffmpeg;
mod heif;
mod jpeg;
mod kind;
mod mask;
mod picture;
mod playlist;
mod png;
mod raw_video;
mod resample;
mod resize;
mod samples;
mod sound;
mod still;
mod streams;
#[cfg(test)]
mod tests;
mod timing;
mod tone_map;
mod truncation;
mod video_track;
mod webp;

pub(super) use checks::open_file;
pub use checks::read_start;
pub use clip::{Clip, OwnFrames};
pub use ffmpeg::check_ffmpeg;
pub use kind::MediaKind;
pub use mask::Mask;
pub use picture::Picture;
pub use playlist::check_self_contained;
pub use png::png_text;
pub use resample::Resampler;
pub use resize::Filter;
pub use sound::Sound;
