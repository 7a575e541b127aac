// Hopper's asynchronous parts: mbarriers, TMA and warpgroup MMA (wgmma). They compile only for sm_90a.
//
// ptxas makes every wgmma of a kernel wait for the one before if registers run short, or if another instruction touches
// an accumulator that is in flight. It only mentions that in its log, which src/runtime/cuda/tests/compiled.rs reads.

#pragma once

#include "common.cuh"

// A tensor as TMA sees it. src/runtime/cuda/driver/tensor_map.rs makes it, and it must stay in a __grid_constant__
// parameter.
struct __align__(64) TensorMap {
    u64 opaque[16];
};

namespace hopper {

// The four warps that issue a wgmma together. Each has 16 of its 64 rows.
constexpr u32 WARPGROUP = 128, WARPGROUP_WARPS = WARPGROUP / WARP, MMA_ROWS = 64;
// A tile in shared memory has rows of at most this size, whose swizzle repeats after 8 rows.
constexpr u32 ROW_BYTES = 128, SWIZZLE_BYTES = 8 * ROW_BYTES;
// One wgmma covers this much of a row, whatever the type.
constexpr u32 SLICE_BYTES = 32;

// The block's dynamic shared memory, from its first multiple of SWIZZLE_BYTES on.
template <typename T> __device__ inline T& aligned_shared_memory() {
    extern __shared__ unsigned char dynamic[];
    return *(T*)(dynamic + -(u32)__cvta_generic_to_shared(dynamic) % SWIZZLE_BYTES);
}

__device__ inline u32 address_of(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// TMA and wgmma see what ordinary instructions have written to shared memory only after this.
__device__ inline void publish_shared_memory() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// An mbarrier. A phase ends when all its arrivals have been made, and all the bytes that it expects have come.
struct Barrier {
    u64 state;

    __device__ void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
    }

    __device__ void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                     : "memory");
    }

    // Waits for the end of the latest phase whose number has this parity.
    __device__ void wait(u32 parity) {
        asm volatile("{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                     "@!done bra AGAIN; }" ::"r"(address_of(this)), "r"(parity)
                     : "memory");
    }
};

// Starts copying one box of a tensor. What lies outside the tensor arrives as zeros, and counts as expected bytes.
__device__ inline void load_box(void* target, const TensorMap& map, u32 col, u32 row, u32 plane, Barrier& arrived) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(address_of(target)),
                 "l"(&map), "r"(col), "r"(row), "r"(plane), "r"(address_of(&arrived))
                 : "memory");
}

// The barriers of stages that one thread fills and whole warps empty. Step number `step` uses stage `step % STAGES`.
template <u32 STAGES> struct Ring {
    Barrier full[STAGES], empty[STAGES];

    __device__ void init(u32 warps) {
        UNROLLED(i, STAGES) full[i].init(1);
        UNROLLED(i, STAGES) empty[i].init(warps);
    }

    // Waits until the stage is free, and returns the barrier for its loads. A new barrier lets a wait for the opposite
    // parity through, so the first round does not block.
    __device__ Barrier& acquire(u32 step, u32 bytes) {
        empty[step % STAGES].wait(step / STAGES % 2 ^ 1);
        full[step % STAGES].arrive_expecting(bytes);
        return full[step % STAGES];
    }

    __device__ void await(u32 step) { full[step % STAGES].wait(step / STAGES % 2); }

    __device__ void release(u32 step) {
        if (threadIdx.x % WARP == 0) empty[step % STAGES].arrive();
    }
};

// A warpgroup that only starts loads hands its registers to those that compute.
template <u32 COUNT> __device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <u32 COUNT> __device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The shuffle tells the compiler that all lanes have the same value, so descriptors stay in uniform registers.
__device__ inline u32 warpgroup_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0); }

// Describes a swizzled operand in shared memory, whose rows have 128 or 64 bytes. `panel_bytes` matters only to a
// transposed operand: it leads from one run of 64 columns to the next.
template <u32 BYTES = ROW_BYTES> __device__ inline u64 descriptor(const void* tile, u32 panel_bytes = 16) {
    constexpr u64 SWIZZLE = BYTES == 128 ? 1 : 2, GROUP_BYTES = 8 * BYTES;
    return SWIZZLE << 62 | GROUP_BYTES / 16 << 32 | panel_bytes / 16 << 16 | address_of(tile) % (1 << 18) / 16;
}

// The descriptor of the same operand from `bytes` further on.
__device__ inline u64 advanced(u64 descriptor, u32 bytes) { return descriptor + bytes / 16; }

__device__ inline void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than the LEFT latest committed groups are in flight.
template <u32 LEFT> __device__ inline void await_mmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LEFT) : "memory");
}

// Keeps the compiler from moving uses of these registers across `begin_mmas` or `await_mmas`.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <typename T, u32 COUNT> __device__ inline void pin(T (&values)[COUNT]) { UNROLLED(i, COUNT) pin(values[i]); }

}  // namespace hopper

// An accumulator as the operands of an asm statement, with the constraint `c`. `d[n]` is the nth 16x8 tile of a warp,
// laid out as for mma.sync.
#define SUMS_4(c, d, n) c(d[n][0]), c(d[n][1]), c(d[n][2]), c(d[n][3])
#define SUMS_16(c, d, n) SUMS_4(c, d, n), SUMS_4(c, d, n + 1), SUMS_4(c, d, n + 2), SUMS_4(c, d, n + 3)
#define SUMS_32(c, d, n) SUMS_16(c, d, n), SUMS_16(c, d, n + 4)
#define SUMS_64(c, d, n) SUMS_32(c, d, n), SUMS_32(c, d, n + 8)
#define SUMS_128(c, d) SUMS_64(c, d, 0), SUMS_64(c, d, 16)

// The names of an asm statement's first operands.
#define FIRST_32                                                                                                 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, " \
    "%23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_64                                                                                                  \
    FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, " \
             "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FIRST_128                                                                                                  \
    FIRST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, "  \
             "%83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, "  \
             "%102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "   \
             "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
