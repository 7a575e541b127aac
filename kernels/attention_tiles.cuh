// Sparse attention groups the sequence into tiles of up to 64 rows. A pattern says which tiles attend to which.

#pragma once

#include "attention.cuh"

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
    return __fdividef(1, 1 + power_of_two(exact_log2 - *pooled.scores.at<float>(tile, head)));
}

}  // namespace tiled
