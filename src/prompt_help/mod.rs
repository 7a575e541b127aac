//! Help with the prompt format that H3 was trained on: a skeleton to fill in, and the slips that a prompt has.

mod labels;
mod skeleton;
mod slips;

pub use skeleton::skeleton;
pub use slips::slips;
