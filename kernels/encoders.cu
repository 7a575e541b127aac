// The steps that only pictures, clips and sounds need. Their twins are in src/cpu/encoders.rs.

// A thread for each pair of elements that rotate together, in q, k and v alike, since v has a bias too.
extern "C" __global__ void rope_whole_heads(Matrix qkv, Matrix bias, Matrix rope) {
    const Cell cell = thread_cell(qkv.cols / 2);
    if (cell.row >= qkv.rows) return;
    const u32 pairs = rope.cols / 2, pair = cell.col % pairs, first = cell.col / pairs * rope.cols + pair;
    float a = load(qkv, cell.row, first), b = load(qkv, cell.row, first + pairs), cos = 1, sin = 0;
    if (bias.data) a += load(bias, 0, first), b += load(bias, 0, first + pairs);
    if (first < qkv.cols / 3 * 2) cos = load(rope, cell.row, pair), sin = load(rope, cell.row, pairs + pair);
    store(qkv, cell.row, first, a * cos - b * sin);
    store(qkv, cell.row, first + pairs, b * cos + a * sin);
}

// This and the next two have a thread for each element of `y`.
extern "C" __global__ void interpolate(Matrix table, Matrix indices, Matrix shares, Matrix y) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    float sum = 0;
    for (u32 tap = 0; tap < indices.cols; tap++) {
        sum += load(shares, cell.row, tap) * load(table, *indices.at<u32>(cell.row, tap), cell.col);
    }
    store(y, cell.row, cell.col, sum);
}

extern "C" __global__ void transpose_rows(Matrix x, Matrix y, u32 run) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 new_run = y.cols / run, source = cell.col % new_run * run + cell.col / new_run;
    store(y, cell.row, cell.col, source < x.cols ? load(x, cell.row, source) : 0);
}

extern "C" __global__ void snake(Matrix x, Matrix alpha, Matrix y) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const float v = load(x, cell.row, cell.col), frequency = load(alpha, 0, cell.col), wave = sinf(frequency * v);
    store(y, cell.row, cell.col, v + wave * wave / (frequency + 1e-9f));
}

// The elements of one group of one frame, shared among a block's threads. The grid is (groups, frames).
template <typename Visit> __device__ inline void for_each_in_group(const Matrix& x, Visit visit) {
    const u32 channels = x.cols / gridDim.x, pixels = x.rows / gridDim.y;
    for (u32 i = threadIdx.x; i < channels * pixels; i += blockDim.x) {
        const u32 row = blockIdx.y * pixels + i / channels, col = blockIdx.x * channels + i % channels;
        visit(row, col, *x.at<float>(row, col));
    }
}

// Neighbouring blocks read the same rows, and so share them through the L2 cache.
extern "C" __global__ void group_norm_silu(Matrix x, Matrix affine, Matrix y, float eps) {
    const u32 count = x.cols / gridDim.x * (x.rows / gridDim.y);
    float mean = 0, squares = 0;
    for_each_in_group(x, [&](u32, u32, float v) { mean += v; });
    mean = sum_over_block(mean) / count;
    for_each_in_group(x, [&](u32, u32, float v) { squares += (v - mean) * (v - mean); });
    const float inverse = rsqrtf(sum_over_block(squares) / count + eps);
    for_each_in_group(x, [&](u32 row, u32 col, float v) {
        store(y, row, col, silu((v - mean) * inverse * *affine.at<float>(0, col) + *affine.at<float>(1, col)));
    });
}

// As in plan/src/kernel.rs.
struct FrameWindow {
    u32 height, width, taps, stride, padding;
};

__device__ inline u32 reflect(int position, int size) { return size - 1 - abs(size - 1 - abs(position)); }

// A thread for each vector of `y`.
extern "C" __global__ void unfold_frames(Matrix x, Matrix y, FrameWindow w) {
    const Cell cell = thread_cell(y.cols / VECTOR);
    if (cell.row >= y.rows) return;
    const u32 col = cell.col * VECTOR, tap = col / x.cols, output_width = w.width / w.stride;
    const u32 down = reflect(cell.row / output_width * w.stride + tap / w.taps % w.taps - w.padding, w.height);
    const u32 across = reflect(cell.row % output_width * w.stride + tap % w.taps - w.padding, w.width);
    const u32 frame = tap / (w.taps * w.taps);
    store_vector(y, cell.row, col, load_vector(x, (frame * w.height + down) * w.width + across, col % x.cols));
}
