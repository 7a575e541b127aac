// The int8 matmul of matmul_int8.cu on wgmma, with the same bytes. The CPU reference is in src/runtime/cpu/quantise.rs.
//
// There is one block for each SM, which goes from tile to tile. One thread of its first warpgroup loads the operands
// through TMA, so those of the next tile arrive while the other two warpgroups finish the current one.

#include "hopper.cuh"
#include "matmul_int8.cuh"

struct HopperInt8MatmulParams {
    // The operands of the same names in `matmul`, in boxes of 128 rows by 128 bytes.
    TensorMap x, weight, lora_inner, lora_up;
    Int8MatmulParams matmul;
};

namespace hopper {

// These must match src/runtime/cuda/hopper_shapes.rs.
constexpr u32 CONSUMERS = 2, THREADS = (CONSUMERS + 1) * WARPGROUP, ROWS = CONSUMERS * MMA_ROWS, STAGES = 4;
// A tile has two halves of this many of the weight's rows. With SwiGLU, the second holds the gates of the first.
constexpr u32 HALF_COLS = 128, HALF_MMAS = HALF_COLS / 8;

// A step is ROW_BYTES of every row of a tile's operands: first of the int8 ones, and then of the LoRA's.
struct Stage {
    unsigned char x[ROWS][ROW_BYTES], weight[2][HALF_COLS][ROW_BYTES];
};

struct Shared {
    Stage stages[STAGES];
    Ring<STAGES> ring;
};

// It holds integer sums, and later the bits of the floats that replace them. With two arrays, the compiler spills.
using Sums = u32[2 * HALF_MMAS][4];

// d (64x256) = x (64x32) weightᵀ, or += if `adds`.
__device__ inline void start_int8_mma(Sums& d, u64 x, u64 weight, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0; "
                 "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {" FIRST_128 "}, %128, %129, adds; }"
                 : SUMS_128("+r", d)
                 : "l"(x), "l"(weight), "r"((u32)adds));
}

// d (64x256) += x (64x16) weightᵀ.
__device__ inline void start_bf16_mma(Sums& d, u64 x, u64 weight) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" FIRST_128 "}, %128, %129, 1, 1, 1, 0, 0;"
                 : SUMS_128("+r", d)
                 : "l"(x), "l"(weight));
}

