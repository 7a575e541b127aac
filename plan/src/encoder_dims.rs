//! The dimensions that only a request with pictures, clips or sounds uses. Other requests do not need them to be
//! present, so they are checked apart.

use crate::Heads;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct VisionDims {
    pub depth: u32,
    pub hidden_size: u32,
    pub intermediate_size: u32,
    pub num_heads: u32,
    pub out_hidden_size: u32,
    pub num_position_embeddings: u32,
    /// The layers whose outputs are also added to the language model's first layers.
    pub deepstack_visual_indexes: Vec<u32>,
    pub patch_size: u32,
    pub temporal_patch_size: u32,
    pub spatial_merge_size: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct VideoEncoderDims {
    pub block_out_channels: Vec<u32>,
    pub layers_per_block: u32,
    pub norm_num_groups: u32,
    pub norm_eps: f32,
    pub spatial_padding_mode: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct AudioEncoderDims {
    pub encoder_dim: u32,
    pub encoder_rates: Vec<u32>,
    pub num_attention_heads: u32,
}

impl VisionDims {
    pub fn heads(&self) -> Heads {
        Heads { query: self.num_heads, key_value: self.num_heads, size: self.hidden_size / self.num_heads }
    }
}
