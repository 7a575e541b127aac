// The fused steps between a transformer layer's matmuls: residual adds, norms, RoPE and SwiGLU. The CPU references are
// in src/runtime/cpu/transformer.rs.

#include "quantise.cuh"

// Which row of the AdaLN gate, scale and shift a row of the sequence uses.
__device__ inline u32 class_of(const Matrix& classes, u32 row) { return classes.data ? *classes.at<u32>(row, 0) : 0; }

__device__ inline void add_branch(const Matrix& x, const MatmulOutput& branch, const Matrix& gate, u32 row,
                                  u32 row_class, u32 col) {
    Vector v = load_matmul_output(branch, row, col);
    multiply_vector(v, gate, row_class, col);
    add_vector(v, x, row, col);
    store_vector(x, row, col, v);
}

struct AddNormParams {
    Matrix x;
    MatmulOutput branch;
    Matrix gate, weight, scale, shift, classes;
    Activations y;
    u32 centred;
    float eps;
};

// A block takes one row, so that the row is still in cache when it is read again. A thread reads back only what it
// wrote itself, so no barrier is needed after the residual add.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, 2) add_norm(const AddNormParams p) {
    const u32 row = blockIdx.x, first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    const u32 row_class = class_of(p.classes, row);
    if (p.branch.values.data) {
        for (u32 col = first; col < p.x.cols; col += step) add_branch(p.x, p.branch, p.gate, row, row_class, col);
    }
    float mean = 0, inverse = 1;
    if (p.centred) {
        for (u32 col = first; col < p.x.cols; col += step) {
            Vector v = load_vector(p.x, row, col);
            EACH(i) mean += v.e[i];
        }
        mean = sum_over_block(mean) / p.x.cols;
    }
    if (p.weight.data) {
        float squares = 0;
        for (u32 col = first; col < p.x.cols; col += step) {
            Vector v = load_vector(p.x, row, col);
            EACH(i) squares += (v.e[i] - mean) * (v.e[i] - mean);
        }
        inverse = rsqrtf(sum_over_block(squares) / p.x.cols + p.eps);
    }
    store_activations(p.y, p.x.cols, [&](u32 col) {
        Vector v = load_vector(p.x, row, col);
        EACH(i) v.e[i] = (v.e[i] - mean) * inverse;
        multiply_vector(v, p.weight, 0, col);
        multiply_vector(v, p.scale, row_class, col, 1);
        add_vector(v, p.shift, row_class, col);
        return v;
    });
}

struct QkNormRopeParams {
    MatmulOutput qkv;
    Matrix weights, rope, tile_means;
    u32 first_position, sequence_rows, cols, stored_cols, query_cols, query_key_cols, head_size;
    float eps;
};

// Finishes one vector of q or k. A head lies within one warp, so its norm and its rotation need only shuffles. The
// whole warp must call this.
__device__ inline Vector norm_and_rotate(const QkNormRopeParams& p, Vector v, u32 position, u32 col) {
    const u32 in_head = col % p.head_size, pairs = p.rope.cols / 2;
    float squares = 0;
    EACH(i) squares += v.e[i] * v.e[i];
    const float inverse = rsqrtf(sum_over_lanes(squares, p.head_size / VECTOR) / p.head_size + p.eps);
    EACH(i) v.e[i] *= inverse;
    multiply_vector(v, p.weights, col >= p.query_cols, in_head);
    if (!p.rope.data) return v;

    const bool is_first = in_head < pairs;
    const u32 partner_lane = is_first ? threadIdx.x + pairs / VECTOR : threadIdx.x - pairs / VECTOR;
    Vector partner;
    EACH(i) partner.e[i] = __shfl_sync(ALL_LANES, v.e[i], partner_lane % WARP);
    if (in_head < 2 * pairs && col < p.query_key_cols) {
        const u32 row = position % p.rope.rows, pair = is_first ? in_head : in_head - pairs;
        const Vector cos = load_vector(p.rope, row, pair), sin = load_vector(p.rope, row, pairs + pair);
        EACH(i) v.e[i] = v.e[i] * cos.e[i] + (is_first ? -partner.e[i] : partner.e[i]) * sin.e[i];
    }
    return v;
}

// A thread takes one vector of the first `cols` columns: in one row, or in the rows of one tile if there are means. The
// columns from `stored_cols` on are those of a v that does not change.
extern "C" __global__ void qk_norm_rope(const QkNormRopeParams p) {
    const Cell cell = thread_cell(p.cols / VECTOR);
    const u32 col = cell.col * VECTOR, run = p.tile_means.data ? TILE_ROWS : 1;
    const u32 first = (p.first_position / run + cell.row) * run;
    const bool has_mean = cell.row < p.tile_means.rows;
    const float share = has_mean ? 1.f / min(run, p.sequence_rows - first) : 0;
    Vector mean = has_mean ? load_vector(p.tile_means, cell.row, col) : Vector{};
    for (u32 position = first; position < first + run; position++) {
        // Threads before the first row or past the last still take part in the shuffles.
        const u32 row = position - p.first_position;
        const bool inside = row < p.qkv.values.rows;
        const Vector raw = inside ? load_matmul_output(p.qkv, row, col) : Vector{};
        Vector v = norm_and_rotate(p, raw, position, col);
        if (!inside) continue;
        EACH(i) v.e[i] = col < p.query_key_cols ? v.e[i] : raw.e[i];
        EACH(i) mean.e[i] = fmaf(v.e[i], share, mean.e[i]);
        if (col < p.stored_cols) store_vector(p.qkv.values, row, col, v);
    }
    if (has_mean) store_vector(p.tile_means, cell.row, col, mean);
}

struct SwiGluParams {
    MatmulOutput x;
    Activations y;
};

// A block takes one row. Two blocks fit one of GB10's SMs, but before sm_120 that limit on registers would cause
// spills.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, __CUDA_ARCH__ >= 1200 ? 2 : 1)
    swiglu(const SwiGluParams p) {
    const u32 cols = p.x.values.cols / 2;
    store_activations(p.y, cols, [&](u32 col) {
        Vector value = load_matmul_output(p.x, blockIdx.x, col), gate = load_matmul_output(p.x, blockIdx.x, cols + col);
        EACH(i) value.e[i] *= silu(gate.e[i]);
        return value;
    });
}

struct GatedResidualParams {
    Matrix x;
    MatmulOutput branch;
    Matrix gate, classes;
};

// A thread takes one vector of `x`.
extern "C" __global__ void gated_residual(const GatedResidualParams p) {
    const Cell cell = thread_cell(p.x.cols / VECTOR);
    if (cell.row >= p.x.rows) return;
    add_branch(p.x, p.branch, p.gate, cell.row, class_of(p.classes, cell.row), cell.col * VECTOR);
}
