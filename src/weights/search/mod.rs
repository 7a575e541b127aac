//! Finds the file or folder that holds a component or a LoRA, from a path, a Hub id or a bare name.

pub mod by_name;
pub mod decoder;
mod file_kind;
pub mod finder;
pub mod light_decoder;
pub mod sol_decoder;
pub mod time_embedder;
pub mod upscaler;
