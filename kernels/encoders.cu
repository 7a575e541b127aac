// The steps that only the encoders and the upscaler need. The CPU references are in src/runtime/cpu/encoders.rs, and
// those of the moments and the group norm in convolution.rs.

#include "common.cuh"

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

struct PatchMomentsParams {
    Matrix x, moments;
    u32 height, width, patch_height, patch_width;
};

// A thread takes one channel of one patch.
extern "C" __global__ void patch_moments(const PatchMomentsParams p) {
    const Cell cell = thread_cell(p.x.cols);
    if (cell.row >= p.moments.rows) return;
    const u32 down = (p.height - 1) / p.patch_height + 1, across = (p.width - 1) / p.patch_width + 1;
    const u32 frame = cell.row / (down * across);
    const u32 top = cell.row / across % down * p.patch_height, left = cell.row % across * p.patch_width;
    float sum = 0, squares = 0;
    for (u32 y = top; y < min(top + p.patch_height, p.height); y++) {
        for (u32 x = left; x < min(left + p.patch_width, p.width); x++) {
            const float v = load(p.x, (frame * p.height + y) * p.width + x, cell.col);
            sum += v, squares += v * v;
        }
    }
    *p.moments.at<float>(cell.row, cell.col) = sum;
    *p.moments.at<float>(cell.row, p.x.cols + cell.col) = squares;
}

struct GroupNormParams {
    Matrix moments, affine, y;
    u32 pixels, groups;
    float eps;
};

// A block takes one frame. Its threads first average neighbouring columns of the moments into `y`, and then each
// replaces the averages of one group by that group's factors. Sums over many patches are in f64.
extern "C" __global__ void group_norm(const GroupNormParams p) {
    const u32 frame = blockIdx.x, patches = p.moments.rows / gridDim.x, channels = p.affine.cols;
    float *scales = p.y.at<float>(frame, 0), *shifts = scales + channels;
    for (u32 col = threadIdx.x; col < p.y.cols; col += blockDim.x) {
        double sum = 0;
        for (u32 patch = 0; patch < patches; patch++) sum += *p.moments.at<float>(frame * patches + patch, col);
        *p.y.at<float>(frame, col) = sum / p.pixels;
    }
    __syncthreads();
    const u32 size = channels / p.groups;
    for (u32 first = threadIdx.x * size; first < channels; first += blockDim.x * size) {
        double sum = 0, squares = 0;
        for (u32 col = first; col < first + size; col++) sum += scales[col], squares += shifts[col];
        const float mean = sum / size, variance = (squares - sum * sum / size) / size;
        // Rounding can leave a flat frame with a variance below zero. A NaN must stay one.
        const float inverse = rsqrtf((variance < 0 ? 0 : variance) + p.eps);
        for (u32 col = first; col < first + size; col++) {
            scales[col] = inverse * *p.affine.at<float>(0, col);
            shifts[col] = *p.affine.at<float>(1, col) - mean * scales[col];
        }
    }
}
