//! From settings to takes. Each value is whole when it is made, and is not changed afterwards.
//!
//! ```text
//! Settings --lines--> TakeSpec --measuring the inputs--> Timeline --the checkpoint's recipe--> Take, for each seed
//! ```

pub mod edit;
mod format;
mod head_schedule;
mod inherit;
pub mod like;
pub mod lines;
mod listing;
mod measure;
mod measurer;
mod photos;
mod problems;
mod ranks;
mod record;
mod seeds;
pub mod settings;
mod shot;
mod shot_prompts;
mod sound_choice;
mod specs;
mod splicing;
mod submission;
mod take;
mod timeline;
pub mod tokens;
pub mod upscale;
mod windows;

pub use format::{format_of, samples_in};
pub use listing::{MeasuredLine, measure_lines};
pub use measure::Defaults;
pub use problems::{Lines, Problems};
pub use ranks::RankOptions;
pub use record::shot_record;
pub use seeds::DrawnSeeds;
pub use shot::{Setup, Shot, ShotKind};
pub use sound_choice::SoundChoice;
pub use specs::{USUAL_OUTPUT, output_paths, refuse_standard_output};
pub use submission::Submission;
pub use take::{Take, one_shot_of_each_kind};
pub use timeline::{Music, Scene, Timeline};
