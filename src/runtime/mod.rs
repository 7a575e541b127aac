//! Runs a planned program: the executor, the reader that streams weights to it, and the two back ends.

pub mod backend;
pub mod cache;
pub mod cpu;
pub mod cuda;
pub mod executor;
pub mod gguf_blocks;
pub mod inputs;
pub mod link;
pub mod quantise;
pub mod random;
pub mod reader;
pub mod rendezvous;
pub mod sync;
#[cfg(test)]
pub mod testing;
