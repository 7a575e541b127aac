// An int8 matmul on tensor cores, which also applies the scales, the bias, the LoRA branch and SwiGLU. So its i32 sums
// never reach memory. The CPU reference is in src/runtime/cpu/quantise.rs.
//
// Every kernel here must give the same bytes, because timing chooses among them.

#include "matmul_int8.cuh"
#include "mma.cuh"

namespace gemm {

// A warp computes 64 rows by 64 outputs: 4 bands of 16 rows, each with 8 MMAs of 8 outputs.
constexpr u32 WARP_SIDE = 64, BANDS = 4, MMAS = 8;
// One MMA covers this much of a row, in int8 and in bf16 alike.
constexpr u32 SLICE_BYTES = 32, VECTOR_BYTES = 16;

// A lane gets two neighbouring columns of each MMA's result. The weights' rows are reordered in shared memory, so that
// its columns of four MMAs are 8 neighbouring outputs, which it stores as one vector. A warp thus has two halves of 32
// outputs. With SwiGLU, the second half holds the gates of the first.
constexpr u32 HALVES = 2, HALF_COLS = WARP_SIDE / HALVES, HALF_MMAS = MMAS / HALVES;

template <typename T> using Sums = T[BANDS][MMAS][4];

// One slice of a warp's operands, in registers.
struct Fragments {
    u32 x[BANDS][4], weight[MMAS / 2][4];

