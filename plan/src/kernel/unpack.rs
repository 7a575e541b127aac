//! Decoding weights that stay in memory in a packed form, which no matmul reads.

use super::Activations;
use crate::BlockType;

/// Decodes GGUF's blocks into the form that `y` has, floats or 8 bits: `y = blocks + delta`, with the sum in f32.
#[derive(Clone, Debug)]
pub struct DecodeBlocks<T> {
    /// A row of bytes for each block. Their values fill the rows of `y` in turn, so a block may span several.
    pub blocks: T,
    pub block_type: BlockType,
    /// What LoRAs add to the weights.
    pub delta: Option<T>,
    pub y: Activations<T>,
}

/// Expands w4a8 or w6a8 to int8: `y = round(level * group_scale)`, with ties to even, and within ±127.
#[derive(Clone, Debug)]
pub struct ExpandGroups<T> {
    /// The indices of the levels. A row starts with their low four bits, the even column in each byte's low nibble. At
    /// six bits, the top two bits of each follow, lowest first.
    pub packed: T,
    /// A column for each group, in e4m3 or f32.
    pub group_scales: T,
    /// The levels, as one row. Without it, a level is its index less half the number of levels.
    pub codebook: Option<T>,
    pub y: T,
}
