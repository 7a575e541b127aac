//! H3's components: where they are published, and the folders and flags that name them.

use h3run_plan::Component;

pub const OFFICIAL_ID: &str = "MiniMaxAI/MiniMax-H3";
pub const COMFY_ID: &str = "Comfy-Org/MiniMax-H3";

/// The components of the official release.
pub const COMPONENTS: [Component; 5] = [
    Component::TextEncoder,
    Component::Transformer,
    Component::TransformerRef,
    Component::VideoVae,
    Component::AudioVae,
];

/// A component's folder in the diffusers layout.
pub fn folder_of(component: Component) -> &'static str {
    match component {
        Component::TextEncoder => "text_encoder",
        Component::Transformer => "transformer",
        Component::TransformerRef => "transformer_ref",
        Component::VideoVae | Component::Decoder => "vae",
        Component::AudioVae => "audio_vae",
        Component::LightDecoder => "vae_approx",
        Component::Upscaler => "latent_upscale_models",
    }
}

/// The flag that gives a component a path of its own.
pub fn flag_of(component: Component) -> &'static str {
    match component {
        Component::TextEncoder => "--text-encoder",
        Component::Transformer | Component::TransformerRef => "--transformer",
        Component::VideoVae => "--vae",
        Component::AudioVae => "--audio-vae",
        Component::LightDecoder | Component::Decoder => "--decoder",
        Component::Upscaler => "--upscaler",
    }
}

pub fn is_dit(component: Component) -> bool {
    matches!(component, Component::Transformer | Component::TransformerRef)
}
