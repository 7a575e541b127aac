// Dense and sparse 8-bit attention on wgmma. The CPU reference is in src/runtime/cpu/attention/quantised.rs.
//
// A warpgroup has one tile of queries. Three of them share an SM, so that the softmax of one runs during the MMAs of
// another. In dense attention they are one block and share each tile of keys, which spares the L2 cache. In sparse
// attention each keeps other tiles, and is a block of its own. There are no registers left for a warpgroup that only
// loads, so the block's first thread also starts the loads, through TMA.

#include "attention_8bit.cuh"
#include "hopper.cuh"

struct HopperAttention8BitParams {
    // The keys as [tiles][key][channel], and the values as [tiles][channel][key]. A box is one tile.
    TensorMap key_boxes, value_boxes;
    Matrix queries, tile_info, value_means;
    // It is absent in dense attention.
    Pattern pattern;
    uint3 first_block;
};

namespace hopper8 {

using namespace hopper;
using flash8::Tile, flash8::TileInfo, tiled::NO_TILE, tiled::ROWS;

// These two must match src/runtime/cuda/hopper_shapes.rs.
constexpr u32 GROUPS_ON_SM = 3, STAGES = 4;
// Loads start this many steps ahead. The stages to spare keep the loading thread from waiting for a slower warpgroup.
constexpr u32 STEPS_AHEAD = 2;
// The MMAs with the values take this many channels at once.
constexpr u32 RUN_CHANNELS = 64;

template <u32 HEAD, u32 GROUPS> struct Shared {
    Tile<ROWS, HEAD> queries[GROUPS], keys[STAGES];
    Tile<HEAD, ROWS> values[STAGES];
    Ring<STAGES> ring;
    float query_scales[GROUPS][ROWS];
};

// d (64x64) += q (64x32) kᵀ.
__device__ inline void start_int8_mma(u32 (&d)[8][4], u64 q, u64 k) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" FIRST_32 "}, %32, %33, 1;"
                 : SUMS_32("+r", d, 0)
                 : "l"(q), "l"(k));
}

// d (64x64) = weights (64x32) v, or += if ADDS.
template <bool ADDS> __device__ inline void start_e4m3_mma(float (&d)[8][4], const u32 (&weights)[4], u64 v) {
#define MMA(adds, constraint)                                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" FIRST_32 "}, {%32, %33, %34, %35}, %36, " adds \
                 ", 1, 1;"                                                                                            \
                 : SUMS_32(constraint, d, 0)                                                                          \
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(v))
    if (ADDS) MMA("1", "+f");
    else MMA("0", "=f");
#undef MMA
}

template <u32 HEAD>
__device__ inline void compute_weights(flash8::Warp<HEAD, ROWS>& warp, Tile<ROWS, HEAD>& queries, Tile<ROWS, HEAD>& keys,
                                       const TileInfo& tile) {
    const u64 q = descriptor<HEAD>(&queries), k = descriptor<HEAD>(&keys);
    u32 scores[ROWS / 8][4];
    UNROLLED(n, ROWS / 8) UNROLLED(i, 4) scores[n][i] = __float_as_uint(flash8::BIAS);
    pin(scores);
    begin_mmas();
    UNROLLED(i, HEAD / SLICE_BYTES) start_int8_mma(scores, advanced(q, i * SLICE_BYTES), advanced(k, i * SLICE_BYTES));
    commit_mmas();
    await_mmas<0>();
    pin(scores);
    if (__any_sync(ALL_LANES, tile.rows < ROWS)) warp.template weigh<true>(scores, 0, tile);
    else warp.template weigh<false>(scores, 0, tile);
}

// Each run of channels is added to the output while the MMAs of the next are in flight.
template <u32 HEAD>
__device__ inline void add_values(flash8::Warp<HEAD, ROWS>& warp, Tile<HEAD, ROWS>& values, float value_scale) {
    constexpr u32 RUNS = HEAD / RUN_CHANNELS;
    float sums[RUNS][RUN_CHANNELS / 8][4], factor[1][2];
    pin(warp.weights);
    UNROLLED(run, RUNS) {
        const u64 v = advanced(descriptor<ROWS>(&values), run * RUN_CHANNELS * ROWS);
        begin_mmas();
        start_e4m3_mma<false>(sums[run], warp.weights[0][0], v);
        start_e4m3_mma<true>(sums[run], warp.weights[0][1], advanced(v, SLICE_BYTES));
        commit_mmas();
    }
    warp.add_totals(value_scale, factor);
    UNROLLED(run, RUNS) {
        if (run + 1 < RUNS) await_mmas<1>();
        else await_mmas<0>();
        pin(sums[run]);
        UNROLLED(n, RUN_CHANNELS / 8) UNROLLED(i, 4) {
            float& result = warp.output[0][run * RUN_CHANNELS / 8 + n][i];
            result = fmaf(sums[run][n][i], factor[0][i / 2], result);
        }
    }
    pin(warp.weights);
}

