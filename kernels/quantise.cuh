// The 8-bit and 4-bit formats, and how a kernel reads a quantised matmul's output and writes its input. The CPU
// references are in src/runtime/cpu/quantise.rs and src/runtime/quantise.rs.

#pragma once

#include "common.cuh"

// plan/src/kernel/layer.rs describes the fields of these two.
struct MatmulOutput {
    Matrix values, row_scales, col_scales, lora, bias;
};

struct Activations {
    Matrix values, quantised, scales, block_scales;
    u32 rotation;
};

// A block keeps the row that it quantises in registers, HELD_VECTORS vectors to a thread. These must match
// src/runtime/cuda/launcher.rs.
constexpr u32 HELD_VECTORS = 4, ROW_THREADS_MAX = 512;

// e4m3 is converted in software, because sm_80 has no instruction for it and these kernels are memory-bound anyway.
__device__ inline float from_e4m3(u32 byte) {
    const float value = __uint_as_float((byte & 0x80) << 24 | (byte & 0x7f) << 20) * 0x1p120f;
    return (byte & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : value;
}

__device__ inline u32 to_e4m3(float value) {
    const float size = fminf(fabsf(value), 448);
    const u32 bits = __float_as_uint(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (__float_as_uint(value) >> 24 & 0x80) | (size < 0x1p-6f ? __float2uint_rn(size * 512) : normal);
}

__device__ inline float from_e2m1(u32 bits) { return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f; }

// Adding this to a float leaves the nearest integer in the sum's low bits, with ties to even.
constexpr float ROUNDER = 0x1.8p23f;

// e2m1's steps are 0.5 up to 2, then 1 up to 4, and then 2. So its bits are the least of three rounded lines.
__device__ inline u32 to_e2m1(float value) {
    const float size = fabsf(value), small = fminf(fmaf(size, 2, ROUNDER), size + (ROUNDER + 2));
    const float nearest = fminf(small, fminf(fmaf(size, 0.5f, ROUNDER + 4), ROUNDER + 7));
    return (__float_as_uint(value) >> 28 & 8) | (__float_as_uint(nearest) & 7);
}

// NVFP4 has a scale for each 16 columns, and stores them in swizzled tiles of 128 rows by 4 scales.
__device__ inline unsigned char* block_scale_at(const Matrix& scales, u32 row, u32 col) {
    const u32 block = col / 16, within_tiles = block / 4 * 512 + row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
    return scales.at<unsigned char>(row / 128 * 128, within_tiles);
}

// Divides many numbers by one. A step of Newton's method makes each quotient the correctly rounded one, at a third of
// the cost of a division. A divisor too small to invert gives zeros.
struct Divisor {
    float value, inverse;

    __device__ Divisor(float value) : value(value), inverse(value > 1e-30f ? __fdividef(1, value) : 0) {
        inverse = fmaf(fmaf(-value, inverse, 1), inverse, inverse);
    }

    __device__ float divide(float x) const {
        const float rough = x * inverse;
        return copysignf(fmaf(fmaf(-rough, value, x), inverse, rough), x);
    }
};

// Writes one vector of this block's row as NVFP4. Two neighbouring threads share a block scale, so the whole warp must
// call this.
__device__ inline void store_nvfp4(const Activations& y, u32 col, const Vector& v, const Divisor& row_scale) {
    float largest = 0;
    EACH(i) largest = fmaxf(largest, fabsf(v.e[i]));
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
    if (col >= y.quantised.cols) return;
    const u32 row = blockIdx.x, block_scale = to_e4m3(row_scale.divide(Divisor(6).divide(largest)));
    const Divisor scale(row_scale.value * from_e4m3(block_scale));
    u32 word = 0;
    // Each byte's high nibble is the even column, as in ComfyUI's files. cuBLASLt reads both operands in the other
    // order, which leaves every sum the same.
    EACH(i) word |= to_e2m1(scale.divide(v.e[i])) << (i ^ 1) * 4;
    *(u32*)y.quantised.at_nibbles(row, col) = scale.inverse == 0 ? 0 : word;
    // The second thread of each pair helps to fill the last tile's spare rows with zeros, as cuBLASLt asks.
    if (col % 16 == 0) *block_scale_at(y.block_scales, row, col) = block_scale;
    else for (u32 spare = gridDim.x + row; spare < y.block_scales.rows; spare += gridDim.x) {
        *block_scale_at(y.block_scales, spare, col) = 0;
    }
}

// Applies ConvRot's rotation to each `group` columns. Its matrix is a Kronecker power of the 4x4 matrix that takes x[i]
// to sum(x) / 2 - x[3 - i]. A warp holds 256 neighbouring columns, so each factor is a step within a thread or a
// shuffle between lanes. The whole warp must call this.
__device__ inline void rotate(Vector& v, u32 group) {
    if (group < 4) return;
    Vector other = v;
    EACH(i) v.e[i] = 0.5f * ((other.e[i] + other.e[i ^ 1]) + (other.e[i ^ 2] + other.e[i ^ 3])) - other.e[i ^ 3];
    if (group < 16) return;
    const Vector own = v;
    EACH(i) other.e[i] = __shfl_xor_sync(ALL_LANES, own.e[i], 1);
    EACH(i) v.e[i] = 0.5f * ((own.e[i] + own.e[i ^ 4]) + (other.e[i] + other.e[i ^ 4])) - other.e[i ^ 4];
    for (u32 lanes = 2; 4 * lanes * VECTOR <= group; lanes *= 4) {
        EACH(i) {
            const float opposite = __shfl_xor_sync(ALL_LANES, v.e[i], 3 * lanes), pair = v.e[i] + opposite;
            v.e[i] = 0.5f * (pair + __shfl_xor_sync(ALL_LANES, pair, lanes)) - opposite;
        }
    }
}

__device__ inline Vector load_matmul_output(const MatmulOutput& output, u32 row, u32 col) {
    Vector v = load_vector(output.values, row, col);
    if (output.row_scales.data) {
        const float scale = *output.row_scales.at<float>(row, 0);
        EACH(i) v.e[i] *= scale;
    }
    multiply_vector(v, output.col_scales, 0, col);
    add_vector(v, output.lora, row, col);
    add_vector(v, output.bias, 0, col);
    return v;
}

// Magnitudes are compared by their bits, under which NaN is the largest. A NaN thus reaches the row's scale, and is not
// hidden.
__device__ inline u32 largest_over_block(u32 bits) {
    __shared__ u32 of_warp[WARP];
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) {
        bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, distance));
    }
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = bits;
    __syncthreads();
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) bits = max(bits, of_warp[warp]);
    return bits;
}

