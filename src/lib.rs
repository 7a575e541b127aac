//! Runs MiniMax H3 inside one planned arena.
//!
//! This library exists for the `h3run` command, and [`main`] is the whole of this library's interface.

#![deny(unsafe_code)]

mod cli;
mod doctor;
mod engine;
mod error;
mod events;
mod job;
mod media;
mod memory;
mod output;
mod prompt_help;
mod request;
mod runtime;
mod server;
mod store;
#[cfg(test)]
mod testing;
mod weights;

#[doc(hidden)]
pub use cli::ExitingAllocator;
pub use cli::main;

/// For this package's benchmarks and tests only. It may change in any release.
#[doc(hidden)]
pub mod for_benchmarks {
    pub use crate::media::mp4::{Mp4Format, Mp4Writer, Quality, Tags, encoding_seconds};
    pub use crate::runtime::cpu::open as open_cpu;
    pub use crate::runtime::reader::{Conversion, Files, Io, Piece, Reader, WeightPieces};
    pub use crate::weights::Header;
    pub use crate::weights::tiny::{
        write as write_random_model, write_light_decoder, write_sol_decoder, write_upscaler,
    };
}

/// The parsers that the targets in `fuzz/` call. It may change in any release.
#[doc(hidden)]
pub mod for_fuzzing {
    pub use crate::media::footage::{Clip, Picture};
    pub use crate::media::mp4::Tags;
    pub use crate::request::lines::{LineFile, parse_line};
    pub use crate::request::settings::{Layer, parse::from_words};
    pub use crate::runtime::rendezvous::{Answer, Hello, Line};
    pub use crate::weights::{Header, parse_format_tag};
}
