//! h3run.

pub mod error;
pub mod hub;
pub mod media;
