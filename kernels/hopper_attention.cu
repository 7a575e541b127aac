// Dense attention in 16 bits on wgmma, with no mask and as many heads of keys as of queries. The CPU reference is in
// src/runtime/cpu/attention/exact.rs.
//
// A block has three warpgroups. One thread of the first loads keys and values through TMA. Each of the other two has 64
// queries, and starts the next tile's scores before it adds the current tile's values. They take turns to start their
// MMAs, so that the softmax of one runs during the MMAs of the other.

#include "hopper.cuh"

struct HopperAttentionParams {
    // `qkv` as [sequences][length][columns], in boxes of 128 rows by 64 columns.
    TensorMap boxes;
    Matrix qkv;
    u32 heads, length;
    uint3 first_block;
};

namespace hopper {

// These must match src/runtime/cuda/hopper_shapes.rs.
constexpr u32 CONSUMERS = 2, THREADS = (CONSUMERS + 1) * WARPGROUP, ROWS = CONSUMERS * MMA_ROWS, STAGES = 2;
// A tile is stored as panels of this many columns, each with all the rows.
constexpr u32 PANEL_COLS = ROW_BYTES / 2, PANEL_BYTES = ROWS * ROW_BYTES;

template <u32 HEAD> struct Shared {
    using Tile = unsigned char[HEAD / PANEL_COLS][ROWS][ROW_BYTES];

    Tile queries, keys[STAGES], values[STAGES];
    Ring<STAGES> key_ring, value_ring;
    Barrier queries_arrived;
};

// d (64x128) = q (64x16) kᵀ, or += if `adds`.
template <DType TYPE> __device__ inline void start_scores_mma(float (&d)[16][4], u64 q, u64 k, bool adds) {
#define MMA(type)                                                                                                 \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." type \
                 "." type " {" FIRST_64 "}, %64, %65, adds, 1, 1, 0, 0; }"                                        \
                 : SUMS_64("+f", d, 0)                                                                            \
                 : "l"(q), "l"(k), "r"((u32)adds))
    if (TYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// d (64x128) += weights (64x16) v.
template <DType TYPE> __device__ inline void start_values_mma(float (&d)[16][4], const u32 (&weights)[4], u64 v) {
#define MMA(type)                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" FIRST_64 \
                 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"                                \
                 : SUMS_64("+f", d, 0)                                                      \
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(v))
    if (TYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// The same for a head of 64.
template <DType TYPE> __device__ inline void start_values_mma(float (&d)[8][4], const u32 (&weights)[4], u64 v) {
#define MMA(type)                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FIRST_32 \
                 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                               \
                 : SUMS_32("+f", d, 0)                                                     \
                 : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(v))
    if (TYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// The whole grid is (blocks of queries, heads, sequences). One launch covers the part from `first_block` on.
struct Place {
    u32 first_query, head, sequence, tiles;

    __device__ Place(const HopperAttentionParams& p)
        : first_query((p.first_block.x + blockIdx.x) * ROWS),
          head(p.first_block.y + blockIdx.y),
          sequence(p.first_block.z + blockIdx.z),
          tiles((p.length + ROWS - 1) / ROWS) {}
};

// The tiles come last to first, so only the first step needs a mask. Keys run one step ahead of values.
template <u32 HEAD> __device__ inline void produce(const HopperAttentionParams& p, Shared<HEAD>& shared) {
    using Tile = typename Shared<HEAD>::Tile;
    enum Part { QUERIES, KEYS, VALUES };
    const Place place(p);
    auto load = [&](Tile& tile, Part part, u32 first_row, Barrier& arrived) {
        const u32 col = (part * p.heads + place.head) * HEAD;
        UNROLLED(i, HEAD / PANEL_COLS) load_box(tile[i], p.boxes, col + i * PANEL_COLS, first_row, place.sequence, arrived);
    };
    auto load_step = [&](Tile(&stages)[STAGES], Ring<STAGES>& ring, Part part, u32 step) {
        load(stages[step % STAGES], part, (place.tiles - 1 - step) * ROWS, ring.acquire(step, sizeof(Tile)));
    };
    shared.queries_arrived.arrive_expecting(sizeof(Tile));
    load(shared.queries, QUERIES, place.first_query, shared.queries_arrived);
    for (u32 step = 0; step <= place.tiles; step++) {
        if (step < place.tiles) load_step(shared.keys, shared.key_ring, KEYS, step);
        if (step > 0) load_step(shared.values, shared.value_ring, VALUES, step - 1);
    }
}

// One warpgroup's 64 queries, with their online softmax. A lane sees two rows, its `half` 0 and 1.
template <DType TYPE, u32 HEAD> struct Consumer {
    const HopperAttentionParams& p;
    Shared<HEAD>& shared;
    // 0 or 1.
    const u32 index;
    const Place place = Place(p);
    const u32 lane = threadIdx.x % WARP;
    float scores[ROWS / 8][4], output[HEAD / 8][4] = {};
    // The scores of the step before, as the left operand of the MMAs with the values.
    u32 weights[ROWS / 16][4];
    // Each row's highest score so far, and this lane's share of its sum of weights.
    float peak[2] = {minus_infinity(), minus_infinity()}, total[2] = {};
    // What the output must be multiplied by, since the latest tile has raised the peak.
    float shrink[2];

    __device__ Consumer(const HopperAttentionParams& p, Shared<HEAD>& shared, u32 index)
        : p(p), shared(shared), index(index) {}

    // Named barrier 1 + index is this warpgroup's turn. Barrier 0 is that of __syncthreads.
    __device__ void await_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + index) : "memory"); }
    __device__ void pass_turn() { asm volatile("bar.arrive %0, 256;" ::"r"(2 - index) : "memory"); }

    __device__ void start_scores(u32 step) {
        const u64 q = descriptor(shared.queries[0][index * MMA_ROWS]), k = descriptor(shared.keys[step % STAGES]);
        pin(scores);
        begin_mmas();
        UNROLLED(i, HEAD / 16) {
            const u32 bytes = i / 4 * PANEL_BYTES + i % 4 * SLICE_BYTES;
            start_scores_mma<TYPE>(scores, advanced(q, bytes), advanced(k, bytes), i > 0);
        }
        commit_mmas();
    }

    __device__ void start_values(u32 step) {
        const u64 v = descriptor(shared.values[step % STAGES], PANEL_BYTES);
        shared.value_ring.await(step);
        pin(output);
        pin(weights);
        begin_mmas();
        UNROLLED(i, ROWS / 16) start_values_mma<TYPE>(output, weights[i], advanced(v, i * 16 * ROW_BYTES));
        commit_mmas();
    }

    __device__ void mask_last_tile() {
        const int keys_from_own = p.length - (place.tiles - 1) * ROWS - lane % 4 * 2;
        UNROLLED(n, ROWS / 8) UNROLLED(i, 4) {
            if ((int)(n * 8 + i % 2) >= keys_from_own) scores[n][i] = minus_infinity();
        }
    }

    __device__ void softmax() {
        const float scale_log2 = LOG2_E / sqrtf((float)HEAD);
        UNROLLED(half, 2) {
            float top = peak[half];
            UNROLLED(n, ROWS / 8) UNROLLED(i, 2) top = fmaxf(top, scores[n][2 * half + i]);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            shrink[half] = power_of_two((peak[half] - top) * scale_log2);
            peak[half] = top;
            total[half] *= shrink[half];
        }
        const float offset[2] = {-peak[0] * scale_log2, -peak[1] * scale_log2};
        UNROLLED(n, ROWS / 8) UNROLLED(i, 4) {
            scores[n][i] = power_of_two(fmaf(scores[n][i], scale_log2, offset[i / 2]));
            total[i / 2] += scores[n][i];
        }
    }

    // Two neighbouring tiles of scores already have the layout of one left operand.
    __device__ void round_weights() {
        UNROLLED(n, ROWS / 16) UNROLLED(i, 4) {
            const float(&pairs)[4] = scores[2 * n + i / 2];
            weights[n][i] = pack<TYPE>(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
        }
    }

    // In a long sequence, few tiles raise a peak.
    __device__ void shrink_output() {
        if (!__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) return;
        UNROLLED(n, HEAD / 8) UNROLLED(i, 4) output[n][i] *= shrink[i / 2];
    }

    // No other block reads these queries, so the result can replace them.
    __device__ void store() {
        UNROLLED(half, 2) {
            const float inverse = 1 / sum_over_lanes(total[half], 4);
            const u32 row = place.first_query + (threadIdx.x - WARPGROUP) / WARP * 16 + half * 8 + lane / 4;
            u32* pairs = (u32*)p.qkv.at<unsigned short>(place.sequence * p.length + row, place.head * HEAD) + lane % 4;
            if (row < p.length) UNROLLED(n, HEAD / 8) {
                pairs[4 * n] = pack<TYPE>(output[n][2 * half] * inverse, output[n][2 * half + 1] * inverse);
            }
        }
    }

    __device__ void run() {
        if (index == 1) pass_turn();
        shared.queries_arrived.wait(0);
        shared.key_ring.await(0);
        start_scores(0);
        await_mmas<0>();
        pin(scores);
        shared.key_ring.release(0);
        mask_last_tile();
        softmax();
        round_weights();
        if (place.tiles > 1) shared.key_ring.await(1);

        for (u32 step = 1; step < place.tiles; step++) {
            await_turn();
            start_scores(step);
            start_values(step - 1);
            pass_turn();

            await_mmas<1>();
            pin(scores);
            shared.key_ring.release(step);
            softmax();
            pin(scores);
            // This wait also ends a basic block. Without that, ptxas moves the softmax below the wait for the values.
            if (step + 1 < place.tiles) shared.key_ring.await(step + 1);

            await_mmas<0>();
            pin(output);
            pin(weights);
            shared.value_ring.release(step - 1);
            round_weights();
            shrink_output();
        }

        // The second warpgroup has passed one turn more than the first has taken.
        if (index == 0) await_turn();
        start_values(place.tiles - 1);
        await_mmas<0>();
        pin(output);
        store();
    }
};

template <DType TYPE, u32 HEAD> __device__ inline void attend(const HopperAttentionParams& p) {
    auto& shared = aligned_shared_memory<Shared<HEAD>>();
    if (threadIdx.x == 0) {
        shared.key_ring.init(CONSUMERS * WARPGROUP_WARPS);
        shared.value_ring.init(CONSUMERS * WARPGROUP_WARPS);
        shared.queries_arrived.init(1);
    }
    publish_shared_memory();
    const u32 group = warpgroup_index();
    if (group == 0) {
        shrink_registers<24>();
        if (threadIdx.x == 0) produce(p, shared);
    } else {
        grow_registers<240>();
        Consumer<TYPE, HEAD>(p, shared, group - 1).run();
    }
}

}  // namespace hopper

#define HOPPER_ATTENTION(name, type, head)                            \
    extern "C" __global__ void __launch_bounds__(hopper::THREADS, 1)  \
        name(const __grid_constant__ HopperAttentionParams p) {       \
        hopper::attend<type, head>(p);                                \
    }

HOPPER_ATTENTION(hopper_attention_bf16_64, BF16, 64)
HOPPER_ATTENTION(hopper_attention_bf16_128, BF16, 128)
HOPPER_ATTENTION(hopper_attention_f16_64, F16, 64)
HOPPER_ATTENTION(hopper_attention_f16_128, F16, 128)
