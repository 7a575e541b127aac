// Dequantises and requantises weights. The CPU references are in src/runtime/cpu/quantise.rs.

#include "quantise.cuh"

__device__ inline Vector load_quantised(const Matrix& quantised, u32 row, u32 col) {
    Vector v;
    if (quantised.dtype == F4) {
        // Each byte's high nibble is the even column.
        const u32 word = *(const u32*)quantised.at_nibbles(row, col);
        EACH(i) v.e[i] = from_e2m1(word >> (i ^ 1) * 4);
    } else if (quantised.dtype == I8 || quantised.dtype == F8) {
        const uint2 words = *(const uint2*)quantised.at<char>(row, col);
        EACH(i) {
            const u32 byte = (i < 4 ? words.x : words.y) >> i % 4 * 8;
            v.e[i] = quantised.dtype == I8 ? (signed char)byte : from_e4m3(byte);
        }
    } else {
        v = load_vector(quantised, row, col);
    }
    return v;
}

struct DequantiseParams {
    Matrix quantised, block_scales, row_scales, col_scales, y;
    u32 rotation;
};

// A thread takes one vector of `y`.
extern "C" __global__ void dequantise(const DequantiseParams p) {
    const Cell cell = thread_cell(p.y.cols / VECTOR);
    // Threads past the end still take part in the rotation.
    const u32 row = min(cell.row, p.y.rows - 1), col = cell.col * VECTOR;
    Vector v = load_quantised(p.quantised, row, col);
    float scale = p.row_scales.data ? *p.row_scales.at<float>(0, row) : 1;
    if (p.block_scales.data) scale *= from_e4m3(*block_scale_at(p.block_scales, row, col));
    EACH(i) v.e[i] *= scale;
    rotate(v, p.rotation);
    multiply_vector(v, p.col_scales, 0, col);
    if (cell.row < p.y.rows) store_vector(p.y, row, col, v);
}

struct RequantiseParams {
    Matrix weight, row_scales, delta;
    Activations y;
};

// A block takes one row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, 2) requantise(const RequantiseParams p) {
    const float scale = p.row_scales.data ? *p.row_scales.at<float>(0, blockIdx.x) : 1;
    store_activations(p.y, p.weight.cols, [&](u32 col) {
        Vector v = load_quantised(p.weight, blockIdx.x, col);
        EACH(i) v.e[i] *= scale;
        add_vector(v, p.delta, blockIdx.x, col);
        return v;
    });
}
