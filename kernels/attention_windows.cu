// The Sol decoder's attention, which plan/src/kernel/windows.rs describes. The CPU references are in
// src/runtime/cpu/attention/windows.rs.
//
// It is the flash attention of attention.cu, over rows that are not neighbours in memory.

#include "attention.cuh"

// These must match plan/src/kernel/windows.rs.
constexpr u32 WINDOW_FRAMES = 5, WINDOW_SIDE = 16, GLOBAL_ROWS = 5, HEAD = 64;
struct WindowGrid {
    u32 height, width, shift;
};

constexpr u32 KEYS = 64;
constexpr float SCALE_LOG2 = LOG2_E / 8;

// Takes the warp's queries through `count` keys. `row_at(i)` is where the head's q lies in the row of key i, and its k
// and v follow at steps of `width`. The copy of the queries must have been started.
template <u32 QUERIES, typename RowAt>
__device__ inline void attend(flash::Warp<F16, HEAD, QUERIES, KEYS>& warp, flash::Tile<QUERIES, HEAD>& queries,
                              RowAt row_at, u32 count, u32 width) {
    __shared__ __align__(128) flash::Tile<KEYS, HEAD> keys, values;
    keys.gather(row_at, width, 0, count);
    for (u32 first_key = 0; first_key < count; first_key += KEYS) {
        await_fetch();
        values.gather(row_at, 2 * width, first_key, count);
        warp.score(queries, keys);
        await_fetch();
        if (first_key + KEYS < count) keys.gather(row_at, width, first_key + KEYS, count);
        if (first_key + KEYS > count) warp.mask(0, first_key, count, false);
        warp.softmax(SCALE_LOG2);
        warp.add_values(values);
    }
}

// Where a window begins along an axis. The next one's beginning is its end.
__device__ inline u32 window_start(u32 window, u32 shift, u32 length) {
    return min(max(window * WINDOW_SIDE, shift) - shift, length);
}

struct WindowAttentionParams {
    Matrix qkv, globals;
    WindowGrid grid;
    uint3 first_block;
};

// The whole grid is (blocks of queries, windows, heads). One launch covers the part from `first_block` on.
extern "C" __global__ void __launch_bounds__(flash::THREADS, 2) attention_windows(const WindowAttentionParams p) {
    using flash::QUERIES;
    using flash::THREADS;
    __shared__ __align__(128) flash::Tile<QUERIES, HEAD> queries;
    // The window's cells, and then the global rows. Listing them once keeps divisions out of the loop over the keys.
    __shared__ unsigned short* rows[WINDOW_FRAMES * WINDOW_SIDE * WINDOW_SIDE + 2 * GLOBAL_ROWS];

    const WindowGrid g = p.grid;
    const u32 first_query = (p.first_block.x + blockIdx.x) * QUERIES, col = (p.first_block.z + blockIdx.z) * HEAD;
    const u32 window = p.first_block.y + blockIdx.y, across = (g.width + g.shift + WINDOW_SIDE - 1) / WINDOW_SIDE;
    const u32 top = window_start(window / across, g.shift, g.height);
    const u32 left = window_start(window % across, g.shift, g.width);
    const u32 height = window_start(window / across + 1, g.shift, g.height) - top;
    const u32 width = window_start(window % across + 1, g.shift, g.width) - left;
    const u32 cells = p.qkv.rows / (g.height * g.width) * height * width;
    if (first_query >= cells) return;

    for (u32 i = threadIdx.x; i < cells; i += THREADS) {
        const u32 frame = i / (height * width), y = top + i / width % height, x = left + i % width;
        rows[i] = p.qkv.at<unsigned short>((frame * g.height + y) * g.width + x, col);
    }
    if (threadIdx.x < p.globals.rows) rows[cells + threadIdx.x] = p.globals.at<unsigned short>(threadIdx.x, col);
    __syncthreads();

    auto row_at = [&](u32 i) { return rows[i]; };
    flash::Warp<F16, HEAD, QUERIES, KEYS> warp(threadIdx.x / WARP);
    queries.gather(row_at, 0, first_query, cells);
    attend(warp, queries, row_at, cells + p.globals.rows, p.qkv.cols / 3);

    // No other block reads these queries, so the result can replace them.
    warp.finish(queries);
    __syncthreads();
    for (u32 i = threadIdx.x; i < QUERIES * HEAD / VECTOR; i += THREADS) {
        const u32 row = i / (HEAD / VECTOR), vector = i % (HEAD / VECTOR);
        if (first_query + row < cells) ((uint4*)rows[first_query + row])[vector] = *queries.at(row, vector);
    }
}

