//! Every CUDA kernel, with its family and the struct that it takes. A kernel is loaded because it is named here.
//!
//! The fields must match the struct of the same name in `kernels/`, or the kernels do not compile. Flags are `u32`.

use super::arguments::{ActivationsArg, MatmulOutputArg, MatrixArg, PatternArg, QuantisedTilesArg};
use super::driver::TensorMap;
use super::family::Family;
use super::layout::cuda_structs;
use h3run_plan::{ActivationFn, BlockType, ConvWindow, StitchGeometry, Window, WindowGrid};

cuda_structs! {
    struct DequantiseParams for Quantise[dequantise] {
        quantised: MatrixArg, block_scales: MatrixArg, row_scales: MatrixArg, col_scales: MatrixArg, y: MatrixArg,
        rotation: u32,
    }
    struct RequantiseParams for Quantise[requantise] {
        weight: MatrixArg, row_scales: MatrixArg, delta: MatrixArg, y: ActivationsArg,
    }

    struct DecodeBlocksParams for Unpack[decode_blocks] {
        blocks: MatrixArg, delta: MatrixArg, y: ActivationsArg, block_type: BlockType, cols: u32,
    }
    struct ExpandGroupsParams for Unpack[expand_groups] {
        packed: MatrixArg, group_scales: MatrixArg, codebook: MatrixArg, y: MatrixArg,
    }

    struct AddNormParams for Transformer[add_norm] {
        x: MatrixArg, branch: MatmulOutputArg, gate: MatrixArg, weight: MatrixArg, scale: MatrixArg, shift: MatrixArg,
        classes: MatrixArg, y: ActivationsArg, centred: u32, eps: f32,
    }
    struct QkNormRopeParams for Transformer[qk_norm_rope] {
        qkv: MatmulOutputArg, weights: MatrixArg, rope: MatrixArg, tile_means: MatrixArg, first_position: u32,
        sequence_rows: u32, cols: u32, stored_cols: u32, query_cols: u32, query_key_cols: u32, head_size: u32, eps: f32,
    }
    struct SwiGluParams for Transformer[swiglu] { x: MatmulOutputArg, y: ActivationsArg }
    struct GatedResidualParams for Transformer[gated_residual] {
        x: MatrixArg, branch: MatmulOutputArg, gate: MatrixArg, classes: MatrixArg,
    }

    struct ElementwiseParams for Elementwise[elementwise] {
        x: MatrixArg, scale: MatrixArg, bias: MatrixArg, y: MatrixArg, activation: ActivationFn, factor: f32,
        accumulate: u32,
    }
    struct GatherParams for Elementwise[gather] { x: MatrixArg, indices: MatrixArg, y: MatrixArg }
    struct MixBlocksParams for Elementwise[mix_blocks] { x: MatrixArg, weight: MatrixArg, y: MatrixArg }

    struct StitchParams for Video[stitch] {
        tiles: MatrixArg, bias: MatrixArg, axes: MatrixArg, carry: MatrixArg, y: MatrixArg, geometry: StitchGeometry,
    }

    struct WeightNormParams for Audio[weight_norm] {
        direction: MatrixArg, gain: MatrixArg, y: MatrixArg, transpose_taps: u32,
    }
    struct UnfoldParams for Audio[unfold] { x: MatrixArg, y: MatrixArg, length: u32, window: Window }
    struct UpsampleSnakeParams for Audio[upsample_snake] {
        x: MatrixArg, filter: MatrixArg, alpha: MatrixArg, beta: MatrixArg, y: MatrixArg, length: u32,
    }
    struct DownsampleParams for Audio[downsample] { x: MatrixArg, filter: MatrixArg, y: MatrixArg, length: u32 }

    struct RopeWholeHeadsParams for Encoders[rope_whole_heads] { qkv: MatrixArg, bias: MatrixArg, rope: MatrixArg }
    struct InterpolateParams for Encoders[interpolate] {
        table: MatrixArg, indices: MatrixArg, shares: MatrixArg, y: MatrixArg,
    }
    struct TransposeRowsParams for Encoders[transpose_rows] { x: MatrixArg, y: MatrixArg, run: u32 }
    struct SnakeParams for Encoders[snake] { x: MatrixArg, alpha: MatrixArg, y: MatrixArg }

    struct AttentionParams
    for Attention[attention_bf16_64, attention_bf16_72, attention_bf16_128, attention_f16_64, attention_f16_128] {
        qkv: MatrixArg, query_heads: u32, key_value_heads: u32, length: u32, causal: u32, first_block: [u32; 3],
    }
    struct AttentionF32Params for Attention[attention_f32] {
        qkv: MatrixArg, key_value_heads: u32, length: u32, causal: u32,
    }

    struct TileMeansParams for AttentionTiles[tile_means] { x: MatrixArg, rows_of_tile: MatrixArg, y: MatrixArg }
    struct SelectTilesParams for AttentionTiles[select_tiles] {
        means: MatrixArg, regions: MatrixArg, kept: MatrixArg, ranks: MatrixArg, heads: u32, size: u32,
        dense_tiles: u32, first_item: u32, end_item: u32,
    }
    struct SplitTilesParams for AttentionTiles[split_tiles] { kept: MatrixArg, tile_of_part: MatrixArg, y: MatrixArg }

    struct ColumnMomentsParams for AttentionSol[column_moments] { x: MatrixArg, y: MatrixArg }
    struct RouteTilesParams for AttentionSol[route_tiles] {
        means: MatrixArg, key_moments: MatrixArg, kept: MatrixArg, pooled_scores: MatrixArg, pooled_values: MatrixArg,
        heads: u32, size: u32, rows: u32, prefix_tiles: u32, first_audio_tile: u32, tau: f32, first_block: [u32; 3],
    }

    struct SparseAttentionParams for AttentionSparse[attention_sparse_64, attention_sparse_128] {
        qkv: MatrixArg, pattern: PatternArg, first_block: [u32; 3],
    }

    struct WindowRopeParams for AttentionWindows[window_rope] { y: MatrixArg, grid: WindowGrid, theta: f32 }
    struct WindowAttentionParams for AttentionWindows[attention_windows] {
        qkv: MatrixArg, globals: MatrixArg, grid: WindowGrid, first_block: [u32; 3],
    }
    struct FrameAttentionParams for AttentionWindows[attention_frames] {
        qkv: MatrixArg, globals: MatrixArg, values: MatrixArg, log_totals: MatrixArg, first_frame: u32,
    }
    struct MergeFramesParams for AttentionWindows[merge_frames] { values: MatrixArg, log_totals: MatrixArg, y: MatrixArg }

    struct QuantiseTilesParams for QuantiseTiles[quantise_tiles] {
        keys: MatrixArg, values: MatrixArg, key_means: MatrixArg, value_means: MatrixArg, rows_of_tile: MatrixArg,
        quantised: QuantisedTilesArg,
    }
    struct Attention8BitParams for Attention8Bit[attention_8bit_64, attention_8bit_128] {
        queries: MatrixArg, quantised: QuantisedTilesArg, value_means: MatrixArg, first_block: [u32; 3],
    }
    struct SparseAttention8BitParams
    for Attention8Bit[attention_8bit_sparse_64, attention_8bit_sparse_128] {
        queries: MatrixArg, quantised: QuantisedTilesArg, value_means: MatrixArg, pattern: PatternArg,
        first_block: [u32; 3],
    }

    struct Int8MatmulParams
    for MatmulInt8[matmul_int8_128x128, matmul_int8_128x256, matmul_int8_256x128, finish_int8] {
        x: MatrixArg, x_scales: MatrixArg, weight: MatrixArg, weight_scales: MatrixArg, bias: MatrixArg,
        lora_inner: MatrixArg, lora_up: MatrixArg, y: MatrixArg, sums: MatrixArg, has_swiglu: u32, stripe_tiles: u32,
    }

    struct ConvolveParams for Convolution[convolve_16, convolve_64, convolve_128], ConvolutionF32[convolve_f32] {
        x: MatrixArg, earlier: MatrixArg, norm: MatrixArg, weight: MatrixArg, bias: MatrixArg, residual: MatrixArg,
        y: MatrixArg, moments: MatrixArg, window: ConvWindow, has_relu: u32,
    }
    struct PatchMomentsParams for Encoders[patch_moments] {
        x: MatrixArg, moments: MatrixArg, height: u32, width: u32, patch_height: u32, patch_width: u32,
    }
    struct GroupNormParams for Encoders[group_norm] {
        moments: MatrixArg, affine: MatrixArg, y: MatrixArg, pixels: u32, groups: u32, eps: f32,
    }
    struct PixelShuffleParams for Video[pixel_shuffle] { x: MatrixArg, y: MatrixArg }

    struct HopperAttentionParams for HopperAttention[
        hopper_attention_bf16_64, hopper_attention_bf16_128, hopper_attention_f16_64, hopper_attention_f16_128
    ] {
        boxes: TensorMap, qkv: MatrixArg, heads: u32, length: u32, first_block: [u32; 3],
    }
    struct HopperAttention8BitParams for HopperAttention8Bit[
        hopper_attention_8bit_64, hopper_attention_8bit_128,
        hopper_attention_8bit_sparse_64, hopper_attention_8bit_sparse_128
    ] {
        key_boxes: TensorMap, value_boxes: TensorMap, queries: MatrixArg, tile_info: MatrixArg, value_means: MatrixArg,
        pattern: PatternArg, first_block: [u32; 3],
    }
    struct HopperInt8MatmulParams for HopperMatmulInt8[hopper_matmul_int8] {
        x: TensorMap, weight: TensorMap, lora_inner: TensorMap, lora_up: TensorMap, matmul: Int8MatmulParams,
    }
}

/// Each kernel's family and name.
pub fn all_kernels() -> Vec<(Family, &'static str)> {
    layouts().iter().flat_map(|layout| layout.kernels).copied().collect()
}

pub fn kernels_of(family: Family) -> Vec<&'static str> {
    all_kernels().into_iter().filter(|(own, _)| *own == family).map(|(_, name)| name).collect()
}
