// What the int8 matmuls on mma.sync and on wgmma share. They must give the same bytes, because timing chooses among them.
// Their integer sums are exact, and here each rounding of the floats is written out.

#pragma once

#include "common.cuh"

// plan/src/kernel/layer.rs describes the fields. Only `finish_int8` reads `sums`.
struct Int8MatmulParams {
    Matrix x, x_scales, weight, weight_scales, bias, lora_inner, lora_up, y, sums;
    u32 has_swiglu;
    // The blocks go down all the rows of this many columns of tiles, whose weights stay in the L2 cache meanwhile.
    u32 stripe_tiles;
};

namespace gemm {

// The row and the column of the tile that comes at `index` in the order of the stripes.
__device__ inline Cell tile_in_stripes(u32 index, u32 down, u32 across, u32 stripe_tiles) {
    const u32 left = index / (down * stripe_tiles) * stripe_tiles, within = index - left * down;
    const u32 width = min(stripe_tiles, across - left);
    return {within / width, left + within % width};
}

__device__ inline float scale_sum(int sum, float x_scale, float weight_scale, float bias) {
    return fmaf(__fmul_rn((float)sum, x_scale), weight_scale, bias);
}

__device__ inline float apply_gate(float value, float gate) { return __fmul_rn(value, silu(gate)); }

}  // namespace gemm