// Writes this block's row as floats, quantised, or both, as `y` asks. `produce(col)` computes one vector of the row.
template <typename Produce> __device__ inline void store_activations(const Activations& y, u32 cols, Produce produce) {
    const u32 row = blockIdx.x, first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    if (!y.quantised.data) {
        for (u32 col = first; col < cols; col += step) store_vector(y.values, row, col, produce(col));
        return;
    }
    Vector held[HELD_VECTORS] = {};
    u32 largest = 0;
    UNROLLED(n, HELD_VECTORS) {
        const u32 col = first + n * step;
        if (col < cols) held[n] = produce(col);
        if (col < cols && y.values.data) store_vector(y.values, row, col, held[n]);
        rotate(held[n], y.rotation);
        EACH(i) largest = max(largest, __float_as_uint(held[n].e[i]) & 0x7fffffff);
    }
    if (y.quantised.dtype == F4) {
        const Divisor scale(__uint_as_float(largest_over_block(largest)) * (1 / (6 * 448.f)));
        if (threadIdx.x == 0) *y.scales.at<float>(row, 0) = scale.value;
        UNROLLED(n, HELD_VECTORS) store_nvfp4(y, first + n * step, held[n], scale);
        return;
    }
    const bool is_int8 = y.quantised.dtype == I8;
    const float scale = __uint_as_float(largest_over_block(largest)) * (is_int8 ? 1 / 127.f : 1 / 448.f);
    const float inverse = scale > 1e-30f ? __fdividef(1, scale) : 0;
    if (threadIdx.x == 0) *y.scales.at<float>(row, 0) = scale;
    UNROLLED(n, HELD_VECTORS) {
        u32 words[2] = {};
        EACH(i) {
            const float value = held[n].e[i] * inverse;
            words[i / 4] |= (is_int8 ? __float2int_rn(value) & 0xff : to_e4m3(value)) << i % 4 * 8;
        }
        if (first + n * step < cols) *(uint2*)y.quantised.at<char>(row, first + n * step) = {words[0], words[1]};
    }
}
