//! A checkpoint in the diffusers layout, in a folder or on the Hub.

mod config;
mod header;
mod store;
pub mod tiny;
mod tokenizer;
mod weights;

pub use config::{Config, Statistics};
pub use header::Header;
pub use store::{Store, read_text};
pub use tokenizer::Tokenizer;
pub use weights::{Piece, Weights, stored_bytes};

use h3run_plan::Component;

pub const OFFICIAL_ID: &str = "MiniMaxAI/MiniMax-H3";

pub const COMPONENTS: [Component; 5] = [
    Component::TextEncoder,
    Component::Transformer,
    Component::TransformerRef,
    Component::VideoVae,
    Component::AudioVae,
];

pub fn folder_of(component: Component) -> &'static str {
    match component {
        Component::TextEncoder => "text_encoder",
        Component::Transformer => "transformer",
        Component::TransformerRef => "transformer_ref",
        Component::VideoVae => "vae",
        Component::AudioVae => "audio_vae",
    }
}

/// A component's weights, if they are not in shards.
fn single_file_of(component: Component) -> String {
    let stem = if component == Component::TextEncoder { "model" } else { "diffusion_pytorch_model" };
    format!("{}/{stem}.safetensors", folder_of(component))
}
