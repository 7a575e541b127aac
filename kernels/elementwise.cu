// The small steps at the ends of each network, a thread for each element of `y`. Their twins are in
// src/cpu/elementwise.rs.

// As in plan/src/kernel.rs.
enum ActivationFn : u32 { IDENTITY, SILU, CLAMP, GELU, GELU_TANH, DEVIATION, ROUND_TO_F16 };

// Comparisons, since fminf and fmaxf would hide a NaN.
__device__ inline float clamp(float v, float low, float high) { return v < low ? low : v > high ? high : v; }

__device__ inline float activate(ActivationFn activation, float v) {
    switch (activation) {
        case SILU: return silu(v);
        case CLAMP: return clamp(v, -1, 1);
        case GELU: return 0.5f * v * (1 + erff(v * 0.70710678f));
        case GELU_TANH: return __fdividef(v, 1 + __expf(-1.59576912f * (v + 0.044715f * v * v * v)));
        case DEVIATION: return expf(0.5f * clamp(v, -30, 20));
        case ROUND_TO_F16: return to_float<F16>(pack<F16>(v, 0));
        default: return v;
    }
}

extern "C" __global__ void elementwise(Matrix x, Matrix scale, Matrix bias, Matrix y, ActivationFn activation,
                                       float factor, u32 accumulate) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    float v = x.data ? load(x, cell.row, cell.col) : 0;
    if (scale.data) v *= load(scale, min(cell.row, scale.rows - 1), cell.col);
    if (bias.data) v += load(bias, min(cell.row, bias.rows - 1), cell.col);
    v = factor * activate(activation, v);
    if (accumulate) v += load(y, cell.row, cell.col);
    store(y, cell.row, cell.col, v);
}

extern "C" __global__ void gather(Matrix x, Matrix indices, Matrix y) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 index = *indices.at<u32>(cell.row, cell.col);
    store(y, cell.row, cell.col, load(x, index / x.cols, index % x.cols));
}
