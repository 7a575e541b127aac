// The steps that only the encoders of pictures, clips and sounds need. The CPU references are in
// src/runtime/cpu/encoders.rs.

struct RopeWholeHeadsParams {
    Matrix qkv, bias, rope;
};

// A thread takes one pair of elements that rotate together. It covers v too, which is not rotated but has a bias.
extern "C" __global__ void rope_whole_heads(const RopeWholeHeadsParams p) {
    const Cell cell = thread_cell(p.qkv.cols / 2);
    if (cell.row >= p.qkv.rows) return;
    const u32 pairs = p.rope.cols / 2, pair = cell.col % pairs, first = cell.col / pairs * p.rope.cols + pair;
    float a = load(p.qkv, cell.row, first), b = load(p.qkv, cell.row, first + pairs), cos = 1, sin = 0;
    if (p.bias.data) a += load(p.bias, 0, first), b += load(p.bias, 0, first + pairs);
    if (first < p.qkv.cols / 3 * 2) cos = load(p.rope, cell.row, pair), sin = load(p.rope, cell.row, pairs + pair);
    store(p.qkv, cell.row, first, a * cos - b * sin);
    store(p.qkv, cell.row, first + pairs, b * cos + a * sin);
}

struct InterpolateParams {
    Matrix table, indices, shares, y;
};

// In this kernel and the next two, a thread takes one element of `y`.
extern "C" __global__ void interpolate(const InterpolateParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    float sum = 0;
    for (u32 tap = 0; tap < p.indices.cols; tap++) {
        sum += load(p.shares, cell.row, tap) * load(p.table, *p.indices.at<u32>(cell.row, tap), cell.col);
    }
    store(p.y, cell.row, cell.col, sum);
}

struct TransposeRowsParams {
    Matrix x, y;
    u32 run;
};

extern "C" __global__ void transpose_rows(const TransposeRowsParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 new_run = p.y.cols / p.run, source = cell.col % new_run * p.run + cell.col / new_run;
    store(p.y, cell.row, cell.col, source < p.x.cols ? load(p.x, cell.row, source) : 0);
}

struct SnakeParams {
    Matrix x, alpha, y;
};

extern "C" __global__ void snake(const SnakeParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const float v = load(p.x, cell.row, cell.col), frequency = load(p.alpha, 0, cell.col), wave = sinf(frequency * v);
    store(p.y, cell.row, cell.col, v + wave * wave / (frequency + 1e-9f));
}

// Shares the elements of one group of one frame among a block's threads. The grid is (groups, frames).
template <typename Visit> __device__ inline void for_each_in_group(const Matrix& x, Visit visit) {
    const u32 channels = x.cols / gridDim.x, pixels = x.rows / gridDim.y;
    for (u32 i = threadIdx.x; i < channels * pixels; i += blockDim.x) {
        const u32 row = blockIdx.y * pixels + i / channels, col = blockIdx.x * channels + i % channels;
        visit(row, col, *x.at<float>(row, col));
    }
}

struct GroupNormSiluParams {
    Matrix x, affine, y;
    float eps;
};

// Neighbouring blocks read the same rows, and so share them through the L2 cache.
extern "C" __global__ void group_norm_silu(const GroupNormSiluParams p) {
    const u32 count = p.x.cols / gridDim.x * (p.x.rows / gridDim.y);
    float mean = 0, squares = 0;
    for_each_in_group(p.x, [&](u32, u32, float v) { mean += v; });
    mean = sum_over_block(mean) / count;
    for_each_in_group(p.x, [&](u32, u32, float v) { squares += (v - mean) * (v - mean); });
    const float inverse = rsqrtf(sum_over_block(squares) / count + p.eps);
    for_each_in_group(p.x, [&](u32 row, u32 col, float v) {
        store(p.y, row, col, silu((v - mean) * inverse * *p.affine.at<float>(0, col) + *p.affine.at<float>(1, col)));
    });
}

// plan/src/kernel/mod.rs describes the fields.
struct FrameWindow {
    u32 height, width, taps, stride, padding;
};

__device__ inline u32 reflect(int position, int size) { return size - 1 - abs(size - 1 - abs(position)); }

struct UnfoldFramesParams {
    Matrix x, y;
    FrameWindow window;
};

// A thread takes one vector of `y`.
extern "C" __global__ void unfold_frames(const UnfoldFramesParams p) {
    const FrameWindow& w = p.window;
    const Cell cell = thread_cell(p.y.cols / VECTOR);
    if (cell.row >= p.y.rows) return;
    const u32 col = cell.col * VECTOR, tap = col / p.x.cols, output_width = w.width / w.stride;
    const u32 down = reflect(cell.row / output_width * w.stride + tap / w.taps % w.taps - w.padding, w.height);
    const u32 across = reflect(cell.row % output_width * w.stride + tap % w.taps - w.padding, w.width);
    const u32 frame = tap / (w.taps * w.taps);
    store_vector(p.y, cell.row, col, load_vector(p.x, (frame * w.height + down) * w.width + across, col % p.x.cols));
}
