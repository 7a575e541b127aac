// Decodes weights that stay in memory in a packed form: GGUF's blocks, and comfy-kitchen's w4a8 and w6a8. The CPU
// references are in src/runtime/cpu/unpack.rs, and src/runtime/gguf_blocks.rs describes each type of block.

#include "quantise.cuh"

// The numbers must match plan/src/quant.rs.
enum BlockType : u32 { Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K };

// A one in each byte.
constexpr u64 BYTE_ONES = 0x0101010101010101ull;

// A block is aligned to two bytes only, so nothing wider is loaded from it.
struct Block {
    const unsigned char* bytes;

    __device__ u32 u16_at(u32 offset) const { return *(const unsigned short*)(bytes + offset); }
    __device__ float half_at(u32 offset) const { return to_float<F16>(u16_at(offset)); }

    // A field of `bits` bits from each of eight bytes, as the eight bytes of the result.
    __device__ u64 fields(u32 offset, u32 shift, u32 bits) const {
        const u32 low = u16_at(offset) | u16_at(offset + 2) << 16, high = u16_at(offset + 4) | u16_at(offset + 6) << 16;
        return ((u64)high << 32 | low) >> shift & BYTE_ONES * ((1 << bits) - 1);
    }

    // Each bit of one byte, as the eight bytes of the result.
    __device__ u64 bits_of(u32 offset) const {
        const auto spread = [](u32 nibble) { return nibble * 0x204081u & 0x01010101u; };
        return (u64)spread(bytes[offset] >> 4) << 32 | spread(bytes[offset] & 15);
    }
};

// Eight neighbouring values, each of which is `scale * (level - zero) + offset`.
struct Levels {
    u64 bytes;
    float scale;
    int zero;
    float offset;
};

// The types with 32 values in a block.
__device__ inline Levels small_levels(BlockType type, Block block, u32 first) {
    const float scale = block.half_at(0);
    if (type == Q8_0) return {block.fields(2 + first, 0, 8) ^ BYTE_ONES * 128, scale, 128, 0};
    const bool has_offset = type == Q4_1 || type == Q5_1, has_fifth_bits = type == Q5_0 || type == Q5_1;
    const u32 start = has_offset ? 4 : 2;
    u64 levels = block.fields(start + (has_fifth_bits ? 4 : 0) + first % 16, first / 16 * 4, 4);
    if (has_fifth_bits) levels |= block.bits_of(start + first / 8) << 4;
    if (has_offset) return {levels, scale, 0, block.half_at(2)};
    return {levels, scale, has_fifth_bits ? 16 : 8, 0};
}

// The K types, with 256 values in a block.
__device__ inline Levels k_levels(BlockType type, Block block, u32 first) {
    const unsigned char* bytes = block.bytes;
    const u32 run = first / 32, group = first / 16;
    // Where a plane of two-bit fields has these values.
    const u32 pairs = first / 128 * 32 + first % 32, pair_shift = run % 4 * 2;
    if (type == Q2_K) {
        const u32 both = bytes[group];
        return {block.fields(16 + pairs, pair_shift, 2), block.half_at(80) * (both & 15), 0, -block.half_at(82) * (both >> 4)};
    }
    if (type == Q3_K) {
        const int scale = (bytes[96 + group % 8] >> group / 8 * 4 & 15) | (bytes[104 + group % 4] >> group / 4 * 2 & 3) << 4;
        const u64 levels = block.fields(32 + pairs, pair_shift, 2) | block.fields(first % 32, run, 1) << 2;
        return {levels, block.half_at(108) * (scale - 32), 4, 0};
    }
    if (type == Q6_K) {
        const u64 low = block.fields(first / 128 * 64 + first % 64, run % 4 / 2 * 4, 4);
        return {low | block.fields(128 + pairs, pair_shift, 2) << 4, block.half_at(208) * (signed char)bytes[192 + group], 32, 0};
    }
    const u32 of_scale = bytes[4 + run % 4], of_minimum = bytes[8 + run % 4], of_both = bytes[12 + run % 4];
    const u32 scale = run < 4 ? of_scale & 63 : (of_both & 15) | of_scale >> 6 << 4;
    const u32 minimum = run < 4 ? of_minimum & 63 : of_both >> 4 | of_minimum >> 6 << 4;
    u64 levels = block.fields((type == Q5_K ? 48 : 16) + first / 64 * 32 + first % 32, run % 2 * 4, 4);
    if (type == Q5_K) levels |= block.fields(16 + first % 32, run, 1) << 4;
    return {levels, block.half_at(0) * scale, 0, -block.half_at(2) * minimum};
}

// The vector that starts at value number `index` of all the blocks.
__device__ inline Vector decode_vector(const Matrix& blocks, BlockType type, u64 index) {
    const bool is_k = type >= Q2_K;
    const Block block = {blocks.at<unsigned char>(index >> (is_k ? 8 : 5), 0)};
    const Levels levels = is_k ? k_levels(type, block, index % 256) : small_levels(type, block, index % 32);
    Vector v;
    EACH(i) v.e[i] = fmaf(levels.scale, (int)(levels.bytes >> 8 * i & 255) - levels.zero, levels.offset);
    return v;
}

struct DecodeBlocksParams {
    Matrix blocks, delta;
    Activations y;
    BlockType block_type;
    u32 cols;
};

// A block of threads takes one row.
extern "C" __global__ void __launch_bounds__(ROW_THREADS_MAX, 2) decode_blocks(const DecodeBlocksParams p) {
    store_activations(p.y, p.cols, [&](u32 col) {
        Vector v = decode_vector(p.blocks, p.block_type, (u64)blockIdx.x * p.cols + col);
        add_vector(v, p.delta, blockIdx.x, col);
        return v;
    });
}

struct ExpandGroupsParams {
    Matrix packed, group_scales, codebook, y;
};

// A thread takes one vector of `y`. A group has at least four columns, so each half of a vector has one scale.
extern "C" __global__ void expand_groups(const ExpandGroupsParams p) {
    const auto [row, vector] = thread_cell(p.y.cols / VECTOR);
    if (row >= p.y.rows) return;
    const bool has_six_bits = p.packed.cols > p.y.cols / 2;
    const u32 col = vector * VECTOR, group_cols = p.y.cols / p.group_scales.cols;
    const u32 low = *(const u32*)p.packed.at<char>(row, col / 2);
    const u32 top = has_six_bits ? *(const unsigned short*)p.packed.at<char>(row, p.y.cols / 2 + col / 4) : 0;
    u32 words[2] = {};
    UNROLLED(half, 2) {
        const u32 group = (col + 4 * half) / group_cols;
        const float scale = p.group_scales.dtype == F8 ? from_e4m3(*p.group_scales.at<unsigned char>(row, group))
                                                       : *p.group_scales.at<float>(row, group);
        UNROLLED(j, 4) {
            const u32 i = 4 * half + j;
            const int index = (low >> 4 * i & 15) | (top >> 2 * i & 3) << 4;
            const float level = p.codebook.data ? *p.codebook.at<float>(0, index) : index - (has_six_bits ? 32 : 8);
            words[half] |= (__float2int_rn(fminf(fmaxf(level * scale, -127), 127)) & 0xff) << 8 * j;
        }
    }
    *(uint2*)p.y.at<char>(row, col) = {words[0], words[1]};
}
