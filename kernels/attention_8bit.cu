// Dense and sparse 8-bit attention on mma.sync. The CPU reference is in src/runtime/cpu/attention/quantised.rs.

#include "attention_8bit.cuh"

namespace flash8 {

#if __CUDA_ARCH__ >= 890
__device__ inline void multiply_e4m3(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#else
__device__ inline void multiply_e4m3(float (&)[4], const u32 (&)[4], u32, u32) { __trap(); }
#endif

template <u32 COUNT, u32 BYTES> __device__ inline void fetch_tile(Tile<COUNT, BYTES>& tile, const unsigned char* bytes) {
    constexpr u32 VECTORS = Tile<COUNT, BYTES>::VECTORS;
    const u32 first = tile.address(threadIdx.x / VECTORS, threadIdx.x % VECTORS);
    const uint4* source = (const uint4*)bytes + threadIdx.x;
    UNROLLED(i, COUNT * VECTORS / THREADS) start_copy(first + i * THREADS * 16, source + i * THREADS, true);
}

// One stage of the double buffer: a tile's keys and values.
template <u32 HEAD> struct Stage {
    Tile<ROWS, HEAD> keys;
    Tile<HEAD, ROWS> values;

    __device__ void fetch(const QuantisedTiles& quantised, u32 row) {
        fetch_tile(keys, quantised.keys.at<unsigned char>(row, 0));
        fetch_tile(values, quantised.values.at<unsigned char>(row, 0));
    }
};

// Computes a tile's weights, one band at a time. Without the __syncwarp, the compiler interleaves the bands and runs
// out of registers.
template <bool IS_PARTIAL, u32 HEAD, u32 QUERIES>
__device__ inline void compute_weights(Warp<HEAD, QUERIES>& warp, Tile<QUERIES, HEAD>& queries, Tile<ROWS, HEAD>& keys,
                                       const TileInfo& tile) {
    const u32 lane = warp.lane, first_query = queries.address(warp.first_row + lane % 16, lane / 16);
    const u32 first_key = keys.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    UNROLLED(band, warp.BANDS) {
        if (band > 0) __syncwarp();
        u32 scores[ROWS / 8][4], q[4], k[4];
        UNROLLED(n, ROWS / 8) UNROLLED(i, 4) scores[n][i] = __float_as_uint(BIAS);
        UNROLLED(depth, HEAD / 32) {
            load_fragments(q, (first_query ^ depth * 32) + band * 16 * HEAD);
            UNROLLED(n, ROWS / 16) {
                load_fragments(k, (first_key ^ depth * 32) + n * 16 * HEAD);
                multiply_int8(scores[2 * n], q, k[0], k[1]);
                multiply_int8(scores[2 * n + 1], q, k[2], k[3]);
            }
        }
        warp.template weigh<IS_PARTIAL>(scores, band, tile);
    }
}

template <u32 HEAD, u32 QUERIES>
__device__ inline void add_values(Warp<HEAD, QUERIES>& warp, Tile<HEAD, ROWS>& values, float value_scale) {
    constexpr u32 BANDS = Warp<HEAD, QUERIES>::BANDS;
    float factor[BANDS][2];
    warp.add_totals(value_scale, factor);
    const u32 first = values.address(warp.lane % 8, warp.lane / 8);
    UNROLLED(n, HEAD / 8) {
        // The barrier keeps the compiler from loading further ahead. That would spill registers on sm_89, and on
        // sm_90, which converts FP8 operands to f16.
        if (__CUDA_ARCH__ <= 900) __syncwarp();
        u32 v[4];
        load_fragments(v, first + n * 8 * ROWS);
        UNROLLED(band, BANDS) {
            float sums[4] = {};
            multiply_e4m3(sums, warp.weights[band][0], v[0], v[1]);
            multiply_e4m3(sums, warp.weights[band][1], v[2], v[3]);
            UNROLLED(i, 4) warp.output[band][n][i] = fmaf(sums[i], factor[band][i / 2], warp.output[band][n][i]);
        }
    }
}

// The tiles are double-buffered: the next one arrives while the current one is in use.
template <u32 HEAD, u32 QUERIES, typename Walk>
__device__ inline void attend(Matrix q, const QuantisedTiles& quantised, const Matrix& value_means,
                              const Pattern& pattern, Walk walk) {
    const Matrix& rows_of_tile = pattern.rows_of_tile;
    __shared__ __align__(128) Tile<QUERIES, HEAD> queries;
    __shared__ __align__(128) Stage<HEAD> stages[2];
    const u32 first_tile = walk.head * (quantised.keys.rows / (q.cols / HEAD));
    q.data = q.at<unsigned short>(0, walk.head * HEAD);

    u32 tile = walk.next();
    stages[0].fetch(quantised, first_tile + tile);
    // The queries' scales borrow the second stage, which is not yet in use, because shared memory has no other room.
    quantise_queries(queries, (float*)&stages[1], q, rows_of_tile, walk.query_tile, threadIdx.x);
    __syncthreads();
    constexpr bool IS_SPARSE = QUERIES == ROWS;
    Warp<HEAD, QUERIES> warp(IS_SPARSE ? tiled::warp_in_turn() : threadIdx.x / WARP, (const float*)&stages[1]);
    const bool has_queries =
        !IS_SPARSE || __any_sync(ALL_LANES, *rows_of_tile.at<int>(walk.query_tile, warp.first_row) != NO_ROW);
    for (u32 stage = 0; tile != NO_TILE; stage ^= 1) {
        const TileInfo tile_info = *(const TileInfo*)quantised.tile_info.at<float>(first_tile + tile, 0);
        tile = walk.next();
        await_fetch();
        if (tile != NO_TILE) stages[stage ^ 1].fetch(quantised, first_tile + tile);
        if (!has_queries) continue;
        auto& [keys, values] = stages[stage];
        if (__any_sync(ALL_LANES, tile_info.rows < ROWS)) compute_weights<true>(warp, queries, keys, tile_info);
        else compute_weights<false>(warp, queries, keys, tile_info);
        warp.raise_peaks();
        add_values(warp, values, tile_info.value_scale);
    }
    if (!has_queries) return;
    const float* own_means = value_means.at<float>(0, walk.head * HEAD);
    if (IS_SPARSE && pattern.pooled.scores.data) {
        warp.add_pooled_key(pattern.pooled, walk.query_tile, walk.head, own_means);
    }
    // No other block reads these queries, so the result can replace them.
    warp.finish(q, rows_of_tile, walk.query_tile, own_means);
}

}  // namespace flash8

struct Attention8BitParams {
    Matrix queries;
    QuantisedTiles quantised;
    Matrix value_means;
    uint3 first_block;
};

struct SparseAttention8BitParams {
    Matrix queries;
    QuantisedTiles quantised;
    Matrix value_means;
    Pattern pattern;
    uint3 first_block;
};

#define ATTENTION_8BIT(name, head)                                                                     \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) name(const Attention8BitParams p) { \
        const u32 tiles = p.quantised.keys.rows / (p.queries.cols / head);                             \
        const flash8::DenseWalk walk(tiles, p.first_block, flash::QUERIES / tiled::ROWS);              \
        flash8::attend<head, flash::QUERIES>(p.queries, p.quantised, p.value_means, {}, walk);         \
    }

#define SPARSE_ATTENTION_8BIT(name, head)                                                                     \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) name(const SparseAttention8BitParams p) { \
        const tiled::SparseWalk walk(p.pattern, p.first_block);                                               \
        flash8::attend<head, tiled::ROWS>(p.queries, p.quantised, p.value_means, p.pattern, walk);            \
    }

ATTENTION_8BIT(attention_8bit_64, 64)
ATTENTION_8BIT(attention_8bit_128, 128)
SPARSE_ATTENTION_8BIT(attention_8bit_sparse_64, 64)
SPARSE_ATTENTION_8BIT(attention_8bit_sparse_128, 128)
