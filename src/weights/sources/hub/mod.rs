//! Fetches files from the Hugging Face Hub into the cache that Python's `huggingface_hub` uses.

mod address;
mod answer;
mod cache;
mod client;
mod download;
mod names;
mod pinned;
mod pinned_on_hub;
mod progress;
mod proxy;
mod ranges;
mod repo;
mod settings;
#[cfg(test)]
mod tests;
mod transport;
mod wait;

pub use client::LOGIN_REMEDY;
pub use names::split_file_id;
pub use pinned::PinnedFile;
pub use pinned_on_hub::PinnedOnHub;
pub use ranges::RemoteRanges;
pub use repo::Repo;
pub use settings::Settings;

/// Whether text has the form owner/name, optionally followed by @revision.
pub fn is_id(text: &str) -> bool {
    names::Id::parse(text).is_ok()
}
