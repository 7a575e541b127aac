// The audio VAE's steps around its matmuls: weight norm, im2col, and anti-aliased Snake. The CPU references are in
// src/runtime/cpu/audio.rs.

#include "common.cuh"

// plan/src/kernel/mod.rs describes the fields.
struct Window {
    u32 taps;
    int first, step;
    u32 upsample, stride;
};

struct WeightNormParams {
    Matrix direction, gain, y;
    u32 transpose_taps;
};

// A block takes one row of `direction`. If `transpose_taps` is zero, the result is not transposed.
extern "C" __global__ void weight_norm(const WeightNormParams p) {
    const u32 row = blockIdx.x, taps = p.transpose_taps;
    const float* values = p.direction.at<float>(row, 0);
    float squares = 0;
    for (u32 col = threadIdx.x; col < p.direction.cols; col += blockDim.x) squares += values[col] * values[col];
    const float factor = p.gain.data ? *p.gain.at<float>(row, 0) / sqrtf(sum_over_block(squares)) : 1;
    for (u32 col = threadIdx.x; col < p.direction.cols; col += blockDim.x) {
        store(p.y, taps ? col / taps : row, taps ? row * taps + col % taps : col, values[col] * factor);
    }
}

struct UnfoldParams {
    Matrix x, y;
    u32 length;
    Window window;
};

// In this kernel and the next two, a thread takes one element of `y`, and `length` counts the rows of one sequence of
// `x`.
extern "C" __global__ void unfold(const UnfoldParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 stuffed_length = p.length * p.window.upsample, time = cell.row * p.window.stride;
    // A position before the start wraps around, so one unsigned comparison catches both ends.
    const u32 position = time % stuffed_length + p.window.first + cell.col % p.window.taps * p.window.step;
    const bool is_sample = position < stuffed_length && position % p.window.upsample == 0;
    const u32 row = time / stuffed_length * p.length + position / p.window.upsample;
    store(p.y, cell.row, cell.col, is_sample ? *p.x.at<float>(row, cell.col / p.window.taps) : 0);
}

// Reads a sample of one sequence. A position beyond either end reads the sample at that end.
__device__ inline float replicated(const Matrix& x, u32 first_row, u32 length, int position, u32 col) {
    return *x.at<float>(first_row + min(max(position, 0), (int)length - 1), col);
}

struct UpsampleSnakeParams {
    Matrix x, filter, alpha, beta, y;
    u32 length;
};

extern "C" __global__ void upsample_snake(const UpsampleSnakeParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 first_row = cell.row / (2 * p.length) * p.length;
    const int centre = cell.row % (2 * p.length) + p.filter.cols / 2 - 1;
    float v = 0;
    // Every other tap would meet a zero that upsampling puts between the samples, and so is skipped.
    for (int tap = centre & 1; tap < (int)p.filter.cols; tap += 2) {
        v += *p.filter.at<float>(0, tap) * replicated(p.x, first_row, p.length, (centre - tap) >> 1, cell.col);
    }
    v *= 2;
    const float wave = sinf(v * expf(*p.alpha.at<float>(0, cell.col)));
    *p.y.at<float>(cell.row, cell.col) = v + wave * wave / (expf(*p.beta.at<float>(0, cell.col)) + 1e-9f);
}

struct DownsampleParams {
    Matrix x, filter, y;
    u32 length;
};

extern "C" __global__ void downsample(const DownsampleParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 first_row = 2 * cell.row / p.length * p.length;
    const int start = 2 * cell.row - first_row - (p.filter.cols / 2 - 1);
    float v = 0;
    for (int tap = 0; tap < (int)p.filter.cols; tap++) {
        v += *p.filter.at<float>(0, tap) * replicated(p.x, first_row, p.length, start + tap, cell.col);
    }
    *p.y.at<float>(cell.row, cell.col) = v;
}
