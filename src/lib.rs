//! h3run.

pub mod error;
