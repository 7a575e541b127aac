// Sol-Attn's routing: which tiles attend exactly to which, and one pooled key for all the rest. The sparse kernels do
// the attention itself. The CPU references are in src/runtime/cpu/attention/sol.rs.

#include "attention_tiles.cuh"

struct ColumnMomentsParams {
    Matrix x, y;
};

// A thread takes one column.
extern "C" __global__ void column_moments(const ColumnMomentsParams p) {
    const u32 col = blockIdx.x * blockDim.x + threadIdx.x;
    if (col >= p.x.cols) return;
    float mean = 0, squares = 0;
#pragma unroll 8
    for (u32 row = 0; row < p.x.rows; row++) mean += *p.x.at<float>(row, col);
    mean /= p.x.rows;
#pragma unroll 8
    for (u32 row = 0; row < p.x.rows; row++) {
        const float deviation = *p.x.at<float>(row, col) - mean;
        squares = fmaf(deviation, deviation, squares);
    }
    *p.y.at<float>(0, col) = mean;
    *p.y.at<float>(1, col) = squares / p.x.rows;
}

// plan/src/kernel/attention.rs describes the fields.
struct RouteTilesParams {
    Matrix means, key_moments, kept, pooled_scores, pooled_values;
    u32 heads, size, rows, prefix_tiles, first_audio_tile;
    float tau;
    uint3 first_block;
};

namespace sol {

using flash::THREADS;
using tiled::HEAD_MAX, tiled::RANKED_TILES, tiled::ROWS;

constexpr float VARIANCE_MIN = 1e-6f;

// One block's tiles of queries, with an online softmax over the tiles of keys that they do not keep. It visits those
// THREADS at a time. All of it is f32, because a small rounding error can change which tile is kept.
struct Router {
    // The mean queries, scaled so that scores come out in log2 units.
    Vector queries[HEAD_MAX / VECTOR][RANKED_TILES];
    // For the current tiles of keys: first their scores, and then their weights.
    float weights[RANKED_TILES][THREADS];
    float thresholds[RANKED_TILES], peaks[RANKED_TILES], totals[RANKED_TILES], shrinks[RANKED_TILES];

    __device__ void begin(const RouteTilesParams& p, u32 head, u32 first_query) {
        const float scale_log2 = LOG2_E / sqrtf((float)p.size);
        if (threadIdx.x < p.size) UNROLLED(j, RANKED_TILES) {
            const float mean = *p.means.at<float>(min(first_query + j, p.means.rows - 1), head * p.size + threadIdx.x);
            queries[threadIdx.x / VECTOR][j].e[threadIdx.x % VECTOR] = mean * scale_log2;
        }
        __syncthreads();
        if (threadIdx.x < RANKED_TILES) {
            float variance = VARIANCE_MIN;
            for (u32 channel = 0; channel < p.size; channel++) {
                const float query = queries[channel / VECTOR][threadIdx.x].e[channel % VECTOR];
                variance = fmaf(query * query, *p.key_moments.at<float>(1, head * p.size + channel), variance);
            }
            thresholds[threadIdx.x] = p.tau * sqrtf(variance);
            peaks[threadIdx.x] = minus_infinity();
            totals[threadIdx.x] = 0;
        }
        __syncthreads();
    }

    // Each thread scores one tile of keys. A tile that is kept, or is past the end, gets a score of minus infinity.
    __device__ void route(const RouteTilesParams& p, u32 head, u32 first_query, u32 first_key) {
        const u32 tiles = p.means.rows, tile = first_key + threadIdx.x;
        // With the type known at compile time, the loads need not branch on it.
        Matrix means = p.means, moments = p.key_moments;
        means.dtype = moments.dtype = F32;
        float scores[RANKED_TILES] = {};
#pragma unroll 1
        for (u32 vector = 0; vector < p.size / VECTOR && tile < tiles; vector++) {
            const u32 col = head * p.size + vector * VECTOR;
            const Vector key = load_vector(means, tile, p.heads * p.size + col), centre = load_vector(moments, 0, col);
            UNROLLED(j, RANKED_TILES) EACH(i) {
                scores[j] = fmaf(key.e[i] - centre.e[i], queries[vector][j].e[i], scores[j]);
            }
        }
        UNROLLED(j, RANKED_TILES) {
            const u32 query = first_query + j;
            const bool is_neighbour = tile + 1 >= query && tile <= query + 1;
            const bool is_audio = query >= p.first_audio_tile && query < p.prefix_tiles;
            const bool is_kept = scores[j] > thresholds[j] || is_neighbour || tile < p.prefix_tiles || is_audio;
            const u32 word = __ballot_sync(ALL_LANES, is_kept && tile < tiles);
            if (threadIdx.x % WARP == 0 && tile < tiles && query < tiles) {
                *(u32*)p.kept.at<unsigned char>(query, head * (p.kept.cols / p.heads) + tile / 8) = word;
            }
            weights[j][threadIdx.x] = is_kept || tile >= tiles ? minus_infinity() : scores[j];
        }
        __syncthreads();
    }