struct FrameAttentionParams {
    Matrix qkv, globals, values, log_totals;
    u32 first_frame;
};

// The grid is (heads, frames). Reading the keys and values is what takes the time, so it does no harm that only the first
// warp has any queries.
extern "C" __global__ void __launch_bounds__(flash::THREADS) attention_frames(const FrameAttentionParams p) {
    constexpr u32 QUERIES = 64;
    __shared__ __align__(128) flash::Tile<QUERIES, HEAD> queries;

    const u32 head = blockIdx.x, frame = blockIdx.y, cells = p.qkv.rows / gridDim.y;
    const u32 group = (p.first_frame + frame) / WINDOW_FRAMES, place = (p.first_frame + frame) % WINDOW_FRAMES;
    const unsigned short* first_cell = p.qkv.at<unsigned short>(frame * cells, head * HEAD);
    const unsigned short* first_global = p.globals.at<unsigned short>(group * GLOBAL_ROWS, head * HEAD);
    auto row_at = [&](u32 i) {
        return i < cells ? first_cell + (u64)i * p.qkv.stride : first_global + (u64)(i - cells) * p.globals.stride;
    };
    flash::Warp<F16, HEAD, QUERIES, KEYS> warp(threadIdx.x / WARP);
    queries.fetch(first_global, p.globals.stride, 0, GLOBAL_ROWS);
    attend(warp, queries, row_at, cells + (place == 0 ? GLOBAL_ROWS : 0), p.qkv.cols / 3);

    const float total = sum_over_lanes(warp.total[0][0], 4);
    if (warp.row(0, 0) >= GLOBAL_ROWS) return;
    const u32 row = frame * GLOBAL_ROWS + warp.row(0, 0), col = head * HEAD + warp.lane % 4 * 2;
    UNROLLED(n, HEAD / 8) UNROLLED(i, 2) *p.values.at<float>(row, col + n * 8 + i) = warp.output[0][n][i] / total;
    if (warp.lane % 4 == 0) *p.log_totals.at<float>(row, head) = warp.peak[0][0] * SCALE_LOG2 + log2f(total);
}

struct MergeFramesParams {
    Matrix values, log_totals, y;
};

// A thread takes one element of `y`.
extern "C" __global__ void merge_frames(const MergeFramesParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 first = cell.row / GLOBAL_ROWS * WINDOW_FRAMES * GLOBAL_ROWS + cell.row % GLOBAL_ROWS;
    const u32 end = min(first + WINDOW_FRAMES * GLOBAL_ROWS, p.values.rows), head = cell.col / HEAD;
    float peak = minus_infinity(), total = 0, sum = 0;
    for (u32 row = first; row < end; row += GLOBAL_ROWS) peak = fmaxf(peak, *p.log_totals.at<float>(row, head));
    for (u32 row = first; row < end; row += GLOBAL_ROWS) {
        const float weight = power_of_two(*p.log_totals.at<float>(row, head) - peak);
        total += weight;
        sum += weight * *p.values.at<float>(row, cell.col);
    }
    store(p.y, cell.row, cell.col, sum / total);
}

struct WindowRopeParams {
    Matrix y;
    WindowGrid grid;
    float theta;
};

// A thread takes one angle, and writes its cosine and its sine.
extern "C" __global__ void window_rope(const WindowRopeParams p) {
    const u32 pairs = p.y.cols / 2, frequencies = pairs / 3;
    const Cell cell = thread_cell(pairs);
    if (cell.row >= p.y.rows) return;
    const WindowGrid g = p.grid;
    const u32 axis = cell.col / frequencies, frame = cell.row / (g.height * g.width);
    const u32 index = axis == 1 ? cell.row / g.width % g.height : cell.row % g.width;
    const float share =
        axis == 0 ? (frame + 0.5f) / WINDOW_FRAMES : ((index + g.shift) % WINDOW_SIDE + 0.5f) / WINDOW_SIDE;
    const float turns = (2 * share - 1) * powf(p.theta, -(float)(cell.col % frequencies) / frequencies);
    sincospif(2 * turns, p.y.at<float>(cell.row, pairs + cell.col), p.y.at<float>(cell.row, cell.col));
}
