// The steps that only the encoders of pictures, clips and sounds need. The CPU references are in
// src/runtime/cpu/encoders.rs.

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
