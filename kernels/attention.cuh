// What dense and sparse attention in 16 bits share: tiles in shared memory, and a warp's online softmax.

#pragma once

#include "mma.cuh"

namespace flash {

// These must match src/runtime/cuda/attention.rs.
constexpr u32 THREADS = 128, QUERIES = 128;

// A head is padded to whole MMA steps, and its rows in shared memory are padded further. The vision tower's heads of 72
// need both.
__device__ constexpr u32 padded(u32 head) { return (head + 15) / 16 * 16; }
__device__ constexpr u32 pitch(u32 head) { return (head + 63) / 64 * 64; }

// Rows of one head in shared memory. Each row's vectors are swizzled by the low bits of the row's index, so that the
// eight rows of an ldmatrix fall in different banks.
template <u32 ROWS, u32 HEAD> struct Tile {
    static constexpr u32 VECTORS = pitch(HEAD) / VECTOR;
    uint4 vectors[ROWS * VECTORS];

    __device__ uint4* at(u32 row, u32 vector) { return &vectors[row * VECTORS + (vector ^ (row % 8))]; }
    __device__ u32 address(u32 row, u32 vector) { return (u32)__cvta_generic_to_shared(at(row, vector)); }

    // Starts copying the rows from `first` on. The padding, and any rows from `end` on, become zeros, because stale
    // bytes could be NaN and a softmax weight of zero would not cancel that.
    __device__ void fetch(const unsigned short* head, u32 stride, u32 first, u32 end) {
        const u32 vector = threadIdx.x % VECTORS, col = min(vector * VECTOR, HEAD - VECTOR);
        const bool is_padding = vector * VECTOR >= HEAD;
        UNROLLED(i, ROWS * VECTORS / THREADS) {
            const u32 row = i * (THREADS / VECTORS) + threadIdx.x / VECTORS;
            const unsigned short* source = head + (u64)min(first + row, end - 1) * stride + col;
            start_copy(address(row, vector), source, first + row < end && !is_padding);
        }
    }

    // Like `fetch`, for rows that may lie anywhere: the head of row i is at `row_at(i) + col`.
    template <typename RowAt> __device__ void gather(RowAt row_at, u32 col, u32 first, u32 end) {
        static_assert(HEAD == pitch(HEAD), "this does not pad a head");
        const u32 vector = threadIdx.x % VECTORS;
        UNROLLED(i, ROWS * VECTORS / THREADS) {
            const u32 row = i * (THREADS / VECTORS) + threadIdx.x / VECTORS;
            const unsigned short* source = row_at(min(first + row, end - 1)) + col + vector * VECTOR;
            start_copy(address(row, vector), source, first + row < end);
        }
    }
};

// One warp's share of a block's queries, with their online softmax. A lane sees two rows of each band.
template <DType TYPE, u32 HEAD, u32 QUERIES, u32 KEYS> struct Warp {
    // A band is the 16 queries of one MMA. A warp works on its bands side by side.
    static constexpr u32 BANDS = QUERIES / (THREADS / WARP) / 16;
    const u32 lane = threadIdx.x % WARP, first_row;
    float scores[BANDS][KEYS / 8][4];
    float output[BANDS][padded(HEAD) / 8][4] = {};
    // Each row's highest score so far.
    float peak[BANDS][2];
    // This lane's share of each row's sum of weights.
    float total[BANDS][2] = {};

    __device__ Warp(u32 index) : first_row(index * BANDS * 16) {
        UNROLLED(band, BANDS) peak[band][0] = peak[band][1] = minus_infinity();
    }

    __device__ u32 row(u32 band, u32 half) const { return first_row + band * 16 + half * 8 + lane / 4; }

    __device__ void score(Tile<QUERIES, HEAD>& queries, Tile<KEYS, HEAD>& keys) {
        UNROLLED(band, BANDS) UNROLLED(n, KEYS / 8) UNROLLED(i, 4) scores[band][n][i] = 0;
        UNROLLED(depth, padded(HEAD) / 16) {
            u32 q[BANDS][4], k[4];
            UNROLLED(band, BANDS) {
                load_fragments(q[band], queries.address(first_row + band * 16 + lane % 16, 2 * depth + lane / 16));
            }
            UNROLLED(n, KEYS / 16) {
                load_fragments(k, keys.address(n * 16 + lane / 16 * 8 + lane % 8, 2 * depth + lane / 8 % 2));
                UNROLLED(band, BANDS) {
                    mma<TYPE>(scores[band][2 * n], q[band], k[0], k[1]);
                    mma<TYPE>(scores[band][2 * n + 1], q[band], k[2], k[3]);
                }
            }
        }
    }

    __device__ void mask(u32 first_query, u32 first_key, u32 length, bool causal) {
        UNROLLED(band, BANDS) UNROLLED(n, KEYS / 8) UNROLLED(i, 4) {
            const u32 key = first_key + n * 8 + lane % 4 * 2 + i % 2;
            const bool is_later = causal && key > first_query + row(band, i / 2);
            if (key >= length || is_later) scores[band][n][i] = minus_infinity();
        }
    }

    // Turns scores into weights relative to each row's peak. Every query sees key 0, so the peak is always finite.
    __device__ void softmax(float scale_log2) {
        float tops[BANDS][2];
        bool is_higher = false;
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            float top = peak[band][half];
            UNROLLED(n, KEYS / 8) UNROLLED(i, 2) top = fmaxf(top, scores[band][n][2 * half + i]);
            top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
            tops[band][half] = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
            is_higher |= tops[band][half] > peak[band][half];
        }
        // In a long sequence, few tiles raise a peak. One branch serves all rows, so that the rows' shuffles can
        // overlap, and so can the exponentials below and the MMAs that follow.
        if (__any_sync(ALL_LANES, is_higher)) UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float shrink = power_of_two((peak[band][half] - tops[band][half]) * scale_log2);
            total[band][half] *= shrink;
            UNROLLED(n, HEAD / 8) UNROLLED(i, 2) output[band][n][2 * half + i] *= shrink;
            peak[band][half] = tops[band][half];
        }
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float offset = -peak[band][half] * scale_log2;
            UNROLLED(n, KEYS / 8) UNROLLED(i, 2) {
                float& score = scores[band][n][2 * half + i];
                score = power_of_two(fmaf(score, scale_log2, offset));
                total[band][half] += score;
            }
        }
    }

    __device__ void add_values(Tile<KEYS, HEAD>& values) {
        UNROLLED(depth, KEYS / 16) {
            // Two neighbouring accumulators of scores already have the layout of one left operand of an MMA.
            u32 weights[BANDS][4], v[4];
            UNROLLED(band, BANDS) UNROLLED(i, 4) {
                const float(&pairs)[4] = scores[band][2 * depth + i / 2];
                weights[band][i] = pack<TYPE>(pairs[i % 2 * 2], pairs[i % 2 * 2 + 1]);
            }
            UNROLLED(n, padded(HEAD) / 16) {
                load_fragments_transposed(v, values.address(depth * 16 + lane % 16, 2 * n + lane / 16));
                UNROLLED(band, BANDS) {
                    mma<TYPE>(output[band][2 * n], weights[band], v[0], v[1]);
                    mma<TYPE>(output[band][2 * n + 1], weights[band], v[2], v[3]);
                }
            }
        }
    }

    // Writes the normalised result over this warp's own rows of `queries`. From there it can be stored to global memory
    // in whole vectors.
    __device__ void finish(Tile<QUERIES, HEAD>& queries) {
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const float inverse = 1 / sum_over_lanes(total[band][half], 4);
            UNROLLED(n, HEAD / 8) {
                const float(&sums)[4] = output[band][n];
                u32* pairs = (u32*)queries.at(row(band, half), n);
                pairs[lane % 4] = pack<TYPE>(sums[2 * half] * inverse, sums[2 * half + 1] * inverse);
            }
        }
    }
};

}  // namespace flash
