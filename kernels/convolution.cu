// Convolutions over f16 frames as implicit GEMMs on tensor cores, and the pixel shuffle that ends the light decoder.
// The CPU references are in src/runtime/cpu/convolution.rs.
//
// The GEMM has a row for each output pixel, and its depth runs over the window's frames, rows, columns and channels.
// That matrix is never stored: each tile of it is gathered from the frames as it is copied to shared memory.

// plan/src/kernel/convolution.rs describes the fields of these three.
enum PaddingMode : u32 { ZEROS, REFLECT };

struct ConvWindow {
    u32 height, width, upsample_log2, taps, stride, padding;
    PaddingMode padding_mode;
};

struct ConvolveParams {
    Matrix x, earlier, weight, bias, residual, y;
    ConvWindow window;
    u32 has_relu;
};

namespace conv {

// These two must match src/runtime/cuda/dispatch.rs.
constexpr u32 THREADS = 128, PIXELS = 128;
// A step covers this much of the depth. Three steps are in shared memory at once, which takes at most 48 KiB.
constexpr u32 DEPTH = 32, STAGES = 3;
constexpr u32 VECTORS = DEPTH / VECTOR, ROWS_AT_ONCE = THREADS / VECTORS;
// A warp has two bands of 16 pixels, and all of the block's output channels.
constexpr u32 BANDS = PIXELS / (THREADS / WARP) / 16;

// One step of some rows. Their vectors are swizzled, so that an ldmatrix meets each bank once.
template <u32 ROWS> struct Tile {
    uint4 vectors[ROWS * VECTORS];

    __device__ u32 address(u32 row, u32 vector) {
        return (u32)__cvta_generic_to_shared(&vectors[row * VECTORS + (vector ^ row / 2 % VECTORS)]);
    }
};

// Copies this thread's share of each step: one vector from every ROWS_AT_ONCE-th row of both tiles.
struct Gatherer {
    static constexpr u32 COUNT = PIXELS / ROWS_AT_ONCE;
    const u32 vector = threadIdx.x % VECTORS, first_row = threadIdx.x / VECTORS;
    // The corner of each pixel's window, in the enlarged input.
    int top[COUNT], left[COUNT];

    __device__ Gatherer(const ConvolveParams& p) {
        const u32 output_width = (p.window.width << p.window.upsample_log2) / p.window.stride;
        UNROLLED(i, COUNT) {
            // Rows past the end repeat the last pixel, and are never stored.
            const u32 pixel = min(blockIdx.x * PIXELS + first_row + i * ROWS_AT_ONCE, p.y.rows - 1);
            top[i] = pixel / output_width * p.window.stride - p.window.padding;
            left[i] = pixel % output_width * p.window.stride - p.window.padding;
        }
    }

