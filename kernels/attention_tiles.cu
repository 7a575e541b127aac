// Computes the mean of each tile of the sequence, and makes FastH3's choice of which tiles attend to which. The CPU
// references are in src/runtime/cpu/attention/tiles.rs.

#include "attention_tiles.cuh"

namespace tiled {

// An integer that sorts as the float does, NaN included.
__device__ inline u32 rank_of(float score) {
    const u32 bits = __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Sets a bit for each of the `count` highest ranks. Ties go to the earlier tile. The whole warp must call this.
__device__ inline void keep_highest(const u32* ranks, u32 tiles, u32 count, u32* words) {
    const u32 lane = threadIdx.x % WARP;
    // A radix search, two bits at a time, finds the highest threshold (`bar`) that at least `count` ranks reach.
    u32 bar = 0, reaching = tiles, above = 0;
    for (int shift = 30; shift >= 0 && reaching > count; shift -= 2) {
        u32 counts[3] = {};
        for (u32 tile = lane; tile < tiles; tile += WARP) {
            const u32 rank = ranks[tile];
            UNROLLED(i, 3) counts[i] += rank >= bar + ((i + 1) << shift);
        }
        UNROLLED(i, 3) counts[i] = __reduce_add_sync(ALL_LANES, counts[i]);
        UNROLLED(i, 3) if (counts[i] >= count) bar += 1u << shift, reaching = counts[i];
        UNROLLED(i, 3) if (counts[i] < count) above = max(above, counts[i]);
    }
    u32 ties_left = reaching > count ? count - above : count;
    for (u32 first = 0; first < tiles; first += WARP) {
        const bool exists = first + lane < tiles;
        const u32 rank = exists ? ranks[first + lane] : 0;
        const u32 ties = __ballot_sync(ALL_LANES, exists && rank == bar);
        const bool wins_tie = ties >> lane & 1 && __popc(ties & ((1u << lane) - 1)) < ties_left;
        const u32 word = __ballot_sync(ALL_LANES, rank > bar || wins_tie);
        if (lane == 0) words[first / WARP] = word;
        ties_left -= min(ties_left, __popc(ties));
    }
}

}  // namespace tiled

struct TileMeansParams {
    Matrix x, rows_of_tile, y;
};

// A thread takes one vector of `y`.
extern "C" __global__ void tile_means(const TileMeansParams p) {
    // A thread keeps this many loads in flight.
    constexpr u32 BATCH = 8;
    const auto [tile, vector] = thread_cell(p.y.cols / VECTOR);
    if (tile >= p.y.rows) return;
    Vector sum = {};
    u32 count = 0;
    for (u32 first = 0; first < (p.rows_of_tile.data ? tiled::ROWS : p.x.rows); first += BATCH) {
        int rows[BATCH];
        UNROLLED(j, BATCH) rows[j] = tiled::row_at(p.rows_of_tile, tile, first + j, p.x.rows);
        UNROLLED(j, BATCH) {
            const Vector term = to_floats<BF16>(tiled::load_bits(p.x, rows[j], vector * VECTOR));
            EACH(i) sum.e[i] += term.e[i];
            count += rows[j] != tiled::NO_ROW;
        }
    }
    EACH(i) sum.e[i] /= count;
    store_vector(p.y, tile, vector * VECTOR, sum);
}

struct SelectTilesParams {
    Matrix means, kept, ranks;
    u32 heads, size, dense_tiles, kept_tiles, first_item, end_item;
};

// A work item ranks all tiles for RANKED_TILES tiles of queries of one head. A block does one item after another in its
// own rows of `ranks`, so the scores of all heads never exist at once. Scores are f32, because a small rounding error
// can change which tile is chosen.
extern "C" __global__ void __launch_bounds__(tiled::SELECT_THREADS, 2) select_tiles(const SelectTilesParams p) {
    using namespace tiled;
    __shared__ __align__(16) Vector queries[HEAD_MAX / VECTOR][RANKED_TILES];
    const u32 tiles = p.means.rows, runs = (tiles + RANKED_TILES - 1) / RANKED_TILES;
    u32* own_ranks = p.ranks.at<u32>(blockIdx.x * RANKED_TILES, 0);
    // With the type known at compile time, the loads need not branch on it.
    Matrix f32_means = p.means;
    f32_means.dtype = F32;
    for (u32 item = p.first_item + blockIdx.x; item < p.end_item; item += gridDim.x) {
        const u32 head = item / runs, first = item % runs * RANKED_TILES;
        const u32 own_query = threadIdx.x % RANKED_TILES, own_vector = threadIdx.x / RANKED_TILES;
        if (own_vector < p.size / VECTOR) {
            const u32 row = min(first + own_query, tiles - 1);
            queries[own_vector][own_query] = load_vector(f32_means, row, head * p.size + own_vector * VECTOR);
        }
        __syncthreads();
        for (u32 tile = threadIdx.x; tile < tiles; tile += SELECT_THREADS) {
            float scores[RANKED_TILES] = {};
#pragma unroll 1
            for (u32 vector = 0; vector < p.size / VECTOR; vector++) {
                const Vector key = load_vector(f32_means, tile, (p.heads + head) * p.size + vector * VECTOR);
                UNROLLED(j, RANKED_TILES) EACH(i) scores[j] = fmaf(key.e[i], queries[vector][j].e[i], scores[j]);
            }
            UNROLLED(j, RANKED_TILES) own_ranks[j * tiles + tile] = tile < p.dense_tiles ? ~0u : rank_of(scores[j]);
        }
        __syncthreads();
        for (u32 j = threadIdx.x / WARP; j < min(RANKED_TILES, tiles - first); j += SELECT_THREADS / WARP) {
            const u32 count = first + j < p.dense_tiles ? tiles : p.dense_tiles + p.kept_tiles;
            u32* words = (u32*)p.kept.at<unsigned char>(first + j, head * (p.kept.cols / p.heads));
            keep_highest(own_ranks + j * tiles, tiles, count, words);
        }
    }
}