// Four lanes each hold a pair of columns from each of four MMAs. Afterwards each holds all 8 columns of one MMA.
__device__ inline uint4 transpose_pairs(u32 (&pairs)[4], u32 lane) {
    UNROLLED(bit, 2) UNROLLED(i, 2) {
        const u32 distance = 1 << bit, low = bit ? i : 2 * i, high = low + distance;
        const bool is_upper = lane & distance;
        const u32 received = __shfl_xor_sync(ALL_LANES, is_upper ? pairs[low] : pairs[high], distance);
        pairs[low] = is_upper ? received : pairs[low];
        pairs[high] = is_upper ? pairs[high] : received;
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

struct Block {
    const HopperInt8MatmulParams& maps;
    const Int8MatmulParams& p = maps.matmul;
    Shared& shared = aligned_shared_memory<Shared>();
    const u32 lane = threadIdx.x % WARP;
    // The columns of `y` in a tile, and how far its second half lies from its first among the weight's rows.
    const u32 tile_cols = p.has_swiglu ? HALF_COLS : 2 * HALF_COLS, half_distance = p.has_swiglu ? p.y.cols : HALF_COLS;
    const u32 down = (p.y.rows + ROWS - 1) / ROWS, across = (p.y.cols + tile_cols - 1) / tile_cols;
    const u32 int8_steps = (p.x.cols + ROW_BYTES - 1) / ROW_BYTES;
    const u32 lora_steps = (2 * p.lora_inner.cols + ROW_BYTES - 1) / ROW_BYTES;
    // It counts on through all of this block's tiles.
    u32 step = 0;

    __device__ Cell corner_of(u32 index) const {
        const Cell tile = gemm::tile_in_stripes(index, down, across, p.stripe_tiles);
        return {tile.row * ROWS, tile.col * tile_cols};
    }

    __device__ void load_step(const TensorMap& x, const TensorMap& weight, Cell corner, u32 depth) {
        Stage& stage = shared.stages[step % STAGES];
        Barrier& arrived = shared.ring.acquire(step, sizeof(Stage));
        load_box(stage.x, x, depth, corner.row, 0, arrived);
        UNROLLED(half, 2) load_box(stage.weight[half], weight, depth, corner.col + half * half_distance, 0, arrived);
        step++;
    }

    __device__ void produce() {
        for (u32 index = blockIdx.x; index < down * across; index += gridDim.x) {
            const Cell corner = corner_of(index);
            for (u32 i = 0; i < int8_steps; i++) load_step(maps.x, maps.weight, corner, i * ROW_BYTES);
            for (u32 i = 0; i < lora_steps; i++) load_step(maps.lora_inner, maps.lora_up, corner, i * ROW_BYTES / 2);
        }
    }

    // Calls `start_mma(x, weight, slice)` for each slice of the current step.
    template <typename StartMma> __device__ void start_step(u32 consumer, StartMma start_mma) const {
        const Stage& stage = shared.stages[step % STAGES];
        const u64 x = descriptor(stage.x[consumer * MMA_ROWS]), weight = descriptor(stage.weight);
        begin_mmas();
        UNROLLED(slice, ROW_BYTES / SLICE_BYTES) {
            start_mma(advanced(x, slice * SLICE_BYTES), advanced(weight, slice * SLICE_BYTES), slice);
        }
        commit_mmas();
    }

    // One step's MMAs stay in flight while the next step's are started.
    __device__ void multiply(Sums& sums, u32 consumer) {
        pin(sums);
        u32 i = 0;
        do {
            shared.ring.await(step);
            start_step(consumer, [&](u64 x, u64 weight, u32 slice) { start_int8_mma(sums, x, weight, i + slice > 0); });
            await_mmas<1>();
            if (i > 0) shared.ring.release(step - 1);
            step++;
        } while (++i < int8_steps);
        await_mmas<0>();
        pin(sums);
        shared.ring.release(step - 1);
    }

    // This lane has the rows `row` and `row + 8`. Past either end, it repeats scales whose results are not stored.
    __device__ void scale(Sums& sums, u32 row, u32 first_col) const {
        float x_scales[2];
        UNROLLED(lower, 2) x_scales[lower] = *p.x_scales.at<float>(min(row + 8 * lower, p.y.rows - 1), 0);
        UNROLLED(n, 2 * HALF_MMAS) {
            const u32 wanted = first_col + n / HALF_MMAS * half_distance + n % HALF_MMAS * 8 + lane % 4 * 2;
            const u32 output = min(wanted, p.weight.rows - 2);
            const float2 scales = __ldg((const float2*)p.weight_scales.at<float>(0, output));
            const float2 bias = p.bias.data ? __ldg((const float2*)p.bias.at<float>(0, output)) : float2{};
            UNROLLED(lower, 2) {
                u32* pair = &sums[n][2 * lower];
                pair[0] = __float_as_uint(gemm::scale_sum(pair[0], x_scales[lower], scales.x, bias.x));
                pair[1] = __float_as_uint(gemm::scale_sum(pair[1], x_scales[lower], scales.y, bias.y));
            }
        }
    }

    // Each step is awaited here. Otherwise ptxas serialises every MMA of the kernel.
    __device__ void add_lora(Sums& y, u32 consumer) {
        for (u32 i = 0; i < lora_steps; i++, step++) {
            shared.ring.await(step);
            pin(y);
            start_step(consumer, [&](u64 x, u64 weight, u32) { start_bf16_mma(y, x, weight); });
            await_mmas<0>();
            pin(y);
            shared.ring.release(step);
        }
    }

    __device__ static void apply_gates(Sums& y) {
        UNROLLED(n, HALF_MMAS) UNROLLED(i, 4) {
            const float value = __uint_as_float(y[n][i]), gate = __uint_as_float(y[HALF_MMAS + n][i]);
            y[n][i] = __float_as_uint(gemm::apply_gate(value, gate));
        }
    }

    // Each run of four MMAs gives a lane one vector of each of its rows.
    template <DType TYPE> __device__ void store(const Sums& y, u32 row, u32 first_col) const {
        UNROLLED(run, 2 * HALF_MMAS / 4) if (run * 32 < tile_cols) UNROLLED(lower, 2) {
            u32 pairs[4];
            UNROLLED(i, 4) {
                const u32* pair = &y[4 * run + i][2 * lower];
                pairs[i] = pack<TYPE>(__uint_as_float(pair[0]), __uint_as_float(pair[1]));
            }
            const uint4 vector = transpose_pairs(pairs, lane);
            const u32 col = first_col + run * 32 + lane % 4 * VECTOR;
            if (row + 8 * lower < p.y.rows && col < p.y.cols) *(uint4*)p.y.at<unsigned short>(row + 8 * lower, col) = vector;
        }
    }

    __device__ void consume(u32 consumer) {
        for (u32 index = blockIdx.x; index < down * across; index += gridDim.x) {
            const Cell corner = corner_of(index);
            const u32 row = corner.row + (threadIdx.x - WARPGROUP) / WARP * 16 + lane / 4;
            Sums sums = {};
            multiply(sums, consumer);
            scale(sums, row, corner.col);
            add_lora(sums, consumer);
            if (p.has_swiglu) apply_gates(sums);
            if (p.y.dtype == BF16) store<BF16>(sums, row, corner.col);
            else store<F16>(sums, row, corner.col);
        }
    }
};

}  // namespace hopper

extern "C" __global__ void __launch_bounds__(hopper::THREADS, 1)
    hopper_matmul_int8(const __grid_constant__ HopperInt8MatmulParams p) {
    using namespace hopper;
    Block block = {p};
    if (threadIdx.x == 0) block.shared.ring.init(CONSUMERS * WARPGROUP_WARPS);
    publish_shared_memory();
    const u32 group = warpgroup_index();
    if (group == 0) {
        shrink_registers<40>();
        if (threadIdx.x == 0) block.produce();
    } else {
        grow_registers<232>();
        block.consume(group - 1);
    }
}