    // What lies in the padding, or past the end of the depth or of the output channels, becomes zeros.
    template <u32 OUTPUTS>
    __device__ void fetch(const ConvolveParams& p, u32 step, Tile<PIXELS>& pixels, Tile<OUTPUTS>& weights) const {
        const ConvWindow& w = p.window;
        const bool is_in_depth = step * DEPTH + vector * VECTOR < p.weight.cols;
        const u32 depth = is_in_depth ? step * DEPTH + vector * VECTOR : 0;
        const u32 tap = depth / p.x.cols, channel = depth % p.x.cols, tap_row = tap / w.taps;
        const u32 frame_row = tap_row / w.taps * p.x.rows;
        const bool is_earlier = frame_row < p.earlier.rows;
        const unsigned short* frame =
            is_earlier ? p.earlier.at<unsigned short>(frame_row, channel) : p.x.at<unsigned short>(0, channel);
        const u32 stride = is_earlier ? p.earlier.stride : p.x.stride;
        const u32 height = w.height << w.upsample_log2, width = w.width << w.upsample_log2;
        UNROLLED(i, COUNT) {
            u32 down = top[i] + tap_row % w.taps, across = left[i] + tap % w.taps;
            if (w.padding_mode == REFLECT) down = reflect(down, height), across = reflect(across, width);
            const bool is_inside = down < height && across < width;
            const u32 pixel = is_inside ? (down >> w.upsample_log2) * w.width + (across >> w.upsample_log2) : 0;
            const u32 address = pixels.address(first_row + i * ROWS_AT_ONCE, vector);
            flash::start_copy(address, frame + (u64)pixel * stride, is_inside && is_in_depth);
        }
        for (u32 row = first_row; row < OUTPUTS; row += ROWS_AT_ONCE) {
            const u32 output = blockIdx.y * OUTPUTS + row;
            const unsigned short* source = p.weight.at<unsigned short>(min(output, p.weight.rows - 1), depth);
            flash::start_copy(weights.address(row, vector), source, output < p.weight.rows && is_in_depth);
        }
    }
};

// Adds the bias and the residual to two neighbouring channels of one pixel, and stores them.
__device__ inline void finish_pair(const ConvolveParams& p, u32 pixel, u32 col, float first, float second) {
    if (pixel >= p.y.rows || col >= p.y.cols) return;
    if (p.bias.data) first += *p.bias.at<float>(0, col), second += *p.bias.at<float>(0, col + 1);
    if (p.residual.data) first += load(p.residual, pixel, col), second += load(p.residual, pixel, col + 1);
    // These are comparisons, because fmaxf would hide a NaN.
    if (p.has_relu) first = first < 0 ? 0 : first, second = second < 0 ? 0 : second;
    if (p.y.dtype == F32) *(float2*)p.y.at<float>(pixel, col) = {first, second};
    else *(u32*)p.y.at<unsigned short>(pixel, col) = pack<F16>(first, second);
}

// The grid is (runs of PIXELS pixels, runs of OUTPUTS output channels).
template <u32 OUTPUTS> __device__ inline void convolve(const ConvolveParams& p) {
    __shared__ __align__(128) Tile<PIXELS> pixels[STAGES];
    __shared__ __align__(128) Tile<OUTPUTS> weights[STAGES];
    const u32 lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * BANDS * 16;
    const u32 steps = (p.weight.cols + DEPTH - 1) / DEPTH;
    const Gatherer gatherer(p);
    // Every call commits a group, even an empty one, so that the waits below can count groups.
    auto fetch = [&](u32 step) {
        if (step < steps) gatherer.fetch(p, step, pixels[step % STAGES], weights[step % STAGES]);
        asm volatile("cp.async.commit_group;" ::: "memory");
    };

    float sums[BANDS][OUTPUTS / 8][4] = {};
    UNROLLED(step, STAGES - 1) fetch(step);
    for (u32 step = 0; step < steps; step++) {
        // After the barrier this step has arrived, and no warp still reads the stage that is filled next.
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fetch(step + STAGES - 1);
        UNROLLED(half, DEPTH / 16) {
            u32 a[BANDS][4], b[4];
            UNROLLED(band, BANDS) {
                const u32 row = first_row + band * 16 + lane % 16;
                flash::load_fragments(a[band], pixels[step % STAGES].address(row, 2 * half + lane / 16));
            }
            UNROLLED(n, OUTPUTS / 16) {
                const u32 row = n * 16 + lane / 16 * 8 + lane % 8;
                flash::load_fragments(b, weights[step % STAGES].address(row, 2 * half + lane / 8 % 2));
                UNROLLED(band, BANDS) {
                    flash::mma<F16>(sums[band][2 * n], a[band], b[0], b[1]);
                    flash::mma<F16>(sums[band][2 * n + 1], a[band], b[2], b[3]);
                }
            }
        }
    }
    UNROLLED(band, BANDS) UNROLLED(half, 2) UNROLLED(n, OUTPUTS / 8) {
        const u32 pixel = blockIdx.x * PIXELS + first_row + band * 16 + half * 8 + lane / 4;
        const float* pair = &sums[band][n][2 * half];
        finish_pair(p, pixel, blockIdx.y * OUTPUTS + n * 8 + lane % 4 * 2, pair[0], pair[1]);
    }
}

}  // namespace conv

#define CONVOLVE(name, outputs)                                                                    \
    extern "C" __global__ void __launch_bounds__(conv::THREADS, 2) name(const ConvolveParams p) { \
        conv::convolve<outputs>(p);                                                                \
    }

CONVOLVE(convolve_16, 16)
CONVOLVE(convolve_64, 64)
CONVOLVE(convolve_128, 128)

struct PixelShuffleParams {
    Matrix x, y;
};

// A thread takes one pixel of `y`.
extern "C" __global__ void pixel_shuffle(const PixelShuffleParams p) {
    const Cell cell = thread_cell(p.y.cols / 3);
    if (cell.row >= p.y.rows) return;
    const u32 source = cell.row / 2 * (p.y.cols / 6) + cell.col / 2, corner = cell.row % 2 * 2 + cell.col % 2;
    UNROLLED(colour, 3) {
        const float level = __saturatef(load(p.x, source, 4 * colour + corner));
        *p.y.at<unsigned char>(cell.row, 3 * cell.col + colour) = __float2uint_rn(level * 255);
    }
}
