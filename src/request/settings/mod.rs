//! The typed settings of a request. Flags, saved defaults, lines and tags each fill one, and these are then merged.
//!
//! Each field is declared once, as a flag. Its comment is its help, and its parser serves every source.

mod all;
mod framing;
mod layer;
mod lossy;
pub mod parse;
mod ranks;
mod references;
mod run;
mod shot;
pub mod values;
mod weights;

pub use all::Settings;
pub use framing::Framing;
pub use layer::{Flag, Layer, keys_of};
pub use lossy::LossySettings;
pub use ranks::RankSettings;
pub use run::{DeviceChoice, IoChoice, Preferences, RunSettings, SamplingPreferences, TextFormat};
pub use shot::{EditSettings, KeepChoice, SamplerChoice, ScheduleSettings, ShotSettings, SizeSettings};
pub use weights::{WeightSettings, split_lora_text};
