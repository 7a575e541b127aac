// The instructions of the tensor-core kernels that every supported GPU has: cp.async, ldmatrix and mma.sync.

#pragma once

#include "common.cuh"

// Starts an asynchronous copy of 16 bytes to shared memory. Unless `is_wanted`, it reads nothing and writes zeros.
__device__ inline void start_copy(u32 address, const void* source, bool is_wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(__cvta_generic_to_global(source)),
                 "r"(is_wanted ? 16 : 0)
                 : "memory");
}

// Once this returns, every warp can see the tile just fetched, and has finished reading the tile that was in use.
__device__ inline void await_fetch() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

__device__ inline void load_fragments(u32 (&f)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
}

__device__ inline void load_fragments_transposed(u32 (&f)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
}

// c (16x8) += a (16x16) b (16x8).
// Of c, a lane holds columns 2 * (lane % 4) and the next, in rows lane / 4 and lane / 4 + 8.
template <DType TYPE> __device__ inline void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(type)                                                                                              \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, " \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (TYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}

// c (16x8) += a (16x32) b (32x8), with the same layout of c.
__device__ inline void multiply_int8(u32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
