// Types and helpers that all kernels share. Nothing here needs a CUDA header, so users need to install only NVRTC.
//
// Every kernel takes one struct of parameters, by value. src/runtime/cuda/params.rs declares the same struct for the
// host, and the assertions that src/runtime/cuda/layout.rs appends to each source keep the two alike.

#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

// The numbers must match plan/src/tensor.rs.
enum DType : u32 { F32, BF16, F16, I32, U8, I8, F8, F4 };

// A row-major operand, whose `data` is null if it is absent. Memory-bound kernels branch on `dtype` at run time. That
// is cheap, since every thread takes the same branch, and it lets one kernel serve every mixture of types.
struct Matrix {
    void* data;
    u32 rows, cols, stride;
    DType dtype;

    // The offset is 64-bit, because a long clip has tensors of more than 2^32 elements.
    template <typename T> __device__ T* at(u32 row, u32 col) const { return (T*)data + (u64)row * stride + col; }
    // The address of a 4-bit value. `col` must be even.
    __device__ char* at_nibbles(u32 row, u32 col) const { return (char*)data + ((u64)row * stride + col) / 2; }
};

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
// Vectorised kernels move this many elements at once: 16 bytes of bf16.
constexpr u32 VECTOR = 8;
// The rows in one tile of sparse or 8-bit attention. This must match plan/src/kernel/attention.rs.
constexpr u32 TILE_ROWS = 64;

template <DType TYPE> __device__ inline u32 pack(float low, float high) {
    u32 pair;
    if (TYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <DType TYPE> __device__ inline float to_float(u32 bits) {
    if (TYPE == BF16) return __uint_as_float(bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

__device__ inline float load(const Matrix& m, u32 row, u32 col) {
    if (m.dtype == F32) return *m.at<float>(row, col);
    if (m.dtype == U8) return *m.at<unsigned char>(row, col);
    u32 bits = *m.at<unsigned short>(row, col);
    return m.dtype == BF16 ? to_float<BF16>(bits) : to_float<F16>(bits);
}

__device__ inline void store(const Matrix& m, u32 row, u32 col, float value) {
    if (m.dtype == F32) *m.at<float>(row, col) = value;
    else *m.at<unsigned short>(row, col) = m.dtype == BF16 ? pack<BF16>(value, 0) : pack<F16>(value, 0);
}

struct Vector {
    float e[VECTOR];
};

#define UNROLLED(i, count) _Pragma("unroll") for (u32 i = 0; i < (count); i++)
#define EACH(i) UNROLLED(i, VECTOR)

template <DType TYPE> __device__ inline Vector to_floats(uint4 b) {
    return {to_float<TYPE>(b.x), to_float<TYPE>(b.x >> 16), to_float<TYPE>(b.y), to_float<TYPE>(b.y >> 16),
            to_float<TYPE>(b.z), to_float<TYPE>(b.z >> 16), to_float<TYPE>(b.w), to_float<TYPE>(b.w >> 16)};
}

template <DType TYPE> __device__ inline uint4 pack_vector(const Vector& v) {
    return {pack<TYPE>(v.e[0], v.e[1]), pack<TYPE>(v.e[2], v.e[3]), pack<TYPE>(v.e[4], v.e[5]),
            pack<TYPE>(v.e[6], v.e[7])};
}

__device__ inline Vector load_vector(const Matrix& m, u32 row, u32 col) {
    if (m.dtype == F32) {
        const float4* source = (const float4*)m.at<float>(row, col);
        float4 a = source[0], b = source[1];
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
    uint4 bits = *(const uint4*)m.at<unsigned short>(row, col);
    return m.dtype == BF16 ? to_floats<BF16>(bits) : to_floats<F16>(bits);
}

__device__ inline void store_vector(const Matrix& m, u32 row, u32 col, const Vector& v) {
    if (m.dtype == F32) {
        float4* target = (float4*)m.at<float>(row, col);
        target[0] = make_float4(v.e[0], v.e[1], v.e[2], v.e[3]);
        target[1] = make_float4(v.e[4], v.e[5], v.e[6], v.e[7]);
    } else {
        *(uint4*)m.at<unsigned short>(row, col) = m.dtype == BF16 ? pack_vector<BF16>(v) : pack_vector<F16>(v);
    }
}

// These two leave `v` alone if the operand is absent.
__device__ inline void add_vector(Vector& v, const Matrix& m, u32 row, u32 col) {
    if (!m.data) return;
    Vector term = load_vector(m, row, col);
    EACH(i) v.e[i] += term.e[i];
}

__device__ inline void multiply_vector(Vector& v, const Matrix& m, u32 row, u32 col, float offset = 0) {
    if (!m.data) return;
    Vector factor = load_vector(m, row, col);
    EACH(i) v.e[i] *= offset + factor.e[i];
}

// Sums over each aligned group of `lanes` threads. The whole warp must call this.
__device__ inline float sum_over_lanes(float value, u32 lanes) {
    for (u32 distance = lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// Sums over a block of whole warps. The order is fixed, so the result is repeatable.
__device__ inline float sum_over_block(float value) {
    __shared__ float of_warp[WARP];
    value = sum_over_lanes(value, WARP);
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    float sum = 0;
    for (u32 warp = 0; warp < blockDim.x / WARP; warp++) sum += of_warp[warp];
    return sum;
}

// A thread's place in a grid that has one thread for each of `cols` columns of each row.
struct Cell {
    u32 row, col;
};

__device__ inline Cell thread_cell(u32 cols) {
    u64 index = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    return {(u32)(index / cols), (u32)(index % cols)};
}

__device__ inline float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

constexpr float LOG2_E = 1.44269504f;

__device__ inline float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000u); }
