// Computes the mean of each tile of the sequence, and makes FastH3's choice of which tiles attend to which. The CPU
// references are in src/runtime/cpu/attention/tiles.rs.

#include "attention_tiles.cuh"

namespace tiled {

// An integer that sorts as the float does, NaN included.
__device__ inline u32 rank_of(float score) {
    const u32 bits = __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Sets the first `count` bits of a mask of `tiles` bits, and clears the others. The whole warp must call this.
__device__ inline void keep_first(u32 tiles, u32 count, u32* words) {
    for (u32 first = threadIdx.x % WARP * WARP; first < tiles; first += WARP * WARP) {
        words[first / WARP] = count >= first + WARP ? ~0u : count > first ? (1u << (count - first)) - 1 : 0;
    }
    __syncwarp();
}

// Sets a bit for each of the `count` highest ranks from `start` to `end`. Ties go to the earlier tile. The whole warp
// must call this.
__device__ inline void keep_highest(const u32* ranks, u32 start, u32 end, u32 count, u32* words) {
    const u32 lane = threadIdx.x % WARP;
    // A radix search, two bits at a time, finds the highest threshold (`bar`) that at least `count` ranks reach.
    u32 bar = 0, reaching = end - start, above = 0;
    for (int shift = 30; shift >= 0 && reaching > count; shift -= 2) {
        u32 counts[3] = {};
        for (u32 tile = start + lane; tile < end; tile += WARP) {
            const u32 rank = ranks[tile];
            UNROLLED(i, 3) counts[i] += rank >= bar + ((i + 1) << shift);
        }
        UNROLLED(i, 3) counts[i] = __reduce_add_sync(ALL_LANES, counts[i]);
        UNROLLED(i, 3) if (counts[i] >= count) bar += 1u << shift, reaching = counts[i];
        UNROLLED(i, 3) if (counts[i] < count) above = max(above, counts[i]);
    }
    u32 ties_left = reaching > count ? count - above : count;
    for (u32 first = start / WARP * WARP; first < end; first += WARP) {
        const bool exists = first + lane >= start && first + lane < end;
        const u32 rank = exists ? ranks[first + lane] : 0;
        const u32 ties = __ballot_sync(ALL_LANES, exists && rank == bar);
        const bool wins_tie = ties >> lane & 1 && __popc(ties & ((1u << lane) - 1)) < ties_left;
        const u32 word = __ballot_sync(ALL_LANES, rank > bar || wins_tie);
        if (lane == 0) words[first / WARP] |= word;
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
    for (u32 first = 0; first < (p.rows_of_tile.data ? p.rows_of_tile.cols : p.x.rows); first += BATCH) {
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
    Matrix means, regions, kept, ranks;
    u32 heads, size, dense_tiles, first_item, end_item;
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
            UNROLLED(j, RANKED_TILES) own_ranks[j * tiles + tile] = rank_of(scores[j]);
        }
        __syncthreads();
        for (u32 j = threadIdx.x / WARP; j < min(RANKED_TILES, tiles - first); j += SELECT_THREADS / WARP) {
            u32* words = (u32*)p.kept.at<unsigned char>(first + j, head * (p.kept.cols / p.heads));
            const bool is_dense = first + j < p.dense_tiles;
            keep_first(tiles, is_dense ? tiles : p.dense_tiles, words);
            if (is_dense) continue;
            for (u32 region = 0, start = p.dense_tiles; region < p.regions.rows; region++) {
                const u32 end = start + *p.regions.at<u32>(region, 0);
                keep_highest(own_ranks + j * tiles, start, end, *p.regions.at<u32>(region, 1), words);
                start = end;
            }
        }
    }
}

struct SplitTilesParams {
    Matrix kept, tile_of_part, y;
};

// A thread takes one word of `y`.
extern "C" __global__ void split_tiles(const SplitTilesParams p) {
    const auto [query, word] = thread_cell(p.y.cols / 4);
    if (query >= p.y.rows) return;
    const u32 part_words = (p.y.rows + 31) / 32, tile_words = (p.kept.rows + 31) / 32;
    const u32 head = word / part_words, first = word % part_words * 32;
    const u32* kept = (const u32*)p.kept.at<unsigned char>(*p.tile_of_part.at<u32>(query, 0), 4 * head * tile_words);
    u32 bits = 0;
    for (u32 part = first; part < min(first + 32, p.y.rows); part++) {
        const u32 tile = *p.tile_of_part.at<u32>(part, 0);
        bits |= (kept[tile / 32] >> tile % 32 & 1) << part % 32;
    }
    *(u32*)p.y.at<unsigned char>(query, 4 * word) = bits;
}
