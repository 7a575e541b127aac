//! Pictures, clips and sounds: the files that a request starts from, and the MP4 that it ends in.

pub mod footage;
mod input_file;
pub mod mp4;

pub use input_file::{Fit, InputFile, ReferenceKind, Sizing, aspect_ratio, check_counts};
