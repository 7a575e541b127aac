// What the kernels of 8-bit attention share. It has int8 queries and keys, and e4m3 softmax weights and values. The CPU
// references are in src/runtime/cpu/attention/quantised.rs.
//
// Two things keep a long sequence accurate. First, softmax weights are quantised relative to the highest weight of
// their own tile, so a peak in another tile cannot make them underflow. Second, the tensor cores, whose FP8 sums are
// coarse, only ever sum one tile. Each tile's sums are then scaled and added to the result in ordinary f32 arithmetic.

#pragma once

#include "attention_tiles.cuh"
#include "quantise.cuh"

// Keys and values in 8 bits. plan/src/kernel/attention.rs describes the fields.
struct QuantisedTiles {
    Matrix keys, values, tile_info;
};

namespace flash8 {

using flash::THREADS;
using tiled::NO_ROW, tiled::NO_TILE, tiled::ROWS;

// The next four constants must match the CPU reference.
//
// Queries and keys get the same rotation, in groups of this many channels. That leaves their dot products unchanged,
// and spreads an outlier channel over the others.
constexpr u32 ROTATION = 64;
// This floor keeps every scale above zero. A masked score is minus infinity, which a scale of zero would turn into NaN.
constexpr float LARGEST_MIN = 1e-12f;
// A tile's highest weight is scaled to 256, which leaves e4m3 17 powers of two below it.
constexpr float TOP_WEIGHT_LOG2 = 8;
// An integer sum that starts from this float's bits reads, as a float, as BIAS plus the sum. That saves a conversion.
constexpr float BIAS = 0x1.8p23f;

// One row of QuantisedTiles::tile_info.
struct TileInfo {
    float key_scale, value_scale, rows;
};

// Magnitudes are compared by their bits, under which NaN is the largest. A NaN thus reaches the scale and the result.
__device__ inline u32 largest_bits(const Vector& v, u32 largest = __float_as_uint(LARGEST_MIN)) {
    EACH(i) largest = max(largest, __float_as_uint(fabsf(v.e[i])));
    return largest;
}

__device__ inline uint2 to_int8(const Vector& v, float inverse_scale) {
    u32 words[2] = {};
    EACH(i) words[i / 4] |= (__float_as_uint(fmaf(v.e[i], inverse_scale, BIAS)) & 0xff) << i % 4 * 8;
    return {words[0], words[1]};
}

// A lane gets two neighbouring scores from each of two MMAs, but must supply four neighbouring weights to the MMA with
// the values. Interleaving each run of 16 keys makes those the same four, so no shuffle is needed. This gives the place
// of a key within its stored tile.
__device__ inline u32 key_place(u32 key) { return (key & ~14u) | (key & 2) << 2 | (key & 12) >> 1; }

#if __CUDA_ARCH__ >= 890
__device__ inline u32 pack_e4m3(const float (&four)[4]) {
    u32 packed;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
        "mov.b32 %0, {low, high}; }"
        : "=r"(packed)
        : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
    return packed;
}
#else
// Older GPUs have no FP8, and 8-bit attention is refused on them. The kernels must still compile.
__device__ inline u32 pack_e4m3(const float (&)[4]) { return 0; }
#endif

// Rows of 8-bit values in shared memory. Their vectors are swizzled, so that an ldmatrix meets each bank once.
// TMA and wgmma swizzle rows of 64 and of 128 bytes in the same way.
template <u32 COUNT, u32 BYTES> struct Tile {
    static constexpr u32 VECTORS = BYTES / 16;
    uint4 vectors[COUNT * VECTORS];

    __device__ uint4* at(u32 row, u32 vector) {
        return &vectors[row * VECTORS + (vector ^ row * VECTORS / 8 % VECTORS)];
    }
    __device__ u32 address(u32 row, u32 vector) { return (u32)__cvta_generic_to_shared(at(row, vector)); }
};

// One warp's queries, in bands of 16. A lane sees two rows of each band.
template <u32 HEAD, u32 QUERIES> struct Warp {
    static constexpr u32 BANDS = QUERIES / (THREADS / WARP) / 16;
    const u32 lane = threadIdx.x % WARP, first_row;
    float output[BANDS][HEAD / 8][4] = {};
    // A peak is a row's highest score so far, in log2 units. A total is this lane's share of the row's sum of weights.
    float query_scale[BANDS][2], peak[BANDS][2], total[BANDS][2] = {};
    // The current tile's quantised weights, and that tile's own peaks and totals.
    u32 weights[BANDS][ROWS / 32][4];
    float tile_peak[BANDS][2], tile_total[BANDS][2];

    __device__ Warp(u32 index, const float* query_scales) : first_row(index * BANDS * 16) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            query_scale[band][half] = query_scales[row(band, half)];
            peak[band][half] = minus_infinity();
        }
    }

    __device__ u32 row(u32 band, u32 half) const { return first_row + band * 16 + half * 8 + lane / 4; }

    // Turns one band's integer scores, which started from BIAS, into the tile's quantised weights.
    template <bool IS_PARTIAL> __device__ void weigh(u32 (&scores)[ROWS / 8][4], u32 band, const TileInfo& tile) {
        if (IS_PARTIAL) UNROLLED(n, ROWS / 8) UNROLLED(i, 4) {
            const int key = n / 2 * 16 + n % 2 * 2 + i % 2, keys_from_own = (int)tile.rows - lane % 4 * 4;
            if (key >= keys_from_own) scores[n][i] = __float_as_uint(minus_infinity());
        }
        UNROLLED(half, 2) softmax(scores, band, half, query_scale[band][half] * tile.key_scale);
    }

    __device__ void softmax(const u32 (&scores)[ROWS / 8][4], u32 band, u32 half, float scale) {
        int top_bits = 0;
        UNROLLED(n, ROWS / 8) UNROLLED(i, 2) top_bits = max(top_bits, (int)scores[n][2 * half + i]);
        top_bits = max(top_bits, __shfl_xor_sync(ALL_LANES, top_bits, 1));
        const float top = __int_as_float(max(top_bits, __shfl_xor_sync(ALL_LANES, top_bits, 2)));
        const float offset = fmaf(-top, scale, TOP_WEIGHT_LOG2);
        tile_peak[band][half] = __fmul_rn(top - BIAS, scale);
        tile_total[band][half] = 0;
        UNROLLED(run, ROWS / 16) {
            float four[4];
            UNROLLED(i, 4) {
                const float score = __uint_as_float(scores[2 * run + i / 2][2 * half + i % 2]);
                four[i] = power_of_two(fmaf(score, scale, offset));
            }
            tile_total[band][half] += (four[0] + four[1]) + (four[2] + four[3]);
            weights[band][run / 2][run % 2 * 2 + half] = pack_e4m3(four);
        }
    }

    // Rescales the running sums if this tile raised a row's peak. In a long sequence, few tiles do.
    __device__ void raise_peaks() {
        bool is_higher = false;
        UNROLLED(band, BANDS) UNROLLED(half, 2) is_higher |= tile_peak[band][half] > peak[band][half];
        if (__any_sync(ALL_LANES, is_higher)) UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float higher = fmaxf(peak[band][half], tile_peak[band][half]);
            const float shrink = power_of_two(peak[band][half] - higher);
            total[band][half] *= shrink;
            UNROLLED(n, HEAD / 8) UNROLLED(i, 2) output[band][n][2 * half + i] *= shrink;
            peak[band][half] = higher;
        }
    }

    // Adds the tile's weights to the totals. Each row's sums over the tile's values must be multiplied by its `factor`.
    __device__ void add_totals(float value_scale, float (&factor)[BANDS][2]) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float worth = power_of_two(tile_peak[band][half] - peak[band][half]);
            total[band][half] = fmaf(tile_total[band][half], worth, total[band][half]);
            factor[band][half] = worth * value_scale;
        }
    }

    // The keys were centred on the pooled key's means, so the two kinds of score can be compared as they are.
    __device__ void add_pooled_key(const PooledKey& pooled, u32 tile, u32 head, const float* value_means) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float sum = sum_over_lanes(total[band][half], 4);
            const float exact_log2 = peak[band][half] + __log2f(sum) - TOP_WEIGHT_LOG2;
            const float share = tiled::pooled_share(pooled, tile, head, exact_log2);
            UNROLLED(n, HEAD / 8) {
                const u32 col = n * 8 + lane % 4 * 2;
                const float2 value = __ldg((const float2*)pooled.values.at<float>(tile, head * HEAD + col));
                const float2 mean = __ldg((const float2*)&value_means[col]);
                float* sums = &output[band][n][2 * half];
                sums[0] += share * ((value.x - mean.x) * sum - sums[0]);
                sums[1] += share * ((value.y - mean.y) * sum - sums[1]);
            }
        }
    }

    // The weights sum to one, so the mean that was subtracted from the values can simply be added to the result.
    __device__ void finish(Matrix q, const Matrix& rows_of_tile, u32 tile, const float* value_means) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float inverse = 1 / sum_over_lanes(total[band][half], 4);
            const int target = tiled::row_at(rows_of_tile, tile, row(band, half), q.rows);
            if (target != NO_ROW) UNROLLED(n, HEAD / 8) {
                const u32 col = n * 8 + lane % 4 * 2;
                const float2 mean = __ldg((const float2*)&value_means[col]);
                const float* sums = &output[band][n][2 * half];
                *(u32*)q.at<unsigned short>(target, col) =
                    pack<BF16>(fmaf(sums[0], inverse, mean.x), fmaf(sums[1], inverse, mean.y));
            }
        }
    }
};

