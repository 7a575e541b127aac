//! The parts of the model that have weight files of their own.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    TextEncoder,
    Transformer,
    TransformerRef,
    VideoVae,
    AudioVae,
    /// TAEH3, which can stand in for the video VAE's decoder.
    LightDecoder,
    /// The file of a [`ReplacementDecoder`](crate::ReplacementDecoder).
    Decoder,
    /// The network that enlarges video latents.
    Upscaler,
}
