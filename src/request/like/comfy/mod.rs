//! Settings from a graph of ComfyUI's in its API form: nodes by id, each with a `class_type` and `inputs`. An input is
//! a value, or a link `[id, output]`.
//!
//! The reader starts at the sampler and follows its inputs back. Each node that it cannot follow is named in a warning.

mod expression;
mod files;
mod graph;
mod reader;
mod values;

pub use reader::settings_of;
