//! From options to files: a command's takes are resolved once, planned once, and run.
//!
//! ```text
//! Options --resolve--> Pipeline, with a Take for each video --plan--> Planned --run--> files
//! ```
//!
//! `generate`, `demo` and `decode` go all the way, `plan` and `tune` stop after planning, and `pull` after [`fetch`].
//! The doctor runs a [`trial::Trial`].

mod dit;
mod edit;
mod envelope;
pub mod estimate;
pub mod inputs;
mod listing;
mod lossy;
mod machine;
mod make;
mod measure;
pub mod memory;
mod options;
mod output;
pub mod planner;
mod planning;
mod preview;
mod problems;
mod progress;
pub mod prompt;
pub mod ranks;
mod records;
mod report;
mod resolve;
mod resume;
mod run;
mod runner;
mod segments;
mod shared;
mod shot;
mod signals;
mod soundtrack;
mod states;
mod tags;
mod take;
#[cfg(test)]
mod tests;
mod time_left;
mod timeline;
pub mod trial;
mod tune;
mod turns;
mod wall_time;

pub use listing::list_takes;
pub use machine::Machine;
pub use options::*;
pub use output::{FileId, last_name, real_path, remembers_model};
pub use planning::Planned;
pub use report::Report;
pub use resolve::{Pipeline, fetch};
pub use resume::{FileRecord, Stamps, WeightRecords, paths_named};
pub use runner::Traced;
pub use shot::Shot;
pub use signals::Signals;
pub use soundtrack::SoundChoice;
pub use take::Take;
pub use wall_time::WallTime;