template <u32 HEAD, u32 GROUPS, typename Walk> __device__ inline void attend(const HopperAttention8BitParams& p, Walk walk) {
    auto& shared = aligned_shared_memory<Shared<HEAD, GROUPS>>();
    const u32 group = GROUPS == 1 ? 0 : warpgroup_index(), query_tile = walk.query_tile + group;
    const u32 first_tile = walk.head * (p.tile_info.rows / (p.queries.cols / HEAD));
    const Matrix& rows_of_tile = p.pattern.rows_of_tile;
    Matrix q = p.queries;
    q.data = q.at<unsigned short>(0, walk.head * HEAD);

    // Starts loading the next tile of the walk, if it has one. The whole warp must call this.
    auto fetch = [&](u32 step) {
        const u32 tile = walk.next();
        if (threadIdx.x == 0 && tile != NO_TILE) {
            Barrier& arrived = shared.ring.acquire(step, 2 * ROWS * HEAD);
            load_box(&shared.keys[step % STAGES], p.key_boxes, 0, 0, first_tile + tile, arrived);
            load_box(&shared.values[step % STAGES], p.value_boxes, 0, 0, first_tile + tile, arrived);
        }
        __syncwarp();
        return tile;
    };
    if (threadIdx.x == 0) shared.ring.init(GROUPS * WARPGROUP_WARPS);
    publish_shared_memory();
    // The tiles of this step and of those after it.
    u32 tiles[STEPS_AHEAD];
    UNROLLED(step, STEPS_AHEAD) tiles[step] = fetch(step);
    const u32 thread = threadIdx.x % WARPGROUP;
    flash8::quantise_queries(shared.queries[group], shared.query_scales[group], q, rows_of_tile, query_tile, thread);
    publish_shared_memory();

    flash8::Warp<HEAD, ROWS> warp(thread / WARP, shared.query_scales[group]);
    for (u32 step = 0; tiles[0] != NO_TILE; step++) {
        const TileInfo tile_info = *(const TileInfo*)p.tile_info.at<float>(first_tile + tiles[0], 0);
        UNROLLED(i, STEPS_AHEAD - 1) tiles[i] = tiles[i + 1];
        tiles[STEPS_AHEAD - 1] = fetch(step + STEPS_AHEAD);
        shared.ring.await(step);
        compute_weights(warp, shared.queries[group], shared.keys[step % STAGES], tile_info);
        warp.raise_peaks();
        add_values(warp, shared.values[step % STAGES], tile_info.value_scale);
        shared.ring.release(step);
    }

    const float* own_means = p.value_means.at<float>(0, walk.head * HEAD);
    if (GROUPS == 1 && p.pattern.pooled.scores.data) warp.add_pooled_key(p.pattern.pooled, query_tile, walk.head, own_means);
    // No other block reads these queries, so the result can replace them.
    warp.finish(q, rows_of_tile, query_tile, own_means);
}

}  // namespace hopper8

#define HOPPER_ATTENTION_8BIT(name, head)                                                                  \
    extern "C" __global__ void __launch_bounds__(hopper8::GROUPS_ON_SM* hopper::WARPGROUP, 1)              \
        name(const __grid_constant__ HopperAttention8BitParams p) {                                        \
        const u32 tiles = p.tile_info.rows / (p.queries.cols / head), groups = hopper8::GROUPS_ON_SM;      \
        hopper8::attend<head, hopper8::GROUPS_ON_SM>(p, flash8::DenseWalk(tiles, p.first_block, groups));  \
    }

#define HOPPER_SPARSE_ATTENTION_8BIT(name, head)                                           \
    extern "C" __global__ void __launch_bounds__(hopper::WARPGROUP, hopper8::GROUPS_ON_SM) \
        name(const __grid_constant__ HopperAttention8BitParams p) {                        \
        hopper8::attend<head, 1>(p, tiled::SparseWalk(p.pattern, p.first_block));          \
    }

HOPPER_ATTENTION_8BIT(hopper_attention_8bit_64, 64)
HOPPER_ATTENTION_8BIT(hopper_attention_8bit_128, 128)
HOPPER_SPARSE_ATTENTION_8BIT(hopper_attention_8bit_sparse_64, 64)
HOPPER_SPARSE_ATTENTION_8BIT(hopper_attention_8bit_sparse_128, 128)
