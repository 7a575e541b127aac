// The fused steps between a transformer layer's products. Their twins are in src/cpu/transformer.rs.

__device__ inline u32 class_of(const Matrix& classes, u32 row) { return classes.data ? *classes.at<u32>(row, 0) : 0; }

// A block for each row, so that the row is still in cache when it is read again.
extern "C" __global__ void norm_modulate(Matrix x, Matrix weight, Matrix scale, Matrix shift, Matrix classes, Matrix y,
                                         u32 centred, float eps) {
    const u32 row = blockIdx.x, first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    float mean = 0, squares = 0;
    if (centred) {
        for (u32 col = first; col < x.cols; col += step) {
            Vector v = load_vector(x, row, col);
            EACH(i) mean += v.e[i];
        }
        mean = sum_over_block(mean) / x.cols;
    }
    for (u32 col = first; col < x.cols; col += step) {
        Vector v = load_vector(x, row, col);
        EACH(i) squares += (v.e[i] - mean) * (v.e[i] - mean);
    }
    const float inverse = rsqrtf(sum_over_block(squares) / x.cols + eps);
    const u32 row_class = class_of(classes, row);
    for (u32 col = first; col < x.cols; col += step) {
        Vector v = load_vector(x, row, col);
        EACH(i) v.e[i] = (v.e[i] - mean) * inverse;
        multiply_vector(v, weight, 0, col);
        multiply_vector(v, scale, row_class, col, 1);
        add_vector(v, shift, row_class, col);
        store_vector(y, row, col, v);
    }
}

// A thread for each vector of the first `cols` columns: q and k, and v too if it has a bias. A head lies within one
// warp, so its sum and its rotation are shuffles.
extern "C" __global__ void qk_norm_rope(Matrix qkv, Matrix bias, Matrix weights, Matrix rope, u32 cols, u32 query_cols,
                                        u32 query_key_cols, u32 head_size, float eps) {
    const Cell cell = thread_cell(cols / VECTOR);
    const u32 col = cell.col * VECTOR, in_head = col % head_size;
    // Threads past the end still take part in the shuffles.
    const bool inside = cell.row < qkv.rows;
    Vector raw = {};
    if (inside) raw = load_vector(qkv, cell.row, col);
    add_vector(raw, bias, 0, col);

    float squares = 0;
    EACH(i) squares += raw.e[i] * raw.e[i];
    const float inverse = rsqrtf(sum_over_lanes(squares, head_size / VECTOR) / head_size + eps);
    Vector v;
    EACH(i) v.e[i] = raw.e[i] * inverse;
    multiply_vector(v, weights, col >= query_cols, in_head);

    if (rope.data) {
        const u32 pairs = rope.cols / 2;
        const bool is_first = in_head < pairs;
        const u32 partner_lane = is_first ? threadIdx.x + pairs / VECTOR : threadIdx.x - pairs / VECTOR;
        Vector partner;
        EACH(i) partner.e[i] = __shfl_sync(ALL_LANES, v.e[i], partner_lane % WARP);
        if (in_head < 2 * pairs) {
            const u32 position = cell.row % rope.rows, pair = is_first ? in_head : in_head - pairs;
            const Vector cos = load_vector(rope, position, pair), sin = load_vector(rope, position, pairs + pair);
            EACH(i) v.e[i] = v.e[i] * cos.e[i] + (is_first ? -partner.e[i] : partner.e[i]) * sin.e[i];
        }
    }
    EACH(i) v.e[i] = col < query_key_cols ? v.e[i] : raw.e[i];
    if (inside) store_vector(qkv, cell.row, col, v);
}

// A thread for each vector of `y`.
extern "C" __global__ void swiglu(Matrix x, Matrix bias, Matrix y) {
    const Cell cell = thread_cell(y.cols / VECTOR);
    if (cell.row >= y.rows) return;
    const u32 col = cell.col * VECTOR;
    Vector value = load_vector(x, cell.row, col), gate = load_vector(x, cell.row, y.cols + col);
    add_vector(value, bias, 0, col);
    add_vector(gate, bias, 0, y.cols + col);
    EACH(i) value.e[i] *= silu(gate.e[i]);
    store_vector(y, cell.row, col, value);
}

// A thread for each vector of `x`.
extern "C" __global__ void gated_residual(Matrix x, Matrix branch, Matrix bias, Matrix gate, Matrix classes) {
    const Cell cell = thread_cell(x.cols / VECTOR);
    if (cell.row >= x.rows) return;
    const u32 col = cell.col * VECTOR;
    Vector v = load_vector(branch, cell.row, col);
    add_vector(v, bias, 0, col);
    multiply_vector(v, gate, class_of(classes, cell.row), col);
    add_vector(v, x, cell.row, col);
    store_vector(x, cell.row, col, v);
}
