//! What weight files hold: safetensors and GGUF headers, and each publisher's tensor names, row orders and quantisation.
//!
//! A [`catalog::Catalog`] lists one component's tensors under their diffusers names. The rest of h3run uses no others.

pub mod catalog;
pub mod decoder_file;
pub mod format_tag;
mod gguf;
pub mod header;
pub mod infer;
pub mod nvfp4_dit;
pub mod output_heads;
pub mod qkv_order;
pub mod quantised;
pub mod statistics;
pub mod tensor_names;
