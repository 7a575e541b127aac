// The audio VAE's steps around its products. Their twins are in src/cpu/audio.rs.

// As in plan/src/kernel.rs.
struct Window {
    u32 taps;
    int first, step;
    u32 upsample, stride;
};

// A block for each row of `direction`. `transpose_taps` is zero for no transposition.
extern "C" __global__ void weight_norm(Matrix direction, Matrix gain, Matrix y, u32 transpose_taps) {
    const u32 row = blockIdx.x, taps = transpose_taps;
    const float* values = direction.at<float>(row, 0);
    float squares = 0;
    for (u32 col = threadIdx.x; col < direction.cols; col += blockDim.x) squares += values[col] * values[col];
    const float factor = gain.data ? *gain.at<float>(row, 0) / sqrtf(sum_over_block(squares)) : 1;
    for (u32 col = threadIdx.x; col < direction.cols; col += blockDim.x) {
        store(y, taps ? col / taps : row, taps ? row * taps + col % taps : col, values[col] * factor);
    }
}

// This and the next two have a thread for each element of `y`. `length` is that of one sequence of `x`.
extern "C" __global__ void unfold(Matrix x, Matrix y, u32 length, Window window) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 stuffed_length = length * window.upsample, time = cell.row * window.stride;
    // A position before the start wraps around, and so is past the end.
    const u32 position = time % stuffed_length + window.first + cell.col % window.taps * window.step;
    const bool is_sample = position < stuffed_length && position % window.upsample == 0;
    const u32 row = time / stuffed_length * length + position / window.upsample;
    store(y, cell.row, cell.col, is_sample ? *x.at<float>(row, cell.col / window.taps) : 0);
}

__device__ inline float replicated(const Matrix& x, u32 first_row, u32 length, int position, u32 col) {
    return *x.at<float>(first_row + min(max(position, 0), (int)length - 1), col);
}

extern "C" __global__ void upsample_snake(Matrix x, Matrix filter, Matrix alpha, Matrix beta, Matrix y, u32 length) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 first_row = cell.row / (2 * length) * length;
    const int centre = cell.row % (2 * length) + filter.cols / 2 - 1;
    float v = 0;
    // The other taps meet the zeros between samples.
    for (int tap = centre & 1; tap < (int)filter.cols; tap += 2) {
        v += *filter.at<float>(0, tap) * replicated(x, first_row, length, (centre - tap) >> 1, cell.col);
    }
    v *= 2;
    const float wave = sinf(v * expf(*alpha.at<float>(0, cell.col)));
    *y.at<float>(cell.row, cell.col) = v + wave * wave / (expf(*beta.at<float>(0, cell.col)) + 1e-9f);
}

extern "C" __global__ void downsample(Matrix x, Matrix filter, Matrix y, u32 length) {
    const Cell cell = thread_cell(y.cols);
    if (cell.row >= y.rows) return;
    const u32 first_row = 2 * cell.row / length * length;
    const int start = 2 * cell.row - first_row - (filter.cols / 2 - 1);
    float v = 0;
    for (int tap = 0; tap < (int)filter.cols; tap++) {
        v += *filter.at<float>(0, tap) * replicated(x, first_row, length, start + tap, cell.col);
    }
    *y.at<float>(cell.row, cell.col) = v;
}
