//! What h3run keeps on disk: safe ways to write a file, the names of a take's files, latents, and the records from
//! which a command resumes.

pub mod destinations;
pub mod files;
pub mod fingerprint;
pub mod latents;
pub mod places;
pub mod prompt_cache;
pub mod resume;
pub mod search;
