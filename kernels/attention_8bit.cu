// Dense and sparse attention with int8 queries and keys, and e4m3 softmax weights and values. The CPU references are in
// src/runtime/cpu/attention/quantised.rs.
//
// Two things keep a long sequence accurate. First, softmax weights are quantised relative to the highest weight of
// their own tile, so a peak in another tile cannot make them underflow. Second, the tensor cores, whose FP8 sums are
// coarse, only ever sum one tile. Each tile's sums are then scaled and added to the result in ordinary f32 arithmetic.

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

__device__ inline void multiply_int8(u32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if __CUDA_ARCH__ >= 890
__device__ inline void multiply_e4m3(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline u32 pack_e4m3(const float (&four)[4]) {
    u32 packed;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; "
        "mov.b32 %0, {low, high}; }"
        : "=r"(packed)
        : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
    return packed;
}
#else
// Older GPUs have no FP8, and 8-bit attention is refused on them. The rest of the module must still compile.
__device__ inline void multiply_e4m3(float (&)[4], const u32 (&)[4], u32, u32) { __trap(); }
__device__ inline u32 pack_e4m3(const float (&)[4]) { return 0; }
#endif

// Rows of 8-bit values in shared memory. Their vectors are swizzled, so that an ldmatrix meets each bank once.
template <u32 COUNT, u32 BYTES> struct Tile {
    static constexpr u32 VECTORS = BYTES / 16;
    uint4 vectors[COUNT * VECTORS];

    __device__ uint4* at(u32 row, u32 vector) {
        return &vectors[row * VECTORS + (vector ^ row * VECTORS / 8 % VECTORS)];
    }
    __device__ u32 address(u32 row, u32 vector) { return (u32)__cvta_generic_to_shared(at(row, vector)); }

    // A lane gets two neighbouring scores from each of two MMAs, but must supply four neighbouring weights to the MMA
    // with the values. Interleaving each run of 16 keys makes those the same four, so no shuffle is needed.
    template <bool INTERLEAVES> __device__ void fetch(const unsigned char* bytes) {
        const u32 vector = threadIdx.x % VECTORS, row = threadIdx.x / VECTORS;
        const u32 place = INTERLEAVES ? (row & ~14u) | (row & 2) << 2 | (row & 12) >> 1 : row;
        const u32 first = address(place, vector);
        const uint4* source = (const uint4*)bytes + threadIdx.x;
        UNROLLED(i, COUNT * VECTORS / THREADS) flash::start_copy(first + i * THREADS * 16, source + i * THREADS, true);
    }
};

// One stage of the double buffer: a tile's keys and values.
template <u32 HEAD> struct Stage {
    Tile<ROWS, HEAD> keys;
    Tile<HEAD, ROWS> values;

    __device__ void fetch(const QuantisedTiles& quantised, u32 row) {
        keys.template fetch<true>(quantised.keys.at<unsigned char>(row, 0));
        values.template fetch<false>(quantised.values.at<unsigned char>(row, 0));
    }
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
            peak[band][half] = flash::minus_infinity();
        }
    }

    __device__ u32 row(u32 band, u32 half) const { return first_row + band * 16 + half * 8 + lane / 4; }

    // Computes a tile's weights, one band at a time. Without the __syncwarp, the compiler interleaves the bands and
    // runs out of registers.
    template <bool IS_PARTIAL>
    __device__ void compute_weights(Tile<QUERIES, HEAD>& queries, Tile<ROWS, HEAD>& keys, const TileInfo& tile) {
        const u32 first_query = queries.address(first_row + lane % 16, lane / 16);
        const u32 first_key = keys.address(lane / 16 * 8 + lane % 8, lane / 8 % 2);
        UNROLLED(band, BANDS) {
            if (band > 0) __syncwarp();
            u32 scores[ROWS / 8][4], q[4], k[4];
            UNROLLED(n, ROWS / 8) UNROLLED(i, 4) scores[n][i] = __float_as_uint(BIAS);
            UNROLLED(depth, HEAD / 32) {
                flash::load_fragments(q, (first_query ^ depth * 32) + band * 16 * HEAD);
                UNROLLED(n, ROWS / 16) {
                    flash::load_fragments(k, (first_key ^ depth * 32) + n * 16 * HEAD);
                    multiply_int8(scores[2 * n], q, k[0], k[1]);
                    multiply_int8(scores[2 * n + 1], q, k[2], k[3]);
                }
            }
            if (IS_PARTIAL) UNROLLED(n, ROWS / 8) UNROLLED(i, 4) {
                const int key = n / 2 * 16 + n % 2 * 2 + i % 2, keys_from_own = (int)tile.rows - lane % 4 * 4;
                if (key >= keys_from_own) scores[n][i] = __float_as_uint(flash::minus_infinity());
            }
            UNROLLED(half, 2) softmax(scores, band, half, query_scale[band][half] * tile.key_scale);
        }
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
                four[i] = flash::power_of_two(fmaf(score, scale, offset));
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
            const float shrink = flash::power_of_two(peak[band][half] - higher);
            total[band][half] *= shrink;
            UNROLLED(n, HEAD / 8) UNROLLED(i, 2) output[band][n][2 * half + i] *= shrink;
            peak[band][half] = higher;
        }
    }

    __device__ void add_values(Tile<HEAD, ROWS>& values, float value_scale) {
        float factor[BANDS][2];
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float worth = flash::power_of_two(tile_peak[band][half] - peak[band][half]);
            total[band][half] = fmaf(tile_total[band][half], worth, total[band][half]);
            factor[band][half] = worth * value_scale;
        }
        const u32 first = values.address(lane % 8, lane / 8);
        UNROLLED(n, HEAD / 8) {
            // The barrier keeps the compiler from loading further ahead. That would spill registers on sm_89, and on
            // sm_90, which converts FP8 operands to f16.
            if (__CUDA_ARCH__ <= 900) __syncwarp();
            u32 v[4];
            flash::load_fragments(v, first + n * 8 * ROWS);
            UNROLLED(band, BANDS) {
                float sums[4] = {};
                multiply_e4m3(sums, weights[band][0], v[0], v[1]);
                multiply_e4m3(sums, weights[band][1], v[2], v[3]);
                UNROLLED(i, 4) output[band][n][i] = fmaf(sums[i], factor[band][i / 2], output[band][n][i]);
            }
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
template <u32 HEAD, u32 QUERIES>
__device__ inline void quantise_queries(Tile<QUERIES, HEAD>& queries, float* scales, const Matrix& q,
                                        const Matrix& rows_of_tile, u32 tile) {
    constexpr u32 VECTORS = HEAD / VECTOR, ROUNDS = QUERIES * VECTORS / THREADS;
    const u32 vector = threadIdx.x % VECTORS;
    auto place_in = [](u32 round) { return round * (THREADS / VECTORS) + threadIdx.x / VECTORS; };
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
        if (vector == 0) scales[place] = scale * (flash::LOG2_E / sqrtf((float)HEAD));
    }
}

