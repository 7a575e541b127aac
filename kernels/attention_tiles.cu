// Sparse attention groups the sequence into tiles of up to 64 rows. These kernels compute each tile's mean, and make
// FastH3's choice of which tiles attend to which. The CPU references are in src/runtime/cpu/attention/tiles.rs.

// plan/src/kernel/attention.rs describes the fields of these two.
struct PooledKey {
    Matrix scores, values, key_means;
};

struct Pattern {
    Matrix rows_of_tile, kept;
    u32 dense_tiles;
    PooledKey pooled;
};

namespace tiled {

// These must match plan/src/sparse.rs.
constexpr u32 ROWS = TILE_ROWS;
constexpr int NO_ROW = -1;
constexpr u32 NO_TILE = 0xffffffffu;
// These must match plan/src/kernel/attention.rs and src/runtime/cuda/attention.rs.
constexpr u32 RANKED_TILES = 16, SELECT_THREADS = 256;
constexpr u32 HEAD_MAX = 128;

// The sequence's row at one place of a tile. Without a table, the tiles are consecutive runs of the `rows` rows.
__device__ inline int row_at(const Matrix& rows_of_tile, u32 tile, u32 place, u32 rows) {
    if (rows_of_tile.data) return *rows_of_tile.at<int>(tile, place);
    return tile * ROWS + place < rows ? (int)(tile * ROWS + place) : NO_ROW;
}

// Loads a vector of bf16, or gives zeros for NO_ROW.
__device__ inline uint4 load_bits(const Matrix& m, int row, u32 col) {
    return row == NO_ROW ? uint4{} : *(const uint4*)m.at<unsigned short>(row, col);
}

// Finds this block's head and tile of queries, and then visits the tiles of keys that the pattern keeps for them.
struct SparseWalk {
    u32 head, query_tile;
    const u32* words;
    u32 word_count, word = 0, bits;

    // The dense tiles of all heads come first, because a dense tile that began last would finish long after the rest.
    // Within either kind, the blocks of one head are neighbours, and share its keys and values through the L2 cache.
    __device__ SparseWalk(const Pattern& pattern, uint3 first_block) {
        const u32 tiles = pattern.kept.rows, block = first_block.x + blockIdx.x;
        word_count = (tiles + 31) / 32;
        const u32 heads = pattern.kept.cols / (4 * word_count), dense_blocks = heads * pattern.dense_tiles;
        const bool is_dense = block < dense_blocks;
        const u32 index = is_dense ? block : block - dense_blocks;
        const u32 count = is_dense ? pattern.dense_tiles : tiles - pattern.dense_tiles;
        head = index / count;
        query_tile = index % count + (is_dense ? 0 : pattern.dense_tiles);
        words = (const u32*)pattern.kept.at<unsigned char>(query_tile, 4 * head * word_count);
        bits = words[0];
    }

    __device__ u32 next() {
        while (!bits) {
            if (++word >= word_count) return NO_TILE;
            bits = words[word];
        }
        const u32 tile = 32 * word + __ffs(bits) - 1;
        bits &= bits - 1;
        return tile;
    }
};

// A tile with few rows leaves its last warps idle. Rotating the warps' roles from block to block spreads the work over
// an SM's four tensor cores.
__device__ inline u32 warp_in_turn() { return (threadIdx.x / WARP + blockIdx.x) % (flash::THREADS / WARP); }

// The pooled key's share of a query's softmax. `exact_log2` is the logarithm of the sum of the other keys' weights,
// with those keys centred on the pooled key's means.
__device__ inline float pooled_share(const PooledKey& pooled, u32 tile, u32 head, float exact_log2) {
    return __fdividef(1, 1 + flash::power_of_two(exact_log2 - *pooled.scores.at<float>(tile, head)));
}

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
