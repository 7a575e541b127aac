//! Runs MiniMax H3 inside one planned arena.
//!
//! The product is the `h3run` command, and [`main`] is the whole of this library's interface.

#![deny(unsafe_code)]

mod backend;
mod checkpoint;
mod cli;
mod coding;
mod conditions;
mod cpu;
mod cuda;
mod doctor;
mod error;
mod executor;
mod footage;
mod hub;
mod inputs;
mod media;
mod output;
mod planning;
mod reader;
mod resume;
mod sync;
#[cfg(test)]
mod testing;

pub use cli::main;

/// For this package's benchmarks and tests only. It may change in any release.
#[doc(hidden)]
pub mod for_benchmarks {
    pub use crate::checkpoint::{Header, tiny::write as write_random_model};
    pub use crate::cpu::open as open_cpu;
    pub use crate::reader::{Conversion, Files, Io, Piece, Reader, Weights};
}
