// The small steps at the ends of each network, a thread for each element of `y`. Their twins are in
// src/cpu/elementwise.rs.

// As in plan/src/kernel.rs.
enum Activation : u32 { IDENTITY, SILU, CLAMP };

extern "C" __global__ void elementwise(Matrix x, Matrix scale, Matrix bias, Matrix y, Activation activation,
                                       float factor, u32 accumulate) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    float v = x.data ? load(x, cell.row, cell.col) : 0;
    if (scale.data) v *= load(scale, 0, cell.col);
    if (bias.data) v += load(bias, 0, cell.col);
    if (activation == SILU) v = silu(v);
    // Comparisons, since fminf and fmaxf would hide a NaN.
    if (activation == CLAMP) v = v < -1 ? -1 : v > 1 ? 1 : v;
    v *= factor;
    if (accumulate) v += load(y, cell.row, cell.col);
    store(y, cell.row, cell.col, v);
}

extern "C" __global__ void gather(Matrix x, Matrix indices, Matrix y) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 index = *indices.at<u32>(cell.row, cell.col);
    store(y, cell.row, cell.col, load(x, index / x.cols, index % x.cols));
}
