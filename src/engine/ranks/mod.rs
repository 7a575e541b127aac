//! Several ranks make one video. Each resolves the same command, and so has the same programs in its list of steps.

mod fingerprints;
mod team;

pub use fingerprints::of_software;
pub(super) use team::Team;