    // Turns the scores into weights relative to each query's peak. A tile weighs as many keys as it has rows.
    __device__ void softmax(u32 rows, u32 first_key) {
        const u32 lane = threadIdx.x % WARP;
        for (u32 j = threadIdx.x / WARP; j < RANKED_TILES; j += THREADS / WARP) {
            const float old_peak = peaks[j];
            float peak = old_peak, total = 0;
            UNROLLED(n, THREADS / WARP) peak = fmaxf(peak, weights[j][n * WARP + lane]);
            for (u32 step = 1; step < WARP; step *= 2) peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, step));
            // Until some tile is skipped there is no peak, and infinity less infinity would be NaN.
            const float base = peak == minus_infinity() ? 0 : peak;
            UNROLLED(n, THREADS / WARP) {
                const u32 place = n * WARP + lane, first_row = min((first_key + place) * ROWS, rows);
                weights[j][place] = power_of_two(weights[j][place] - base) * min(ROWS, rows - first_row);
                total += weights[j][place];
            }
            total = sum_over_lanes(total, WARP);
            if (lane == 0) {
                shrinks[j] = power_of_two(old_peak - base);
                totals[j] = totals[j] * shrinks[j] + total;
                peaks[j] = peak;
            }
        }
        __syncthreads();
    }

    // Each thread sums one channel of the mean values.
    __device__ void add_values(float (&sums)[RANKED_TILES], const Matrix& means, u32 col, u32 first_key) {
        UNROLLED(j, RANKED_TILES) sums[j] *= shrinks[j];
        for (u32 place = 0; place < min(THREADS, means.rows - first_key); place += 4) {
            float values[4];
            UNROLLED(i, 4) values[i] = *means.at<float>(min(first_key + place + i, means.rows - 1), col);
            UNROLLED(j, RANKED_TILES) {
                const float4 four = *(const float4*)&weights[j][place];
                sums[j] += four.x * values[0] + four.y * values[1] + four.z * values[2] + four.w * values[3];
            }
        }
    }
};

}  // namespace sol

// The whole grid is (runs of RANKED_TILES tiles of queries, heads). One launch covers the part from `first_block` on.
extern "C" __global__ void __launch_bounds__(flash::THREADS, 4) route_tiles(const RouteTilesParams p) {
    using namespace sol;
    __shared__ __align__(16) Router router;
    const u32 first_query = (p.first_block.x + blockIdx.x) * RANKED_TILES, head = p.first_block.y + blockIdx.y;
    const u32 col = head * p.size + threadIdx.x;
    float sums[RANKED_TILES] = {};
    router.begin(p, head, first_query);
    for (u32 first_key = 0; first_key < p.means.rows; first_key += THREADS) {
        router.route(p, head, first_query, first_key);
        router.softmax(p.rows, first_key);
        if (threadIdx.x < p.size) router.add_values(sums, p.means, 2 * p.heads * p.size + col, first_key);
        __syncthreads();
    }
    UNROLLED(j, RANKED_TILES) {
        if (first_query + j >= p.means.rows || threadIdx.x >= p.size) break;
        const float total = router.totals[j];
        *p.pooled_values.at<float>(first_query + j, col) = total == 0 ? 0 : __fdividef(sums[j], total);
        if (threadIdx.x == 0) *p.pooled_scores.at<float>(first_query + j, head) = router.peaks[j] + __log2f(total);
    }
}
