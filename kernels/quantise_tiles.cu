// Quantises keys and values for 8-bit attention. The CPU reference is in src/runtime/cpu/attention/quantised.rs.

#include "attention_8bit.cuh"

struct QuantiseTilesParams {
    Matrix keys, values, key_means, value_means, rows_of_tile;
    QuantisedTiles quantised;
};

// The grid is (tiles, heads). Each thread takes one vector of each of four neighbouring rows.
extern "C" __global__ void quantise_tiles(const QuantiseTilesParams p) {
    using namespace flash8;
    constexpr u32 RUN = 4, RUNS = ROWS / RUN;
    __shared__ u32 largest_of_warp[2][WARP];
    const u32 vectors = blockDim.x / RUNS, size = vectors * VECTOR, tile = blockIdx.x;
    const u32 tile_row = blockIdx.y * gridDim.x + tile;
    // Neighbouring threads write neighbouring bytes. They lie along one key, but across the values, which are stored
    // transposed.
    const Cell key = {threadIdx.x / vectors * RUN, threadIdx.x % vectors * VECTOR};
    const Cell value = {threadIdx.x % RUNS * RUN, threadIdx.x / RUNS * VECTOR};
    auto load_centred = [&](Vector(&run)[RUN], const Matrix& x, const Matrix& means, Cell cell) {
        const Vector mean = load_vector(means, 0, blockIdx.y * size + cell.col);
        UNROLLED(j, RUN) {
            const int row = tiled::row_at(p.rows_of_tile, tile, cell.row + j, x.rows);
            run[j] = to_floats<BF16>(tiled::load_bits(x, row, blockIdx.y * size + cell.col));
            if (row != NO_ROW) EACH(i) run[j].e[i] -= mean.e[i];
        }
    };
    Vector k[RUN], v[RUN];
    load_centred(k, p.keys, p.key_means, key);
    load_centred(v, p.values, p.value_means, value);

    u32 largest[2] = {};
    UNROLLED(j, RUN) {
        rotate(k[j], ROTATION);
        largest[0] = max(largest[0], largest_bits(k[j]));
        largest[1] = max(largest[1], largest_bits(v[j]));
    }
    UNROLLED(i, 2) {
        largest[i] = __reduce_max_sync(ALL_LANES, largest[i]);
        if (threadIdx.x % WARP == 0) largest_of_warp[i][threadIdx.x / WARP] = largest[i];
    }
    const bool is_row = threadIdx.x < ROWS && tiled::row_at(p.rows_of_tile, tile, threadIdx.x, p.keys.rows) != NO_ROW;
    const u32 rows = __syncthreads_count(is_row), warp = threadIdx.x % (blockDim.x / WARP);
    UNROLLED(i, 2) largest[i] = __reduce_max_sync(ALL_LANES, largest_of_warp[i][warp]);
    const TileInfo tile_info = {__uint_as_float(largest[0]) / 127, __uint_as_float(largest[1]) / 448, (float)rows};
    if (threadIdx.x == 0) *(TileInfo*)p.quantised.tile_info.at<float>(tile_row, 0) = tile_info;

    const float key_inverse = 1 / tile_info.key_scale, value_inverse = 1 / tile_info.value_scale;
    UNROLLED(j, RUN) {
        unsigned char* target = p.quantised.keys.at<unsigned char>(tile_row, key_place(key.row + j) * size + key.col);
        *(uint2*)target = to_int8(k[j], key_inverse);
    }
    EACH(i) {
        u32 four = 0;
        UNROLLED(j, RUN) four |= to_e4m3(v[j].e[i] * value_inverse) << 8 * j;
        *(u32*)p.quantised.values.at<unsigned char>(tile_row, (value.col + i) * ROWS + value.row) = four;
    }
}
