//! The list of all comparisons.

use super::{Parity, attention, convolution, ends, layer, nvfp4, sol, unpack, windows};
use crate::error::Result;

pub type Case = fn(&mut Parity) -> Result;

/// Each case with its name. The names appear in the doctor's JSON, so scripts may rely on them.
pub const CASES: &[(&str, Case)] = &[
    ("products", layer::matmul),
    ("8-bit products", layer::linear_in_8_bits),
    ("widening packed weights", layer::dequantise),
    ("norms", layer::norm),
    ("norms that add and quantise", layer::add_norm_and_quantise),
    ("norms and rotation of q and k", layer::qk_norm_rope),
    ("SwiGLU", layer::swiglu),
    ("gated residuals", layer::residual),
    ("attention", attention::exact),
    ("attention with large scores", attention::scores_that_would_overflow_a_plain_softmax),
    ("means of tiles", attention::tile_means),
    ("selecting tiles", attention::selection),
    ("sparse attention", attention::sparse),
    ("8-bit attention", attention::in_8_bits),
    ("elementwise steps", ends::elementwise_and_gather),
    ("LoKr's mixing of blocks", ends::mix_blocks),
    ("stitching tiles", ends::stitch),
    ("the audio decoder's kernels", ends::audio_kernels),
    ("the encoders' kernels", ends::encoder_kernels),
    ("Sol-Attn's routing", sol::routing),
    ("Sol-Attn", sol::attention),
    ("quantising to NVFP4", nvfp4::quantising),
    ("NVFP4 matmuls", nvfp4::matmul),
    ("convolutions", convolution::convolve),
    ("the pixel shuffle", convolution::pixel_shuffle),
    ("causal convolutions and group norms", convolution::causal),
    ("attention in windows", windows::cells),
    ("attention of global rows", windows::global_rows),
    ("the upscaler's convolutions and group norms", convolution::centred),
    ("decoding GGUF's blocks", unpack::gguf_blocks),
    ("expanding w4a8 and w6a8", unpack::grouped_int8),
    ("splitting large tiles", attention::splitting),
];