// Each query has its own scale. The stored scale also includes the softmax's factor, and gives scores in log2 units.
// THREADS threads share the work, and `thread` is this one's index among them.
template <u32 HEAD, u32 QUERIES>
__device__ inline void quantise_queries(Tile<QUERIES, HEAD>& queries, float* scales, const Matrix& q,
                                        const Matrix& rows_of_tile, u32 tile, u32 thread) {
    constexpr u32 VECTORS = HEAD / VECTOR, ROUNDS = QUERIES * VECTORS / THREADS;
    const u32 vector = thread % VECTORS;
    auto place_in = [&](u32 round) { return round * (THREADS / VECTORS) + thread / VECTORS; };
    // All the loads start before any is used. A sparse block runs so briefly that waiting for each in turn would show.
    int rows[ROUNDS];
    uint4 bits[ROUNDS];
    UNROLLED(round, ROUNDS) rows[round] = tiled::row_at(rows_of_tile, tile, place_in(round), q.rows);
    UNROLLED(round, ROUNDS) bits[round] = tiled::load_bits(q, rows[round], vector * VECTOR);
    UNROLLED(round, ROUNDS) {
        const u32 place = place_in(round);
        Vector v = to_floats<BF16>(bits[round]);
        rotate(v, ROTATION);
        u32 largest = largest_bits(v);
        for (u32 step = 1; step < VECTORS; step *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
        const float scale = __uint_as_float(largest) * (1.f / 127);
        ((uint2*)queries.at(place, vector / 2))[vector % 2] = to_int8(v, __fdividef(1, scale));
        if (vector == 0) scales[place] = scale * (LOG2_E / sqrtf((float)HEAD));
    }
}

// Visits every tile of keys in order, for a block of `query_tiles` tiles of queries. The grid is (blocks, heads).
struct DenseWalk {
    const u32 tiles, head, query_tile;
    u32 tile = 0;

    __device__ DenseWalk(u32 tiles, uint3 first_block, u32 query_tiles)
        : tiles(tiles), head(first_block.y + blockIdx.y), query_tile((first_block.x + blockIdx.x) * query_tiles) {}

    __device__ u32 next() { return tile < tiles ? tile++ : NO_TILE; }
};

}  // namespace flash8
