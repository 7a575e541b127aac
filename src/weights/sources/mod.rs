//! Where files come from: local folders, and repositories on the Hugging Face Hub.

pub mod hub;
pub mod local_files;
pub mod store;
pub mod store_pool;