    __device__ u32 of_weight(u32 mma, u32 i) const { return weight[mma / 2][mma % 2 * 2 + i]; }
};

// A block computes ROWS by COLS. It holds STAGES steps of both operands in shared memory, each DEPTH_BYTES of every
// row.
template <u32 ROWS, u32 COLS, u32 DEPTH_BYTES, u32 STAGES> struct Block {
    static constexpr u32 THREADS = ROWS / WARP_SIDE * (COLS / WARP_SIDE) * WARP;
    static constexpr u32 VECTORS = DEPTH_BYTES / VECTOR_BYTES, SLICES = DEPTH_BYTES / SLICE_BYTES;
    static constexpr u32 STAGE_BYTES = (ROWS + COLS) * DEPTH_BYTES;

    const Int8MatmulParams& p;
    const u32 lane = threadIdx.x % WARP;
    const u32 warp_row = threadIdx.x / WARP / (COLS / WARP_SIDE) * WARP_SIDE;
    const u32 warp_col = threadIdx.x / WARP % (COLS / WARP_SIDE) * WARP_SIDE;
    u32 first_row, first_col;

    __device__ Block(const Int8MatmulParams& p) : p(p) {
        const u32 down = (p.y.rows - 1) / ROWS + 1;
        const Cell tile = tile_in_stripes(blockIdx.x, down, gridDim.x / down, p.stripe_tiles);
        first_row = tile.row * ROWS, first_col = tile.col * COLS;
    }

    // The column of `y` for place `within` of one half of the warp whose columns start at `col`.
    __device__ u32 y_col(u32 col, u32 half, u32 within) const {
        return (p.has_swiglu ? (first_col + col) / 2 : first_col + col + half * HALF_COLS) + within;
    }

    // The same place among the weights' rows. Past the end it repeats the last vector, whose results are not stored.
    __device__ u32 output(u32 col, u32 half, u32 within) const {
        const u32 vector = min(y_col(col, half, within / VECTOR * VECTOR), p.y.cols - VECTOR);
        return vector + within % VECTOR + (p.has_swiglu ? half * p.y.cols : 0);
    }

    __device__ u32 lane_output(u32 half) const { return output(warp_col, half, lane % 4 * VECTOR); }

    // A lane holds two rows of each band: one of its upper eight, and one of its `lower` eight.
    __device__ u32 lane_row(u32 band, u32 lower) const {
        return first_row + warp_row + band * 16 + lower * 8 + lane / 4;
    }

    // A stage has the rows of `x`, and then those of the weights. Each row's vectors are swizzled, so that an ldmatrix
    // of 8 neighbouring rows meets each bank once.
    __device__ static u32 address(u32 stage, u32 row, u32 vector) {
        extern __shared__ __align__(128) uint4 stages[];
        const u32 within_stage = row * DEPTH_BYTES + (vector ^ row % 8 * VECTORS / 8) * VECTOR_BYTES;
        return (u32)__cvta_generic_to_shared(stages) + stage * STAGE_BYTES + within_stage;
    }

    // Starts copying one step. What lies past the end of the rows becomes zeros. Every call commits a group, even an
    // empty one, so that the waits can count groups.
    template <typename T> __device__ void fetch(const Matrix& x, const Matrix& weight, u32 step, u32 stage) const {
        constexpr u32 AT_ONCE = THREADS / VECTORS;
        const u32 vector = threadIdx.x % VECTORS, wanted = (step * VECTORS + vector) * (VECTOR_BYTES / sizeof(T));
        const bool exists = wanted < x.cols;
        const u32 col = exists ? wanted : 0;
        if (step * (DEPTH_BYTES / sizeof(T)) < x.cols) {
            UNROLLED(i, ROWS / AT_ONCE) {
                const u32 row = i * AT_ONCE + threadIdx.x / VECTORS;
                start_copy(address(stage, row, vector), x.at<T>(min(first_row + row, x.rows - 1), col), exists);
            }
            UNROLLED(i, COLS / AT_ONCE) {
                const u32 row = i * AT_ONCE + threadIdx.x / VECTORS;
                const u32 within = row % 8 / 2 * VECTOR + row / 8 % HALF_MMAS * 2 + row % 2;
                const u32 source = output(row / WARP_SIDE * WARP_SIDE, row / HALF_COLS % HALVES, within);
                start_copy(address(stage, ROWS + row, vector), weight.at<T>(source, col), exists);
            }
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    __device__ void load(Fragments& f, u32 stage, u32 slice) const {
        const u32 of_x = address(stage, warp_row + lane % 16, 2 * slice + lane / 16);
        const u32 of_weight = address(stage, ROWS + warp_col + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
        UNROLLED(i, BANDS) load_fragments(f.x[i], of_x + i * 16 * DEPTH_BYTES);
        UNROLLED(i, MMAS / 2) load_fragments(f.weight[i], of_weight + i * 16 * DEPTH_BYTES);
    }

    // Calls `multiply(fragments, first column)` for each slice in order. Each slice is loaded into registers during the
    // MMAs of the one before, so the tensor cores also have work while a block waits at its barrier.
    template <typename T, typename Multiply>
    __device__ void for_each_slice(const Matrix& x, const Matrix& weight, Multiply multiply) const {
        Fragments fragments[2];
        UNROLLED(step, STAGES) fetch<T>(x, weight, step, step);
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 1) : "memory");
        __syncthreads();
        load(fragments[0], 0, 0);
#pragma unroll 1
        for (u32 step = 0, stage = 0; step * (DEPTH_BYTES / sizeof(T)) < x.cols; step++) {
            UNROLLED(slice, SLICES) {
                if (slice == SLICES - 1) {
                    // After the barrier the next step has arrived, and every warp has the last of this one in
                    // registers.
                    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
                    __syncthreads();
                    fetch<T>(x, weight, step + STAGES, stage);
                    stage = stage == STAGES - 1 ? 0 : stage + 1;
                }
                load(fragments[(slice + 1) % 2], stage, (slice + 1) % SLICES);
                multiply(fragments[slice % 2], (step * SLICES + slice) * (SLICE_BYTES / sizeof(T)));
            }
        }
    }

    __device__ void multiply(Sums<u32>& sums) const {
        for_each_slice<char>(p.x, p.weight, [&](const Fragments& f, u32) {
            UNROLLED(band, BANDS) UNROLLED(n, MMAS) {
                multiply_int8(sums[band][n], f.x[band], f.of_weight(n, 0), f.of_weight(n, 1));
            }
        });
    }

    __device__ void read(Sums<u32>& sums) const {
        UNROLLED(band, BANDS) UNROLLED(lower, 2) UNROLLED(half, HALVES) {
            const u32 row = min(lane_row(band, lower), p.y.rows - 1);
            const uint4* source = (const uint4*)p.sums.at<u32>(row, lane_output(half));
            const uint4 a = source[0], b = source[1];
            const u32 words[VECTOR] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
            EACH(i) element(sums, band, lower, half, i) = words[i];
        }
    }

    template <typename T> __device__ static T& element(Sums<T>& sums, u32 band, u32 lower, u32 half, u32 i) {
        return sums[band][half * HALF_MMAS + i / 2][lower * 2 + i % 2];
    }

    __device__ void scale(Sums<u32>& sums, Sums<float>& y) const {
        UNROLLED(half, HALVES) {
            const Vector scales = load_vector(p.weight_scales, 0, lane_output(half));
            const Vector bias = p.bias.data ? load_vector(p.bias, 0, lane_output(half)) : Vector{};
            UNROLLED(band, BANDS) UNROLLED(lower, 2) {
                const float of_row = *p.x_scales.at<float>(min(lane_row(band, lower), p.y.rows - 1), 0);
                EACH(i) {
                    const u32 sum = element(sums, band, lower, half, i);
                    element(y, band, lower, half, i) = scale_sum(sum, of_row, scales.e[i], bias.e[i]);
                }
            }
        }
    }

    __device__ void add_lora(Sums<float>& y) const {
        // No warp may still be reading the int8 operands.
        __syncthreads();
        for_each_slice<unsigned short>(p.lora_inner, p.lora_up, [&](const Fragments& f, u32 col) {
            if (col < p.lora_inner.cols) UNROLLED(band, BANDS) UNROLLED(n, MMAS) {
                mma<BF16>(y[band][n], f.x[band], f.of_weight(n, 0), f.of_weight(n, 1));
            }
        });
    }

    __device__ void store(Sums<float>& y) const {
        UNROLLED(band, BANDS) UNROLLED(lower, 2) {
            Vector halves[HALVES];
            UNROLLED(half, HALVES) EACH(i) halves[half].e[i] = element(y, band, lower, half, i);
            if (p.has_swiglu) EACH(i) halves[0].e[i] = apply_gate(halves[0].e[i], halves[1].e[i]);
            UNROLLED(half, HALVES) {
                const u32 row = lane_row(band, lower), col = y_col(warp_col, half, lane % 4 * VECTOR);
                if (row >= p.y.rows || col >= p.y.cols || (half > 0 && p.has_swiglu)) continue;
                const Vector& v = halves[half];
                const uint4 bits = p.y.dtype == BF16 ? pack_vector<BF16>(v) : pack_vector<F16>(v);
                *(uint4*)p.y.at<unsigned short>(row, col) = bits;
            }
        }
    }

    template <bool HAS_SUMS> __device__ void run() const {
        Sums<u32> sums = {};
        Sums<float> y;
        if (HAS_SUMS) read(sums);
        else multiply(sums);
        scale(sums, y);
        if (p.lora_inner.data) add_lora(y);
        store(y);
    }
};

}  // namespace gemm

#define INT8_MATMUL(name, has_sums, ...)                                            \
    extern "C" __global__ void __launch_bounds__(gemm::Block<__VA_ARGS__>::THREADS) \
        name(const Int8MatmulParams p) {                                            \
        gemm::Block<__VA_ARGS__>(p).run<has_sums>();                                \
    }

// These must match src/runtime/cuda/int8_method.rs. Each fills 96 of GB10's 99 KiB, alone or with a second block.
INT8_MATMUL(matmul_int8_128x128, false, 128, 128, 64, 3)
INT8_MATMUL(matmul_int8_128x256, false, 128, 256, 64, 4)
INT8_MATMUL(matmul_int8_256x128, false, 256, 128, 128, 2)
// This one starts from sums that cuBLASLt has made.
INT8_MATMUL(finish_int8, true, 128, 128, 64, 3)
