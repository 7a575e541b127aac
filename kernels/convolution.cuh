// Convolutions over frames as implicit GEMMs on tensor cores. The CPU reference is in src/runtime/cpu/convolution.rs.
//
// The GEMM has a row for each output pixel, and its depth runs over the window's frames, rows, columns and channels.
// That matrix is never stored. A block copies the input pixels around its patch to shared memory, a few channels at a
// time, and every tap of the window reads them there at its own offset.
//
// Tensor cores take f16. So an f32 operand is split into two f16 parts: the nearest value, and what that leaves over.
// Three products of those parts come to about 22 bits. PARTS is 2 for such operands, and 1 for f16 ones.

#pragma once

#include "mma.cuh"

// plan/src/kernel/convolution.rs describes the fields of these three.
enum PaddingMode : u32 { ZEROS, REFLECT };

struct ConvWindow {
    u32 height, width, upsample_log2, taps, stride, time_stride, lead_frames, padding;
    PaddingMode padding_mode;
};

struct ConvolveParams {
    Matrix x, earlier, norm, weight, bias, residual, y, moments;
    ConvWindow window;
    u32 has_relu;
};

namespace conv {

// These must match src/runtime/cuda/dispatch.rs and plan/src/kernel/convolution.rs.
constexpr u32 THREADS = 128, PATCH_HEIGHT = 8, PATCH_WIDTH = 16;
// The input pixels under a patch. A window has at most 3 by 3 taps.
constexpr u32 HALO_HEIGHT = PATCH_HEIGHT + 2, HALO_WIDTH = PATCH_WIDTH + 2;
// A step covers this many channels of one tap.
constexpr u32 DEPTH = 32;
constexpr u32 VECTORS = DEPTH / VECTOR, ROWS_AT_ONCE = THREADS / VECTORS;
// A band is one row of the patch. A warp has two, and all of the block's output channels.
constexpr u32 WARPS = THREADS / WARP, BANDS = PATCH_HEIGHT / WARPS;

// Rows of 64 bytes. Their vectors are swizzled, so that an ldmatrix of any 8 neighbouring rows meets each bank once.
template <u32 ROWS> struct Tile {
    uint4 vectors[ROWS * VECTORS];

    __device__ uint4* at(u32 row, u32 vector) { return &vectors[row * VECTORS + (vector ^ row / 2 % VECTORS)]; }
    __device__ u32 address(u32 row, u32 vector) { return (u32)__cvta_generic_to_shared(at(row, vector)); }
};

// This block's part of the output. Blocks that differ only in their frame are neighbours, so the frames that they both
// read come from the L2 cache.
struct Patch {
    u32 frame_height, frame_width, frame, index, count, top, left;

    __device__ Patch(const ConvolveParams& p) {
        frame_height = (p.window.height << p.window.upsample_log2) / p.window.stride;
        frame_width = (p.window.width << p.window.upsample_log2) / p.window.stride;
        const u32 frames = p.y.rows / (frame_height * frame_width), across = (frame_width - 1) / PATCH_WIDTH + 1;
        frame = blockIdx.x % frames, index = blockIdx.x / frames, count = gridDim.x / frames;
        top = index / across * PATCH_HEIGHT, left = index % across * PATCH_WIDTH;
    }
};

// The taps that read the same input pixels. With a stride of 1 that is all of them. With a stride of 2 there are four
// such phases, by whether a tap's row and its column are even or odd.
struct Phase {
    u32 first_down, first_across, down, across;

