// Block-sparse attention in bf16, for FastH3 and Sol-Attn. The CPU reference is in src/runtime/cpu/attention/exact.rs.
//
// A block takes one tile of queries of one head, 16 to a warp, and visits only the tiles of keys that its pattern
// keeps. A tile's rows are gathered as they are copied to shared memory, so the sequence is never reordered.

#include "attention_tiles.cuh"

namespace sparse {

using flash::THREADS;
using tiled::NO_ROW, tiled::NO_TILE, tiled::ROWS;

// This thread's share of a tile: the rows from each of which it copies one vector.
template <u32 HEAD> struct Share {
    static constexpr u32 VECTORS = HEAD / VECTOR, COUNT = ROWS * VECTORS / THREADS;
    int rows[COUNT];
    // Two entries of the tile's table. A warp's lanes hold all 64 between them, and so can count the tile's rows.
    int2 lane_entries;

    __device__ static u32 place(u32 i) { return threadIdx.x / VECTORS * COUNT + i; }
    __device__ static u32 vector() { return threadIdx.x % VECTORS; }

    __device__ Share(const Matrix& rows_of_tile, u32 tile) {
        UNROLLED(i, COUNT / 4) {
            const int4 four = *(const int4*)rows_of_tile.at<int>(tile, place(4 * i));
            rows[4 * i] = four.x, rows[4 * i + 1] = four.y, rows[4 * i + 2] = four.z, rows[4 * i + 3] = four.w;
        }
        lane_entries = *(const int2*)rows_of_tile.at<int>(tile, threadIdx.x % WARP * 2);
    }

    __device__ u32 tile_rows() const {
        return __reduce_add_sync(ALL_LANES, (lane_entries.x >= 0) + (lane_entries.y >= 0));
    }

    // Starts copying this thread's share. Places in the tile that have no row become zeros.
    __device__ void fetch(flash::Tile<ROWS, HEAD>& tile, const unsigned short* head, u32 stride) const {
        UNROLLED(i, COUNT) {
            const unsigned short* source = head + (u64)(u32)max(rows[i], 0) * stride + vector() * VECTOR;
            start_copy(tile.address(place(i), vector()), source, rows[i] != NO_ROW);
        }
    }
};

// Adds the pooled key to a warp's softmax. The keys here were not centred, so each query's score against the centre
// is taken off its exact scores.
template <u32 HEAD>
__device__ inline void add_pooled_key(flash::Warp<BF16, HEAD, ROWS, ROWS>& warp, flash::Tile<ROWS, HEAD>& queries,
                                      const PooledKey& pooled, u32 tile, u32 head, float scale_log2) {
    const u32 first_col = head * HEAD + warp.lane % 4 * 2;
    UNROLLED(half, 2) {
        float centre = 0;
        UNROLLED(n, HEAD / 8) {
            const u32 pair = ((const u32*)queries.at(warp.row(0, half), n))[warp.lane % 4];
            const float2 mean = __ldg((const float2*)pooled.key_means.at<float>(0, first_col + n * 8));
            centre += to_float<BF16>(pair) * mean.x + to_float<BF16>(pair >> 16) * mean.y;
        }
        const float total = sum_over_lanes(warp.total[0][half], 4);
        const float exact_log2 = (warp.peak[0][half] - sum_over_lanes(centre, 4)) * scale_log2 + __log2f(total);
        const float share = tiled::pooled_share(pooled, tile, head, exact_log2);
        UNROLLED(n, HEAD / 8) {
            const float2 value = __ldg((const float2*)pooled.values.at<float>(tile, first_col + n * 8));
            float* sums = &warp.output[0][n][2 * half];
            sums[0] += share * (value.x * total - sums[0]);
            sums[1] += share * (value.y * total - sums[1]);
        }
    }
}

template <u32 HEAD> __device__ inline void attend(Matrix qkv, const Pattern& pattern, uint3 first_block) {
    __shared__ __align__(128) flash::Tile<ROWS, HEAD> queries, keys, values;
    tiled::SparseWalk walk(pattern, first_block);
    unsigned short* q = qkv.at<unsigned short>(0, walk.head * HEAD);
    const unsigned short *k = q + qkv.cols / 3, *v = k + qkv.cols / 3;
    const float scale_log2 = LOG2_E / sqrtf((float)HEAD);

    flash::Warp<BF16, HEAD, ROWS, ROWS> warp(tiled::warp_in_turn());
    Share<HEAD> share(pattern.rows_of_tile, walk.query_tile);
    const bool has_queries = __any_sync(ALL_LANES, warp.first_row < share.tile_rows());
    share.fetch(queries, q, qkv.stride);
    share = Share<HEAD>(pattern.rows_of_tile, walk.next());
    share.fetch(keys, k, qkv.stride);
    // The next tile's rows are looked up while the current tile's keys are in use.
    for (bool has_next = true; has_next;) {
        const u32 next = walk.next(), key_count = share.tile_rows();
        has_next = next != NO_TILE;
        await_fetch();
        share.fetch(values, v, qkv.stride);
        if (has_next) share = Share<HEAD>(pattern.rows_of_tile, next);
        if (has_queries) warp.score(queries, keys);
        await_fetch();
        if (has_next) share.fetch(keys, k, qkv.stride);
        if (!has_queries) continue;
        if (key_count < ROWS) warp.mask(0, 0, key_count, false);
        warp.softmax(scale_log2);
        warp.add_values(values);
    }

    if (has_queries && pattern.pooled.scores.data) {
        add_pooled_key(warp, queries, pattern.pooled, walk.query_tile, walk.head, scale_log2);
    }
    // No other block reads these queries, so the result can replace them.
    share = Share<HEAD>(pattern.rows_of_tile, walk.query_tile);
    if (has_queries) warp.finish(queries);
    __syncthreads();
    UNROLLED(i, share.COUNT) {
        if (share.rows[i] == NO_ROW) continue;
        ((uint4*)(q + (u64)share.rows[i] * qkv.stride))[share.vector()] = *queries.at(share.place(i), share.vector());
    }
}

}  // namespace sparse

struct SparseAttentionParams {
    Matrix qkv;
    Pattern pattern;
    uint3 first_block;
};

#define SPARSE_ATTENTION(name, head)                                                                      \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) name(const SparseAttentionParams p) { \
        sparse::attend<head>(p.qkv, p.pattern, p.first_block);                                            \
    }

SPARSE_ATTENTION(attention_sparse_64, 64)
SPARSE_ATTENTION(attention_sparse_128, 128)
