//! Pictures, clips and sounds: the files that a request is conditioned on, and the MP4 that it produces.
//!
//! An [`InputFile`] is measured and later decoded by `footage`, and `encoder_inputs` lays its frames out for the model.
//! An edit starts from a [`SourceClip`] or a [`Soundtrack`]. `mp4` writes the result.

mod encoder_inputs;
mod fit;
pub mod footage;
mod input_file;
mod limits;
pub mod lossless;
mod mask_file;
pub mod mp4;
mod source;

pub use fit::Fit;
pub use input_file::{InputFile, Sizing};
pub use limits::{ReferenceKind, aspect_ratio, check_counts};
pub use mask_file::{MaskFile, MaskWeights};
pub use source::{Soundtrack, SourceClip, mp4_rate_hz};