    __device__ Phase(const ConvWindow& w, u32 index)
        : first_down(index / w.stride), first_across(index % w.stride),
          down((w.taps - first_down + w.stride - 1) / w.stride),
          across((w.taps - first_across + w.stride - 1) / w.stride) {}
};

__device__ inline u32 reflect(int position, int size) { return size - 1 - abs(size - 1 - abs(position)); }

template <u32 ROWS, u32 PARTS>
__device__ inline void store_parts(Tile<ROWS> (&parts)[PARTS], u32 row, u32 vector, Vector v) {
    UNROLLED(part, PARTS) {
        const uint4 bits = pack_vector<F16>(v);
        *parts[part].at(row, vector) = bits;
        const Vector stored = to_floats<F16>(bits);
        EACH(i) v.e[i] -= stored.e[i];
    }
}

// Copies DEPTH channels of the pixels under a patch, and normalises them on the way. `frame` counts from the first of
// `x`, and is negative in `earlier`. What lies in a padding of zeros or past the last channel becomes zeros.
template <u32 PARTS>
__device__ inline void load_halo(const ConvolveParams& p, const Patch& patch, int frame, u32 first_channel,
                                 const Phase& phase, Tile<HALO_HEIGHT * HALO_WIDTH> (&halo)[PARTS]) {
    const ConvWindow& w = p.window;
    const u32 vector = threadIdx.x % VECTORS, channel = first_channel + vector * VECTOR;
    const u32 height = w.height << w.upsample_log2, width = w.width << w.upsample_log2;
    const Matrix source = frame < 0 ? p.earlier : p.x;
    const u32 first_row = (frame < 0 ? p.earlier.rows : 0) + frame * w.height * w.width;
    const bool is_normalised = p.norm.data && channel < p.x.cols;
    Vector scale = {}, shift = {};
    if (is_normalised) {
        scale = load_vector(p.norm, frame, channel);
        shift = load_vector(p.norm, frame, p.x.cols + channel);
    }
#pragma unroll 2
    for (u32 place = threadIdx.x / VECTORS; place < HALO_HEIGHT * HALO_WIDTH; place += ROWS_AT_ONCE) {
        u32 down = (patch.top + place / HALO_WIDTH) * w.stride + phase.first_down - w.padding;
        u32 across = (patch.left + place % HALO_WIDTH) * w.stride + phase.first_across - w.padding;
        if (w.padding_mode == REFLECT) down = reflect(down, height), across = reflect(across, width);
        const bool is_inside = down < height && across < width && channel < p.x.cols;
        const u32 row = first_row + (down >> w.upsample_log2) * w.width + (across >> w.upsample_log2);
        uint4 bits = {};
        if (PARTS == 1 && is_inside) bits = *(const uint4*)source.at<unsigned short>(row, channel);
        if (PARTS == 1 && !is_normalised) {
            *halo[0].at(place, vector) = bits;
            continue;
        }
        Vector v = PARTS == 2 && is_inside ? load_vector(source, row, channel) : to_floats<F16>(bits);
        if (is_inside && is_normalised) EACH(i) v.e[i] = silu(fmaf(v.e[i], scale.e[i], shift.e[i]));
        store_parts(halo, place, vector, v);
    }
}

// Adds DEPTH channels of one frame to `sums`, for the taps of one phase. `first_tap` is the frame's first in the
// window.
template <u32 OUTPUTS, u32 PARTS>
__device__ inline void add_phase(const ConvolveParams& p, const Patch& patch, int frame, u32 first_tap,
                                 u32 first_channel, const Phase& phase, float (&sums)[BANDS][OUTPUTS / 8][4]) {
    // The weights of this many steps are in shared memory at once.
    constexpr u32 STAGES = PARTS == 1 ? 3 : 2;
    __shared__ __align__(128) Tile<HALO_HEIGHT * HALO_WIDTH> halo[PARTS];
    __shared__ __align__(128) Tile<OUTPUTS> weights[STAGES][PARTS];
    const u32 lane = threadIdx.x % WARP, steps = phase.down * phase.across;
    // Every call commits a group, even an empty one, so that the waits below can count groups.
    auto fetch_weights = [&](u32 step) {
        const u32 down = phase.first_down + step / phase.across * p.window.stride;
        const u32 tap = first_tap + down * p.window.taps + phase.first_across + step % phase.across * p.window.stride;
        const u32 vector = threadIdx.x % VECTORS, channel = first_channel + vector * VECTOR;
        for (u32 row = threadIdx.x / VECTORS; row < OUTPUTS && step < steps; row += ROWS_AT_ONCE) {
            const u32 output = blockIdx.y * OUTPUTS + row;
            const bool exists = output < p.weight.rows && channel < p.x.cols;
            const u32 col = tap * p.x.cols + channel;
            if (PARTS == 1) {
                const void* source = exists ? p.weight.at<unsigned short>(output, col) : p.weight.data;
                start_copy(weights[step % STAGES][0].address(row, vector), source, exists);
            } else {
                const Vector v = exists ? load_vector(p.weight, output, col) : Vector{};
                store_parts(weights[step % STAGES], row, vector, v);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    // No warp may still be reading the previous phase.
    __syncthreads();
    UNROLLED(step, STAGES - 1) fetch_weights(step);
    load_halo(p, patch, frame, first_channel, phase, halo);
    for (u32 step = 0; step < steps; step++) {
        // After the barrier this step has arrived, and no warp still reads the stage that is filled next.
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fetch_weights(step + STAGES - 1);
        const u32 first_place = (threadIdx.x / WARP * BANDS + step / phase.across) * HALO_WIDTH + step % phase.across;
        UNROLLED(half, DEPTH / 16) {
            if (first_channel + half * 16 >= p.x.cols) break;
            u32 a[PARTS][BANDS][4], b[4];
            UNROLLED(part, PARTS) UNROLLED(band, BANDS) {
                const u32 place = first_place + band * HALO_WIDTH + lane % 16;
                load_fragments(a[part][band], halo[part].address(place, 2 * half + lane / 16));
            }
            UNROLLED(n, OUTPUTS / 16) UNROLLED(weight_part, PARTS) {
                const u32 row = n * 16 + lane / 16 * 8 + lane % 8;
                load_fragments(b, weights[step % STAGES][weight_part].address(row, 2 * half + lane / 8 % 2));
                // The product of the two leftovers is too small to count.
                UNROLLED(part, PARTS - weight_part) UNROLLED(band, BANDS) {
                    mma<F16>(sums[band][2 * n], a[part][band], b[0], b[1]);
                    mma<F16>(sums[band][2 * n + 1], a[part][band], b[2], b[3]);
                }
            }
        }
    }
}

// Adds the bias and the residual to two neighbouring channels of one pixel, and stores and returns them.
__device__ inline float2 finish_pair(const ConvolveParams& p, u32 row, u32 col, float first, float second) {
    if (p.bias.data) first += *p.bias.at<float>(0, col), second += *p.bias.at<float>(0, col + 1);
    if (p.residual.data) first += load(p.residual, row, col), second += load(p.residual, row, col + 1);
    // These are comparisons, because fmaxf would hide a NaN.
    if (p.has_relu) first = first < 0 ? 0 : first, second = second < 0 ? 0 : second;
    if (p.y.dtype == F32) *(float2*)p.y.at<float>(row, col) = {first, second};
    else *(u32*)p.y.at<unsigned short>(row, col) = pack<F16>(first, second);
    return {first, second};
}

// Stores the patch, and its moments if they are wanted.
template <u32 OUTPUTS>
__device__ inline void finish(const ConvolveParams& p, const Patch& patch, const float (&sums)[BANDS][OUTPUTS / 8][4]) {
    __shared__ float of_warp[WARPS][2][OUTPUTS];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, first_col = blockIdx.y * OUTPUTS;
    UNROLLED(n, OUTPUTS / 8) {
        if (first_col + n * 8 >= p.y.cols) break;
        const u32 col = n * 8 + lane % 4 * 2;
        float moments[2][2] = {};
        UNROLLED(band, BANDS) UNROLLED(half, 2) {
            const u32 down = patch.top + warp * BANDS + band, across = patch.left + half * 8 + lane / 4;
            if (down >= patch.frame_height || across >= patch.frame_width || first_col + col >= p.y.cols) continue;
            const u32 row = (patch.frame * patch.frame_height + down) * patch.frame_width + across;
            const float2 y = finish_pair(p, row, first_col + col, sums[band][n][2 * half], sums[band][n][2 * half + 1]);
            moments[0][0] += y.x, moments[0][1] += y.y, moments[1][0] += y.x * y.x, moments[1][1] += y.y * y.y;
        }
        if (p.moments.data) UNROLLED(power, 2) UNROLLED(i, 2) {
            float sum = moments[power][i];
            for (u32 distance = 4; distance < WARP; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            if (lane < 4) of_warp[warp][power][col + i] = sum;
        }
    }
    __syncthreads();
    if (p.moments.data && threadIdx.x < OUTPUTS && first_col + threadIdx.x < p.y.cols) UNROLLED(power, 2) {
        float sum = 0;
        UNROLLED(i, WARPS) sum += of_warp[i][power][threadIdx.x];
        *p.moments.at<float>(patch.frame * patch.count + patch.index, power * p.y.cols + first_col + threadIdx.x) = sum;
    }
}

// The grid is (patches times frames, runs of OUTPUTS output channels).
template <u32 OUTPUTS, u32 PARTS> __device__ inline void convolve(const ConvolveParams& p) {
    const ConvWindow& w = p.window;
    const Patch patch(p);
    const u32 frame_taps = w.taps * w.taps, frames = p.weight.cols / (frame_taps * p.x.cols);
    const int oldest = -(int)(p.earlier.rows / (w.height * w.width)), end = p.x.rows / (w.height * w.width);
    float sums[BANDS][OUTPUTS / 8][4] = {};
    for (u32 time = 0; time < frames; time++) {
        const int frame = patch.frame * w.time_stride + w.lead_frames + time + 1 - frames;
        if (frame < oldest || frame >= end) continue;
        for (u32 channel = 0; channel < p.x.cols; channel += DEPTH) {
            for (u32 phase = 0; phase < w.stride * w.stride; phase++) {
                add_phase<OUTPUTS, PARTS>(p, patch, frame, time * frame_taps, channel, Phase(w, phase), sums);
            }
        }
    }
    finish<OUTPUTS>(p, patch, sums);
}

}  // namespace conv

#define CONVOLVE(name, outputs, parts)                                                            \
    extern "C" __global__ void __launch_bounds__(conv::THREADS, 2) name(const ConvolveParams p) { \
        conv::convolve<outputs, parts>(p);                                                        \
    }