// Visits every tile of keys in order, for the 128 queries of a block. The grid is (blocks of queries, heads).
struct DenseWalk {
    const u32 tiles, head, query_tile;
    u32 tile = 0;

    __device__ DenseWalk(u32 tiles, uint3 first_block)
        : tiles(tiles),
          head(first_block.y + blockIdx.y),
          query_tile((first_block.x + blockIdx.x) * (flash::QUERIES / ROWS)) {}

    __device__ u32 next() { return tile < tiles ? tile++ : NO_TILE; }
};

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
    quantise_queries(queries, (float*)&stages[1], q, rows_of_tile, walk.query_tile);
    __syncthreads();
    constexpr bool IS_SPARSE = QUERIES == ROWS;
    Warp<HEAD, QUERIES> warp(IS_SPARSE ? tiled::warp_in_turn() : threadIdx.x / WARP, (const float*)&stages[1]);
    const bool has_queries =
        !IS_SPARSE || __any_sync(ALL_LANES, *rows_of_tile.at<int>(walk.query_tile, warp.first_row) != NO_ROW);
    for (u32 stage = 0; tile != NO_TILE; stage ^= 1) {
        const TileInfo tile_info = *(const TileInfo*)quantised.tile_info.at<float>(first_tile + tile, 0);
        tile = walk.next();
        flash::await_fetch();
        if (tile != NO_TILE) stages[stage ^ 1].fetch(quantised, first_tile + tile);
        if (!has_queries) continue;
        auto& [keys, values] = stages[stage];
        if (__any_sync(ALL_LANES, tile_info.rows < ROWS)) warp.template compute_weights<true>(queries, keys, tile_info);
        else warp.template compute_weights<false>(queries, keys, tile_info);
        warp.raise_peaks();
        warp.add_values(values, tile_info.value_scale);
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

struct QuantiseTilesParams {
    Matrix keys, values, key_means, value_means, rows_of_tile;
    QuantisedTiles quantised;
};

// The grid is (tiles, heads). Each thread takes one vector of each of four neighbouring rows.
extern "C" __global__ void quantise_tiles(const QuantiseTilesParams p) {
    using namespace flash8;
    constexpr u32 RUN = 4, RUNS = ROWS / RUN;
    __shared__ u32 largest_of_warp[2][WARP];
    const u32 vectors = blockDim.x / RUNS, size = vectors * VECTOR, tile = blockIdx.x;
    const u32 tile_row = blockIdx.y * gridDim.x + tile;
    // Neighbouring threads write neighbouring bytes. They lie along one key, but across the values, which are stored
    // transposed.
    const Cell key = {threadIdx.x / vectors * RUN, threadIdx.x % vectors * VECTOR};
    const Cell value = {threadIdx.x % RUNS * RUN, threadIdx.x / RUNS * VECTOR};
    auto load_centred = [&](Vector(&run)[RUN], const Matrix& x, const Matrix& means, Cell cell) {
        const Vector mean = load_vector(means, 0, blockIdx.y * size + cell.col);
        UNROLLED(j, RUN) {
            const int row = tiled::row_at(p.rows_of_tile, tile, cell.row + j, x.rows);
            run[j] = to_floats<BF16>(tiled::load_bits(x, row, blockIdx.y * size + cell.col));
            if (row != NO_ROW) EACH(i) run[j].e[i] -= mean.e[i];
        }
    };
    Vector k[RUN], v[RUN];
    load_centred(k, p.keys, p.key_means, key);
    load_centred(v, p.values, p.value_means, value);

    u32 largest[2] = {};
    UNROLLED(j, RUN) {
        rotate(k[j], ROTATION);
        largest[0] = max(largest[0], largest_bits(k[j]));
        largest[1] = max(largest[1], largest_bits(v[j]));
    }
    UNROLLED(i, 2) {
        largest[i] = __reduce_max_sync(ALL_LANES, largest[i]);
        if (threadIdx.x % WARP == 0) largest_of_warp[i][threadIdx.x / WARP] = largest[i];
    }
    const bool is_row = threadIdx.x < ROWS && tiled::row_at(p.rows_of_tile, tile, threadIdx.x, p.keys.rows) != NO_ROW;
    const u32 rows = __syncthreads_count(is_row), warp = threadIdx.x % (blockDim.x / WARP);
    UNROLLED(i, 2) largest[i] = __reduce_max_sync(ALL_LANES, largest_of_warp[i][warp]);
    const TileInfo tile_info = {__uint_as_float(largest[0]) / 127, __uint_as_float(largest[1]) / 448, (float)rows};
    if (threadIdx.x == 0) *(TileInfo*)p.quantised.tile_info.at<float>(tile_row, 0) = tile_info;

    const float key_inverse = 1 / tile_info.key_scale, value_inverse = 1 / tile_info.value_scale;
    UNROLLED(j, RUN) {
        unsigned char* target = p.quantised.keys.at<unsigned char>(tile_row, (key.row + j) * size + key.col);
        *(uint2*)target = to_int8(k[j], key_inverse);
    }
    EACH(i) {
        u32 four = 0;
        UNROLLED(j, RUN) four |= to_e4m3(v[j].e[i] * value_inverse) << 8 * j;
        *(u32*)p.quantised.values.at<unsigned char>(tile_row, (value.col + i) * ROWS + value.row) = four;
    }
}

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

#define ATTENTION_8BIT(dense_name, sparse_name, head)                                                                \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) dense_name(const Attention8BitParams p) {        \
        const flash8::DenseWalk walk(p.quantised.keys.rows / (p.queries.cols / head), p.first_block);                \
        flash8::attend<head, flash::QUERIES>(p.queries, p.quantised, p.value_means, {}, walk);                       \
    }                                                                                                                \
    extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) sparse_name(const SparseAttention8BitParams p) { \
        const tiled::SparseWalk walk(p.pattern, p.first_block);                                                      \
        flash8::attend<head, tiled::ROWS>(p.queries, p.quantised, p.value_means, p.pattern, walk);                   \
    }

ATTENTION_8BIT(attention_8bit_64, attention_8bit_sparse_64, 64)
ATTENTION_8BIT(attention_8bit_128, attention_8bit_sparse_128, 128)
