// The small steps outside the blocks' fused kernels: scaling, activation functions, gathering and LoKr's mixing. A
// thread takes one element of `y`. The CPU references are in src/runtime/cpu/elementwise.rs.

#include "common.cuh"

// The numbers must match plan/src/kernel/mod.rs.
enum ActivationFn : u32 { IDENTITY, SILU, CLAMP, GELU, GELU_TANH, DEVIATION, ROUND_TO_F16, SOFT_CLAMP, RECIPROCAL };

// This uses comparisons, because fminf and fmaxf would hide a NaN.
__device__ inline float clamp(float v, float low, float high) { return v < low ? low : v > high ? high : v; }

__device__ inline float activate(ActivationFn activation, float v) {
    switch (activation) {
        case SILU: return silu(v);
        case CLAMP: return clamp(v, -1, 1);
        case GELU: return 0.5f * v * (1 + erff(v * 0.70710678f));
        case GELU_TANH: return __fdividef(v, 1 + __expf(-1.59576912f * (v + 0.044715f * v * v * v)));
        case DEVIATION: return expf(0.5f * clamp(v, -30, 20));
        case ROUND_TO_F16: return to_float<F16>(pack<F16>(v, 0));
        case SOFT_CLAMP: return 3 * tanhf(v / 3);
        case RECIPROCAL: return 1 / (fabsf(v) < 0x1p-60f ? 0x1p-60f : v);
        default: return v;
    }
}

struct ElementwiseParams {
    Matrix x, scale, bias, y;
    ActivationFn activation;
    float factor;
    u32 accumulate;
};

extern "C" __global__ void elementwise(const ElementwiseParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    float v = p.x.data ? load(p.x, cell.row, cell.col) : 0;
    if (p.scale.data) v *= load(p.scale, min(cell.row, p.scale.rows - 1), cell.col);
    if (p.bias.data) v += load(p.bias, min(cell.row, p.bias.rows - 1), cell.col);
    v = p.factor * activate(p.activation, v);
    if (p.accumulate) v += load(p.y, cell.row, cell.col);
    store(p.y, cell.row, cell.col, v);
}

struct GatherParams {
    Matrix x, indices, y;
};

extern "C" __global__ void gather(const GatherParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 index = *p.indices.at<u32>(cell.row, cell.col);
    store(p.y, cell.row, cell.col, load(p.x, index / p.x.cols, index % p.x.cols));
}

struct MixBlocksParams {
    Matrix x, weight, y;
};

extern "C" __global__ void mix_blocks(const MixBlocksParams p) {
    const Cell cell = thread_cell(p.y.cols);
    if (cell.row >= p.y.rows) return;
    const u32 block_cols = p.x.cols / p.weight.cols, first = cell.col % block_cols;
    const float* weights = p.weight.at<float>(cell.col / block_cols, 0);
    float sum = 0;
    for (u32 block = 0; block < p.weight.cols; block++) {
        sum += weights[block] * load(p.x, cell.row, block * block_cols + first);
    }
    store(p.y, cell.row, cell.col, sum);
}
