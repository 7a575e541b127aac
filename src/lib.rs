//! h3run.

pub mod error;
pub mod media;
