// The fused steps between a transformer layer's products. Their twins are in src/cpu/transformer.rs.

__device__ inline u32 class_of(const Matrix& classes, u32 row) { return classes.data ? *classes.at<u32>(row, 0) : 0; }

__device__ inline void add_branch(const Matrix& x, const MatmulOutput& branch, const Matrix& gate, u32 row, u32 row_class,
                                  u32 col) {
    Vector v = load_product(branch, row, col);
    multiply_vector(v, gate, row_class, col);
    add_vector(v, x, row, col);
    store_vector(x, row, col, v);
}

// A block for each row, so that the row is still in cache when it is read again. A thread reads only what it wrote.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, 2)
    add_norm(Matrix x, MatmulOutput branch, Matrix gate, Matrix weight, Matrix scale, Matrix shift, Matrix classes, Activations y,
             u32 centred, float eps) {
    const u32 row = blockIdx.x, first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    const u32 row_class = class_of(classes, row);
    if (branch.values.data) {
        for (u32 col = first; col < x.cols; col += step) add_branch(x, branch, gate, row, row_class, col);
    }
    float mean = 0, inverse = 1;
    if (centred) {
        for (u32 col = first; col < x.cols; col += step) {
            Vector v = load_vector(x, row, col);
            EACH(i) mean += v.e[i];
        }
        mean = sum_over_block(mean) / x.cols;
    }
    if (weight.data) {
        float squares = 0;
        for (u32 col = first; col < x.cols; col += step) {
            Vector v = load_vector(x, row, col);
            EACH(i) squares += (v.e[i] - mean) * (v.e[i] - mean);
        }
        inverse = rsqrtf(sum_over_block(squares) / x.cols + eps);
    }
    feed_row(y, x.cols, [&](u32 col) {
        Vector v = load_vector(x, row, col);
        EACH(i) v.e[i] = (v.e[i] - mean) * inverse;
        multiply_vector(v, weight, 0, col);
        multiply_vector(v, scale, row_class, col, 1);
        add_vector(v, shift, row_class, col);
        return v;
    });
}

// A thread for each vector of the first `cols` columns: q and k, and v too if it changes. A head lies within one warp,
// so its sum and its rotation are shuffles.
extern "C" __global__ void qk_norm_rope(Matrix qkv, MatmulOutput source, Matrix bias, Matrix weights, Matrix rope,
                                        u32 first_position, u32 cols, u32 query_cols, u32 query_key_cols,
                                        u32 head_size, float eps) {
    const Cell cell = thread_cell(cols / VECTOR);
    const u32 col = cell.col * VECTOR, in_head = col % head_size;
    // Threads past the end still take part in the shuffles.
    const bool inside = cell.row < qkv.rows;
    Vector raw = {};
    if (inside) raw = load_product(source, cell.row, col);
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
            const u32 position = (first_position + cell.row) % rope.rows;
            const u32 pair = is_first ? in_head : in_head - pairs;
            const Vector cos = load_vector(rope, position, pair), sin = load_vector(rope, position, pairs + pair);
            EACH(i) v.e[i] = v.e[i] * cos.e[i] + (is_first ? -partner.e[i] : partner.e[i]) * sin.e[i];
        }
    }
    EACH(i) v.e[i] = col < query_key_cols ? v.e[i] : raw.e[i];
    if (inside) store_vector(qkv, cell.row, col, v);
}

// A block for each row. Two fit one of GB10's SMs; before sm_120 that many would spill.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, __CUDA_ARCH__ >= 1200 ? 2 : 1) swiglu(MatmulOutput x, Activations y) {
    const u32 cols = x.values.cols / 2;
    feed_row(y, cols, [&](u32 col) {
        Vector value = load_product(x, blockIdx.x, col), gate = load_product(x, blockIdx.x, cols + col);
        EACH(i) value.e[i] *= silu(gate.e[i]);
        return value;
    });
}

// A thread for each vector of `x`.
extern "C" __global__ void gated_residual(Matrix x, MatmulOutput branch, Matrix gate, Matrix classes) {
    const Cell cell = thread_cell(x.cols / VECTOR);
    if (cell.row < x.rows) add_branch(x, branch, gate, cell.row, class_of(classes, cell.row), cell.col * VECTOR);
}
